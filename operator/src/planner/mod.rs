//! Decides a network's wiring: the manifest and what is known of earlier plans go in, and the
//! next plan comes out. It does no IO.

pub mod health;
#[cfg(test)]
mod health_tests;
pub mod hold;
mod leaving;
pub mod moves;
#[cfg(test)]
mod moves_tests;
pub mod replicas;
pub mod stores;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::BTreeMap;

use prost::Message;
use spanmq_api::{
    internal::{
        OPEN_PLAN_FORMAT, PLAN_FORMAT,
        v1::{Access, Holdings, Link, OpenStore, Plan, PlannedBroker, Rule, StoreAndForward},
    },
    limits::MAX_BROKERS,
};

pub use self::replicas::Addresses;
use self::{health::Verdict, hold::Hold, tree::Graph};
use crate::{
    manifest::{Broker, Network, Quantity},
    observed::Attached,
};

/// What is known of earlier plans.
#[derive(Clone, Debug, Default)]
pub struct History<'a> {
    /// The last plan that was saved, unless it has been lost.
    pub saved: Option<&'a Plan>,
    /// Plans that brokers hold or have been sent. They outrank `saved`, unless it is newer.
    pub in_force: Vec<&'a Plan>,
    /// The highest epoch that any broker has reported.
    pub highest_epoch: u64,
    /// From the leader of each broker that has one attached, by name.
    pub reports: Option<&'a BTreeMap<String, Attached>>,
    /// The last report of each store that a plan has vouched for, by its broker's name.
    pub progress: Option<&'a BTreeMap<String, OpenStore>>,
    /// Which links and brokers to go round.
    pub verdict: Verdict,
    /// The access part as it should be now. It is never taken from an earlier plan, which may have
    /// a grant that has been revoked, and it does not wait for the rest of an edit.
    pub access: Option<Access>,
}

impl<'a> History<'a> {
    fn report(&self, broker: &str) -> Option<&'a Attached> {
        self.reports?.get(broker)
    }

    fn holdings(&self, plan: &Plan, broker: u32) -> Option<&'a Holdings> {
        self.report(broker_name(plan, broker)?)?.holdings.as_ref()
    }

    fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.saved.into_iter().chain(self.in_force.iter().copied())
    }

    /// The plan to start from. Its encoding breaks ties, so the order of reports does not matter.
    pub(crate) fn latest(&self) -> Option<&Plan> {
        let epoch = self.plans().map(|plan| plan.epoch).max()?;
        let in_force = self.in_force.iter().copied().filter(|plan| plan.epoch == epoch);
        in_force.max_by_key(|plan| (Some(*plan) != self.saved, plan.encode_to_vec())).or(self.saved)
    }

    fn add_progress(&self, plan: &mut Plan) {
        for broker in &mut plan.brokers {
            if let Some(known) = &mut broker.store
                && let Some(open) = self.progress.and_then(|it| it.get(&broker.name))
                && stores::vouches_for(known, open)
            {
                known.committed = known.committed.max(open.committed);
            }
        }
    }

    /// Judges the stores that have been reported, and gives `plan` its epoch.
    fn conclude(&self, mut plan: Plan) -> Plan {
        plan.format = if self.access.is_some() { PLAN_FORMAT } else { OPEN_PLAN_FORMAT };
        plan.access.clone_from(&self.access);
        let reported = |name: &str| self.reports?.get(name)?.store.as_ref();
        let has_news = plan.brokers.iter().any(|broker| {
            reported(&broker.name)
                .is_some_and(|it| Some(stores::judge(broker.store, it)) != broker.store)
        });
        // Brokers take only higher epochs, so one epoch must never stand for two plans.
        let contested = self.plans().any(|other| other.epoch == plan.epoch && *other != plan);
        if plan.epoch == 0 || has_news || contested || self.highest_epoch > plan.epoch {
            plan.epoch = plan.epoch.max(self.highest_epoch).saturating_add(1);
            self.add_progress(&mut plan);
            for broker in &mut plan.brokers {
                let judged = reported(&broker.name).map(|open| stores::judge(broker.store, open));
                broker.store = judged.or(broker.store);
            }
        }
        plan
    }
}

