//! A plan's sites, and the addresses at which they dial each other.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    internal::v1::{Plan, PlannedBroker, PlannedSite},
    join_address, split_address,
};

use super::History;
use crate::manifest::{Broker, Network};

/// An agent tries its gateways in turn, and every plan carries each site's.
const MAX_GATEWAYS: usize = 8;

/// Where a broker runs, as far as the tree is concerned.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub site: &'a str,
    is_transit: bool,
    is_removed: bool,
}

impl<'a> Place<'a> {
    pub fn in_manifest(network: &Network, site: &'a str) -> Self {
        let found = network.sites().get(site);
        let is_transit = site.is_empty() || found.is_some_and(|it| it.is_transit);
        Self { site, is_transit, is_removed: !site.is_empty() && found.is_none() }
    }

    pub fn in_plan(plan: &Plan, site: &'a str) -> Self {
        Self { site, is_transit: !plan.is_leaf(site), is_removed: plan.is_removed(site) }
    }

    pub fn is_leaf(&self) -> bool {
        !self.is_transit
    }

    /// Whether a tree could use a link between these two sites.
    pub fn may_cross_to(&self, other: &Self) -> bool {
        (self.is_transit || other.is_transit) && !self.is_removed && !other.is_removed
    }
}

/// The manifest's host and port, with the rest from the cluster, or else from an earlier plan.
pub(super) fn exposed_address(broker: &Broker, history: &History) -> String {
    let Some(expose) = &broker.expose else { return String::new() };
    let complete = |known: &String| {
        let (host, port) = split_address(known).filter(|(host, _)| !host.is_empty())?;
        Some(join_address(expose.host.as_deref().unwrap_or(host), expose.port.unwrap_or(port)))
    };
    let given = history.addresses.and_then(|it| it.get(&broker.name));
    // A broker of an older release brings its plan back without the address.
    let earlier = history.latest().into_iter().chain(history.plans()).flat_map(|it| &it.brokers);
    let earlier = earlier.filter(|it| it.name == broker.name).map(|it| &it.exposed_address);
    (expose.address())
        .or_else(|| given.into_iter().chain(earlier).find_map(complete))
        .unwrap_or_default()
}

/// The sites of `brokers`, which are those of the next plan. Their members are as in `latest`.
pub(super) fn plan(
    network: &Network,
    brokers: &[PlannedBroker],
    latest: &Plan,
) -> Vec<PlannedSite> {
    let names: BTreeSet<_> =
        brokers.iter().map(|it| &*it.site).filter(|it| !it.is_empty()).collect();
    if names.is_empty() {
        return Vec::new();
    }
    let hops = |site: &str| network.sites().get(site).map_or(0, |it| it.hops);
    let mut exposed = Vec::from_iter(brokers.iter().filter(|it| !it.exposed_address.is_empty()));
    exposed.sort_by_key(|it| (it.leaving, hops(&it.site)));
    let dialled: BTreeSet<_> =
        network.links().into_iter().map(|it| (it.from.site(), &*it.to.name)).collect();
    let before: BTreeMap<_, _> = latest.sites.iter().map(|it| (&*it.name, it)).collect();

    let site = |name: &str| {
        let (wanted, before) = (network.sites().get(name), before.get(name));
        let is_on_its_way = |broker: &PlannedBroker| match wanted {
            Some(site) => dialled.contains(&(name, &broker.name)) && hops(&broker.site) < site.hops,
            // It has no links now, and is to learn that by the way that it knows.
            None => before.is_some_and(|it| it.gateways.contains(&broker.exposed_address)),
        };
        let (near, others): (Vec<_>, Vec<_>) =
            exposed.iter().copied().filter(|it| it.site != name).partition(|it| is_on_its_way(it));
        let gateways = near.into_iter().chain(others.into_iter().filter(|it| it.site.is_empty()));
        PlannedSite {
            name: name.into(),
            member: before.map_or(0, |it| it.member),
            is_transit: wanted.is_some_and(|it| it.is_transit),
            is_removed: wanted.is_none(),
            gateways: gateways.take(MAX_GATEWAYS).map(|it| it.exposed_address.clone()).collect(),
        }
    };
    names.into_iter().map(site).collect()
}
