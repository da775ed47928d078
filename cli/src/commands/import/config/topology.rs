//! Works out which broker each connector dials, and makes the manifest's brokers and links of that.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use serde_json::{Value, json};
use spanmq_api::limits::MAX_BROKERS;

use super::{
    brokers::{Broker, Connector},
    names::{self, label},
    uri::{Address, Peer},
    xml::Place,
};

/// Bounds the work of matching them with brokers.
const MAX_ADDRESSES: usize = 8_192;

pub struct Topology {
    pub brokers: Vec<Value>,
    pub links: Vec<Value>,
}

/// A broker of a file, or a host that is dialled and has no file.
struct Node<'a> {
    place: Place<'a>,
    wish: &'a str,
    /// The node that stands for it: itself, or the first of a master and its slaves.
    lead: usize,
    is_replicated: bool,
}

/// A connector's wish for one broker, by its addresses.
struct Dial<'a> {
    from: usize,
    connector: &'a Connector<'a>,
    addresses: &'a [Address],
}

struct Graph<'a> {
    /// These are the first nodes.
    brokers: &'a [Broker<'a>],
    nodes: Vec<Node<'a>>,
    known: BTreeMap<&'a Address, usize>,
}

impl Topology {
    /// `peers` are the user's answers, and `name_length` the most that a broker's name may have.
    pub fn of<'a>(
        brokers: &'a [Broker<'a>],
        peers: &[(String, String)],
        name_length: usize,
    ) -> Result<Self, String> {
        let (mut dials, mut links) = (Vec::new(), Vec::new());
        let connectors = brokers.iter().enumerate().flat_map(|(from, broker)| {
            broker.connectors.iter().map(move |connector| (from, connector))
        });
        let peers_of =
            |(from, it): (usize, &'a Connector)| it.peers.iter().map(move |peer| (from, it, peer));
        let all = Vec::from_iter(connectors.flat_map(peers_of));
        let count = |peer: &Peer| if let Peer::Broker(it) = peer { it.len() } else { 1 };
        if brokers.len() > 3 * MAX_BROKERS
            || all.iter().map(|it| count(it.2)).sum::<usize>() > MAX_ADDRESSES
        {
            return Err("these files have more brokers or connectors than a network can".into());
        }
        for (from, connector, peer) in all {
            match peer {
                Peer::Broker(addresses) => dials.push(Dial { from, connector, addresses }),
                Peer::Group(group) => {
                    let is_member = |to: &usize| *to != from && brokers[*to].groups.contains(group);
                    let members = Vec::from_iter((0..brokers.len()).filter(is_member));
                    if members.is_empty() {
                        connector.place.note(
                            "networkConnector is not carried over: no other broker of these files \
                             is in its multicast group",
                        );
                    }
                    links.extend(members.into_iter().map(|to| (from, to, connector)));
                }
            }
        }
        let mut graph = Graph::new(brokers);
        graph.identify(&dials, peers)?;
        graph.guess(&dials);
        links.extend(dials.iter().map(|dial| (dial.from, graph.target(dial), dial.connector)));
        Ok(graph.finish(&links, name_length))
    }
}

