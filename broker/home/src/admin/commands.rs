//! Listing, browsing, purging and deleting queues.

use spanmq_api::{
    Error, Pattern, Reason,
    checks::parse_selector,
    internal::v1::{Browsed, QueueRole, to_relay::Answer},
    pages::Listed,
    v1::{
        BrowseQueueRequest, DeleteQueueRequest, DeliveryBatch, ListQueuesRequest,
        ListQueuesResponse, PurgeQueueRequest,
    },
};

use super::gauges::describe;
use crate::{
    access::Grants,
    batch::overhead_bytes,
    context::Context,
    delivery::{Delivery, TRACED_BYTES},
    messages, queues,
    request::RequestResult,
    state::{MAX_RUN, Queue},
    work::SLICE,
};

pub const MAX_ANSWER_BYTES: u64 = 1 << 20;
const LISTED_AT_ONCE: usize = 16_384;
const DEFAULT_BROWSED: u32 = 100;

pub fn list(
    cx: &Context,
    delivery: &Delivery,
    request: &ListQueuesRequest,
    account: &str,
) -> RequestResult {
    let grants = cx.grants_of(account)?;
    let filter = Some(&request.destination).filter(|text| !text.is_empty());
    let filter = filter.map(|text| text.parse::<Pattern>()).transpose()?;
    let from = request.page_token.split_once(' ').unwrap_or_default();
    let is_listed = |queue: &&Queue| {
        let is_shown = |it: &Grants| it.may_list(&queue.pattern, &queue.created.durable);
        (&*queue.created.pattern, &*queue.created.durable) >= from
            && filter.as_ref().is_none_or(|it| it.overlaps(&queue.pattern))
            && match request.own_durable.as_str() {
                "" => grants.as_ref().is_none_or(is_shown),
                own => queue.created.durable == own,
            }
            && (queue.role() != QueueRole::Outbox || !queue.backlog.live.is_empty())
    };
    let mut listed = ListQueuesResponse::default();
    for role in [QueueRole::Outbox, QueueRole::Queue, QueueRole::Durable] {
        let mut all = cx.state.with_role(role).filter(is_listed);
        let mut described = all.by_ref().map(|queue| describe(cx, delivery, queue));
        let page = described.by_ref().take(LISTED_AT_ONCE).collect();
        let next = described.next();
        let mut share = ListQueuesResponse {
            omitted: (next.iter().count() + all.count()) as u64,
            next_page_token: next.as_ref().map(Listed::position).unwrap_or_default(),
            ..Default::default()
        };
        *(if role == QueueRole::Outbox { &mut share.outboxes } else { &mut share.queues }) = page;
        listed.add_share(share, &request.page_token);
    }
    Ok(Answer::Listed(listed))
}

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
pub fn browse(cx: &mut Context, request: &BrowseQueueRequest) -> RequestResult {
    let id = queues::existing(cx, &request.destination, &request.durable)?;
    let selector = parse_selector(&request.selector)?;
    let mut left = page_size(request);
    let (mut batches, mut cursor, mut bytes, mut work) = (Vec::new(), request.cursor, 0, 0);
    while let Some(run) = cx.queue(id).backlog.live.first_run(cursor..u64::MAX, MAX_RUN) {
        if work > 0 && !messages::fetch(cx, id, run.start) {
            return Ok(Answer::Browsed(Browsed { batches, cursor: run.start }));
        }
        let (batch, run) = messages::read(cx, id, run)?;
        for offset in run {
            let info = batch.info(offset);
            let cost = u64::from(info.bytes) + overhead_bytes(batch.destination.as_str());
            if left == 0 || work == SLICE || bytes > 0 && bytes + cost > MAX_ANSWER_BYTES {
                return Ok(Answer::Browsed(Browsed { batches, cursor: offset }));
            }
            (cursor, work) = (offset + 1, work + 1);
            let (is_alive, backlog) = (cx.wall_ms() < info.expires_ms, &cx.queue(id).backlog);
            if is_alive && backlog.selects(selector.as_ref(), &batch, offset) {
                batches.push(DeliveryBatch {
                    redelivered: backlog.seen.contains(offset),
                    delivery_count: backlog.failures(offset),
                    ..batch.delivery(&(offset..cursor))
                });
                (left, bytes) = (left - 1, bytes + cost);
            }
        }
    }
    Ok(Answer::Browsed(Browsed { batches, cursor: 0 }))
}

pub fn purge(cx: &mut Context, delivery: &mut Delivery, it: &PurgeQueueRequest) -> RequestResult {
    let id = queues::existing(cx, &it.destination, &it.durable)?;
    Ok(Answer::Affected(delivery.queue(cx, id).purge()))
}

pub fn delete(cx: &mut Context, delivery: &mut Delivery, it: &DeleteQueueRequest) -> RequestResult {
    let id = queues::existing(cx, &it.destination, &it.durable)?;
    if let consumers @ 1.. = delivery.of(cx.queue(id)).attached {
        let message = format!("{} still has consumers ({consumers})", cx.queue(id).pattern);
        return Err(Error::new(Reason::QueueInUse, message).into());
    }
    if cx.state.in_doubt.offsets(id).is_some() {
        let message = format!("{} has messages in a commit in doubt", cx.queue(id).pattern);
        return Err(Error::new(Reason::QueueInUse, message).into());
    }
    Ok(Answer::Affected(delivery.delete_with_messages(cx, id, &mut { TRACED_BYTES })?))
}
