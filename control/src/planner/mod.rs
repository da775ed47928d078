//! Decides a network's wiring: the manifest and what is known of earlier plans go in, and the
//! next plan comes out. It does no IO.

mod cut_off;
mod deferral;
pub(crate) mod health;
#[cfg(test)]
mod health_tests;
mod history;
mod leaving;
pub mod moves;
#[cfg(test)]
mod moves_tests;
mod pending;
pub mod recount;
#[cfg(test)]
mod recount_tests;
mod replicas;
mod sites;
#[cfg(test)]
mod sites_edit_tests;
#[cfg(test)]
mod sites_tests;
mod spares;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::BTreeMap;

use spanmq_api::{
    internal::v1::{Plan, PlannedBroker, Rule, StoreAndForward},
    limits::MAX_BROKERS,
};

pub(crate) use self::replicas::address;
use self::{history::Assessment, tree::Graph};
pub use self::{
    history::History,
    pending::{MOVING_HOMES, PARTITIONS_HELD, PendingChange},
    replicas::Addresses,
};
use crate::{
    manifest::{Broker, Network, Quantity},
    plan::broker_name,
};

/// The plan for `network`, or the next step towards it, and what that step still waits for. The
/// result is the latest plan of `history`, with the same epoch, if that plan still fits.
pub fn decide(
    network: &Network,
    history: &History,
    addresses: impl Fn(&str, u32) -> Addresses,
) -> (Plan, Option<PendingChange>) {
    let nothing = Plan::default();
    let latest = history.latest().unwrap_or(&nothing);
    let held = |why| (repair(latest, history), Some(why));
    let (mut next, pending) = match pending::change_of_site(network, latest) {
        Some(why) => held(why),
        None => match advance(network, latest, history) {
            next if next.brokers.len() > MAX_BROKERS => held(pending::too_many_brokers()),
            next => {
                let pending = pending::find(&next, history);
                (next, pending)
            }
        },
    };
    // A site's agent fills in the addresses within it.
    for broker in next.brokers.iter_mut().filter(|broker| broker.site.is_empty()) {
        replicas::address(broker, &addresses);
    }
    (history.conclude(next), pending)
}

/// The next step from `latest` towards `network`.
fn advance(network: &Network, latest: &Plan, history: &History) -> Plan {
    let step = |leaving: &[PlannedBroker]| {
        let mut next = wire(network, leaving, latest, history);
        moves::advance(&mut next, latest, history);
        next
    };
    let mut leaving = leaving::still_there(network, latest, history);
    let mut next = step(&leaving);
    if leaving.extract_if(.., |broker| leaving::is_disposable(broker, &next, history)).count() > 0 {
        next = step(&leaving);
    }
    leaving::advance(&mut next, latest, history);
    next
}

/// The running plan, for while the manifest is refused. Its stores and links are still judged.
pub(crate) fn keep(history: &History) -> Option<Plan> {
    Some(history.conclude(repair(history.latest()?, history)))
}

/// `running` with its dead bridges replaced. Only a manifest has the costs for a cheaper tree.
fn repair(running: &Plan, history: &History) -> Plan {
    let mut next = running.clone();
    if let Some(home) = broker_name(running, running.default_home) {
        let assessment = Assessment { is_unsure: true, ..history.assessment.clone() };
        Graph::of_plan(running).tree(home, &assessment).wire(&mut next);
    }
    // The spares that were picked by their costs are the better ones.
    let is_same = (&next.bridges, &next.avoided) == (&running.bridges, &running.avoided);
    if is_same { running.clone() } else { next }
}

/// `plan` with how far each store has got, under a new epoch if any has moved.
pub fn with_progress(plan: &Plan, history: &History) -> Plan {
    let mut next = plan.clone();
    history.add_progress(&mut next);
    next.epoch = next.epoch.saturating_add((next != *plan).into());
    next
}