/// The plan for `network`, or the next step towards it. It is the latest plan of `history`, epoch
/// and all, if that still fits.
pub fn plan(
    network: &Network,
    history: &History,
    addresses: impl Fn(&str, u32) -> Addresses,
) -> Plan {
    decide(network, history, addresses).0
}

/// As [`plan`], and says what it still waits for.
pub fn decide(
    network: &Network,
    history: &History,
    addresses: impl Fn(&str, u32) -> Addresses,
) -> (Plan, Option<Hold>) {
    let nothing = Plan::default();
    let latest = history.latest().unwrap_or(&nothing);
    let step = |leaving: &[PlannedBroker]| {
        let mut next = wire(network, leaving, latest, history);
        moves::advance(&mut next, latest, history);
        next
    };
    let mut leaving = leaving::still_there(network, latest, history);
    let mut next = step(&leaving);
    if leaving.extract_if(.., |broker| leaving::is_void(broker, &next, history)).count() > 0 {
        next = step(&leaving);
    }
    leaving::advance(&mut next, latest, history);
    let mut hold = hold::find(&next, history);
    if next.brokers.len() > MAX_BROKERS {
        (next, hold) = (repair(latest, history), Some(hold::too_many_brokers()));
    }
    for broker in &mut next.brokers {
        replicas::address(broker, &addresses);
    }
    (history.conclude(next), hold)
}

/// The running plan, for while the manifest is refused: stores and links must still be judged.
pub fn keep(history: &History) -> Option<Plan> {
    Some(history.conclude(repair(history.latest()?, history)))
}

/// `running` with its dead bridges replaced. Only a manifest has the costs for a cheaper tree.
fn repair(running: &Plan, history: &History) -> Plan {
    let mut next = running.clone();
    if let Some(home) = broker_name(running, running.default_home) {
        let verdict = Verdict { is_unsure: true, ..history.verdict.clone() };
        Graph::of_plan(running).tree(home, &verdict).wire(&mut next);
    }
    next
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
    let is_replicated = |name: &str| network.broker(name).is_some_and(|it| it.replica_count() > 1);
    let home = home.or_else(|| graph.most_central(is_replicated));
    let home = home.or_else(|| graph.most_central(|_| true)).unwrap_or_default();

    let planned = |broker: &Broker, id| {
        let before = latest.brokers.iter().find(|it| it.id == id);
        let leader = history.reports.and_then(|reports| reports.get(&broker.name));
        PlannedBroker {
            id,
            name: broker.name.clone(),
            peer_address: String::new(),
            replicas: replicas::next(
                broker.replica_count(),
                before.map_or(&[], |it| &it.replicas),
                leader.filter(|leader| leader.epoch == latest.epoch),
            ),
            store_and_forward: (broker.outbox()).map(|it| StoreAndForward {
                max_bytes: it.max_bytes.as_ref().map(Quantity::bytes),
            }),
            store: before.and_then(|it| it.store),
            ..PlannedBroker::default()
        }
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
        rules: (network.rules().iter())
            .map(|rule| Rule { home: rule.home.as_deref().and_then(id), ..rule.settings.clone() })
            .collect(),
        max_body_bytes: network.max_body_bytes(),
        ..Plan::default()
    };
    let is_new = |name: &&str| {
        plan.brokers.iter().any(|it| it.name == *name && !moves::has_store(it, history))
    };
    let newcomers: Vec<_> = network.broker_names().filter(is_new).collect();
    let names: Vec<_> = leaving.iter().map(|broker| broker.name.as_str()).collect();
    let tree = graph.with_leaving(&names, &newcomers, home, latest).tree(home, &history.verdict);
    plan.brokers.extend(leaving.iter().cloned());
    plan.brokers.sort_by(|a, b| a.name.cmp(&b.name));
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
