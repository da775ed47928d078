//! Taking messages out of a queue: one span at a time, or all that no consumer holds.

use spanmq_api::internal::v1::{Ids, Purged, record::Change};
use spanmq_store::StoreResult;

use super::queue::{DeliveryState, QueueDelivery};
use crate::{
    batch::{BatchPart, IndexedBatch},
    messages,
    offsets::{EVERYTHING, Offsets, Span, length, saved_span},
    prefetch, retained,
    trace_step::TraceStep,
};

/// How much is read to name in the trace the messages that leave all at once.
pub const TRACED_BYTES: usize = prefetch::MOST_BYTES as usize;

impl QueueDelivery<'_> {
    /// Reads the first messages within a span that no consumer holds.
    pub fn read_unheld(&mut self, within: Span) -> StoreResult<Option<BatchPart>> {
        self.first_unheld(within).map(|run| messages::read(self.cx, self.id, run)).transpose()
    }

    /// Whether [`Self::read_unheld`] takes no wait. If it would, the queue is flushed when it does not.
    pub fn fetch_unheld(&mut self, within: Span) -> bool {
        self.first_unheld(within).is_none_or(|run| messages::fetch(self.cx, self.id, run.start))
    }

    fn first_unheld(&self, within: Span) -> Option<Span> {
        self.state.first_unheld(&self.cx.state.queues[&self.id].backlog, within)
    }

    pub(super) fn remove(&mut self, span: &Span, bytes: u64) {
        messages::remove(self.cx, self.id, span, bytes);
        self.state.leases.forget(span);
        self.state.unclaimed.remove(span.clone());
    }

    /// Removes messages that no consumer holds, and traces why.
    pub fn discard(&mut self, batch: &IndexedBatch, span: Span, why: TraceStep) {
        messages::trace_after_commit(self.cx, batch, &span, why);
        retained::forget_last(self.cx, self.id, batch, &span);
        self.remove(&span, batch.bytes(&span));
        let backlog = &mut self.cx.queue(self.id).backlog;
        for offset in span.filter(|offset| batch.info(*offset).key != 0) {
            self.state.keys.forget(batch.info(offset).key, offset, backlog);
        }
        self.set_dirty();
    }

    /// How many messages below an offset no consumer holds.
    pub fn unheld_below(&self, end: u64) -> u64 {
        let below =
            |all: &Offsets| all.len() - all.runs(end..u64::MAX).map(|it| length(&it)).sum::<u64>();
        below(&self.cx.state.queues[&self.id].backlog.live) - below(self.state.holds.offsets())
    }

    /// Removes all that no consumer holds, and returns how many that was.
    pub fn purge(&mut self) -> u64 {
        self.trace_unheld(TraceStep::Purged, &mut { TRACED_BYTES });
        let purged = self.backlog().live.len() - self.state.inflight();
        let DeliveryState { holds, keys, unclaimed, leases, .. } = self.state;
        let kept = holds.offsets().runs(EVERYTHING).filter_map(|run| saved_span(&run)).collect();
        let kept_bytes = holds.overlapping(EVERYTHING).map(|hold| hold.bytes(&EVERYTHING)).sum();
        holds.offsets().gaps(EVERYTHING).for_each(|gone| leases.forget(&gone));
        keys.forget_all();
        unclaimed.remove(EVERYTHING);
        self.cx.record(Change::Purged(Purged { queue: self.id, kept, kept_bytes }));
        self.set_dirty();
        purged
    }

    /// Counts a step for every message that no consumer holds. The trace names the newest, as far
    /// as `budget` bytes of reading go, or until the disk fails: a purge must work on any backlog.
    pub fn trace_unheld(&mut self, step: TraceStep, budget: &mut usize) {
        let queue = self.cx.queue(self.id);
        let (mut left, mut end) = (queue.backlog.live.len() - self.state.inflight(), u64::MAX);
        let (mut destination, mut named) = (queue.pattern.literal().cloned(), Vec::new());
        while let Some(last) = self.backlog().live.last_below(end)
            && (*budget > 0 || destination.is_none())
            && let Ok((batch, _)) = messages::read(self.cx, self.id, last..last + 1)
        {
            (end, *budget) = (batch.span().start, budget.saturating_sub(batch.weight()));
            let mut rest = batch.span();
            while let Ok(Some((_, run))) = self.read_unheld(rest.clone()) {
                (rest.start, left) = (run.end, left.saturating_sub(length(&run)));
                named.push((batch.destination.clone(), batch.ids(&run)));
            }
            destination = Some(batch.destination.clone());
        }
        while let Some(destination) = destination.as_ref().filter(|_| left > 0) {
            let count = left.try_into().unwrap_or(u32::MAX);
            self.cx.effects.trace(destination, step, Ids::consecutive(0, 0, count));
            left -= u64::from(count);
        }
        named.into_iter().rev().for_each(|(to, ids)| self.cx.effects.trace(&to, step, ids));
    }
}
