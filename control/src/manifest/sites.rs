//! What a manifest's brokers and links say of its sites: which links can be dialled, which sites
//! others pass through, and how far each is from the first cluster.

use std::collections::{BTreeMap, BTreeSet};

use super::{Broker, Spec};

/// With `links` left out, a site is entered by one broker, so that its own traffic stays inside it.
const ENTRY_COST: u32 = 2;
const OTHER_ENTRY_COST: u32 = ENTRY_COST + 2;

/// A site other than the first cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Site {
    /// Other sites' traffic may pass through it. Otherwise it is a leaf.
    pub is_transit: bool,
    /// The fewest crossings from one site to another on a way to the first cluster.
    pub hops: u32,
}

/// A link that may become a bridge. `from` dials.
#[derive(Clone, Copy)]
pub struct AllowedLink<'a> {
    pub from: &'a Broker,
    pub to: &'a Broker,
    pub cost: u32,
}

impl Broker {
    pub(super) fn can_dial(&self, other: &Self) -> bool {
        self.site == other.site || other.expose.is_some()
    }
}

/// The manifest's `links`. Left out: every pair within a site, and from each broker of a site to
/// each exposed broker of the first cluster.
pub(super) fn allowed_links(spec: &Spec) -> Vec<AllowedLink<'_>> {
    let brokers: BTreeMap<_, _> = spec.brokers.iter().map(|it| (&*it.name, it)).collect();
    if let Some(links) = &spec.links {
        let allowed = links.iter().filter_map(|link| {
            let (from, to) = (*brokers.get(&*link.from)?, *brokers.get(&*link.to)?);
            from.can_dial(to).then_some(AllowedLink { from, to, cost: link.cost.unwrap_or(1) })
        });
        return allowed.collect();
    }
    let mut links = Vec::new();
    for from in brokers.values().copied() {
        let neighbours = brokers.values().filter(|it| it.site == from.site);
        let entry = neighbours.min_by_key(|it| it.replica_count() == 1);
        let is_entry = entry.is_some_and(|it| it.name == from.name);
        for to in brokers.values().copied().filter(|to| to.name != from.name) {
            if from.site == to.site {
                links.push(AllowedLink { from, to, cost: 1 });
            } else if to.site.is_none() && to.expose.is_some() {
                let cost = if is_entry { ENTRY_COST } else { OTHER_ENTRY_COST };
                links.push(AllowedLink { from, to, cost });
            }
        }
    }
    links
}

/// The sites that links lead to from the first cluster, by name.
///
/// A site that another dials is transit. Where being dialled is the only way for a site to be
/// reached, the one that dials is transit in its place.
pub(super) fn find(spec: &Spec) -> BTreeMap<String, Site> {
    let crossings = allowed_links(spec).into_iter().map(|it| (it.from.site(), it.to.site()));
    let crossings: BTreeSet<_> = crossings.filter(|(from, to)| from != to).collect();
    let (mut reached, mut transit) = (BTreeSet::from([""]), BTreeSet::from([""]));
    let mut unused = crossings.clone();
    loop {
        let mut step: Vec<_> =
            unused.extract_if(.., |(from, to)| from.is_empty() || reached.contains(to)).collect();
        transit.extend(step.iter().filter(|(from, _)| !from.is_empty()).map(|(_, to)| *to));
        if step.is_empty() {
            step = unused.extract_if(.., |(from, _)| reached.contains(from)).collect();
            transit.extend(step.iter().map(|(from, _)| *from));
        }
        if step.is_empty() {
            break;
        }
        reached.extend(step.into_iter().flat_map(<[_; 2]>::from));
    }

    let (mut sites, mut nearer) = (BTreeMap::new(), BTreeSet::from([""]));
    for hops in 1.. {
        let ways = crossings.iter().flat_map(|&(a, b)| [(a, b), (b, a)]);
        let onward = ways.filter(|(near, _)| nearer.contains(near) && transit.contains(near));
        nearer = (onward.map(|(_, far)| far))
            .filter(|far| !far.is_empty() && !sites.contains_key(*far))
            .collect();
        if nearer.is_empty() {
            break;
        }
        let site =
            |name: &&str| ((*name).into(), Site { is_transit: transit.contains(name), hops });
        sites.extend(nearer.iter().map(site));
    }
    sites
}
