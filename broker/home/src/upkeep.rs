//! Keeps the disk near the live data, a restart short, and memory free of what has expired.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::internal::v1::{Messages, QueueRole, Started, record::Change};
use spanmq_store::{Room, StoreResult};

use crate::{
    archiving::runs,
    context::{Context, RECHECK_MS, Timer},
    delivery::{Delivery, TRACED_BYTES},
    offsets::{Offsets, length},
    outbox::Outboxes,
    prefetch::Prefetch,
    state::{ChunkId, PAGE_ENTRIES, Queue, RESEND_MS, ResendRecord, State},
};

/// How long the record of an outbox is kept if it never says that it is done, as when its broker is
/// gone. An outbox resends however long it has been away.
const OUTBOX_RESEND_MS: u64 = 30 * 24 * 3_600_000;
/// How many queues one run deletes for want of use.
const DELETED_AT_ONCE: usize = 1_024;
/// An empty queue with no consumer goes after this. It comes back with its next use.
const IDLE_MS: u64 = 3_600_000;
/// How often upkeep runs while the log is changing, and otherwise.
pub const UPKEEP_MS: u64 = 1_000;
pub const FORGET_MS: u64 = 60_000;
/// Dead segments are removed at this number even if they are small, as each start begins one.
const MAX_DEAD_SEGMENTS: usize = 8;
/// Less than this is not worth a checkpoint, even on a full disk.
const MIN_GARBAGE_BYTES: u64 = 2 << 10;
/// About how much a compaction copies between two commits.
const SLICE_BYTES: u64 = 512 << 10;
/// The work of encoding a page of a checkpoint.
const PAGE_WORK: u64 = 4 * PAGE_ENTRIES as u64;

/// Something that keeps a segment on the disk.
#[derive(Clone, Copy)]
enum Live {
    Chunk(ChunkId),
    /// Of the archive, by its number.
    Run(u64),
}

/// Decides when to write a checkpoint and when to compact.
#[derive(Default)]
pub struct Upkeep {
    /// The live bytes of each segment at the last look, and the log's length then.
    live_bytes: BTreeMap<u64, u64>,
    appended: u64,
    /// The log's length at the last look, whatever that found.
    reviewed: u64,
    /// Set during a compaction: what it has yet to copy, from the last.
    to_copy: Option<Vec<Live>>,
    /// Compaction does no more until this many records have committed.
    compacted: u64,
    /// When it last looked for what has expired.
    pub forgotten_at_ms: u64,
    /// The log has been asked for the messages of the unused queues that are to go.
    pub has_fetched: bool,
}

impl Upkeep {
    /// Does a slice of a compaction and of a checkpoint, and sets the timer for the next run.
    pub fn advance(&mut self, cx: &mut Context) -> StoreResult {
        self.compact(cx)?;
        let usage = cx.log.usage();
        // In proportion to a checkpoint's size, so that checkpoints cost each message the same.
        let replay_limit = (2 * usage.segment_bytes).max(4 * usage.checkpoint_bytes);
        let has_copied = self.to_copy.as_ref().is_some_and(Vec::is_empty);
        if has_copied || usage.replay_bytes > replay_limit && cx.log.room(0) != Room::Full {
            cx.state.begin_draft();
        }
        if cx.state.has_draft() && draft_slice(cx) {
            checkpoint(cx);
            if has_copied {
                // Logged so that there is something to wait for, and the next look comes soon.
                cx.record(Change::Started(Started { boot: cx.state.boot, first_offset: 0 }));
                (self.to_copy, self.compacted) = (None, cx.log.appended());
            }
        }
        let changed = cx.log.appended() != self.appended || cx.log.at_hand_bytes() > 0;
        cx.wake_in(Timer::Upkeep, if changed { UPKEEP_MS } else { FORGET_MS });
        Ok(())
    }

    /// Begins a compaction if that would free enough. It picks segments that are over half dead.
    /// Once more of the disk is dead than free, an eighth will do. Says whether the log has been
    /// idle since the last look.
    pub fn review(&mut self, cx: &Context) -> bool {
        let is_idle = std::mem::replace(&mut self.reviewed, cx.log.appended()) == cx.log.appended();
        self.plan_compaction(cx);
        is_idle && self.to_copy.is_none() && cx.work.waiting_for_disk.is_empty()
    }

