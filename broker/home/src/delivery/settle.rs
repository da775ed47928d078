//! Settling deliveries: acknowledged, given back, extended or failed. A failure leads to a delay,
//! and at last to a dead letter.

use spanmq_api::{
    Lease,
    checks::hold_ms,
    internal::v1::{Failed, record::Change},
    span_of,
    v1::{Action, Settle, TokenRange},
};
use spanmq_store::StoreResult;

use super::{
    consumers::GRACE_MS,
    holds::{Hold, NOBODY},
    queue::QueueDelivery,
};
use crate::{
    dead_letters,
    effects::Counted,
    messages,
    offsets::{Span, length, runs_by, saved_span},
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
}

/// Why a delivery has failed.
#[derive(Clone, Copy, PartialEq)]
pub enum Failure {
    Nacked,
    Rejected,
    TimedOut,
    Vanished,
}

impl Failure {
    /// The reason that a dead letter gives, and the step that the trace shows.
    fn names(self) -> (&'static str, TraceStep) {
        match self {
            Self::Nacked => ("nacked", TraceStep::Nacked),
            Self::Rejected => ("rejected", TraceStep::Rejected),
            Self::TimedOut => ("ack-timeout", TraceStep::TimedOut),
            Self::Vanished => ("consumer-lost", TraceStep::Abandoned),
        }
    }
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

    pub(super) fn conclude_all(&mut self, holds: Vec<Hold>, outcome: Outcome) -> StoreResult {
        holds.into_iter().try_for_each(|hold| self.conclude(hold, outcome))
    }

    /// Ends a delivery that has been taken from its consumer.
    pub(super) fn conclude(&mut self, hold: Hold, outcome: Outcome) -> StoreResult {
        let (span, acknowledged) = (hold.span(), matches!(outcome, Outcome::Acknowledged));
        let (step, counted) = match outcome {
            Outcome::Acknowledged => (TraceStep::Acknowledged, Counted::Acknowledged),
            Outcome::Returned | Outcome::ReturnedUnseen => (TraceStep::Released, Counted::Returned),
            Outcome::Suspected => (TraceStep::Suspected, Counted::Returned),
            Outcome::Failed(failure) => (failure.names().1, Counted::Returned),
        };
        self.cx.effects.trace(&hold.destination, step, hold.ids());
        match acknowledged {
            true => self.state.acknowledged_at_ms = self.cx.now_ms,
            false => self.state.leases.note(hold.lease, span.clone()),
        }
        match outcome {
            Outcome::Acknowledged => self.remove(&span, hold.bytes(&span)),
            Outcome::Returned => {
                self.backlog().make_ready(span.clone());
                self.backlog().seen.insert(span.clone());
            }
            Outcome::ReturnedUnseen => self.backlog().make_ready(span.clone()),
            Outcome::Suspected => self.suspect(span.clone()),
            Outcome::Failed(failure) => self.fail(&hold, failure)?,
        }
        let backlog = &mut self.cx.queue(self.id).backlog;
        for (offset, key) in hold.keys() {
            if !acknowledged && backlog.live.contains(offset) {
                self.state.keys.wait(key, offset);
            }
            self.state.keys.release(key, backlog);
        }
        self.cx.effects.count(&hold.destination, counted, length(&span));
        Ok(())
    }

    /// Charges each message a failure. It then waits out its backoff, or is dead-lettered.
    fn fail(&mut self, hold: &Hold, failure: Failure) -> StoreResult {
        let settings = self.cx.policy.settings(&hold.destination);
        for (run, before) in self.backlog().runs_by_failures(hold.span()) {
            let (failures, mut staying) = (before.saturating_add(1), vec![run.clone()]);
            if failure == Failure::Rejected || (1..=failures).contains(&settings.max_deliveries) {
                staying = self.dead_letter(run, failures, failure.names().0)?;
            }
            // After a consumer's death the message has waited out the grace already.
            let due_ms = match settings.backoff_ms(failures) {
                ms @ 1.. if failure != Failure::Vanished => self.cx.wall_ms().saturating_add(ms),
                _ => 0,
            };
            for span in staying.iter().map(saved_span) {
                let failed = Failed { queue: self.id, span, failures, due_ms, suspect: false };
                self.cx.record(Change::Failed(failed));
            }
        }
        Ok(())
    }

    /// Logs that messages are to go out alone, and charges them nothing.
    fn suspect(&mut self, span: Span) {
        for (run, failures) in self.backlog().runs_by_failures(span) {
            let (queue, span) = (self.id, saved_span(&run));
            let failed = Failed { queue, span, failures, due_ms: 0, suspect: true };
            self.cx.record(Change::Failed(failed));
        }
    }

    /// Moves messages to their dead-letter destination. Returns those that stay: dead letters
    /// never dead-letter, and a full disk puts it off until the next failure.
    fn dead_letter(&mut self, mut span: Span, failures: u32, why: &str) -> StoreResult<Vec<Span>> {
        let mut staying = Vec::new();
        while !span.is_empty() {
            let (batch, part) = messages::read(self.cx, self.id, span.clone())?;
            span.start = part.end;
            for (run, is_letter) in runs_by(part, |at| batch.is_dead_letter(at)) {
                let (queue, part) = (Some(self.id), (&*batch, &run));
                if is_letter || dead_letters::send(self.cx, queue, part, failures, why).is_none() {
                    staying.push(run);
                    continue;
                }
                self.cx.effects.trace(&batch.destination, TraceStep::DeadLettered, batch.ids(&run));
                self.remove(&run, batch.bytes(&run));
            }
        }
        Ok(staying)
    }
}
