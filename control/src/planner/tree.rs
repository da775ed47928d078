//! Picks the links that become bridges.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::{algo::dijkstra, graph::DiGraph, unionfind::UnionFind};
use spanmq_api::internal::v1::{Link, Plan, PlannedBroker};

use super::{
    history::{Assessment, LinkProblem},
    sites::Place,
    spares,
};
use crate::{manifest::Network, plan::named_links};

/// More than any path of working links. It matters only to a leaf, which has a choice of sides.
const DEAD_COST: u64 = 1 << 32;

/// The broker that dials, and the one that is dialled.
pub type DirectedLink<'a> = (&'a str, &'a str);

/// The allowed links, one for each pair of brokers. Brokers are numbered in the order of their
/// names, so that ties break the same way however the manifest is ordered.
pub struct Graph<'a> {
    names: Vec<&'a str>,
    places: Vec<Place<'a>>,
    edges: Vec<Edge>,
    /// The last plan's bridges.
    in_use: BTreeSet<(usize, usize)>,
    /// The last plan's bridges, its spares, and the links that it avoids.
    dialled: BTreeSet<(usize, usize)>,
    /// The manifest has no `links`, so every broker is as central as any other.
    open: bool,
    /// For a broker that is new or leaving, the best rank that its links can have.
    penalties: BTreeMap<usize, Rank>,
}

#[derive(Clone, Copy)]
struct Edge {
    from: usize,
    to: usize,
    cost: u64,
    /// `to` may dial too, at the same cost.
    reversible: bool,
}

/// The order of preference among links. One that is not `Sound` is used only to join brokers that
/// would otherwise stay apart.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Sound,
    Spare,
    Recovering,
    Dead,
}

#[derive(Default)]
pub struct Tree<'a> {
    bridges: Vec<DirectedLink<'a>>,
    standby: Vec<DirectedLink<'a>>,
    avoided: Vec<DirectedLink<'a>>,
    /// The cheapest first.
    spares: Vec<DirectedLink<'a>>,
}

impl Tree<'_> {
    /// Makes these the links of `plan`, which has their brokers.
    pub fn wire(self, plan: &mut Plan) {
        let ids: BTreeMap<&str, u32> = plan.brokers.iter().map(|it| (&*it.name, it.id)).collect();
        let link =
            |(from, to): DirectedLink| Some(Link { from: *ids.get(from)?, to: *ids.get(to)? });
        plan.spares = self.spares.into_iter().filter_map(link).collect();
        [plan.bridges, plan.standby, plan.avoided] = [self.bridges, self.standby, self.avoided]
            .map(|mut pairs| {
                pairs.sort_unstable();
                pairs.into_iter().filter_map(link).collect()
            });
    }
}

impl<'a> Graph<'a> {
    pub fn new(network: &'a Network, last: &Plan) -> Self {
        let links = network.links().into_iter();
        let links = links.map(|it| ((&*it.from.name, &*it.to.name), it.cost.into()));
        let brokers = network.spec().brokers.iter();
        let places = brokers.map(|it| (&*it.name, Place::in_manifest(network, it.site())));
        let graph = Self::with(places.collect(), links.collect(), last);
        Self { open: network.spec().links.is_none(), ..graph }
    }

    /// The links of `plan` itself, which does not know their costs.
    pub fn of_plan(plan: &'a Plan) -> Self {
        let links = named_links(plan, &plan.bridges).chain(named_links(plan, &plan.standby));
        let places = plan.brokers.iter().map(|it| (&*it.name, Place::in_plan(plan, &it.site)));
        let leaving =
            plan.brokers.iter().filter(|it| it.leaving).map(|it| (&*it.name, Rank::Spare));
        Self::with(places.collect(), links.map(|pair| (pair, 1)).collect(), plan).penalized(leaving)
    }

