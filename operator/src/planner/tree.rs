//! Picks the links that become bridges.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::{algo::dijkstra, graph::UnGraph};

use crate::manifest::Network;

/// The broker that dials, and the one that is dialled.
pub type Pair<'a> = (&'a str, &'a str);

/// The allowed links, one for each pair of brokers. Brokers are numbered in the order of their
/// names, so that ties break the same way however the manifest is ordered.
pub struct Graph<'a> {
    names: Vec<&'a str>,
    edges: Vec<Edge>,
    graph: UnGraph<(), u64, usize>,
    /// The last plan's bridges.
    in_use: BTreeSet<(usize, usize)>,
    /// The manifest has no `links`, so every broker is as central as any other.
    open: bool,
}

#[derive(Clone, Copy)]
struct Edge {
    from: usize,
    to: usize,
    cost: u64,
    /// `to` may dial too, at the same cost.
    reversible: bool,
}

impl<'a> Graph<'a> {
    pub fn new(network: &'a Network, last_bridges: &BTreeSet<Pair>) -> Self {
        let mut names: Vec<&str> = network.broker_names().collect();
        names.sort_unstable();
        let index = |name: &str| names.binary_search(&name).ok();
        let in_use =
            last_bridges.iter().filter_map(|(from, to)| index(from).zip(index(to))).collect();

        let mut allowed: Vec<(usize, usize, u64)> = match &network.spec().links {
            Some(links) => (links.iter())
                .filter_map(|link| {
                    Some((index(&link.from)?, index(&link.to)?, link.cost.unwrap_or(1).into()))
                })
                .collect(),
            None => (0..names.len())
                .flat_map(|b| (0..b).flat_map(move |a| [(a, b, 1), (b, a, 1)]))
                .collect(),
        };
        // Of a link and its reverse, the cheaper counts.
        allowed.sort_by_key(|&(from, _, cost)| (cost, from));
        let mut pairs: BTreeMap<_, Edge> = BTreeMap::new();
        for (from, to, cost) in allowed {
            (pairs.entry((from.min(to), from.max(to))))
                .and_modify(|edge| edge.reversible = edge.cost == cost)
                .or_insert(Edge { from, to, cost, reversible: false });
        }

        let edges: Vec<Edge> = pairs.into_values().collect();
        let mut graph = UnGraph::default();
        for _ in &names {
            graph.add_node(());
        }
        graph.extend_with_edges(edges.iter().map(|edge| (edge.from, edge.to, edge.cost)));
        Self { names, edges, graph, in_use, open: network.spec().links.is_none() }
    }

    /// The cost of the cheapest path from `start` to each broker.
    fn distances(&self, start: usize) -> Vec<u64> {
        let found = dijkstra(&self.graph, start.into(), None, |edge| *edge.weight());
        self.graph.node_indices().map(|node| found.get(&node).copied().unwrap_or(0)).collect()
    }

    /// Of `candidates`, the one whose farthest peer is nearest, and then whose peers are nearest in
    /// all.
    pub fn most_central(&self, candidates: impl Fn(&str) -> bool) -> Option<&'a str> {
        let candidates = (0..self.names.len()).filter(|&broker| candidates(self.names[broker]));
        let best = candidates.take(if self.open { 1 } else { usize::MAX }).min_by_key(|&broker| {
            let distances = self.distances(broker);
            (distances.iter().max().copied(), distances.iter().sum::<u64>())
        });
        best.map(|broker| self.names[broker])
    }

    /// The bridges of a cheapest-path tree from `home`, and the links that stand by.
    ///
    /// Each broker takes one link that ends a cheapest path to it, and prefers one that is in use.
    /// Costs are positive, so no link can serve both its ends: the choices are independent, and no
    /// other cheapest-path tree keeps more bridges.
    pub fn tree(&self, home: &str) -> (Vec<Pair<'a>>, Vec<Pair<'a>>) {
        let distances = self.distances(self.names.binary_search(&home).unwrap_or(0));
        let is_in_use = |a, b| self.in_use.contains(&(a, b)) || self.in_use.contains(&(b, a));
        let mut parents: BTreeMap<usize, usize> = BTreeMap::new();
        for edge in &self.edges {
            for (parent, child) in [(edge.from, edge.to), (edge.to, edge.from)] {
                if distances[parent] + edge.cost == distances[child] {
                    let chosen = parents.entry(child).or_insert(parent);
                    if is_in_use(parent, child) && !is_in_use(*chosen, child) {
                        *chosen = parent;
                    }
                }
            }
        }

        let (mut bridges, mut standby) = (Vec::new(), Vec::new());
        let named = |from: usize, to: usize| (self.names[from], self.names[to]);
        for &Edge { from, to, reversible, .. } in &self.edges {
            let is_uplink = |(child, parent): &(usize, usize)| parents.get(child) == Some(parent);
            match [(from, to), (to, from)].into_iter().find(is_uplink) {
                None => standby.push(named(from, to)),
                Some(_) if !reversible => bridges.push(named(from, to)),
                // Where either may dial, the one that does goes on, and else the farther one dials.
                Some((child, parent)) if self.in_use.contains(&(parent, child)) => {
                    bridges.push(named(parent, child));
                }
                Some((child, parent)) => bridges.push(named(child, parent)),
            }
        }
        bridges.sort_unstable();
        standby.sort_unstable();
        (bridges, standby)
    }
}
