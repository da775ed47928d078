//! Says what a plan still waits for, on its way to what the manifest asks.

use std::collections::BTreeSet;

use spanmq_api::{
    internal::v1::{Handover, Move, Plan, PlannedBroker},
    limits::MAX_BROKERS,
};

use super::{History, leaving, moves, recount};
use crate::{
    manifest::{Network, printable},
    observed::describe_queues,
    overview::held_after_removal,
    plan::{broker_name, may_hold_messages},
};

/// Why the manifest is not wholly in force.
#[derive(Clone, Debug, PartialEq)]
pub struct PendingChange {
    /// A CamelCase reason, for a status condition.
    pub reason: &'static str,
    pub message: String,
    /// The change goes no further until a person acts.
    pub is_blocked: bool,
}

impl PendingChange {
    fn working(reason: &'static str, message: String) -> Self {
        Self { reason, message, is_blocked: false }
    }

    fn blocked(reason: &'static str, message: String) -> Self {
        Self { reason, message, is_blocked: true }
    }
}

/// How many of the queues that keep their counts a message names.
const MAX_NAMED: usize = 4;

pub const MOVING_HOMES: &str = "MovingHomes";
pub const PARTITIONS_HELD: &str = "PartitionsHeld";

pub(super) fn too_many_brokers() -> PendingChange {
    let message = format!(
        "with those that are leaving, the network would have over {MAX_BROKERS} brokers: remove \
         some first, and add the others in a later edit"
    );
    PendingChange::blocked("EditHeld", message)
}

/// A broker's store cannot follow it to another site, so such an edit waits.
pub(super) fn change_of_site(network: &Network, latest: &Plan) -> Option<PendingChange> {
    let place = |site: &str| match site {
        "" => "the first cluster".into(),
        site => format!("site {site}"),
    };
    latest.brokers.iter().find_map(|PlannedBroker { name, site, .. }| {
        let wanted = network.broker(name)?.site();
        let message = || format!(
            "broker {name} runs in {}, and cannot move to {}: give the broker there another name, \
             and {name} hands its homes over and leaves",
            place(site),
            place(wanted)
        );
        (wanted != site).then(|| PendingChange::blocked("EditHeld", message()))
    })
}

/// What is blocked, if anything is, and else the first thing that is under way.
pub(super) fn find(plan: &Plan, history: &History) -> Option<PendingChange> {
    let moving = plan.moving.iter().flat_map(|change| {
        change.handovers.iter().map(|handover| of_handover(handover, change, plan, history))
    });
    let closing = plan.brokers.iter().filter(|broker| broker.leaving || broker.closing);
    let all = moving.chain(closing.map(|broker| of_closing(broker, plan, history)));
    all.min_by_key(|pending| !pending.is_blocked).or_else(|| of_recount(plan, history))
}

/// What a change of the counts of partitions waits for.
fn of_recount(plan: &Plan, history: &History) -> Option<PendingChange> {
    if recount::is_done(plan) {
        return None;
    }
    let (mut occupied, mut has_more) = (BTreeSet::new(), false);
    for broker in plan.brokers.iter().filter(|it| moves::has_store(it, history)) {
        let absent = of_absent(broker, plan, history).filter(|_| may_hold_messages(plan, broker));
        if absent.is_some() {
            return absent;
        }
        let Some(holdings) = history.holdings(plan, broker.id) else { continue };
        let Some(recount) = &holdings.recount else {
            let message = format!("partitions wait until broker {} has been upgraded", broker.name);
            return Some(PendingChange::working(PARTITIONS_HELD, message));
        };
        occupied.extend(&recount.occupied);
        has_more |= recount.has_more;
    }
    let Some(first) = occupied.first() else {
        return Some(PendingChange::working(
            PARTITIONS_HELD,
            "changing counts of partitions".into(),
        ));
    };
    let named = Vec::from_iter(occupied.iter().take(MAX_NAMED).skip(1).map(|it| it.as_str()));
    let others = match (&named[..], occupied.len().saturating_sub(MAX_NAMED)) {
        ([], _) => String::new(),
        ([one], _) => format!(", and so does {one}"),
        ([some @ .., last], 0) => format!(", and so do {} and {last}", some.join(", ")),
        (_, count) => {
            let over = if has_more { "over " } else { "" };
            format!(", and so do {} and {over}{count} more", named.join(", "))
        }
    };
    let message = format!(
        "{first} keeps its count of partitions until it is empty and not paused{others}: let \
         its consumers catch up, or undo the edit"
    );
    Some(PendingChange::blocked(PARTITIONS_HELD, printable(&message)))
}