    fn plan_compaction(&mut self, cx: &Context) {
        let before = std::mem::replace(&mut self.live_bytes, cx.state.live_bytes());
        if self.live_bytes == before {
            self.appended = cx.log.appended();
        }
        let is_behind = cx.log.committed() < self.compacted || cx.log.room(0) == Room::Busy;
        if is_behind || self.to_copy.is_some() {
            return;
        }
        let (usage, room_bytes, pinned) =
            (cx.log.usage(), cx.log.room_bytes(), cx.snapshots.segments());
        let live_in = |segment| self.live_bytes.get(segment).copied().unwrap_or(0);
        let loose = usage.segments.iter().filter(|(segment, _)| !pinned.contains(segment));
        let mut segments: Vec<_> = loose
            .map(|(it, bytes)| (*it, live_in(it), bytes.saturating_sub(live_in(it))))
            .collect();
        segments.sort_by_key(|(_, live, _)| *live);
        let is_pressed = segments.iter().map(|(_, _, dead)| dead).sum::<u64>() > room_bytes;
        // The copies must fit in the reserve, since producers may take all the rest meanwhile.
        let free_bytes = usage.space.free_bytes.saturating_sub(usage.checkpoint_bytes);
        let (mut budget, live_per_dead) = match is_pressed {
            true => (usage.space.reserve_bytes().min(free_bytes) / 4 * 3, 7),
            false => (usage.segment_bytes.min(free_bytes) / 2, 1),
        };
        let newest = usage.segments.keys().next_back();
        let (mut garbage, mut empty, mut sparse) = (0, 0, BTreeSet::new());
        for (segment, live, dead) in segments {
            // A segment that consumers are working through will soon go without a copy.
            let cold = before.get(&segment).is_some_and(|before| live >= before - before / 8);
            if live == 0 {
                empty += 1;
            } else if live >= live_per_dead * dead {
                continue;
            } else if Some(&segment) == newest {
                // A checkpoint closes it, and the next look can then copy from it.
            } else if cold && live <= budget {
                budget -= live;
                sparse.insert(segment);
            } else {
                continue;
            }
            garbage += dead;
        }
        let worthwhile = match cx.log.room(0) {
            Room::Full => MIN_GARBAGE_BYTES,
            _ => (room_bytes / 2).min(usage.segment_bytes).max(MIN_GARBAGE_BYTES),
        };
        if garbage > worthwhile + 2 * usage.checkpoint_bytes || empty > MAX_DEAD_SEGMENTS {
            let chunks = (!sparse.is_empty()).then(|| cx.state.streams.chunks_in(&sparse));
            let runs = cx.state.archive.values().filter(|run| sparse.contains(&run.segment));
            let chunks = chunks.into_iter().flatten().rev().map(Live::Chunk);
            self.to_copy = Some(chunks.chain(runs.map(|run| Live::Run(run.number))).collect());
        }
    }

    /// Copies a slice, once the last has committed. A checkpoint then lets the old segments go.
    fn compact(&mut self, cx: &mut Context) -> StoreResult {
        let Some(chunks) = self.to_copy.as_mut().filter(|_| cx.log.committed() >= self.compacted)
        else {
            return Ok(());
        };
        let mut copied = 0;
        while copied < SLICE_BYTES
            && let Some(&live) = chunks.last()
            && let Some(bytes) = match live {
                Live::Chunk(id) if !cx.state.streams.fetch(&mut cx.log, id.0, id.1) => None,
                Live::Chunk(id) => Some(copy_forward(cx, id)?),
                Live::Run(number) => runs::copy_forward(cx, number)?,
            }
        {
            copied += bytes;
            chunks.pop();
        }
        if copied > 0 {
            self.compacted = cx.log.appended();
        }
        Ok(())
    }
}

/// Encodes some pages of the checkpoint that has begun. True once it is time to finish.
fn draft_slice(cx: &mut Context) -> bool {
    cx.work.begin_slice();
    while cx.work.left() > 0 {
        if !cx.state.draft_page() {
            return true;
        }
        cx.work.add(PAGE_WORK);
    }
    false
}

