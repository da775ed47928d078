//! Tells the relay of a consumer that reads several queues which of them are here.

use std::{collections::BTreeMap, ops::RangeInclusive};

use spanmq_api::{
    Destination, Kind, Pattern,
    checks::consumed_name,
    internal::v1::{Done, QueueRole, Survey, Surveyed, SurveyedQueue, to_relay::Answer},
    limits::MAX_WILDCARD_QUEUES,
};

use crate::{
    context::Context,
    leaf::Leaf,
    placement::{check_serves, origin_of},
    request::{RequestResult, Route},
    state::Queue,
};

const MAX_SURVEYS: usize = 10_000;

/// Temporary queues, and those that stand for client IDs, are their owners' alone.
fn is_matched(wildcard: &Pattern, queue: &Queue) -> bool {
    queue.role() == QueueRole::Queue
        && queue.is_served()
        && !queue.pattern.is_temporary()
        && wildcard.covers(&queue.pattern)
}

fn describe(cx: &Context, ids: impl IntoIterator<Item = u32>) -> Answer {
    let describe = |id| {
        let Queue { created, backlog, .. } = &*cx.state.queues[&id];
        let (destination, has_messages) = (created.pattern.clone(), backlog.ready() > 0);
        let (origins, is_tentative) = (vec![origin_of(cx, id)], created.is_tentative);
        (id, SurveyedQueue { destination, origins, has_messages, is_tentative })
    };
    let mut queues: BTreeMap<_, _> = ids.into_iter().map(describe).collect();
    for alias in cx.state.aliases.values() {
        queues.entry(alias.queue).and_modify(|it| it.origins.push(alias.origin));
    }
    Answer::Surveyed(Surveyed { queues: queues.into_values().collect() })
}

pub fn answer(cx: &mut Context, route: Route, survey: &Survey) -> RequestResult {
    let pattern = consumed_name(&survey.destination, &survey.durable)?;
    if pattern.kind() == Kind::Topic {
        check_serves(cx, &pattern)?;
        return Ok(describe(cx, cx.state.find(QueueRole::Durable, &pattern, &survey.durable)));
    }
    if cx.surveys.len() >= MAX_SURVEYS && !cx.surveys.contains_key(&route) {
        let why = format!("has its limit of {MAX_SURVEYS} consumers of wildcards and partitions");
        return Err(cx.limit_reached(&why).into());
    }
    if let Some(queue) = pattern.literal() {
        let find = |(name, _): (Destination, u32)| {
            cx.state.find(QueueRole::Queue, &Pattern::from(name), "")
        };
        let mut own = Vec::from_iter(cx.policy.parts_of(queue).into_iter().filter_map(find));
        own.retain(|id| cx.state.is_served(*id));
        cx.surveys.insert(route, pattern);
        return Ok(describe(cx, own));
    }
    let matched = cx.state.with_role(QueueRole::Queue).filter(|it| is_matched(&pattern, it));
    // One more than the relay takes, so that it knows to refuse.
    let answer = describe(cx, matched.map(Queue::id).take(MAX_WILDCARD_QUEUES + 1));
    cx.surveys.insert(route, pattern);
    Ok(answer)
}

/// Tells the consumers that match it of a queue that has begun to be served.
pub fn announce(cx: &mut Context, id: u32) {
    let matching = cx.surveys.iter().filter(|(_, it)| is_matched(it, &cx.state.queues[&id]));
    for route in matching.map(|(route, _)| *route).collect::<Vec<_>>() {
        cx.answer(route, describe(cx, [id]));
    }
}

/// Ends those of leaves that have lost their grants. Their relays ask again, and hear why.
pub fn revoke_at_leaves(cx: &mut Context) {
    let is_revoked = |route: &Route, pattern: &mut Pattern| {
        Leaf::other(&cx.policy, route.peer).is_some_and(|leaf| !leaf.may_consume(pattern, ""))
    };
    for (route, _) in Vec::from_iter(cx.surveys.extract_if(.., is_revoked)) {
        cx.answer(route, Answer::Moving(Done {}));
    }
}

pub fn end(cx: &mut Context, routes: RangeInclusive<Route>) {
    cx.surveys.extract_if(routes, |_, _| true).for_each(drop);
}
