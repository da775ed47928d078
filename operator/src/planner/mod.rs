//! Decides a network's wiring: the manifest and what is known of earlier plans go in, and the
//! next plan comes out. It does no IO.

#[cfg(test)]
mod tests;
mod tree;

use std::collections::BTreeMap;

use prost::Message;
use spanmq_api::internal::{
    PLAN_FORMAT,
    v1::{Link, Plan, PlannedBroker, Rule, StoreAndForward},
};

use self::tree::{Graph, Pair};
use crate::manifest::{Network, Quantity};

/// What is known of earlier plans.
#[derive(Clone, Debug, Default)]
pub struct History<'a> {
    /// The last plan that was saved, unless it has been lost.
    pub saved: Option<&'a Plan>,
    /// Plans that brokers hold or have been sent. They outrank `saved`, unless it is newer.
    pub in_force: Vec<&'a Plan>,
    /// The highest epoch that any broker has reported.
    pub highest_epoch: u64,
}

impl History<'_> {
    fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.saved.into_iter().chain(self.in_force.iter().copied())
    }

    /// The plan to start from. Its encoding breaks ties, so the order of reports does not matter.
    fn latest(&self) -> Option<&Plan> {
        let epoch = self.plans().map(|plan| plan.epoch).max()?;
        let in_force = self.in_force.iter().copied().filter(|plan| plan.epoch == epoch);
        in_force.max_by_key(|plan| (Some(*plan) != self.saved, plan.encode_to_vec())).or(self.saved)
    }
}

/// The plan for `network`. It is the latest plan of `history`, epoch and all, if that still fits.
pub fn plan(network: &Network, history: &History, peer_address: impl Fn(&str) -> String) -> Plan {
    let nothing = Plan::default();
    let latest = history.latest().unwrap_or(&nothing);
    let first_free_id = history.plans().map(|plan| plan.next_broker_id).max().unwrap_or(1);
    let (ids, next_broker_id) = assign_ids(network, latest, first_free_id);
    let id = |name: &str| ids.get(name).copied();

    let graph = Graph::new(network, &named_links(latest, &latest.bridges).collect());
    let kept_home = broker_name(latest, latest.default_home).filter(|name| id(name).is_some());
    let home = network.spec().default_home.as_deref().or(kept_home);
    let home = home.unwrap_or_else(|| graph.most_central());
    let (bridges, standby) = graph.tree(home);
    let links = |pairs: Vec<Pair>| -> Vec<Link> {
        let link = |(from, to): Pair| Some(Link { from: id(from)?, to: id(to)? });
        pairs.into_iter().filter_map(link).collect()
    };

    let mut next = Plan {
        format: PLAN_FORMAT,
        network: network.id(),
        epoch: latest.epoch,
        brokers: (ids.iter())
            .map(|(&name, &id)| PlannedBroker {
                id,
                name: name.into(),
                peer_address: peer_address(name),
                store_and_forward: store_and_forward(network, name),
                store: None,
            })
            .collect(),
        next_broker_id,
        bridges: links(bridges),
        standby: links(standby),
        default_home: id(home).unwrap_or_default(),
        rules: (network.rules().iter())
            .map(|rule| Rule { home: rule.home.as_deref().and_then(id), ..rule.settings.clone() })
            .collect(),
        max_body_bytes: network.max_body_bytes(),
        proposal: None,
    };
    // Brokers take only higher epochs, so one epoch must never stand for two plans.
    let contested = history.plans().any(|plan| plan.epoch == next.epoch && *plan != next);
    if next.epoch == 0 || contested || history.highest_epoch > next.epoch {
        next.epoch = next.epoch.max(history.highest_epoch).saturating_add(1);
    }
    next
}

fn store_and_forward(network: &Network, name: &str) -> Option<StoreAndForward> {
    let outbox = network.spec().brokers.iter().find(|broker| broker.name == name)?.outbox()?;
    Some(StoreAndForward { max_bytes: outbox.max_bytes.as_ref().map(Quantity::bytes) })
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
