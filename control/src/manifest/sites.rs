//! What a manifest's brokers and links say of its sites: which links can be dialled, which sites
//! others pass through, and how far each is from the first cluster. Also what is wrong with them.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::unionfind::UnionFind;

use super::{Broker, ExposeType, Problem, Spec, problem::Path};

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
    fn can_dial(&self, other: &Self) -> bool {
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

fn place(broker: &Broker) -> String {
    broker.site.as_ref().map_or("the first cluster".into(), |site| format!("site {site:?}"))
}

fn gateway(spec: &Spec) -> Option<&Broker> {
    spec.brokers.iter().find(|it| it.site.is_none() && it.expose.is_some())
}

/// Checks that sites have a way to the operator, and that no two brokers have one address.
pub(super) fn check_brokers(spec: &Spec, at: &Path) -> Result<(), Problem> {
    let Some(local) = spec.brokers.iter().find(|broker| broker.site.is_none()) else {
        return Err(at.clone().problem(
            "every broker has a `site`: a network needs one in the first cluster, with no `site`",
        ));
    };
    let (mut addresses, mut node_ports) = (BTreeMap::new(), BTreeMap::new());
    for (index, broker) in spec.brokers.iter().enumerate() {
        if broker.site.is_some() && gateway(spec).is_none() {
            return Err(at.index(index).key("site").problem(format!(
                "{} cannot reach the first cluster, where no broker is exposed: give {:?} an `expose`",
                place(broker),
                local.name
            )));
        }
        let Some(expose) = &broker.expose else { continue };
        let has_given_ca = spec.certificates.as_ref().is_some_and(|it| it.ca_secret_name.is_some());
        if has_given_ca && broker.site.is_some() && expose.host.is_none() {
            return Err(at.index(index).key("expose").problem(
                "set `host`: with a CA of your own, a site may not choose a name for it to sign",
            ));
        }
        let taken = |what: String, other: &String| {
            let message = format!("broker {other:?} has {what} already: give each its own");
            Err(at.index(index).key("expose").problem(message))
        };
        if let Some(address) = expose.address()
            && let Some(other) = addresses.insert(address.clone(), &broker.name)
        {
            return taken(format!("the address {address}"), other);
        }
        if let Some(port) = expose.port.filter(|_| expose.kind() == ExposeType::NodePort)
            && let Some(other) = node_ports.insert((broker.site(), port), &broker.name)
        {
            return taken(format!("the node port {port}"), other);
        }
    }
    Ok(())
}

pub(super) fn check_link(from: &Broker, to: &Broker, at: Path) -> Result<(), Problem> {
    if from.can_dial(to) {
        return Ok(());
    }
    let fix = match to.can_dial(from) {
        true => format!("turn the link round, to {{from: {}, to: {}}}", to.name, from.name),
        false => "give it an `expose`, or link to a broker that has one".into(),
    };
    Err(at.problem(format!(
        "broker {:?} in {} cannot dial {:?} in {}, which is not exposed: {fix}",
        from.name,
        place(from),
        to.name,
        place(to)
    )))
}

/// For a broker that no link leads to: how its site could be reached, if it is in one.
pub(super) fn way_in(spec: &Spec, broker: &Broker) -> String {
    let hub = gateway(spec).filter(|_| broker.site.is_some());
    let hint = |hub: &Broker| {
        format!(
            "; it is in {}, so add a link such as {{from: {}, to: {}}}",
            place(broker),
            broker.name,
            hub.name
        )
    };
    hub.map(hint).unwrap_or_default()
}

/// Checks that the brokers outside leaves are joined without one.
pub(super) fn check_leaves(
    spec: &Spec,
    sites: &BTreeMap<String, Site>,
    at: &Path,
) -> Result<(), Problem> {
    let Some(hub) = gateway(spec).filter(|_| !sites.is_empty()) else { return Ok(()) };
    let is_leaf = |broker: &Broker| sites.get(broker.site()).is_some_and(|it| !it.is_transit);
    let numbers: BTreeMap<_, _> = spec.brokers.iter().map(|it| &it.name).zip(0_usize..).collect();
    let mut joined = UnionFind::new(numbers.len());
    for link in allowed_links(spec).iter().filter(|it| !is_leaf(it.from) && !is_leaf(it.to)) {
        joined.union(numbers[&link.from.name], numbers[&link.to.name]);
    }
    let is_apart =
        |it: &&Broker| !is_leaf(it) && !joined.equiv(numbers[&it.name], numbers[&hub.name]);
    let Some(apart) = spec.brokers.iter().find(is_apart) else { return Ok(()) };
    Err(at.index(numbers[&apart.name]).problem(format!(
        "broker {:?} reaches {:?} only through a site that is a leaf, which carries no other's \
         traffic: add a link that goes round it",
        apart.name, hub.name
    )))
}
