//! Keeps the disk near the live data, a restart short, and memory free of what has expired.

use std::collections::BTreeMap;

use prost::Message;
use spanmq_api::internal::v1::{Messages, QueueRole, Started, record::Change};
use spanmq_store::{Room, StoreResult};

use crate::{
    context::{Context, Timer},
    delivery::Delivery,
    offsets::{Offsets, length},
    outbox::Outboxes,
    state::{Queue, RESEND_MS, ResendRecord, State},
};

/// How long the record of an outbox is kept if it never says that it is done, as when its broker is
/// gone. An outbox resends however long it has been away.
const OUTBOX_RESEND_MS: u64 = 30 * 24 * 3_600_000;
/// When there are too many commits to keep that long, they are kept this long.
const SHORT_RESEND_MS: u64 = 300_000;
/// An empty queue with no consumer goes after this. It comes back with its next use.
const IDLE_MS: u64 = 3_600_000;
/// How often upkeep runs while the log is changing, and otherwise.
pub const UPKEEP_MS: u64 = 1_000;
pub const FORGET_MS: u64 = 60_000;
/// Dead segments are removed at this number even if they are small, as each start begins one.
const MAX_DEAD_SEGMENTS: usize = 8;
/// Less than this is not worth a checkpoint, even on a full disk.
const MIN_GARBAGE_BYTES: u64 = 2 << 10;

/// Decides when to write a checkpoint and when to compact.
#[derive(Default)]
pub struct Upkeep {
    /// The live bytes of each segment at the last look, and the log's length then.
    live_bytes: BTreeMap<u64, u64>,
    appended: u64,
    /// No compaction follows another until this many records have committed.
    compacted: u64,
    /// When it last looked for what has expired.
    pub forgotten_at_ms: u64,
}

impl Upkeep {
    /// Writes a checkpoint if one is due, and sets the timer for the next run.
    pub fn schedule(&self, cx: &mut Context) {
        let usage = cx.log.usage();
        // In proportion to a checkpoint's size, so that checkpoints cost each message the same.
        let replay_limit = (2 * usage.segment_bytes).max(4 * usage.checkpoint_bytes);
        if usage.replay_bytes > replay_limit && cx.log.room(0) != Room::Full {
            checkpoint(cx);
        }
        let changed = cx.log.appended() != self.appended;
        cx.wake_in(Timer::Upkeep, if changed { UPKEEP_MS } else { FORGET_MS });
    }

    /// Copies what lives in mostly dead segments forward, and lets the dead ones go.
    pub fn compact(&mut self, cx: &mut Context) -> StoreResult {
        let before = std::mem::replace(&mut self.live_bytes, cx.state.streams.live_bytes());
        if self.live_bytes == before {
            self.appended = cx.log.appended();
        }
        let (usage, room) = (cx.log.usage(), cx.log.room(0));
        let newest = usage.segments.keys().next_back();
        let (mut garbage, mut dead, mut sparse) = (0, 0, Vec::new());
        let free_bytes = usage.space.free_bytes.saturating_sub(usage.checkpoint_bytes);
        let mut budget = usage.segment_bytes.min(free_bytes) / 2;
        let pinned = cx.snapshots.segments();
        for (segment, &bytes) in usage.segments.iter().filter(|it| !pinned.contains(it.0)) {
            let alive = self.live_bytes.get(segment).copied().unwrap_or(0);
            // A segment that consumers are working through will soon go without a copy.
            let cold = before.get(segment).is_some_and(|before| alive >= before - before / 8);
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
        if due && cx.log.committed() >= self.compacted {
            copy_forward(cx, &sparse)?;
            checkpoint(cx);
            // Logged so that there is something to wait for, and so that the next look comes soon.
            cx.record(Change::Started(Started { boot: cx.state.boot, first_offset: 0 }));
            self.compacted = cx.log.appended();
        }
        Ok(())
    }
}

pub fn checkpoint(cx: &mut Context) {
    let mut kept = cx.snapshots.segments();
    kept.extend(cx.state.streams.live_bytes().into_keys());
    cx.log.checkpoint(cx.state.save().encode_to_vec(), &kept);
}

/// Logs copies of the live messages in these segments, and points the index at the copies.
fn copy_forward(cx: &mut Context, segments: &[u64]) -> StoreResult {
    for ((stream, first), span) in cx.state.streams.chunks_in(segments) {
        let readers = cx.state.readers(stream).map(|id| &cx.state.queues[&id]);
        let live: Offsets = readers.flat_map(|it| it.backlog.live.runs(span.clone())).collect();
        let (mut copies, mut from) = (Vec::new(), span.start);
        while let Some(run) = live.first_run(from..span.end, u64::MAX) {
            let (batch, run) = cx.state.streams.read(&cx.log, stream, run)?;
            let copy = Change::Copied(Messages { stream, ..batch.part(&run) });
            copies.push((cx.record(copy), length(&run)));
            from = run.end;
        }
        cx.state.streams.relocate((stream, first), &copies);
    }
    Ok(())
}

/// Forgets the resend records, idempotency keys, commits and snapshots whose time is up.
pub fn forget_expired(cx: &mut Context) {
    let State { uptime_ms, series, idempotency_keys, commits, .. } = &mut cx.state;
    let kept_ms = |it: &ResendRecord| if it.lasting { OUTBOX_RESEND_MS } else { RESEND_MS };
    series.forget(|it| *uptime_ms >= it.uptime_ms.saturating_add(kept_ms(it)));
    idempotency_keys.forget(*uptime_ms);
    commits.forget(*uptime_ms + if commits.is_crowded() { RESEND_MS - SHORT_RESEND_MS } else { 0 });
    cx.snapshots.forget_idle(cx.now_ms);
}

pub fn delete_idle_queues(cx: &mut Context, delivery: &mut Delivery, outboxes: &mut Outboxes) {
    let is_idle = |queue: &Queue| {
        queue.role() != QueueRole::Durable
            && queue.is_named()
            && queue.bound_for.is_none()
            && queue.backlog.live.is_empty()
            && delivery.of(queue).attached == 0
            && cx.now_ms >= queue.used_at_ms + IDLE_MS
    };
    for id in cx.state.ids_where(is_idle) {
        if cx.queue(id).role() != QueueRole::Outbox || outboxes.sign_off(cx, id) {
            delivery.delete(cx, id);
        }
    }
}
