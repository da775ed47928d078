//! Queues that are copied here from another home.

use spanmq_api::internal::v1::{Arrived, SavedQueue};

use super::{Backlog, Queue, State};
use crate::offsets::{EVERYTHING, Span, length, possible};

impl State {
    fn arriving_queue(&self, id: u32) -> Result<&Queue, String> {
        let queue = self.queues.get(&id).filter(|queue| queue.is_arriving());
        queue.ok_or_else(|| format!("queue {id} is not arriving"))
    }

    /// The backlog that `saved` stands for, if all its messages are here.
    pub fn check_restated(&self, saved: &SavedQueue) -> Result<(u32, Backlog), String> {
        let id = saved.created.as_ref().map_or(0, |created| created.queue);
        let copied = &self.arriving_queue(id)?.backlog.live;
        let backlog = Backlog::restore(saved.clone())?;
        let is_here = |run: Span| copied.first_run(run.clone(), length(&run)) == Some(run);
        if !backlog.live.runs(EVERYTHING).all(is_here) {
            return Err(format!("queue {id} lacks messages that its source has"));
        }
        Ok((id, backlog))
    }

    pub(super) fn restate(&mut self, saved: SavedQueue) -> Result<(), String> {
        let (id, backlog) = self.check_restated(&saved)?;
        let mut from = 0;
        for kept in backlog.live.runs(EVERYTHING) {
            self.drop_all(id, from..kept.start)?;
            from = kept.end;
        }
        self.drop_all(id, from..u64::MAX)?;
        let queue = self.queue(id)?;
        (queue.backlog, queue.marked_below) = (backlog, saved.marked_below);
        queue.exclusive = saved.exclusive;
        Ok(())
    }

    pub(super) fn arrive(
        &mut self,
        Arrived { queue: id, next_offset, displaced }: Arrived,
    ) -> Result<(), String> {
        let stream = self.arriving_queue(id)?.stream();
        self.next_offset = self.next_offset.max(possible(next_offset)?);
        self.streams.skip(stream, self.next_offset);
        let created = &mut self.queue(id)?.created;
        let from = created.provenance.take().unwrap_or_default();
        created.displaced = displaced;
        self.arriving.remove(&(from.broker, from.queue));
        if !displaced {
            self.give_name(id);
        }
        Ok(())
    }
}
