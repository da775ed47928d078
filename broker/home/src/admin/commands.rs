//! Listing, browsing, purging and deleting queues.

use spanmq_api::{
    Error, Pattern, Reason,
    checks::parse_selector,
    internal::v1::{Browsed, QueueRole, to_relay::Answer},
    v1::{
        BrowseQueueRequest, DeleteQueueRequest, DeliveryBatch, ListQueuesRequest,
        ListQueuesResponse, PurgeQueueRequest,
    },
};

use super::gauges::describe;
use crate::{
    access::Grants,
    batch::overhead_bytes,
    context::{Context, WORK_PER_FLUSH},
    delivery::{Delivery, TRACED_BYTES},
    messages, queues,
    request::RequestResult,
    state::MAX_RUN,
};

pub const MAX_ANSWER_BYTES: u64 = 1 << 20;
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
    let (mut listed, mut bytes) = (ListQueuesResponse::default(), 0);
    for role in [QueueRole::Outbox, QueueRole::Queue, QueueRole::Durable] {
        for queue in cx.state.with_role(role) {
            let is_hidden = |it: &Grants| !it.may_list(&queue.pattern, &queue.created.durable);
            let list = match role {
                _ if filter.as_ref().is_some_and(|it| !it.overlaps(&queue.pattern)) => continue,
                _ if grants.as_ref().is_some_and(is_hidden) => continue,
                QueueRole::Outbox if queue.backlog.live.is_empty() => continue,
                QueueRole::Outbox => &mut listed.outboxes,
                _ => &mut listed.queues,
            };
            bytes += prost::Message::encoded_len(&queue.created) as u64 + 32;
            if bytes > MAX_ANSWER_BYTES {
                listed.omitted += 1;
                continue;
            }
            list.push(describe(cx, delivery, queue));
        }
    }
    Ok(Answer::Listed(listed))
}

pub fn browse(cx: &mut Context, request: &BrowseQueueRequest) -> RequestResult {
    let id = queues::existing(cx, &request.destination, &request.durable)?;
    let selector = parse_selector(&request.selector)?;
    let mut left = if request.max_messages == 0 { DEFAULT_BROWSED } else { request.max_messages };
    let (mut batches, mut cursor, mut bytes, mut work) = (Vec::new(), request.cursor, 0, 0);
    while let Some(run) = cx.queue(id).backlog.live.first_run(cursor..u64::MAX, MAX_RUN) {
        let (batch, run) = messages::read(cx, id, run)?;
        for offset in run {
            let info = batch.info(offset);
            let cost = u64::from(info.bytes) + overhead_bytes(batch.destination.as_str());
            if left == 0 || work == WORK_PER_FLUSH || bytes > 0 && bytes + cost > MAX_ANSWER_BYTES {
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
    Ok(Answer::Affected(delivery.delete_with_messages(cx, id, &mut { TRACED_BYTES })?))
}