    /// Adds brokers that are on their way out, with the links that they have had. They hang on as
    /// leaves, except where only `newcomers`, which have yet to start, could take their place.
    pub fn with_leaving(
        self,
        network: &'a Network,
        leaving: &'a [PlannedBroker],
        newcomers: &[&str],
        home: &'a str,
        last: &'a Plan,
    ) -> Self {
        if leaving.is_empty() {
            return self;
        }
        let staying = || self.names.iter().copied().zip(self.places.iter().copied());
        let going = leaving.iter().map(|it| (&*it.name, Place::in_manifest(network, &it.site)));
        let places: BTreeMap<_, _> = staying().chain(going).collect();
        let ways = self.edges.iter().flat_map(|edge| {
            let (from, to) = (self.names[edge.from], self.names[edge.to]);
            [((from, to), edge.cost)]
                .into_iter()
                .chain(edge.reversible.then_some(((to, from), edge.cost)))
        });
        let find = |name: &str| leaving.iter().find(|it| it.name == name);
        let is_exposed = |name: &str| match find(name) {
            Some(broker) => !broker.exposed_address.is_empty(),
            None => network.broker(name).is_some_and(|it| it.expose.is_some()),
        };
        let is_kept = |(from, to): &DirectedLink| {
            let Some((a, b)) = places.get(from).zip(places.get(to)) else { return false };
            find(from).or(find(to)).is_some()
                && (a.site == b.site || a.may_cross_to(b) && is_exposed(to))
        };
        let old = named_links(last, &last.bridges).chain(named_links(last, &last.standby));
        let mut links: Vec<_> = ways.chain(old.filter(is_kept).map(|pair| (pair, 1))).collect();

        // One that has no link left to a broker that stays must still reach the new homes, and
        // not by way of a leaf. It can always dial within its own site.
        let mut joined = UnionFind::new(places.len());
        let numbers: BTreeMap<_, _> = places.keys().copied().zip(0_usize..).collect();
        let mut join = |(from, to): DirectedLink| {
            places[from].is_leaf() == places[to].is_leaf()
                && joined.union(numbers[from], numbers[to])
        };
        links.iter().for_each(|(pair, _)| _ = join(*pair));
        let last_resort = |broker: &'a PlannedBroker| {
            let near = places.iter().filter(|(_, place)| place.site == broker.site);
            let (to, _) = near.min_by_key(|(name, _)| (**name != home, find(name).is_some()))?;
            Some(((&*broker.name, *to), 1))
        };
        links.extend(leaving.iter().filter_map(last_resort).filter(|(pair, _)| join(*pair)));

