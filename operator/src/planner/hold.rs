//! Says what a plan still waits for, on its way to what the manifest asks.

use spanmq_api::internal::v1::{
    Handover, Move, Plan, PlannedBroker, QueueCreated, QueueRole, Stranded,
};

use spanmq_api::limits::MAX_BROKERS;

use super::{History, broker_name, leaving, moves};
use crate::manifest::printable;

/// Why the manifest is not wholly in force.
#[derive(Clone, Debug, PartialEq)]
pub struct Hold {
    /// As in a condition.
    pub reason: &'static str,
    pub message: String,
    /// It lasts until a person acts.
    pub is_blocked: bool,
}

impl Hold {
    fn working(reason: &'static str, message: String) -> Self {
        Self { reason, message, is_blocked: false }
    }

    fn blocked(reason: &'static str, message: String) -> Self {
        Self { reason, message, is_blocked: true }
    }
}

pub const MOVING_HOMES: &str = "MovingHomes";

pub(super) fn too_many_brokers() -> Hold {
    let message = format!(
        "with those that are leaving, the network would have over {MAX_BROKERS} brokers: remove \
         some first, and add the others in a later edit"
    );
    Hold::blocked("EditHeld", message)
}

/// What is blocked, if anything is, and else the first thing that is under way.
pub(super) fn find(plan: &Plan, history: &History) -> Option<Hold> {
    let moving = plan.moving.iter().flat_map(|change| {
        change.handovers.iter().map(|handover| of_handover(handover, change, plan, history))
    });
    let closing = plan.brokers.iter().filter(|broker| broker.leaving || broker.closing);
    let all = moving.chain(closing.map(|broker| of_closing(broker, plan, history)));
    all.min_by_key(|hold| !hold.is_blocked)
}

fn if_dead(broker: &PlannedBroker, history: &History) -> Option<Hold> {
    let name = &broker.name;
    if broker.forgotten || broker.store.is_none() || history.report(name).is_some() {
        return None;
    }
    if !history.verdict.absent.contains(name) {
        return Some(Hold::working("BrokersNotReady", format!("waiting for broker {name}")));
    }
    let forget = format!("accept the loss of what it holds with `spanmq forget {name}`");
    let (reason, message) = match broker.leaving {
        true => (
            "RemovalBlocked",
            format!("broker {name} is down, and may hold messages: bring it back, or {forget}"),
        ),
        false => (
            "MoveBlocked",
            format!(
                "the edit waits for broker {name}, which is down: bring it back, or take it out of the manifest and {forget}"
            ),
        ),
    };
    Some(Hold::blocked(reason, message))
}

fn of_handover(handover: &Handover, change: &Move, plan: &Plan, history: &History) -> Hold {
    let ends = [handover.source, handover.target];
    let [source, target] = ends.map(|id| broker_name(plan, id).unwrap_or_default());
    let mut brokers = plan.brokers.iter().filter(|broker| ends.contains(&broker.id));
    if let Some(hold) = brokers.find_map(|broker| if_dead(broker, history)) {
        return hold;
    }
    if let Some(spanning) =
        history.holdings(plan, handover.source).and_then(|it| it.spanning.as_ref())
    {
        return Hold::blocked(
            "EditHeld",
            format!(
                "the edit would spread {} over two homes: give all that it matches one home, or \
             `spanmq queue delete` it",
                describe(spanning)
            ),
        );
    }
    let holdings = history.holdings(plan, handover.source);
    if holdings.is_some_and(|it| it.departing.is_empty() && it.outbox_bytes > 0) {
        let message = format!("waiting for the outbox of broker {source}: see `spanmq queue ls`");
        return Hold::working(MOVING_HOMES, message);
    }
    match moves::departing(handover, change, plan, history).filter(|it| !it.obstacle.is_empty()) {
        Some(it) => Hold::blocked(
            "MoveBlocked",
            printable(&format!(
                "destinations cannot move from broker {source} to {target}: {}",
                it.obstacle
            )),
        ),
        None => Hold::working(
            MOVING_HOMES,
            format!("moving destinations from broker {source} to {target}"),
        ),
    }
}

fn of_closing(broker: &PlannedBroker, plan: &Plan, history: &History) -> Hold {
    let name = &broker.name;
    let what = match history.holdings(plan, broker.id) {
        _ if leaving::is_drained(broker, plan, history) => "the links that replace it",
        Some(holdings) if holdings.outbox_bytes > 0 => "its outbox to drain",
        Some(holdings) if holdings.departing.iter().any(|it| !it.caught_up) => {
            "every home to answer it"
        }
        _ => "it to pass on what it has",
    };
    if_dead(broker, history).unwrap_or_else(|| match broker.leaving {
        true => {
            Hold::working("RemovingBroker", format!("removing broker {name}: waiting for {what}"))
        }
        false => Hold::working(
            "DrainingOutbox",
            format!("closing the outbox of broker {name}: waiting for {what}"),
        ),
    })
}

pub fn describe(some: &Stranded) -> String {
    let one = |QueueCreated { pattern, durable, role, .. }: &QueueCreated| {
        printable(&match QueueRole::try_from(*role).unwrap_or_default() {
            QueueRole::Durable => format!("the durable subscription {durable:?} to {pattern}"),
            _ => pattern.clone(),
        })
    };
    let named = some.examples.iter().map(one).collect::<Vec<_>>().join(", ");
    match some.count.saturating_sub(some.examples.len() as u64) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
