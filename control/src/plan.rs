//! Look-ups in a plan.

use spanmq_api::internal::v1::{Link, Plan, PlannedBroker};

pub fn broker_name(plan: &Plan, id: u32) -> Option<&str> {
    plan.brokers.iter().find(|broker| broker.id == id).map(|broker| broker.name.as_str())
}

/// `links` as the names of the brokers that dial and are dialled.
pub fn named_links<'a>(
    plan: &'a Plan,
    links: &'a [Link],
) -> impl Iterator<Item = (&'a str, &'a str)> {
    links.iter().filter_map(|link| broker_name(plan, link.from).zip(broker_name(plan, link.to)))
}

/// How many processes the plan has for `broker`, counting those that are leaving.
pub fn replica_count(broker: &PlannedBroker) -> u32 {
    broker.replicas.len().max(1) as u32
}

/// Every replica of every broker, with its number.
pub fn all_replicas(plan: &Plan) -> impl Iterator<Item = (&PlannedBroker, u32)> {
    plan.brokers.iter().flat_map(|it| (0..replica_count(it)).map(move |number| (it, number)))
}

pub fn has_replica(plan: &Plan, broker: &str, number: u32) -> bool {
    plan.brokers.iter().any(|it| it.name == broker && number < replica_count(it))
}

/// How many of `count` replicas must work.
pub fn quorum(count: u32) -> u32 {
    count / 2 + 1
}

/// Whether `broker` is a home or stores and forwards, or has ever done either.
pub fn may_hold_messages(plan: &Plan, broker: &PlannedBroker) -> bool {
    let mut handovers = plan.moving.iter().flat_map(|change| &change.handovers);
    broker.has_stored
        || broker.store_and_forward.is_some()
        || plan.default_home == broker.id
        || plan.rules.iter().any(|rule| rule.all_homes().any(|home| home == broker.id))
        || handovers.any(|it| it.source == broker.id || it.target == broker.id)
}

/// Whether a broker has a part in a move that can no longer be called off.
pub fn is_switching(plan: &Plan, broker: u32) -> bool {
    let decided = plan.moving.iter().filter(|it| it.generation == plan.homes_generation);
    decided.flat_map(|it| &it.handovers).any(|it| it.source == broker || it.target == broker)
}
