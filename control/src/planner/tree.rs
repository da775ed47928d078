//! Picks the links that become bridges.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::{algo::dijkstra, graph::UnGraph, unionfind::UnionFind};
use spanmq_api::internal::v1::{Link, Plan};

use super::{
    history::{Assessment, LinkProblem},
    spares,
};
use crate::{manifest::Network, plan::named_links};

/// The broker that dials, and the one that is dialled.
pub type DirectedLink<'a> = (&'a str, &'a str);

/// The allowed links, one for each pair of brokers. Brokers are numbered in the order of their
/// names, so that ties break the same way however the manifest is ordered.
pub struct Graph<'a> {
    names: Vec<&'a str>,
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
        let links = network.spec().links.as_ref().map(|links| {
            links.iter().map(|it| ((&*it.from, &*it.to), it.cost.unwrap_or(1).into())).collect()
        });
        Self::with(network.broker_names().collect(), links, last)
    }

    /// The links of `plan` itself, which does not know their costs.
    pub fn of_plan(plan: &'a Plan) -> Self {
        let links = named_links(plan, &plan.bridges).chain(named_links(plan, &plan.standby));
        let names = plan.brokers.iter().map(|broker| broker.name.as_str()).collect();
        let leaving =
            plan.brokers.iter().filter(|it| it.leaving).map(|it| (&*it.name, Rank::Spare));
        Self::with(names, Some(links.map(|pair| (pair, 1)).collect()), plan).penalized(leaving)
    }

    /// Adds brokers that are on their way out, with the links that they have had. They hang on as
    /// leaves, except where only `newcomers`, which have yet to start, could take their place.
    pub fn with_leaving(
        self,
        leaving: &[&'a str],
        newcomers: &[&str],
        home: &'a str,
        last: &'a Plan,
    ) -> Self {
        if leaving.is_empty() {
            return self;
        }
        let names: Vec<_> = self.names.iter().chain(leaving).copied().collect();
        let ways = self.edges.iter().flat_map(|edge| {
            let (from, to) = (self.names[edge.from], self.names[edge.to]);
            [((from, to), edge.cost)]
                .into_iter()
                .chain(edge.reversible.then_some(((to, from), edge.cost)))
        });
        let old = named_links(last, &last.bridges).chain(named_links(last, &last.standby));
        let old = old.filter(|(from, to)| leaving.contains(from) || leaving.contains(to));
        let mut links: Vec<_> = ways.chain(old.map(|pair| (pair, 1))).collect();
        // One that has no link left to a broker that stays must still reach the new homes.
        let mut joined = UnionFind::new(names.len());
        let numbers: BTreeMap<_, _> = names.iter().copied().zip(0_usize..).collect();
        let mut join = |(from, to): DirectedLink| {
            numbers.get(from).zip(numbers.get(to)).is_some_and(|(a, b)| joined.union(*a, *b))
        };
        links.iter().for_each(|(pair, _)| _ = join(*pair));
        links.extend(leaving.iter().map(|name| ((*name, home), 1)).filter(|(pair, _)| join(*pair)));

        let late = newcomers.iter().map(|name| (*name, Rank::Recovering));
        let spare = leaving.iter().map(|name| (*name, Rank::Spare));
        Self::with(names, Some(links), last).penalized(late.chain(spare))
    }

    fn penalized<'b>(mut self, brokers: impl Iterator<Item = (&'b str, Rank)>) -> Self {
        self.penalties =
            brokers.filter_map(|(name, rank)| Some((self.index(name)?, rank))).collect();
        self
    }

    fn with(mut names: Vec<&'a str>, links: Option<Vec<(DirectedLink, u64)>>, last: &Plan) -> Self {
        names.sort_unstable();
        let index = |name: &str| names.binary_search(&name).ok();
        let numbered = |(from, to): DirectedLink| index(from).zip(index(to));
        let in_use: BTreeSet<_> = named_links(last, &last.bridges).filter_map(numbered).collect();
        let ready = named_links(last, &last.avoided).chain(named_links(last, &last.spares));
        let dialled = ready.filter_map(numbered).chain(in_use.iter().copied()).collect();

        let mut allowed: Vec<((usize, usize), u64)> = match &links {
            Some(links) => {
                links.iter().filter_map(|&(pair, cost)| Some((numbered(pair)?, cost))).collect()
            }
            None => (0..names.len())
                .flat_map(|b| (0..b).flat_map(move |a| [((a, b), 1), ((b, a), 1)]))
                .collect(),
        };
        // Of a link and its reverse, the cheaper counts.
        allowed.sort_by_key(|&((from, _), cost)| (cost, from));
        let mut pairs: BTreeMap<_, Edge> = BTreeMap::new();
        for ((from, to), cost) in allowed {
            (pairs.entry((from.min(to), from.max(to))))
                .and_modify(|edge| edge.reversible = edge.cost == cost)
                .or_insert(Edge { from, to, cost, reversible: false });
        }
        let (edges, penalties) = (pairs.into_values().collect(), BTreeMap::new());
        Self { names, edges, in_use, dialled, open: links.is_none(), penalties }
    }

    fn index(&self, name: &str) -> Option<usize> {
        self.names.binary_search(&name).ok()
    }

    fn is_in_use(&self, a: usize, b: usize) -> bool {
        self.in_use.contains(&(a, b)) || self.in_use.contains(&(b, a))
    }

    /// The cost of the cheapest path over `edges` from `start` to each broker.
    fn distances(&self, edges: &[Edge], start: usize) -> Vec<u64> {
        let mut graph = UnGraph::<(), u64, usize>::default();
        for _ in &self.names {
            graph.add_node(());
        }
        graph.extend_with_edges(edges.iter().map(|edge| (edge.from, edge.to, edge.cost)));
        let found = dijkstra(&graph, start.into(), None, |edge| *edge.weight());
        graph.node_indices().map(|node| found.get(&node).copied().unwrap_or(0)).collect()
    }

    /// Of `candidates`, the one whose farthest peer is nearest, and then whose peers are nearest in
    /// all.
    pub fn most_central(&self, candidates: impl Fn(&str) -> bool) -> Option<&'a str> {
        let candidates = (0..self.names.len()).filter(|&broker| candidates(self.names[broker]));
        let best = candidates.take(if self.open { 1 } else { usize::MAX }).min_by_key(|&broker| {
            let distances = self.distances(&self.edges, broker);
            (distances.iter().max().copied(), distances.iter().sum::<u64>())
        });
        best.map(|broker| self.names[broker])
    }

    /// The sound links, and as few of the others as will join every broker. A high cost for those
    /// would not do: around a home that is cut off, it would send every path through the home.
    fn usable(&self, rank: impl Fn(&Edge) -> Rank) -> Vec<Edge> {
        let mut ranked: Vec<_> = self.edges.iter().map(|edge| (rank(edge), *edge)).collect();
        ranked.sort_by_key(|(rank, it)| (*rank, !self.is_in_use(it.from, it.to), it.cost));
        let mut joined = UnionFind::new(self.names.len());
        ranked.retain(|(rank, edge)| joined.union(edge.from, edge.to) || *rank == Rank::Sound);
        ranked.into_iter().map(|(_, edge)| edge).collect()
    }

    /// Each broker's neighbour on a cheapest path from `home`.
    ///
    /// Each takes one link that ends a cheapest path to it, and prefers one that is in use. Costs
    /// are positive, so no link can serve both its ends: the choices are independent, and no other
    /// cheapest-path tree keeps more bridges.
    fn parents(&self, edges: &[Edge], home: usize) -> BTreeMap<usize, usize> {
        let distances = self.distances(edges, home);
        let mut parents: BTreeMap<usize, usize> = BTreeMap::new();
        for edge in edges {
            for (parent, child) in [(edge.from, edge.to), (edge.to, edge.from)] {
                if distances[parent] + edge.cost == distances[child] {
                    let chosen = parents.entry(child).or_insert(parent);
                    let merit = |parent| (!self.is_in_use(parent, child), parent);
                    *chosen = merit(*chosen).min(merit(parent)).1;
                }
            }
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
        sound.sort_by_key(|(edge, _)| edge.cost);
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