impl<'a> Graph<'a> {
    fn new(brokers: &'a [Broker<'a>]) -> Self {
        let is_ambiguous = brokers.iter().filter(|it| it.has_default_name()).count() > 1;
        let node = |(lead, it): (usize, &'a Broker)| {
            let by_file = it.file_name().filter(|_| is_ambiguous && it.has_default_name());
            let wish = by_file.unwrap_or(&it.name);
            Node { place: it.place, wish, lead, is_replicated: it.is_replicated }
        };
        let nodes = brokers.iter().enumerate().map(node).collect();
        let mut graph = Self { brokers, nodes, known: BTreeMap::new() };
        // In a network of ActiveMQ brokers, only a master and its slaves may share a name.
        for (at, broker) in brokers.iter().enumerate().filter(|(_, it)| !it.has_default_name()) {
            graph.merge(brokers.iter().position(|it| it.name == broker.name).unwrap_or(at), at);
        }
        graph
    }

    fn merge(&mut self, one: usize, other: usize) {
        let [one, other] = [one, other].map(|at| self.nodes[at].lead);
        let (first, second) = (one.min(other), one.max(other));
        self.nodes[first].is_replicated |= first != second;
        self.nodes.iter_mut().filter(|it| it.lead == second).for_each(|it| it.lead = first);
    }

    /// The one broker, or master with its slaves, that passes a test.
    fn only(&self, test: impl Fn(usize, &Broker) -> bool) -> Option<usize> {
        let passing = self.brokers.iter().enumerate().filter(|(at, it)| test(*at, it));
        let leads = BTreeSet::from_iter(passing.map(|(at, _)| self.nodes[at].lead));
        leads.first().copied().filter(|_| leads.len() == 1)
    }

    /// Finds the brokers that addresses name beyond doubt.
    fn identify(&mut self, dials: &[Dial<'a>], peers: &[(String, String)]) -> Result<(), String> {
        let mut given = BTreeMap::new();
        for (host, name) in peers {
            let is_named = |_, it: &Broker| {
                it.name == *name
                    || label(&it.name) == *name
                    || it.place.file.path == Path::new(name)
            };
            let unknown =
                || format!("--peer {host}={name}: that is not the name or the file of one broker");
            given.insert(host.to_lowercase(), self.only(is_named).ok_or_else(unknown)?);
        }
        for address in dials.iter().flat_map(|dial| dial.addresses) {
            let hosts = [label(&address.host), label(address.short_host())];
            let is_host = |name: &str| !address.is_local() && hosts.contains(&label(name));
            let found = (given.get(&address.to_string()).or(given.get(&address.host)).copied())
                .or_else(|| self.only(|_, it| it.listens_at.contains(address)))
                .or_else(|| self.only(|_, it| is_host(&it.name)))
                .or_else(|| self.only(|_, it| it.file_name().is_some_and(is_host)))
                .or_else(|| self.only(|_, it| address.is_local() && has_port(it, address)));
            self.known.extend(found.map(|broker| (address, broker)));
        }
        Ok(())
    }

    /// Takes an unknown host for the one broker that has its port and does not dial it, unless
    /// another host may be that broker too.
    fn guess(&mut self, dials: &[Dial<'a>]) {
        let mut guesses = Vec::new();
        for dial in
            dials.iter().filter(|it| !it.addresses.iter().any(|it| self.known.contains_key(it)))
        {
            let address = &dial.addresses[0];
            let dialling = dials.iter().filter(|it| it.addresses.contains(address));
            let dialling = BTreeSet::from_iter(dialling.map(|it| self.nodes[it.from].lead));
            let fits = |at: usize, it: &Broker| {
                has_port(it, address) && !dialling.contains(&self.nodes[at].lead)
            };
            guesses.extend(self.only(fits).map(|broker| (dial, address, broker)));
        }
        let mut hosts = BTreeMap::<_, BTreeSet<_>>::new();
        let known = self.known.iter().map(|(address, broker)| (*address, *broker));
        for (address, broker) in known.chain(guesses.iter().map(|it| (it.1, it.2))) {
            hosts.entry(broker).or_default().extend((!address.is_local()).then_some(&address.host));
        }
        for (dial, address, broker) in guesses {
            let is_in_dial = |host: &&String| dial.addresses.iter().any(|it| it.host == **host);
            if hosts[&broker].iter().all(is_in_dial) {
                self.known.insert(address, broker);
                dial.connector.place.note(format_args!(
                    "{address} is taken for the broker at {}, which has that port; if it is not, use --peer",
                    self.brokers[broker].place
                ));
            }
        }
    }

    /// The node that is dialled, which is new if no file has it.
    fn target(&mut self, Dial { connector, addresses, .. }: &Dial<'a>) -> usize {
        let found = Vec::from_iter(addresses.iter().filter_map(|it| self.known.get(it).copied()));
        let target = found.first().copied().unwrap_or_else(|| {
            let (place, lead) = (connector.place, self.nodes.len());
            self.nodes.push(Node { place, wish: addresses[0].short_host(), lead, is_replicated: false });
            place.note(format_args!(
                "no file is known to be that of {}, so it is a broker with no settings; give its file, or use --peer",
                addresses[0]
            ));
            lead
        });
        found.into_iter().for_each(|other| self.merge(target, other));
        let lead = self.nodes[target].lead;
        self.nodes[lead].is_replicated |= addresses.len() > 1;
        self.known.extend(addresses.iter().map(|address| (address, target)));
        target
    }

    fn finish(&self, dialled: &[(usize, usize, &Connector)], name_length: usize) -> Topology {
        let leads = Vec::from_iter((0..self.nodes.len()).filter(|at| self.nodes[*at].lead == *at));
        let wishes = Vec::from_iter(leads.iter().map(|at| self.nodes[*at].wish));
        let names = BTreeMap::from_iter(leads.iter().zip(names::distinct(&wishes, name_length)));
        for (at, broker) in self.brokers.iter().enumerate() {
            let (lead, old) = (self.nodes[at].lead, &broker.name);
            let name = &names[&lead];
            if lead != at {
                broker.place.note(format_args!(
                    "broker {old:?} is taken for a slave of the one at {}; together they are {name:?}, with 3 replicas",
                    self.nodes[lead].place
                ));
            } else if name != old {
                broker.place.note(format_args!("broker {old:?} is named {name:?}"));
            }
        }

        let ends = |from: usize, to: usize| (self.nodes[from].lead, self.nodes[to].lead);
        let directions = BTreeSet::from_iter(dialled.iter().flat_map(|(from, to, it)| {
            [ends(*from, *to)].into_iter().chain(it.is_duplex.then(|| ends(*to, *from)))
        }));
        // A link and its reverse count as one.
        let (mut links, mut linked) = (Vec::new(), BTreeSet::new());
        for (from, to, connector) in dialled {
            let (from, to) = ends(*from, *to);
            if from != to && linked.insert((from.min(to), from.max(to))) {
                links.push((from, to));
            }
            if !directions.contains(&(to, from)) {
                connector
                    .place
                    .note("networkConnector is not duplex, but a link carries messages both ways");
            }
        }
        for apart in apart(&leads, &links) {
            links.push((apart, 0));
            self.nodes[apart].place.note(format_args!(
                "no connector joins {:?} to {:?}, so a link is added: a manifest is one network",
                names[&apart], names[&0]
            ));
        }
        let broker = |at: &usize| {
            let mut broker = json!({"name": names[at]});
            if self.nodes[*at].is_replicated {
                broker["replicas"] = 3.into();
            }
            if let Some(size) = self.brokers.get(*at).and_then(|it| it.storage.as_ref()) {
                broker["template"] = json!({"storage": {"size": size}});
            }
            broker
        };
        Topology {
            brokers: leads.iter().map(broker).collect(),
            links: links
                .iter()
                .map(|(from, to)| json!({"from": names[from], "to": names[to]}))
                .collect(),
        }
    }
}

fn has_port(broker: &Broker, address: &Address) -> bool {
    broker.listens_at.iter().any(|it| it.port == address.port)
}

/// The first node of each part that no links join to node 0.
fn apart(nodes: &[usize], links: &[(usize, usize)]) -> Vec<usize> {
    let mut part = BTreeMap::from_iter(nodes.iter().map(|node| (*node, *node)));
    for (from, to) in links {
        let (first, second) = (part[from].min(part[to]), part[from].max(part[to]));
        part.values_mut().filter(|it| **it == second).for_each(|it| *it = first);
    }
    part.into_iter().filter(|(node, first)| node == first && *node != 0).map(|it| it.0).collect()
}