/// What a change waits for if it needs `broker`, and that has run before but is not attached, or
/// is in a site that has been removed or has yet to join.
fn of_absent(broker: &PlannedBroker, plan: &Plan, history: &History) -> Option<PendingChange> {
    let PlannedBroker { name, site, .. } = broker;
    if let Some(held) = held_after_removal(plan, broker, history.report(name)) {
        let message = format!("{}: {}", held.problem, held.fix);
        return Some(PendingChange::blocked("RemovalBlocked", message));
    }
    if plan.is_removed(site) && !broker.forgotten {
        let message = format!("removing site {site}: waiting for broker {name} to close");
        return Some(PendingChange::working("RemovingBroker", message));
    }
    if plan.site(site).is_some_and(|it| it.member == 0) && history.report(name).is_none() {
        let message = format!("waiting for site {site} to join, with broker {name}");
        return Some(PendingChange::working("BrokersNotReady", message));
    }
    if broker.forgotten || broker.store.is_none() || history.report(name).is_some() {
        return None;
    }
    if !history.assessment.absent.contains(name) {
        return Some(PendingChange::working(
            "BrokersNotReady",
            format!("waiting for broker {name}"),
        ));
    }
    let forget = format!("accept the loss of what it holds with `spanmq forget {name}`");
    if broker.leaving {
        let message =
            format!("broker {name} is down, and may hold messages: bring it back, or {forget}");
        return Some(PendingChange::blocked("RemovalBlocked", message));
    }
    let message = format!(
        "the edit waits for broker {name}, which is down: bring it back, or take it out of the \
         manifest and {forget}"
    );
    Some(PendingChange::blocked("MoveBlocked", message))
}

fn of_handover(
    handover: &Handover,
    change: &Move,
    plan: &Plan,
    history: &History,
) -> PendingChange {
    let ends = [handover.source, handover.target];
    let [source, target] = ends.map(|id| broker_name(plan, id).unwrap_or_default());
    let mut brokers = plan.brokers.iter().filter(|broker| ends.contains(&broker.id));
    if let Some(pending) = brokers.find_map(|broker| of_absent(broker, plan, history)) {
        return pending;
    }
    let holdings = history.holdings(plan, handover.source);
    if let Some(spanning) = holdings.and_then(|it| it.spanning.as_ref()) {
        let message = format!(
            "the edit would spread {} over two homes: give all that it matches one home, or \
             `spanmq queue delete` it",
            describe_queues(spanning)
        );
        return PendingChange::blocked("EditHeld", message);
    }
    if holdings.is_some_and(|it| it.departing.is_empty() && it.outbox_bytes > 0) {
        let message = format!("waiting for the outbox of broker {source}: see `spanmq queue ls`");
        return PendingChange::working(MOVING_HOMES, message);
    }
    let between = format!("from broker {source} to {target}");
    match moves::departing(handover, change, plan, history).filter(|it| !it.obstacle.is_empty()) {
        Some(it) => {
            let message = format!("destinations cannot move {between}: {}", it.obstacle);
            PendingChange::blocked("MoveBlocked", printable(&message))
        }
        None => PendingChange::working(MOVING_HOMES, format!("moving destinations {between}")),
    }
}

fn of_closing(broker: &PlannedBroker, plan: &Plan, history: &History) -> PendingChange {
    let name = &broker.name;
    let what = match history.holdings(plan, broker.id) {
        _ if leaving::is_drained(broker, plan, history) => "the links that replace it",
        Some(holdings) if holdings.outbox_bytes > 0 => "its outbox to drain",
        Some(holdings) if holdings.departing.iter().any(|it| !it.caught_up) => {
            "every home to answer it"
        }
        _ => "it to pass on what it has",
    };
    let (reason, doing) = match broker.leaving {
        true => ("RemovingBroker", "removing"),
        false => ("DrainingOutbox", "closing the outbox of"),
    };
    let message = format!("{doing} broker {name}: waiting for {what}");
    of_absent(broker, plan, history).unwrap_or(PendingChange::working(reason, message))
}
