//! Listing, pausing and deleting queues.

use spanmq_api::{
    Error, Pattern, Reason,
    checks::stored_name,
    internal::v1::{QueueRole, SetPaused, to_relay::Answer},
    pages::Listed,
    v1::{DeleteQueueRequest, ListQueuesRequest, ListQueuesResponse},
};

use super::gauges::describe;
use crate::{
    access::Grants,
    context::Context,
    delivery::{Delivery, TRACED_BYTES},
    placement::check_serves,
    queues,
    request::RequestResult,
    retention::{listing, readers::Readers},
    state::Queue,
};

pub const MAX_ANSWER_BYTES: u64 = 1 << 20;
const LISTED_AT_ONCE: usize = 16_384;

pub fn list(
    cx: &Context,
    delivery: &Delivery,
    readers: &Readers,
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
    let retained = listing::list(cx, readers, |pattern| {
        request.page_token.is_empty()
            && request.own_durable.is_empty()
            && filter.as_ref().is_none_or(|it| it.overlaps(pattern))
            && grants.as_ref().is_none_or(|it| it.may_list(pattern, ""))
    });
    let mut listed = ListQueuesResponse { retained, ..Default::default() };
    for role in [QueueRole::Outbox, QueueRole::Queue, QueueRole::Durable] {
        // Partitions are not stored in the order of their queues' names, so all of them are taken.
        let is_partition = |queue: &&Queue| queue.pattern.partition().is_some();
        let partitions = cx.state.with_role(role).filter(is_partition).filter(is_listed);
        let mut page = Vec::from_iter(partitions.map(|queue| describe(cx, delivery, queue)));
        let mut all = cx.state.with_role(role).filter(|it| !is_partition(it)).filter(is_listed);
        let mut described = all.by_ref().map(|queue| describe(cx, delivery, queue));
        page.extend(described.by_ref().take(LISTED_AT_ONCE));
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

pub fn set_paused(cx: &mut Context, it: &SetPaused) -> RequestResult {
    let name = stored_name(&it.destination, &it.durable)?;
    if it.is_paused && name.partition().is_some() {
        // One that has had no message yet must not deliver its first.
        check_serves(cx, &name)?;
        name.whole().check_new()?;
        queues::find_or_create(cx, QueueRole::Queue, &name)?;
    }
    let id = queues::existing(cx, &it.destination, &it.durable)?;
    queues::set_paused(cx, id, it.is_paused);
    Ok(Answer::Affected(0))
}

pub fn delete(cx: &mut Context, delivery: &mut Delivery, it: &DeleteQueueRequest) -> RequestResult {
    let id = queues::existing(cx, &it.destination, &it.durable)?;
    if let consumers @ 1.. = delivery.attached(cx.queue(id)) {
        let message = format!("{} still has consumers ({consumers})", cx.queue(id).pattern.whole());
        return Err(Error::new(Reason::QueueInUse, message).into());
    }
    if cx.state.in_doubt.offsets(id).is_some() {
        let message = format!("{} has messages in a commit in doubt", cx.queue(id).pattern);
        return Err(Error::new(Reason::QueueInUse, message).into());
    }
    Ok(Answer::Affected(delivery.delete_with_messages(cx, id, &mut { TRACED_BYTES })?))
}
