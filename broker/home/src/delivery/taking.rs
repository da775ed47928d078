//! An administrator takes messages from their consumers: out of the queue, or back into it.

use spanmq_store::StoreResult;

use super::{consumers::Stuck, queue::QueueDelivery, settle::Outcome};
use crate::{
    batch::IndexedBatch,
    offsets::{Span, length},
    trace_step::TraceStep,
};

/// How long other consumers get the share of one that has had its messages released.
const RELEASED_MS: u64 = 10_000;

impl QueueDelivery<'_> {
    /// Removes messages whoever holds them, traces why, and returns how many they were. All must be
    /// in the queue, and none prepared.
    pub fn take_out(&mut self, of: &IndexedBatch, span: Span, why: TraceStep) -> StoreResult<u64> {
        let holds = self.revoke(span.clone());
        self.conclude_all(holds, Outcome::Removed(why))?;
        for run in self.backlog().live_runs(span.clone()) {
            self.discard(of, run, why);
        }
        Ok(length(&span))
    }

    /// Takes back what is held within a span, and returns how many that was. Their consumers may be
    /// hung, so others come first until those are heard from.
    pub fn release(&mut self, span: Span) -> StoreResult<u64> {
        self.void_earlier_tokens(span.clone());
        let (holds, passed_over_until_ms) = (self.revoke(span), self.cx.now_ms + RELEASED_MS);
        let released = holds.iter().map(|hold| length(&hold.span())).sum();
        for hold in &holds {
            let Some(consumer) = self.consumers.by_id.get_mut(&hold.consumer) else { continue };
            let offset = consumer.stuck.map_or(hold.start, |it| it.offset);
            consumer.stuck = Some(Stuck { offset, passed_over_until_ms });
            if consumer.held.is_empty() {
                self.unstick_keys(hold.consumer);
            }
        }
        self.conclude_all(holds, Outcome::TakenBack).map(|()| released)
    }

    /// Makes the tokens stale that are from before a restart, and that nobody has declared since.
    pub fn void_earlier_tokens(&mut self, span: Span) {
        self.state.unclaimed.remove(span);
        self.set_dirty();
    }
}
