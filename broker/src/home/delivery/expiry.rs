//! Messages that leave a queue without a consumer: expired, dropped for room, or due on a topic.

use std::sync::Arc;

use spanmq_api::internal::v1::{Removed, record::Change};

use crate::{
    home::{
        Home, RECHECK_MS, Timer, WORK_PER_FLUSH,
        offsets::{Span, length},
        parcel::{Parcel, runs_by},
        state::{EXPIRY_BLOCK, MAX_RUN, saved_span},
    },
    store::{Log, StoreError},
    trace::Step,
};

/// A block is swept at most this often. Dispatch checks each message itself.
const SWEEP_MS: u64 = 1_000;

impl<L: Log> Home<L> {
    /// The record that `span` starts in, and as much of the span as lies in it.
    pub(in crate::home) fn read(
        &mut self,
        queue: u32,
        span: Span,
    ) -> Result<(Arc<Parcel>, Span), StoreError> {
        let stream = self.queue(queue).stream();
        let parcel = self.state.streams.parcel(&self.log, stream, span.start)?;
        let end = span.end.min(parcel.span().end);
        Ok((parcel, span.start..end))
    }

    /// The first messages within a span that no consumer holds.
    pub(in crate::home) fn read_unheld(
        &mut self,
        id: u32,
        mut within: Span,
    ) -> Result<Option<(Arc<Parcel>, Span)>, StoreError> {
        let queue = self.queue(id);
        while let Some(run) = queue.backlog.live.first_run(within.clone(), MAX_RUN) {
            match queue.desk.holds.offsets().first_run(run.clone(), MAX_RUN) {
                Some(held) if held.start == run.start => within.start = held.end,
                held => {
                    return self.read(id, run.start..held.map_or(run.end, |it| it.start)).map(Some);
                }
            }
        }
        Ok(None)
    }

    pub(in crate::home) fn remove(&mut self, queue: u32, span: &Span, bytes: u64) {
        self.record(Change::Removed(Removed { queue, span: saved_span(span), bytes }));
        self.queue(queue).desk.unclaimed.remove(span.clone());
    }

    /// Removes messages that no consumer holds, and traces them if this ends their way here.
    pub(in crate::home) fn discard(
        &mut self,
        id: u32,
        parcel: &Parcel,
        span: Span,
        why: Option<Step>,
    ) {
        if let Some(step) = why {
            self.effects.trace(&parcel.destination, step, parcel.ids(&span));
        }
        self.remove(id, &span, parcel.bytes(&span));
        let queue = self.queue(id);
        for offset in span.filter(|offset| parcel.facts(*offset).key != 0) {
            queue.desk.keys.forget(parcel.facts(offset).key, offset, &mut queue.backlog);
        }
        self.stirred.insert(id);
    }

    pub(in crate::home) fn drop_oldest(
        &mut self,
        id: u32,
        max_bytes: u64,
    ) -> Result<(), StoreError> {
        let mut from = 0;
        while let excess @ 1.. = self.queue(id).backlog.bytes.saturating_sub(max_bytes)
            && let Some((parcel, run)) = self.read_unheld(id, from..u64::MAX)?
        {
            let enough = run.clone().find(|last| parcel.bytes(&(run.start..last + 1)) >= excess);
            from = enough.map_or(run.end, |last| last + 1);
            self.discard(id, &parcel, run.start..from, Some(Step::Dropped));
        }
        Ok(())
    }

    /// Stops at its share of work. What is left is then due, and comes at the next flush.
    pub(in crate::home) fn wake_and_expire(&mut self, id: u32) -> Result<(), StoreError> {
        let now_ms = self.now_ms;
        let backlog = &mut self.queue(id).backlog;
        _ = (0..WORK_PER_FLUSH).all(|_| backlog.wake_one(now_ms));

        for _ in 0..WORK_PER_FLUSH / EXPIRY_BLOCK {
            let Some(block) = self.queue(id).backlog.expiries.pop_due(now_ms) else { break };
            let mut rest = block * EXPIRY_BLOCK..(block + 1) * EXPIRY_BLOCK;
            // One that is held may come back, and must then be looked at.
            let held = self.queue(id).desk.holds.offsets().first(rest.clone());
            let mut next_ms = held.map_or(u64::MAX, |_| now_ms);
            while let Some((parcel, run)) = self.read_unheld(id, rest.clone())? {
                rest.start = run.end;
                let later =
                    |offset| Some(parcel.facts(offset).expires_ms).filter(|ms| *ms > now_ms);
                for (run, expires_ms) in runs_by(run, later) {
                    match expires_ms {
                        Some(expires_ms) => next_ms = next_ms.min(expires_ms),
                        None => self.discard(id, &parcel, run, Some(Step::Expired)),
                    }
                }
            }
            if next_ms < u64::MAX {
                self.queue(id).backlog.expiries.set(block, next_ms.max(now_ms + SWEEP_MS));
            }
        }
        Ok(())
    }

    /// Gives a topic's delayed messages to its live subscribers, at most once.
    pub(in crate::home) fn fan_out_due(&mut self, id: u32) -> Result<(), StoreError> {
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