/// The plan that `network` asks for, with the `leaving` brokers and without addresses.
fn wire(network: &Network, leaving: &[PlannedBroker], latest: &Plan, history: &History) -> Plan {
    let first_free_id = history.plans().map(|plan| plan.next_broker_id).max().unwrap_or(1);
    let (ids, next_broker_id) = assign_ids(network, latest, first_free_id);
    let id = |name: &str| ids.get(name).copied();

    let graph = Graph::new(network, latest);
    let next_home = latest.moving.as_ref().and_then(|it| Some(it.to.as_ref()?.default_home));
    let kept_homes = [latest.default_home].into_iter().chain(next_home);
    let kept_home = kept_homes.filter_map(|it| broker_name(latest, it)).find(|it| id(it).is_some());
    let home = network.spec().default_home.as_deref().or(kept_home);
    let central = |test: fn(&Broker) -> bool| {
        graph.most_central(|name| {
            network.broker(name).is_some_and(|it| it.site.is_none() && test(it))
        })
    };
    let home = home.or_else(|| central(|it| it.replica_count() > 1));
    // Without `links`, every site dials the exposed brokers.
    let has_hubs = network.spec().links.is_none() && !network.sites().is_empty();
    let home = home.or_else(|| central(|it| it.expose.is_some()).filter(|_| has_hubs));
    let home = home.or_else(|| central(|_| true)).unwrap_or_default();

    let planned = |broker: &Broker, id| {
        let before = latest.brokers.iter().find(|it| it.id == id);
        let leader = history.report(&broker.name);
        PlannedBroker {
            id,
            name: broker.name.clone(),
            site: broker.site().into(),
            exposed_address: sites::exposed_address(broker, history),
            replicas: replicas::next(
                broker.replica_count(),
                before.map_or(&[], |it| &it.replicas),
                leader.filter(|leader| leader.epoch == latest.epoch),
            ),
            store_and_forward: (broker.outbox()).map(|it| StoreAndForward {
                max_bytes: it.max_bytes.as_ref().map(Quantity::bytes),
            }),
            store: before.and_then(|it| it.store),
            memory_bytes: network.amount(broker, "limits", "memory").as_ref().map(Quantity::bytes),
            ..PlannedBroker::default()
        }
    };

    let mut given = network.spec().destinations.iter().flatten();
    let with_homes = |rule: &Rule| {
        let all =
            Vec::from_iter(given.next().into_iter().flat_map(|it| it.all_homes()).filter_map(id));
        let (home, homes) = (all.first().copied(), if all.len() > 1 { all } else { Vec::new() });
        Rule { home, homes, ..rule.clone() }
    };
    let mut plan = Plan {
        network: network.id(),
        epoch: latest.epoch,
        brokers: ids
            .iter()
            .filter_map(|(name, id)| Some(planned(network.broker(name)?, *id)))
            .collect(),
        next_broker_id,
        default_home: id(home).unwrap_or_default(),
        rules: network.rules().iter().map(with_homes).collect(),
        max_body_bytes: network.max_body_bytes,
        ..Plan::default()
    };
    let is_new = |name: &&str| {
        plan.brokers.iter().any(|it| it.name == *name && !moves::has_store(it, history))
    };
    let newcomers: Vec<_> = network.broker_names().filter(is_new).collect();
    let graph = graph.with_leaving(network, leaving, &newcomers, home, latest);
    let tree = graph.tree(home, &history.assessment);
    plan.brokers.extend(leaving.iter().cloned());
    plan.brokers.sort_by(|a, b| a.name.cmp(&b.name));
    plan.sites = sites::plan(network, &plan.brokers, latest);
    tree.wire(&mut plan);
    plan
}

/// Each broker's ID, and the first that is still free.
fn assign_ids<'a>(
    network: &'a Network,
    latest: &Plan,
    mut next_id: u32,
) -> (BTreeMap<&'a str, u32>, u32) {
    let mut ids: BTreeMap<&str, u32> = network.broker_names().map(|name| (name, 0)).collect();
    for (name, id) in &mut ids {
        *id = match latest.brokers.iter().find(|broker| broker.name == *name) {
            Some(broker) => broker.id,
            None => {
                next_id = next_id.saturating_add(1);
                next_id - 1
            }
        };
    }
    (ids, next_id)
}
