//! Deliveries that are held for too long, or are lost with their consumer. Only a message that the
//! consumer may have begun is charged a failure.

use spanmq_store::StoreError;

use super::{
    desk::{ConsumerId, NOBODY},
    holds::{Hold, NEVER},
    settle::{Cause, Fate},
};
use crate::{Home, WORK_PER_FLUSH, planted::Planted};

/// A consumer that let a delivery time out, and has settled and extended nothing since.
#[derive(Clone, Copy)]
pub struct Stuck {
    /// The message that it is taken to be at work on.
    offset: u64,
    /// Other consumers get its share until then.
    pub passed_over_until_ms: u64,
}

impl Hold {
    /// Starts its clock again, if that runs. A `hold_ms` counts from now in any case.
    pub fn extend(&mut self, hold_ms: Option<u64>, now_ms: u64) {
        self.timeout_ms = hold_ms.unwrap_or(self.timeout_ms);
        if hold_ms.is_some() {
            self.keep_until(now_ms.saturating_add(self.timeout_ms));
        } else if self.deadline_ms != NEVER {
            self.deadline_ms = now_ms.saturating_add(self.timeout_ms);
        }
    }
}

impl Home {
    /// The consumer has settled or extended something.
    pub(crate) fn heard_from(&mut self, id: ConsumerId) {
        if let Some(consumer) = self.consumers.by_id.get_mut(&id) {
            (consumer.heard_at_ms, consumer.stuck) = (self.now_ms, None);
        }
    }

    /// Starts the clocks of all that a unary receive has taken.
    pub(crate) fn time_from_now(&mut self, id: ConsumerId, hold_ms: Option<u64>) {
        let (queue, now_ms) = (self.consumer(id).queue, self.now_ms);
        let Some(state) = self.state.queues.get_mut(&queue) else { return };
        let holds = &mut state.desk.holds;
        for span in holds.of(id).map(Hold::span).collect::<Vec<_>>() {
            for mut hold in holds.cut(span, |_| true) {
                hold.extend(hold_ms.or(Some(hold.timeout_ms)), now_ms);
                holds.insert(hold);
            }
        }
    }

    pub(crate) fn time_out_holds(&mut self, queue: u32) -> Result<(), StoreError> {
        let now_ms = self.now_ms;
        for _ in 0..WORK_PER_FLUSH {
            let earliest = self.queue(queue).desk.holds.earliest();
            let Some(hold) = earliest.filter(|hold| hold.deadline_ms <= now_ms) else { break };
            let (id, span, since_ms) = (hold.consumer, hold.span(), hold.timed_since_ms());
            match self.consumers.by_id.get(&id).filter(|consumer| !consumer.gone) {
                Some(consumer) if consumer.heard_at_ms <= since_ms => {
                    self.time_out_silent(queue, id, span.start, now_ms - since_ms)?;
                }
                Some(_) => {
                    let oldest = self.unhold(queue, span.start..span.start + 1, |_| true, None);
                    self.conclude_all(queue, oldest, Fate::Failed(Cause::TimedOut))?;
                }
                None if id == NOBODY => {
                    let holds = self.unhold(queue, span, |_| true, None);
                    self.conclude_all(queue, holds, Fate::Returned { seen: true })?;
                }
                None => {
                    let due = self.unhold_of(queue, id, |hold| hold.deadline_ms <= now_ms);
                    self.lose(queue, due, Cause::TimedOut)?;
                }
            }
        }
        Ok(())
    }

    /// Takes back what waits in the consumer's buffer too.
    fn time_out_silent(
        &mut self,
        queue: u32,
        id: ConsumerId,
        oldest: u64,
        waited_ms: u64,
    ) -> Result<(), StoreError> {
        // One that has been silent since an earlier timeout has not begun anything else.
        let earlier = self.consumer(id).stuck.map(|stuck| stuck.offset);
        let live = &self.queue(queue).backlog.live;
        let offset = earlier.filter(|offset| live.contains(*offset)).unwrap_or(oldest);
        let passed_over_until_ms = self.now_ms.saturating_add(waited_ms);
        self.consumer(id).stuck = Some(Stuck { offset, passed_over_until_ms });

        let begun = self.unhold(queue, offset..offset + 1, |hold| hold.consumer == id, None);
        self.conclude_all(queue, begun, Fate::Failed(Cause::TimedOut))?;
        let mut rest = self.unhold(queue, oldest..oldest + 1, |_| true, None);
        rest.extend(self.unhold_of(queue, id, |hold| hold.timed_in_turn));
        self.conclude_all(queue, rest, Fate::Returned { seen: true })
    }

    /// In the order of delivery.
    fn unhold_of(
        &mut self,
        queue: u32,
        id: ConsumerId,
        chosen: impl Fn(&Hold) -> bool,
    ) -> Vec<Hold> {
        let own = self.queue(queue).desk.holds.of(id).filter(|hold| chosen(hold));
        let spans: Vec<_> = own.map(Hold::span).collect();
        spans.into_iter().flat_map(|span| self.unhold(queue, span, |_| true, None)).collect()
    }

    /// For what was lost with one consumer, in the order of delivery. The first is charged if it
    /// was alone or a suspect. Any of the others may have been the cause, and becomes a suspect.
    pub(crate) fn lose(
        &mut self,
        queue: u32,
        mut holds: Vec<Hold>,
        cause: Cause,
    ) -> Result<(), StoreError> {
        if Planted::ChargeAll.is_on() {
            return self.conclude_all(queue, holds, Fate::Failed(cause));
        }
        let is_alone = matches!(&holds[..], [only] if only.slips.len() == 1);
        if let Some(first) = holds.first_mut()
            && (is_alone || self.queue(queue).backlog.is_suspect(first.start))
        {
            let rest = first.split_off(first.start + 1);
            let charged = std::mem::replace(first, rest);
            self.conclude(queue, charged, Fate::Failed(cause))?;
            holds.retain(|hold| !hold.slips.is_empty());
        }
        self.conclude_all(queue, holds, Fate::Suspected)
    }
}