        let late = newcomers.iter().map(|name| (*name, Rank::Recovering));
        let spare = leaving.iter().map(|broker| (&*broker.name, Rank::Spare));
        Self::with(places, links, last).penalized(late.chain(spare))
    }

    fn penalized<'b>(mut self, brokers: impl Iterator<Item = (&'b str, Rank)>) -> Self {
        self.penalties =
            brokers.filter_map(|(name, rank)| Some((self.index(name)?, rank))).collect();
        self
    }

    fn with(
        brokers: BTreeMap<&'a str, Place<'a>>,
        links: Vec<(DirectedLink, u64)>,
        last: &Plan,
    ) -> Self {
        let (names, places): (Vec<_>, Vec<_>) = brokers.into_iter().unzip();
        let index = |name: &str| names.binary_search(&name).ok();
        let numbered = |(from, to): DirectedLink| index(from).zip(index(to));
        let in_use: BTreeSet<_> = named_links(last, &last.bridges).filter_map(numbered).collect();
        let ready = named_links(last, &last.avoided).chain(named_links(last, &last.spares));
        let dialled = ready.filter_map(numbered).chain(in_use.iter().copied()).collect();

        let mut allowed: Vec<_> =
            links.into_iter().filter_map(|(pair, cost)| Some((numbered(pair)?, cost))).collect();
        // Of a link and its reverse, the cheaper counts.
        allowed.sort_by_key(|&((from, _), cost)| (cost, from));
        let mut pairs: BTreeMap<_, Edge> = BTreeMap::new();
        for ((from, to), cost) in allowed {
            (pairs.entry((from.min(to), from.max(to))))
                .and_modify(|edge| edge.reversible = edge.cost == cost)
                .or_insert(Edge { from, to, cost, reversible: false });
        }
        let (edges, penalties) = (pairs.into_values().collect(), BTreeMap::new());
        Self { names, places, edges, in_use, dialled, open: false, penalties }
    }

    fn index(&self, name: &str) -> Option<usize> {
        self.names.binary_search(&name).ok()
    }

    fn is_in_use(&self, a: usize, b: usize) -> bool {
        self.in_use.contains(&(a, b)) || self.in_use.contains(&(b, a))
    }

    fn touches_leaf(&self, edge: &Edge) -> bool {
        self.places[edge.from].is_leaf() || self.places[edge.to].is_leaf()
    }

    /// The ways along `edges`, with their costs, that a path from `root` may take. It leaves no leaf
    /// but the root's own.
    fn steps(&self, edges: &[Edge], root: usize) -> Vec<(usize, usize, u64)> {
        let ways =
            edges.iter().flat_map(|it| [(it.from, it.to, it.cost), (it.to, it.from, it.cost)]);
        let may_take = |(from, to, _): &(usize, usize, u64)| {
            let from = self.places[*from];
            !from.is_leaf() || [*to, root].iter().any(|it| self.places[*it].site == from.site)
        };
        ways.filter(may_take).collect()
    }

    /// The cost of the cheapest path by `steps` from `start` to each broker that it reaches.
    fn distances(&self, steps: &[(usize, usize, u64)], start: usize) -> BTreeMap<usize, u64> {
        let mut graph = DiGraph::<(), u64, usize>::default();
        for _ in &self.names {
            graph.add_node(());
        }
        graph.extend_with_edges(steps.iter().copied());
        let found = dijkstra(&graph, start.into(), None, |edge| *edge.weight());
        found.into_iter().map(|(node, distance)| (node.index(), distance)).collect()
    }

    /// Of `candidates`, the one whose farthest peer is nearest, and then whose peers are nearest in
    /// all.
    pub fn most_central(&self, candidates: impl Fn(&str) -> bool) -> Option<&'a str> {
        let candidates = (0..self.names.len()).filter(|&broker| candidates(self.names[broker]));
        let best = candidates.take(if self.open { 1 } else { usize::MAX }).min_by_key(|&broker| {
            let distances = self.distances(&self.steps(&self.edges, broker), broker);
            (distances.values().max().copied(), distances.values().sum::<u64>())
        });
        best.map(|broker| self.names[broker])
    }

    /// The sound links, and as few of the others as will join every broker. A high cost for those
    /// would not do: around a home that is cut off, it would send every path through the home.
    ///
    /// Leaves come last, so that none is counted on to join two other brokers.
    fn usable(&self, rank: impl Fn(&Edge) -> Rank) -> Vec<Edge> {
        let is_leaving = |end| self.penalties.get(&end) == Some(&Rank::Spare);
        // A site that is away must not keep a broker from leaving.
        let detains = |it: &Edge| {
            self.places[it.from].site != self.places[it.to].site
                && (is_leaving(it.from) || is_leaving(it.to))
        };
        let mut ranked: Vec<_> = self.edges.iter().map(|edge| (rank(edge), *edge)).collect();
        ranked.sort_by_key(|(rank, it)| {
            (self.touches_leaf(it), *rank, detains(it), !self.is_in_use(it.from, it.to), it.cost)
        });
        let mut joined = UnionFind::new(self.names.len());
        ranked.retain(|(rank, edge)| joined.union(edge.from, edge.to) || *rank == Rank::Sound);
        let weighted = |(rank, edge): (Rank, Edge)| Edge {
            cost: edge.cost + if rank == Rank::Dead { DEAD_COST } else { 0 },
            ..edge
        };
        ranked.into_iter().map(weighted).collect()
    }

    /// Each broker's neighbour on a cheapest path from `home`. For a home at a leaf, the paths start
    /// at the first cluster's broker that is nearest to it. A removed site has a root of its own.
    ///
    /// Each takes one link that ends a cheapest path to it, and prefers one that is in use. Costs
    /// are positive, so no link can serve both its ends: the choices are independent, and no other
    /// cheapest-path tree keeps more bridges.
    fn parents(&self, edges: &[Edge], home: usize) -> BTreeMap<usize, usize> {
        let mut roots = Vec::from_iter(0..self.names.len());
        if self.places[home].is_leaf() {
            let distances = self.distances(&self.steps(edges, home), home);
            let distance = |it: &usize| distances.get(it).copied().unwrap_or(u64::MAX);
            roots.sort_by_key(|it| (!self.places[*it].site.is_empty(), distance(it)));
        } else {
            roots.swap(0, home);
        }
        let mut parents: BTreeMap<usize, usize> = BTreeMap::new();
        while let Some(&root) = roots.first() {
            let mut steps = self.steps(edges, root);
            let waiting = BTreeSet::from_iter(roots.iter().copied());
            steps.retain(|(_, to, _)| waiting.contains(to));
            let distances = self.distances(&steps, root);
            for (parent, child, cost) in steps {
                if distances.get(&parent).is_some_and(|it| it + cost == distances[&child]) {
                    let chosen = parents.entry(child).or_insert(parent);
                    let merit = |parent| (!self.is_in_use(parent, child), parent);
                    *chosen = merit(*chosen).min(merit(parent)).1;
                }
            }
            roots.retain(|broker| !distances.contains_key(broker));
        }
        parents
    }

    /// A cheapest-path tree from `home`, over healthy links wherever there are any.
    pub fn tree(&self, home: &str, assessment: &Assessment) -> Tree<'a> {
        let Some(home) = self.index(home) else { return Tree::default() };
        let problems: BTreeMap<_, _> = (assessment.links.iter())
            .filter_map(|((a, b), problem)| Some(((self.index(a)?, self.index(b)?), *problem)))
            .collect();
        let problem = |edge: &Edge| problems.get(&(edge.from.min(edge.to), edge.from.max(edge.to)));
        let is_absent = |broker: usize| assessment.absent.contains(self.names[broker]);
        let health = |edge: &Edge| match problem(edge) {
            _ if is_absent(edge.from) || is_absent(edge.to) => Rank::Dead,
            Some(LinkProblem::Dead) => Rank::Dead,
            Some(LinkProblem::Recovering) => Rank::Recovering,
            None if assessment.is_unsure && !self.is_in_use(edge.from, edge.to) => Rank::Spare,
            None => Rank::Sound,
        };
        let usable = self.usable(|edge| {
            let penalties = [edge.from, edge.to].map(|end| self.penalties.get(&end));
            penalties.into_iter().flatten().copied().fold(health(edge), Rank::max)
        });
        let parents = self.parents(&usable, home);

        let (mut tree, mut sound) = (Tree::default(), Vec::new());
        let named = |(from, to): (usize, usize)| (self.names[from], self.names[to]);
        for edge in &self.edges {
            let ways = [(edge.from, edge.to), (edge.to, edge.from)];
            let uplink =
                ways.into_iter().find(|(child, parent)| parents.get(child) == Some(parent));
            // If either end may dial, the one that dials already is kept. Otherwise the child
            // dials.
            let chosen = ways.into_iter().find(|way| self.dialled.contains(way)).or(uplink);
            let pair = named(chosen.filter(|_| edge.reversible).unwrap_or(ways[0]));
            match (uplink, problem(edge)) {
                (Some(_), _) => tree.bridges.push(pair),
                (None, Some(_)) => tree.avoided.push(pair),
                (None, None) => sound.push((edge, pair)),
            }
        }
        // A leaf's link guards nothing but the leaf, so it must not be taken for another's guard.
        sound.sort_by_key(|(edge, _)| (self.touches_leaf(edge), edge.cost));
        let ends: Vec<_> = sound.iter().map(|(edge, _)| [edge.from, edge.to]).collect();
        let chosen = spares::choose(self.names.len(), &parents, &ends);
        tree.standby.clone_from(&tree.avoided);
        for ((edge, pair), is_spare) in sound.into_iter().zip(chosen) {
            tree.spares.extend(is_spare.then_some(pair));
            // Nobody dials the rest, so there is no direction to keep.
            tree.standby.push(if is_spare { pair } else { named((edge.from, edge.to)) });
        }
        tree
    }
}
