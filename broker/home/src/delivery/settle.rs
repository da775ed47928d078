//! Settling deliveries by their tokens: acknowledged, given back, extended or failed.

use spanmq_api::{
    Lease,
    checks::hold_ms,
    span_of,
    v1::{Action, Settle, TokenRange},
};
use spanmq_store::StoreResult;

use super::{
    consumers::GRACE_MS,
    holds::{Hold, NOBODY},
    queue::QueueDelivery,
    redelivery::Failure,
};
use crate::{
    effects::Counted,
    messages,
    offsets::{Span, length},
    request::ConsumerId,
    state::MAX_RUN,
    trace_step::TraceStep,
};

/// How a delivery ends.
#[derive(Clone, Copy)]
pub enum Outcome {
    Acknowledged,
    /// Back in its place at once, at no cost, to go out as a redelivery.
    Returned,
    /// The same, but the application has not seen it, so it goes out as new.
    ReturnedUnseen,
    /// Back at once, at no cost, to go out alone.
    Suspected,
    Failed(Failure),
    /// As `Returned`, at an administrator's word.
    TakenBack,
    /// Out of the queue at an administrator's word, with the step that the trace shows.
    Removed(TraceStep),
}

/// What a consumer asks to be done with a delivery.
#[derive(Clone, Copy)]
pub enum Settlement {
    End(Outcome),
    Extend { hold_ms: Option<u64> },
}

impl Settlement {
    pub fn new(settle: &Settle, is_unary: bool) -> Self {
        match Action::try_from(settle.action) {
            Ok(Action::Ack) => Self::End(Outcome::Acknowledged),
            Ok(Action::Nack) => Self::End(Outcome::Failed(Failure::Nacked)),
            Ok(Action::Reject) => Self::End(Outcome::Failed(Failure::Rejected)),
            Ok(Action::Abandon) => Self::End(Outcome::Failed(Failure::Vanished)),
            // The caller of a unary receive has seen what it releases.
            Ok(Action::Release) if is_unary => Self::End(Outcome::Returned),
            Ok(Action::Release) => Self::End(Outcome::ReturnedUnseen),
            // The relay has checked the time.
            _ => Self::Extend { hold_ms: hold_ms(settle.hold).ok().flatten() },
        }
    }
}

impl QueueDelivery<'_> {
    /// Honours tokens from before a restart, for messages that have not gone out since.
    pub fn claim(&mut self, range: &TokenRange) -> StoreResult {
        let lease = Lease(range.lease);
        let is_own = (lease.home(), lease.queue()) == (self.cx.policy.me, self.id);
        while !(is_own && lease.is_from(self.cx.state.boot))
            && let Some(run) = self.state.unclaimed.first_run(span_of(range), MAX_RUN)
        {
            let (batch, run) = messages::read(self.cx, self.id, run)?;
            let mut hold = Hold::new(self.cx, &batch, run, lease, NOBODY);
            hold.keep_until(self.cx.now_ms + GRACE_MS);
            self.hold_again(hold);
        }
        Ok(())
    }

    /// Settles tokens of this queue, and returns how many were valid.
    pub fn settle(
        &mut self,
        range: &TokenRange,
        settlement: Settlement,
        asker: Option<ConsumerId>,
    ) -> StoreResult<u64> {
        self.claim(range)?;
        let valid = |hold: &Hold| hold.lease == Lease(range.lease);
        let holds = match settlement {
            Settlement::End(_) => self.unhold(span_of(range), valid, asker),
            Settlement::Extend { .. } => self.state.holds.cut(span_of(range), valid),
        };
        let mut settled = 0;
        for mut hold in holds {
            settled += length(&hold.span());
            if asker != Some(hold.consumer) {
                self.consumers.heard_from(hold.consumer, self.cx.now_ms);
            }
            match settlement {
                Settlement::End(outcome) => self.conclude(hold, outcome)?,
                Settlement::Extend { hold_ms } => {
                    hold.extend(hold_ms, self.cx.now_ms);
                    self.state.holds.insert(hold);
                }
            }
        }
        self.set_dirty();
        Ok(settled)
    }

    /// Takes back the deliveries within a span, at no cost to them.
    pub fn take_back(&mut self, span: Span) -> StoreResult {
        let holds = self.revoke(span);
        self.conclude_all(holds, Outcome::Returned)
    }

    /// Carries out the outcome for deliveries that are prepared no longer. After an abort their
    /// tokens are good again. Those with no consumer have a grace, in which the commit may be repeated.
    pub fn resolve(&mut self, span: Span, is_committed: bool) -> StoreResult {
        if is_committed {
            let holds = self.revoke(span);
            return self.conclude_all(holds, Outcome::Acknowledged);
        }
        for mut hold in self.state.holds.cut(span, |hold| hold.consumer == NOBODY) {
            hold.keep_until(self.cx.now_ms + GRACE_MS);
            self.state.holds.insert(hold);
        }
        self.set_dirty();
        Ok(())
    }

    pub(super) fn conclude_all(&mut self, holds: Vec<Hold>, outcome: Outcome) -> StoreResult {
        holds.into_iter().try_for_each(|hold| self.conclude(hold, outcome))
    }

    /// Ends a delivery that has been taken from its consumer.
    pub(super) fn conclude(&mut self, hold: Hold, outcome: Outcome) -> StoreResult {
        match self.cx.state.in_doubt.offsets(self.id) {
            None => self.end(hold, outcome),
            Some(_) => {
                self.keep_prepared(hold).into_iter().try_for_each(|it| self.end(it, outcome))
            }
        }
    }

    fn end(&mut self, hold: Hold, outcome: Outcome) -> StoreResult {
        let (span, acknowledged) = (hold.span(), matches!(outcome, Outcome::Acknowledged));
        let (step, counted) = match outcome {
            Outcome::Acknowledged => (TraceStep::Acknowledged, Counted::Acknowledged),
            Outcome::Returned | Outcome::ReturnedUnseen => (TraceStep::Released, Counted::Returned),
            Outcome::Suspected => (TraceStep::Suspected, Counted::Returned),
            Outcome::Failed(failure) => (failure.names().1, Counted::Returned),
            Outcome::TakenBack => (TraceStep::TakenBack, Counted::Returned),
            Outcome::Removed(step) => (step, Counted::Returned),
        };
        hold.ids().for_each(|ids| self.cx.effects.trace(&hold.destination, step, ids));
        match acknowledged {
            true => self.state.acknowledged_at_ms = self.cx.now_ms,
            false => self.state.leases.note(hold.lease, span.clone()),
        }
        match outcome {
            Outcome::Acknowledged | Outcome::Removed(_) => self.remove(&span, hold.bytes(&span)),
            Outcome::Returned | Outcome::TakenBack => self.put_back(span.clone()),
            Outcome::ReturnedUnseen => self.backlog().make_ready(span.clone()),
            Outcome::Suspected => self.suspect(span.clone()),
            Outcome::Failed(failure) => self.fail(&hold, failure)?,
        }
        let backlog = &mut self.cx.queue(self.id).backlog;
        for (offset, key) in hold.keys() {
            if acknowledged || !backlog.live.contains(offset) {
                self.consumers.sticky.removed((self.id, key), offset);
            } else {
                self.state.keys.wait(key, offset);
            }
            if matches!(outcome, Outcome::ReturnedUnseen) {
                self.consumers.sticky.returned_unseen((self.id, key), offset);
            }
            self.state.keys.release(key, backlog);
        }
        self.cx.effects.count(&hold.destination, counted, length(&span));
        Ok(())
    }
}
