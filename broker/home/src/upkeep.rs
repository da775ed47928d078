//! Keeps the disk near the live data, a restart short, and memory free of what has expired.

use std::collections::BTreeMap;

use prost::Message;
use spanmq_api::internal::v1::{Messages, QueueRole, Started, record::Change};
use spanmq_store::{Room, StoreError};

use super::{
    Home, Timer,
    offsets::{Offsets, length},
    state::{Queue, ResendRecord},
};

/// How long resend records and commits' outcomes are kept: twice the longest that anyone resends.
pub const RESEND_MS: u64 = 2 * spanmq_api::limits::MAX_RESEND_MS;
/// How long the record of an outbox is kept if it never says that it is done, as when its broker is
/// gone. An outbox resends however long it has been away.
const OUTBOX_RESEND_MS: u64 = 30 * 24 * 3_600_000;
/// When there are too many commits to keep that long, they are kept this long.
const SHORT_RESEND_MS: u64 = 300_000;
/// An empty queue with no consumer goes after this. It comes back with its next use.
const IDLE_MS: u64 = 3_600_000;
pub const TIDY_MS: u64 = 1_000;
const FORGET_MS: u64 = 60_000;
/// Each start begins a segment, so there can be many that are too small to add up to much.
const MAX_DEAD_SEGMENTS: usize = 8;
/// Less than this is not worth a checkpoint, even on a full disk.
const MIN_GARBAGE_BYTES: u64 = 2 << 10;

#[derive(Default)]
pub struct Upkeep {
    /// The live bytes of each segment at the last look, and the log's length then.
    live_bytes: BTreeMap<u64, u64>,
    appended: u64,
    /// No compaction follows another until this many records have committed.
    compacted: u64,
    forgotten_at_ms: u64,
}

impl Home {
    pub(super) fn plan_upkeep(&mut self) {
        let usage = self.log.usage();
        // In proportion to its size, so that a checkpoint costs each message the same.
        let replay_limit = (2 * usage.segment_bytes).max(4 * usage.checkpoint_bytes);
        if usage.replay_bytes > replay_limit && self.log.room(0) != Room::Full {
            self.checkpoint();
        }
        let changed = self.log.appended() != self.upkeep.appended;
        self.timers.advance(Timer::Upkeep, self.now_ms + if changed { TIDY_MS } else { FORGET_MS });
    }

    pub fn checkpoint(&mut self) {
        let mut kept = self.snapshots.segments();
        kept.extend(self.state.streams.live_bytes().into_keys());
        self.log.checkpoint(self.state.save().encode_to_vec(), &kept);
    }

    pub(super) fn tidy(&mut self) -> Result<(), StoreError> {
        if self.now_ms >= self.upkeep.forgotten_at_ms + FORGET_MS {
            self.upkeep.forgotten_at_ms = self.now_ms;
            self.forget_expired();
        }
        self.trim_expired_letters()?;
        let live = self.state.streams.live_bytes();
        if live == self.upkeep.live_bytes {
            self.upkeep.appended = self.log.appended();
        }
        self.compact(&live)?;
        self.upkeep.live_bytes = live;
        Ok(())
    }

    fn forget_expired(&mut self) {
        let (uptime_ms, now_ms) = (self.state.uptime_ms, self.now_ms);
        self.remember_waiting();
        let kept_ms = |it: &ResendRecord| if it.lasting { OUTBOX_RESEND_MS } else { RESEND_MS };
        self.state.series.forget(|it| uptime_ms >= it.uptime_ms.saturating_add(kept_ms(it)));
        self.state.idempotency_keys.forget(uptime_ms);
        let early_ms =
            if self.state.commits.is_crowded() { RESEND_MS - SHORT_RESEND_MS } else { 0 };
        self.state.commits.forget(uptime_ms + early_ms);
        self.forget_old_aliases();
        self.snapshots.forget_idle(now_ms);

        let idle = |queue: &Queue| {
            queue.role() != QueueRole::Durable
                && queue.is_named()
                && queue.desk.bound_for.is_none()
                && queue.backlog.live.is_empty()
                && queue.desk.attached == 0
                && now_ms >= queue.desk.used_at_ms + IDLE_MS
        };
        let idle = self.state.queues.iter().filter(|(_, queue)| idle(queue)).map(|(id, _)| *id);
        for queue in idle.collect::<Vec<_>>() {
            if self.queue(queue).role() != QueueRole::Outbox || self.sign_off(queue) {
                self.record(Change::Deleted(queue));
            }
        }
    }

    /// Copies what lives in mostly dead segments forward, and lets the dead ones go.
    fn compact(&mut self, live: &BTreeMap<u64, u64>) -> Result<(), StoreError> {
        let (usage, room) = (self.log.usage(), self.log.room(0));
        let newest = usage.segments.keys().next_back();
        let (mut garbage, mut dead, mut sparse) = (0, 0, Vec::new());
        let mut budget =
            usage.segment_bytes.min(usage.free_bytes.saturating_sub(usage.checkpoint_bytes)) / 2;
        let pinned = self.snapshots.segments();
        for (segment, &bytes) in usage.segments.iter().filter(|it| !pinned.contains(it.0)) {
            let alive = live.get(segment).copied().unwrap_or(0);
            // One that consumers are working through will soon go without a copy.
            let cold = self
                .upkeep
                .live_bytes
                .get(segment)
                .is_some_and(|before| alive >= before - before / 8);
            if alive == 0 {
                dead += 1;
            } else if 2 * alive >= bytes {
                continue;
            } else if Some(segment) == newest {
                // A checkpoint closes it, and the next look can then copy from it.
            } else if cold && alive <= budget {
                budget -= alive;
                sparse.push(*segment);
            } else {
                continue;
            }
            garbage += bytes - alive;
        }
        let worthwhile = match room {
            Room::Full => MIN_GARBAGE_BYTES,
            Room::Enough => usage.segment_bytes,
            Room::Busy => return Ok(()),
        };
        let due = garbage > worthwhile + 2 * usage.checkpoint_bytes || dead > MAX_DEAD_SEGMENTS;
        if due && self.log.committed() >= self.upkeep.compacted {
            self.copy_forward(&sparse)?;
            self.checkpoint();
            // Logged so that there is something to wait for, and so that the next look comes soon.
            self.record(Change::Started(Started { boot: self.state.boot, first_offset: 0 }));
            self.upkeep.compacted = self.log.appended();
        }
        Ok(())
    }

    fn copy_forward(&mut self, segments: &[u64]) -> Result<(), StoreError> {
        for ((stream, first), span) in self.state.streams.chunks_in(segments) {
            let mut live = Offsets::default();
            for queue in self.state.readers(stream).map(|id| &self.state.queues[&id]) {
                queue.backlog.live.runs(span.clone()).for_each(|run| live.insert(run));
            }
            let (mut copies, mut from) = (Vec::new(), span.start);
            while let Some(run) = live.first_run(from..span.end, u64::MAX) {
                let parcel = self.state.streams.parcel(&self.log, stream, run.start)?;
                let run = run.start..run.end.min(parcel.span().end);
                let copy = Change::Copied(Messages { stream, ..parcel.part(&run) });
                copies.push((self.record(copy), length(&run)));
                from = run.end;
            }
            self.state.streams.relocate((stream, first), &copies);
        }
        Ok(())
    }
}
