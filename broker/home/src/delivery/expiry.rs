//! Messages that leave a queue without a consumer, because they have expired or to make room.

use spanmq_api::internal::v1::QueueRole;
use spanmq_store::StoreResult;

use super::queue::QueueDelivery;
use crate::{
    batch::{EXPIRED, IndexedBatch},
    context::{RECHECK_MS, Timer},
    dead_letters, messages,
    offsets::{Span, length, runs_by},
    planted::Planted,
    retained,
    state::{EXPIRY_BLOCK, MAX_RUN},
    trace_step::TraceStep,
    work::{CLOSE_LOOK, SLICE, VISIT},
};

/// A block is swept for expired messages at most this often. Dispatch checks each message itself.
const SWEEP_MS: u64 = 1_000;

impl QueueDelivery<'_> {
    /// Removes expired messages that no consumer holds. Persistent ones become dead letters, unless
    /// a rule says to drop them.
    pub(super) fn expire(&mut self, batch: &IndexedBatch, span: Span) {
        if self.cx.queue(self.id).retention.is_some() {
            // It was held for nobody, so this is no drop.
            retained::forget_last(self.cx, self.id, batch, &span);
            return self.remove(&span, batch.bytes(&span));
        }
        let drops = batch.record.transient
            || Planted::LostExpired.is_on()
            || self.cx.queue(self.id).role() == QueueRole::Schedule
            || self.cx.queue(self.id).is_of_sessions()
            || self.cx.policy.settings(&batch.destination).drops_expired;
        if drops {
            return self.discard(batch, span, TraceStep::ExpiredAndDropped);
        }
        if batch.info(span.start).is_expired_letter {
            return self.discard(batch, span, TraceStep::LetterDropped);
        }
        messages::trace_after_commit(self.cx, batch, &span, TraceStep::Expired);
        for (run, failures) in self.backlog().runs_by_failures(span) {
            let sent = dead_letters::send(self.cx, Some(self.id), (batch, &run), failures, EXPIRED);
            let step = sent.map_or(TraceStep::LetterDropped, |()| TraceStep::DeadLettered);
            self.discard(batch, run, step);
        }
    }

    /// Ends the delays that are over, and expires what is due. Stops at its share of work; what is
    /// left is then due at the next flush.
    pub fn wake_and_expire(&mut self) -> StoreResult {
        let (wall_ms, backlog) = (self.cx.wall_ms(), self.backlog());
        _ = (0..SLICE / CLOSE_LOOK).all(|_| backlog.wake_one(wall_ms));

        // Half of the slice is left for deliveries.
        while self.cx.work.left() > SLICE / 2
            && let Some(block) = self.backlog().expiries.pop_due(wall_ms)
        {
            let mut rest = block * EXPIRY_BLOCK..(block + 1) * EXPIRY_BLOCK;
            // A message that is held may come back, and must then be looked at.
            let held = self.state.holds.offsets().first(rest.clone());
            let mut next_ms = held.map_or(u64::MAX, |_| wall_ms);
            self.cx.work.add(VISIT);
            loop {
                if !self.fetch_unheld(rest.clone()) {
                    self.backlog().expiries.set(block, wall_ms);
                    return Ok(());
                }
                let Some((batch, run)) = self.read_unheld(rest.clone())? else { break };
                rest.start = run.end;
                self.cx.work.add(length(&run) * 2);
                let later = |offset| Some(batch.info(offset).expires_ms).filter(|ms| *ms > wall_ms);
                for (run, expires_ms) in runs_by(run, later) {
                    match expires_ms {
                        Some(expires_ms) => next_ms = next_ms.min(expires_ms),
                        None => self.expire(&batch, run),
                    }
                }
            }
            if next_ms < u64::MAX {
                self.backlog().expiries.set(block, next_ms.max(wall_ms + SWEEP_MS));
            }
        }
        Ok(())
    }

    /// Drops the oldest messages that no consumer holds, until the queue is within `max_bytes`.
    pub fn drop_oldest(&mut self, max_bytes: u64) -> StoreResult {
        let mut from = 0;
        while let excess @ 1.. = self.backlog().bytes.saturating_sub(max_bytes)
            && let Some((batch, run)) = self.read_unheld(from..u64::MAX)?
        {
            from = end_of_enough(&batch, &run, excess);
            self.discard(&batch, run.start..from, TraceStep::Dropped);
        }
        Ok(())
    }

    /// Drops the dead letters of expired messages from an offset on, until `excess` bytes are gone.
    /// If the slice ends first, upkeep soon runs again.
    pub(super) fn trim(&mut self, mut from: u64, excess: &mut u64) -> StoreResult {
        while *excess > 0
            && let Some(run) = self.backlog().expired_letters.first_run(from..u64::MAX, MAX_RUN)
        {
            if self.cx.work.left() == 0 || !self.fetch_unheld(run.clone()) {
                self.cx.wake_in(Timer::Upkeep, RECHECK_MS);
                break;
            }
            from = run.end;
            if let Some((batch, run)) = self.read_unheld(run)? {
                from = end_of_enough(&batch, &run, *excess);
                *excess = excess.saturating_sub(batch.bytes(&(run.start..from)));
                self.cx.work.add(from - run.start);
                self.discard(&batch, run.start..from, TraceStep::LetterDropped);
            }
        }
        Ok(())
    }
}

/// Where the first messages of `run` that take `bytes` end, or else where the run does.
fn end_of_enough(batch: &IndexedBatch, run: &Span, bytes: u64) -> u64 {
    let is_enough = |end: &u64| batch.bytes(&(run.start..*end)) >= bytes;
    (run.start + 1..run.end).find(is_enough).unwrap_or(run.end)
}
