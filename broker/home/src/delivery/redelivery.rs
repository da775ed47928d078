//! What a failed delivery leads to: a nack or a timeout becomes a delay, and at last a dead letter.

use spanmq_api::internal::v1::{Failed, record::Change};
use spanmq_store::StoreResult;

use super::{holds::Hold, queue::QueueDelivery};
use crate::{
    dead_letters, messages,
    offsets::{Span, runs_by, saved_span},
    trace_step::TraceStep,
};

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
    pub fn names(self) -> (&'static str, TraceStep) {
        match self {
            Self::Nacked => ("nacked", TraceStep::Nacked),
            Self::Rejected => ("rejected", TraceStep::Rejected),
            Self::TimedOut => ("ack-timeout", TraceStep::TimedOut),
            Self::Vanished => ("consumer-lost", TraceStep::Abandoned),
        }
    }
}

impl QueueDelivery<'_> {
    /// Charges each message a failure. It then waits out its backoff, or is dead-lettered. A
    /// paused queue charges only what is rejected, since its consumers are being stopped or mended.
    pub(super) fn fail(&mut self, hold: &Hold, failure: Failure) -> StoreResult {
        if self.cx.queue(self.id).created.is_paused && failure != Failure::Rejected {
            self.put_back(hold.span());
            return Ok(());
        }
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

    /// Whether one more failure would make a dead letter of a hold's first message.
    pub(super) fn is_last_try(&self, hold: &Hold) -> bool {
        let failures = self.cx.state.queues[&self.id].backlog.failures(hold.start);
        (1..=failures.saturating_add(1))
            .contains(&self.cx.policy.settings(&hold.destination).max_deliveries)
    }

    /// Logs that messages are to go out alone, and charges them nothing.
    pub(super) fn suspect(&mut self, span: Span) {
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
