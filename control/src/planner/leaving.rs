//! A broker that the manifest no longer has stays in the plan until it holds nothing, and one that
//! is to store and forward no more keeps its outbox until that has drained.

use std::collections::BTreeSet;

use spanmq_api::internal::v1::{HomeMap, Plan, PlannedBroker};

use super::{History, deferral, moves::has_store};
use crate::{manifest::Network, plan::is_switching};

/// The brokers of `latest` that `network` does not have, and that cannot go yet.
pub(super) fn still_there(
    network: &Network,
    latest: &Plan,
    history: &History,
) -> Vec<PlannedBroker> {
    // No site may give up what another holds.
    let reports = latest.brokers_at("").filter_map(|broker| history.report(&broker.name));
    let given_up: BTreeSet<_> = reports.flat_map(|report| &report.forgotten).collect();
    let removed = latest.brokers.iter().filter(|broker| network.broker(&broker.name).is_none());
    let removed = removed.map(|broker| {
        let forgotten = broker.forgotten
            || given_up.contains(&broker.id)
            || network.abandons(&broker.name)
            || has_nothing_to_lose(broker, latest, history);
        let closing = broker.leaving && broker.closing;
        PlannedBroker { leaving: true, forgotten, closing, ..broker.clone() }
    });
    removed.filter(|broker| !may_go(broker, latest, history)).collect()
}

/// A removed site has no bridge to hand anything over by, so its empty homes are just given up.
fn has_nothing_to_lose(broker: &PlannedBroker, latest: &Plan, history: &History) -> bool {
    latest.is_removed(&broker.site)
        && is_drained(broker, latest, history)
        && !is_switching(latest, broker.id)
}

fn may_go(broker: &PlannedBroker, latest: &Plan, history: &History) -> bool {
    let is_dead = history.assessment.absent.contains(&broker.name)
        || latest.is_removed(&broker.site) && history.report(&broker.name).is_none();
    let is_empty = is_dead && !broker.has_stored && broker.store_and_forward.is_none();
    let has_closed =
        broker.closing && is_drained(broker, latest, history) && !joins_others(broker, latest);
    (is_empty || has_closed) && !busy(latest).contains(&broker.id)
}

/// Whether `next` has no need of a broker that is leaving, and nothing to wait for from it.
pub(super) fn is_disposable(broker: &PlannedBroker, next: &Plan, history: &History) -> bool {
    !has_store(broker, history) && !busy(next).contains(&broker.id)
}

/// The homes, and the brokers that have a part in a move.
fn busy(plan: &Plan) -> BTreeSet<u32> {
    let mut brokers = HomeMap::of(plan).brokers();
    let handovers = plan.moving.iter().flat_map(|change| &change.handovers);
    brokers.extend(handovers.flat_map(|it| [it.source, it.target]));
    brokers
}

pub(super) fn is_drained(broker: &PlannedBroker, plan: &Plan, history: &History) -> bool {
    let is_current = history.report(&broker.name).is_some_and(|it| it.epoch == plan.epoch);
    is_current && history.holdings(plan, broker.id).is_some_and(|holdings| holdings.drained)
}

/// Whether other brokers reach each other through `broker`.
fn joins_others(broker: &PlannedBroker, plan: &Plan) -> bool {
    let links = plan.bridges.iter().filter(|it| it.from == broker.id || it.to == broker.id);
    links.count() > 1
}

/// Closes the brokers of `next` whose time has come, and keeps the outboxes that have not drained.
pub(super) fn advance(next: &mut Plan, latest: &Plan, history: &History) {
    let (homes, were_homes) = (busy(next), busy(latest));
    let missing = deferral::missing(next, history);
    let is_still = next.moving.as_ref().is_none_or(|change| {
        change.generation > next.homes_generation && deferral::needs(&change.handovers, &missing)
    });
    for broker in &mut next.brokers {
        let before = latest.brokers.iter().find(|it| it.id == broker.id);
        if broker.leaving {
            broker.closing |= !homes.contains(&broker.id) && is_still
                || next.sites.iter().any(|it| it.name == broker.site && it.is_removed);
        } else if let Some(before) = before.filter(|_| broker.store_and_forward.is_none())
            && before.store_and_forward.is_some()
            && has_store(before, history)
            && !(before.closing && is_drained(before, latest, history))
        {
            (broker.store_and_forward, broker.closing) = (before.store_and_forward, true);
        }
        let stores = |it: &PlannedBroker, homes: &BTreeSet<u32>| {
            it.store_and_forward.is_some() || homes.contains(&it.id)
        };
        let has_stored = before.is_some_and(|it| it.has_stored || stores(it, &were_homes));
        broker.has_stored = has_stored && !stores(broker, &homes);
    }
}
