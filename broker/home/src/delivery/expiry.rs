//! Messages that leave a queue without a consumer: expired, dropped for room, or due on a topic.

use spanmq_api::internal::v1::QueueRole;
use spanmq_store::StoreError;

use super::dead_letters::EXPIRED;
use crate::{
    Home, RECHECK_MS, Timer, WORK_PER_FLUSH,
    offsets::{Span, length},
    parcel::{Parcel, runs_by},
    planted::Planted,
    state::{EXPIRY_BLOCK, MAX_RUN},
    trace_step::TraceStep,
};

/// A block is swept at most this often. Dispatch checks each message itself.
const SWEEP_MS: u64 = 1_000;
/// The dead letters of expired messages may take this part of the disk.
const DISK_PARTS: u64 = 10;

impl Home {
    /// For messages that no consumer holds. Persistent ones become dead letters, unless a rule says
    /// to drop them.
    pub(crate) fn expire(&mut self, id: u32, parcel: &Parcel, span: Span) {
        let drops = parcel.record.transient
            || Planted::LostExpired.is_on()
            || self.queue(id).role() == QueueRole::Schedule
            || self.policy.settings(&parcel.destination).drops_expired;
        if drops {
            return self.discard(id, parcel, span, Some(TraceStep::ExpiredAndDropped));
        }
        if parcel.facts(span.start).is_expired_letter {
            return self.discard(id, parcel, span, Some(TraceStep::LetterDropped));
        }
        self.trace_in_turn(parcel, &span, TraceStep::Expired);
        let backlog = &self.queue(id).backlog;
        for (run, failures) in runs_by(span, |at| backlog.failures(at)).collect::<Vec<_>>() {
            let letters = self.letters(id, parcel, &run, failures, EXPIRED);
            letters.iter().for_each(|letters| self.post(letters));
            let step =
                if letters.is_some() { TraceStep::DeadLettered } else { TraceStep::LetterDropped };
            self.discard(id, parcel, run, Some(step));
        }
    }

    /// Keeps the dead letters of expired messages within their part of the disk, so that they do
    /// not fill what the time to live was to protect. The queue with most gives up its oldest.
    pub(crate) fn trim_expired_letters(&mut self) -> Result<(), StoreError> {
        let shares =
            self.state.queues.iter().map(|(id, it)| (it.backlog.expired_letter_bytes, *id));
        let mut shares: Vec<_> = shares.filter(|(bytes, _)| *bytes > 0).collect();
        let total: u64 = shares.iter().map(|(bytes, _)| bytes).sum();
        let mut excess = total.saturating_sub(self.log.usage().total_bytes / DISK_PARTS);
        shares.retain(|(_, id)| excess > 0 && self.is_served(*id));
        shares.sort_unstable();
        let mut work = 0;
        for (_, id) in shares.into_iter().rev() {
            // An outbox keeps what is on its way.
            let mut from = self.queue(id).desk.sending.sent_below();
            while excess > 0
                && let Some(run) =
                    self.queue(id).backlog.expired_letters.first_run(from..u64::MAX, MAX_RUN)
            {
                if work >= WORK_PER_FLUSH {
                    self.timers.advance(Timer::Upkeep, self.now_ms + RECHECK_MS);
                    return Ok(());
                }
                from = run.end;
                if let Some((parcel, run)) = self.read_unheld(id, run)? {
                    from = end_of_enough(&parcel, &run, excess);
                    excess = excess.saturating_sub(parcel.bytes(&(run.start..from)));
                    work += from - run.start;
                    self.discard(id, &parcel, run.start..from, Some(TraceStep::LetterDropped));
                }
            }
        }
        Ok(())
    }

    pub(crate) fn drop_oldest(&mut self, id: u32, max_bytes: u64) -> Result<(), StoreError> {
        let mut from = 0;
        while let excess @ 1.. = self.queue(id).backlog.bytes.saturating_sub(max_bytes)
            && let Some((parcel, run)) = self.read_unheld(id, from..u64::MAX)?
        {
            from = end_of_enough(&parcel, &run, excess);
            self.discard(id, &parcel, run.start..from, Some(TraceStep::Dropped));
        }
        Ok(())
    }

    /// Stops at its share of work. What is left is then due, and comes at the next flush.
    pub(crate) fn wake_and_expire(&mut self, id: u32) -> Result<(), StoreError> {
        let wall_ms = self.wall_ms();
        let backlog = &mut self.queue(id).backlog;
        _ = (0..WORK_PER_FLUSH).all(|_| backlog.wake_one(wall_ms));

        for _ in 0..WORK_PER_FLUSH / EXPIRY_BLOCK {
            let Some(block) = self.queue(id).backlog.expiries.pop_due(wall_ms) else { break };
            let mut rest = block * EXPIRY_BLOCK..(block + 1) * EXPIRY_BLOCK;
            // One that is held may come back, and must then be looked at.
            let held = self.queue(id).desk.holds.offsets().first(rest.clone());
            let mut next_ms = held.map_or(u64::MAX, |_| wall_ms);
            while let Some((parcel, run)) = self.read_unheld(id, rest.clone())? {
                rest.start = run.end;
                let later =
                    |offset| Some(parcel.facts(offset).expires_ms).filter(|ms| *ms > wall_ms);
                for (run, expires_ms) in runs_by(run, later) {
                    match expires_ms {
                        Some(expires_ms) => next_ms = next_ms.min(expires_ms),
                        None => self.expire(id, &parcel, run),
                    }
                }
            }
            if next_ms < u64::MAX {
                self.queue(id).backlog.expiries.set(block, next_ms.max(wall_ms + SWEEP_MS));
            }
        }
        Ok(())
    }

    /// Gives a topic's delayed messages to its live subscribers, at most once.
    pub(crate) fn fan_out_due(&mut self, id: u32) -> Result<(), StoreError> {
        let mut work = 0;
        while work < WORK_PER_FLUSH
            && let Some(due) = self.queue(id).backlog.candidates(None)
        {
            let (parcel, run) = self.read(id, due)?;
            if !self.effects.can_fan_out_more(&parcel.destination) {
                self.timers.advance(Timer::Queue(id), self.now_ms + RECHECK_MS);
                break;
            }
            work += length(&run);
            self.discard(id, &parcel, run.clone(), None);
            self.fan_out(&parcel, run, |_| true);
        }
        Ok(())
    }
}

/// Where the first messages of `run` that take `bytes` end, or else the run.
fn end_of_enough(parcel: &Parcel, run: &Span, bytes: u64) -> u64 {
    (run.start + 1..run.end)
        .find(|end| parcel.bytes(&(run.start..*end)) >= bytes)
        .unwrap_or(run.end)
}
