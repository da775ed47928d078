//! Shows a page of a queue's messages, and how each of them stands.

use prost::Message;
use spanmq_api::{
    checks::parse_selector,
    internal::v1::{Browsed, to_relay::Answer},
    timestamp,
    v1::{BrowseQueueRequest, DeliveryBatch, MessageState},
};

use super::commands::MAX_ANSWER_BYTES;
use crate::{
    batch::{MessageInfo, overhead_bytes},
    context::Context,
    delivery::Delivery,
    messages,
    offsets::Offsets,
    queues,
    request::RequestResult,
    state::{MAX_RUN, Queue},
    work::SLICE,
};

const DEFAULT_BROWSED: u32 = 100;

fn page_size(request: &BrowseQueueRequest) -> u32 {
    if request.max_messages == 0 { DEFAULT_BROWSED } else { request.max_messages }
}

/// Whether a page that was asked for at this time can begin with no wait for the disk.
pub fn can_browse(cx: &mut Context, request: &BrowseQueueRequest, since_ms: u64) -> bool {
    let Ok(id) = queues::existing(cx, &request.destination, &request.durable) else { return true };
    let first = cx.queue(id).backlog.live.first(request.cursor..u64::MAX);
    let count = if request.selector.is_empty() { page_size(request).into() } else { SLICE };
    first.is_none_or(|first| messages::fetch_page(cx, id, first, count, since_ms))
}

/// A page ends early where the next message is not at hand.
pub fn browse(
    cx: &mut Context,
    delivery: &Delivery,
    request: &BrowseQueueRequest,
    account: &str,
) -> RequestResult {
    let id = queues::existing(cx, &request.destination, &request.durable)?;
    let selector = parse_selector(&request.selector)?;
    // A consumer may browse too, but who else consumes is not for it to know.
    let grants = cx.grants_of(account)?;
    let names_holders =
        grants.is_none_or(|it| it.may_list(&cx.queue(id).pattern, &request.durable));
    let (mut page, mut offsets) = (Browsed::default(), Vec::new());
    let (mut cursor, mut bytes, mut work) = (request.cursor, 0, 0);
    page.cursor = 'page: loop {
        let Some(run) = cx.queue(id).backlog.live.first_run(cursor..u64::MAX, MAX_RUN) else {
            break 0;
        };
        if work > 0 && !messages::fetch(cx, id, run.start) {
            break run.start;
        }
        let (batch, run) = messages::read(cx, id, run)?;
        let queue = &cx.state.queues[&id];
        for offset in run {
            let (info, backlog) = (batch.info(offset), &queue.backlog);
            let cost = u64::from(info.bytes) + overhead_bytes(batch.destination.as_str());
            let is_full = offsets.len() == page_size(request) as usize;
            if is_full || work == SLICE || bytes > 0 && bytes + cost > MAX_ANSWER_BYTES {
                break 'page offset;
            }
            (cursor, work) = (offset + 1, work + 1);
            let is_alive = cx.wall_ms() < info.expires_ms
                || delivery.of(queue).holds.offsets().contains(offset);
            if is_alive && backlog.selects(selector.as_ref(), &batch, offset) {
                let mut state = state_of(cx, delivery, queue, (offset, info));
                state.holder =
                    state.holder.map(|it| if names_holders { it } else { Default::default() });
                bytes += cost + state.encoded_len() as u64;
                page.batches.push(DeliveryBatch {
                    redelivered: backlog.seen.contains(offset),
                    delivery_count: backlog.failures(offset),
                    ..batch.delivery(&(offset..cursor))
                });
                page.states.push(state);
                offsets.push(offset);
            }
        }
    };
    add_backoffs(cx.queue(id), &offsets, &mut page.states);
    Ok(Answer::Browsed(page))
}

fn state_of(
    cx: &Context,
    delivery: &Delivery,
    queue: &Queue,
    (offset, info): (u64, &MessageInfo),
) -> MessageState {
    let hold = delivery.of(queue).holds.overlapping(offset..offset + 1).next();
    let holder = |id| delivery.consumer(id).and_then(|it| it.holder.as_deref()).cloned();
    MessageState {
        due_at: queue.backlog.delayed().contains(offset).then(|| timestamp(info.due_ms)),
        expires_at: (info.expires_ms < u64::MAX).then(|| timestamp(info.expires_ms)),
        holder: hold.map(|hold| holder(hold.consumer).unwrap_or_default()),
        prepared: cx.state.in_doubt.offsets(queue.id()).is_some_and(|it| it.contains(offset)),
    }
}

/// A message that has failed is due when its backoff ends, which only the backlog knows.
fn add_backoffs(queue: &Queue, offsets: &[u64], states: &mut [MessageState]) {
    let backlog = &queue.backlog;
    let is_backing_off = |at: &&u64| backlog.delayed().contains(**at) && backlog.failures(**at) > 0;
    let wanted: Offsets = offsets.iter().filter(is_backing_off).map(|at| *at..at + 1).collect();
    let due_times = backlog.due_times(wanted);
    for (offset, state) in offsets.iter().zip(states) {
        state.due_at = due_times.get(offset).map(|ms| timestamp(*ms)).or(state.due_at);
    }
}