/// Finishes a checkpoint, whether or not one has begun, and gives it to the log.
pub fn checkpoint(cx: &mut Context) {
    let mut kept = cx.snapshots.segments();
    kept.extend(cx.state.live_bytes().into_keys());
    let (saved, pages) = cx.state.finish_draft();
    cx.work.add(pages * PAGE_WORK);
    cx.log.checkpoint(saved, &kept);
}

/// Logs copies of a chunk's live messages, points the index at them, and gives their size.
fn copy_forward(cx: &mut Context, chunk: ChunkId) -> StoreResult<u64> {
    let (stream, Some(span)) = (chunk.0, cx.state.streams.span_of(chunk)) else { return Ok(0) };
    let readers = cx.state.readers(stream).map(|id| &cx.state.queues[&id]);
    let live: Offsets = readers.flat_map(|it| it.backlog.live.runs(span.clone())).collect();
    let (mut copies, mut from) = (Vec::new(), span.start);
    while let Some(run) = live.first_run(from..span.end, u64::MAX) {
        let (batch, run) = cx.state.streams.read(&cx.log, stream, run)?;
        let copy = Change::Copied(Messages { stream, ..batch.part(&run) });
        copies.push((cx.record(copy), length(&run)));
        from = run.end;
    }
    cx.state.streams.relocate(chunk, &copies);
    Ok(copies.iter().map(|(place, _)| place.bytes).sum())
}

/// Forgets the resend records, idempotency keys, commits and snapshots whose time is up.
pub fn forget_expired(cx: &mut Context) {
    let State { uptime_ms, series, idempotency_keys, commits, .. } = &mut cx.state;
    let kept_ms = |it: &ResendRecord| if it.lasting { OUTBOX_RESEND_MS } else { RESEND_MS };
    series.forget(|it| *uptime_ms >= it.uptime_ms.saturating_add(kept_ms(it)));
    idempotency_keys.forget(*uptime_ms);
    commits.forget(*uptime_ms);
    cx.archive.forget_expired(&mut cx.state);
    cx.snapshots.forget_idle(cx.now_ms);
}

/// False if there are more.
pub fn delete_idle_queues(
    cx: &mut Context,
    delivery: &mut Delivery,
    outboxes: &mut Outboxes,
) -> bool {
    let mut deleted = 0;
    let is_idle = |queue: &Queue| {
        !queue.has_content()
            && queue.retention.is_none()
            && queue.is_named()
            && queue.bound_for.is_none()
            && delivery.of(queue).attached == 0
            && cx.now_ms >= queue.used_at_ms + IDLE_MS
    };
    for id in cx.state.ids_where(is_idle) {
        if cx.queue(id).role() != QueueRole::Outbox || outboxes.sign_off(cx, id) {
            delivery.delete(cx, id);
            deleted += 1;
        }
        if deleted == DELETED_AT_ONCE {
            cx.wake_in(Timer::Upkeep, 10 * RECHECK_MS);
            return false;
        }
    }
    true
}

/// Deletes the queues and durable subscriptions that have had no consumer for as long as their rule
/// allows. The time runs from when this first sees one so. False while it waits for the disk.
pub fn delete_unused_queues(
    cx: &mut Context,
    delivery: &mut Delivery,
    has_fetched: &mut bool,
) -> StoreResult<bool> {
    let is_unused = |queue: &Queue| {
        let stays_here = queue.is_served() && queue.bound_for.is_none();
        let state = delivery.of(queue);
        let may_go = stays_here && queue.is_consumable() && !queue.created.is_paused;
        may_go && queue.session().is_none() && state.attached == 0 && state.inflight() == 0
    };
    let (now_ms, mut unused) = (cx.now_ms, cx.state.ids_where(is_unused));
    unused.retain(|id| {
        let since_ms = *cx.queue(*id).unused_since_ms.get_or_insert(now_ms);
        let limit_ms = cx.policy.delete_unused_after_ms(&cx.state.queues[id].pattern);
        limit_ms.is_some_and(|limit_ms| now_ms - since_ms >= limit_ms)
    });
    if !Prefetch::newest(&cx.state, &unused).is_ready(&mut cx.log, has_fetched) {
        cx.wake_in(Timer::Upkeep, RECHECK_MS);
        return Ok(false);
    }
    let mut traced_bytes = TRACED_BYTES;
    for id in unused {
        delivery.delete_with_messages(cx, id, &mut traced_bytes)?;
    }
    Ok(true)
}
