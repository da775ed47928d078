//! Deliveries that are held for too long, or are lost with their consumer. Only a message that the
//! consumer may have begun is charged a failure.

use spanmq_store::StoreResult;

use super::{
    consumers::Stuck,
    holds::{Hold, NOBODY},
    queue::QueueDelivery,
    redelivery::Failure,
    settle::Outcome,
};
use crate::{context::Timer, messages, planted::Planted, request::ConsumerId, work::VISIT};

impl QueueDelivery<'_> {
    /// Starts the clocks that are due to start, and sets the queue's timer for the first timeout,
    /// end of a delay or expiry.
    pub fn set_timer(&mut self) {
        self.state.holds.start_clocks(self.cx.now_ms);
        let timeout = self.state.holds.earliest().map(|hold| hold.deadline_ms);
        let (step, backlog) = (self.cx.clock_step, self.backlog());
        let by_wall = [backlog.next_wake(), backlog.expiries.next()].into_iter().flatten();
        if let Some(due_ms) = by_wall.map(|ms| step.monotonic_ms(ms)).chain(timeout).min() {
            self.cx.timers.advance(Timer::Queue(self.id), due_ms);
        }
    }

    /// Starts the clocks of all that a unary receive has taken.
    pub(super) fn time_from_now(&mut self, id: ConsumerId, hold_ms: Option<u64>) {
        let holds = &mut self.state.holds;
        for span in holds.of(id).map(Hold::span).collect::<Vec<_>>() {
            for mut hold in holds.cut(span, |_| true) {
                hold.extend(hold_ms.or(Some(hold.timeout_ms)), self.cx.now_ms);
                holds.insert(hold);
            }
        }
    }

    pub fn time_out_holds(&mut self) -> StoreResult {
        let now_ms = self.cx.now_ms;
        while !self.cx.must_pause(self.id) {
            let earliest = self.state.holds.earliest();
            let Some(hold) = earliest.filter(|hold| hold.deadline_ms <= now_ms) else { break };
            let (id, span, since_ms) = (hold.consumer, hold.span(), hold.timed_since_ms());
            if self.is_last_try(hold) && !messages::fetch(self.cx, self.id, span.start) {
                break;
            }
            self.cx.work.add(VISIT);
            match self.consumers.by_id.get(&id).filter(|consumer| !consumer.gone) {
                Some(consumer) if consumer.heard_at_ms <= since_ms => {
                    self.time_out_silent(id, span.start, now_ms - since_ms)?;
                }
                Some(_) => {
                    let oldest = self.revoke(span.start..span.start + 1);
                    self.conclude_all(oldest, Outcome::Failed(Failure::TimedOut))?;
                }
                None if id == NOBODY => self.take_back(span)?,
                None => {
                    let due = self.revoke_from(id, |hold| hold.deadline_ms <= now_ms);
                    self.lose(due, Failure::TimedOut)?;
                }
            }
        }
        Ok(())
    }

    /// Times out a consumer that has settled nothing meanwhile, and takes back its buffer too.
    fn time_out_silent(&mut self, id: ConsumerId, oldest: u64, waited_ms: u64) -> StoreResult {
        // A consumer that has been silent since an earlier timeout has not begun anything else.
        let earlier = self.consumers.get(id).stuck.map(|stuck| stuck.offset);
        let offset = earlier.filter(|it| self.backlog().live.contains(*it)).unwrap_or(oldest);
        let passed_over_until_ms = self.cx.now_ms.saturating_add(waited_ms);
        self.consumers.get(id).stuck = Some(Stuck { offset, passed_over_until_ms });
        self.unstick_keys(id);

        let begun = self.unhold(offset..offset + 1, |hold| hold.consumer == id, None);
        self.conclude_all(begun, Outcome::Failed(Failure::TimedOut))?;
        let mut rest = self.revoke(oldest..oldest + 1);
        rest.extend(self.revoke_from(id, |hold| hold.timed_in_turn));
        self.conclude_all(rest, Outcome::Returned)
    }

    /// Takes the chosen holds from one consumer, in the order of delivery.
    fn revoke_from(&mut self, id: ConsumerId, chosen: impl Fn(&Hold) -> bool) -> Vec<Hold> {
        let own = self.state.holds.of(id).filter(|hold| chosen(hold));
        let spans: Vec<_> = own.map(Hold::span).collect();
        spans.into_iter().flat_map(|span| self.revoke(span)).collect()
    }

    /// Ends what was lost with one consumer, in the order of delivery. The first is charged if
    /// it was alone or a suspect. Any of the others may have been the cause, and becomes a suspect.
    pub(super) fn lose(&mut self, mut holds: Vec<Hold>, failure: Failure) -> StoreResult {
        if Planted::ChargeAll.is_on() {
            return self.conclude_all(holds, Outcome::Failed(failure));
        }
        let is_alone = matches!(&holds[..], [only] if only.messages.len() == 1
            && !self.consumers.by_id.get(&only.consumer).is_some_and(|it| it.is_part));
        if let Some(first) = holds.first_mut()
            && (is_alone || self.backlog().is_suspect(first.start))
        {
            let rest = first.split_off(first.start + 1);
            let charged = std::mem::replace(first, rest);
            self.conclude(charged, Outcome::Failed(failure))?;
            holds.retain(|hold| !hold.messages.is_empty());
        }
        self.conclude_all(holds, Outcome::Suspected)
    }
}
