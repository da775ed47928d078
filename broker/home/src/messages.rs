//! Messages in the log: appending them to queues, reading them back, marking and removing them.

use spanmq_api::{
    Destination,
    internal::v1::{Marked, Messages, Removed, record::Change},
};
use spanmq_store::StoreResult;

use crate::{
    batch::{BatchPart, IndexedBatch},
    context::Context,
    effects::Effect,
    offsets::{Span, saved_span},
    trace_step::TraceStep,
};

const PAGE_PATIENCE_MS: u64 = 500;

/// Logs messages once for each stream that these queues read. So the body of a topic message that
/// no queue takes, and that could never be read back, is not logged.
pub fn append(cx: &mut Context, queues: &[u32], messages: Messages) {
    let mut readers: Vec<_> = queues.iter().map(|id| (cx.queue(*id).stream(), *id)).collect();
    readers.sort_unstable();
    for readers in readers.chunk_by(|a, b| a.0 == b.0) {
        let (stream, first) = readers[0];
        let listed = readers.iter().filter(|_| readers.len() > 1 || first != stream);
        cx.record(Change::Messages(Messages {
            stream,
            first_offset: cx.state.streams.end(stream),
            queues: listed.map(|(_, id)| *id).collect(),
            ..messages.clone()
        }));
        let divided = || {
            let division = readers.iter().find_map(|(_, id)| cx.divisions.get(id))?;
            division.target_of(&Destination::from_bytes(&messages.destination).ok()?)
        };
        if let Some(target) = cx.state.queues[&first].bound_for.or_else(divided) {
            *cx.stored_for.entry(target).or_default() += messages.packed.len() as u64;
        }
    }
    cx.lingering.note_stored(cx.now_ms);
    for queue in queues {
        cx.queue(*queue).used_at_ms = cx.now_ms;
        cx.dirty.insert(*queue);
    }
}

/// Appends messages to one queue. They may have been delivered before, and are marked so.
pub fn append_as_seen(cx: &mut Context, id: u32, messages: Messages) {
    let stream = cx.queue(id).stream();
    let start = cx.state.streams.end(stream);
    append(cx, &[id], messages);
    let (end, backlog) = (cx.state.streams.end(stream), &mut cx.queue(id).backlog);
    backlog.live_runs(start..end).into_iter().for_each(|run| backlog.seen.insert(run));
    mark(cx, id, end, 0);
}

/// Whether a message can be read with no wait. If not, its queue is flushed when it can.
pub fn fetch(cx: &mut Context, queue: u32, offset: u64) -> bool {
    let stream = cx.queue(queue).stream();
    let is_at_hand = cx.state.streams.fetch(&mut cx.log, stream, offset);
    if !is_at_hand {
        cx.work.waiting_for_disk.insert(queue);
    }
    is_at_hand
}

/// The same for the messages of an answer that comes only once, so that it is as full as it can be.
/// If readers crowd each other out of memory for long, the first message will do.
pub fn fetch_page(cx: &mut Context, queue: u32, offset: u64, count: u64, since_ms: u64) -> bool {
    let stream = cx.queue(queue).stream();
    let is_in_time = count > 1 && cx.now_ms < since_ms + PAGE_PATIENCE_MS;
    if is_in_time && !cx.state.streams.fetch_many(&mut cx.log, stream, offset, count) {
        cx.work.waiting_for_disk.insert(queue);
        return false;
    }
    fetch(cx, queue, offset)
}

/// Reads the batch that `span` starts in, and returns it with the part of the span that it covers.
pub fn read(cx: &mut Context, queue: u32, span: Span) -> StoreResult<BatchPart> {
    let stream = cx.queue(queue).stream();
    cx.state.streams.read(&cx.log, stream, span)
}

pub fn remove(cx: &mut Context, queue: u32, span: &Span, bytes: u64) {
    cx.record(Change::Removed(Removed { queue, span: saved_span(span), bytes }));
}

/// Keeps the may-have-been-delivered mark ahead of `reached`. Nothing goes out beyond the
/// committed mark, which also keeps uncommitted messages in.
pub fn mark(cx: &mut Context, id: u32, reached: u64, ahead: u64) {
    let stream = cx.queue(id).stream();
    let end = cx.state.streams.end(stream);
    let queue = cx.queue(id);
    // The first mark of a boot is always logged, so that the boot has committed before its
    // number is in a lease.
    if queue.has_marked && queue.marked_below >= end.min(reached + ahead / 2) {
        return;
    }
    queue.has_marked = true;
    let below = queue.marked_below.max(end.min(reached + ahead));
    cx.record(Change::Marked(Marked { queue: id, below, ..Marked::default() }));
    cx.after_commit(Effect::Marked(id, below));
}

/// A queue's mark has committed, so the messages below it may go out.
pub fn mark_committed(cx: &mut Context, id: u32, below: u64) {
    if let Some(queue) = cx.state.queues.get_mut(&id) {
        queue.safe_below = below;
        cx.dirty.insert(id);
    }
}

/// Traces a step behind that of the messages' storing, which waits for the log.
pub fn trace_after_commit(cx: &mut Context, batch: &IndexedBatch, span: &Span, step: TraceStep) {
    for ids in batch.all_ids(span) {
        cx.after_commit(Effect::Traced(batch.destination.clone(), step, ids));
    }
}
