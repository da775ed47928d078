//! Tells the other brokers which topics this one fans out to, so that its restart gives a gap only
//! to the subscribers of those.
//!
//! A peer is *informed* while it has taken the whole list, and the log says who is. One that is
//! slow or out of reach is *struck off*, and is informed no more. A fan-out waits until each peer
//! has either taken its topic or been struck off in the log. So after a crash a peer knows the
//! topics that it may have missed, or the log shows that it does not.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    Destination,
    internal::v1::{Lane, TopicsUpdate, envelope::Body},
};

use crate::{network::Network, plan::BrokerId};

/// Past this, new topics are listed by their first word, and past twice this as all topics.
const MAX_EXACT_TOPICS: usize = 128;
/// How long a peer has to take a new topic before it is struck off.
const ANSWER_MS: u64 = 100;
/// A topic that has not been used for this long leaves the list at the next sweep.
const IDLE_MS: u64 = 10_000;
const SWEEP_MS: u64 = 2_000;
/// How long topics stay listed for a peer that was struck off and may have missed them.
const AWAY_MS: u64 = 300_000;
/// Stands for all reply addresses, which are too many to list.
const REPLIES: &str = "reply.";

/// By name. A key that is empty, or ends in a dot, stands for all names that start with it.
type Topics = BTreeMap<Box<str>, ListedTopic>;

struct ListedTopic {
    version: u64,
    added_at: u64,
    used_at: u64,
}

struct Peer {
    /// The version that it has taken on this life of the channel, or zero.
    taken: u64,
    /// Unset while it is informed.
    struck_at: Option<u64>,
    /// It may have missed fan-outs to topics that are not on the list.
    missed_others: bool,
}

#[derive(Default)]
pub struct Announcer {
    topics: Topics,
    version: u64,
    peers: BTreeMap<BrokerId, Peer>,
    /// The peers that the log is to call informed, in order.
    informed: Vec<BrokerId>,
    /// The peers that the log could call informed after a crash.
    logged: BTreeSet<BrokerId>,
    /// Topics up to this version may be fanned out.
    announced: u64,
    /// This is the broker's first life, and no topic has left the list.
    is_new: bool,
    /// As the peers were last told. See [`Ending::Closed`].
    is_closed: bool,
    swept_at: u64,
}

fn pattern(key: &str) -> String {
    let rest = if key.is_empty() || key.ends_with('.') { ">" } else { "" };
    format!("topic:{key}{rest}")
}

/// The first word of a name with its dot, unless that is its only word.
fn first_word(name: &str) -> Option<&str> {
    name.find('.').map(|dot| &name[..=dot])
}

/// The key that covers a topic, if it is listed.
fn listed_as<'a>(topics: &Topics, topic: &'a Destination) -> Option<&'a str> {
    let keys = [Some(topic.name()), first_word(topic.name()), Some("")];
    keys.into_iter().flatten().find(|key| topics.contains_key(*key))
}

impl Peer {
    /// A peer that the log does not call informed.
    const UNINFORMED: Self = Self { taken: 0, struck_at: Some(0), missed_others: true };

    /// Whether the peer has a list, and is too well connected to have reset the channel.
    fn is_in_touch(&self, network: &Network, broker: BrokerId) -> bool {
        self.taken > 0 && network.is_reachable(broker) && !network.is_stuck(broker, Lane::Live)
    }
}

impl Announcer {
    /// `informed` is what the log says from the last life of this broker.
    pub fn new(informed: &[BrokerId], first_life: bool) -> Self {
        let peer = |id: &BrokerId| (*id, Peer { taken: 0, struck_at: None, missed_others: false });
        Self {
            version: 1,
            peers: informed.iter().map(peer).collect(),
            informed: informed.to_vec(),
            logged: informed.iter().copied().collect(),
            is_new: first_life,
            ..Self::default()
        }
    }

    /// Lists the topic, and says whether it may be fanned out to yet.
    pub fn announce(&mut self, network: &mut Network, topic: &Destination) -> bool {
        self.list(network, topic, ANSWER_MS)
    }

    /// For a fan-out whose messages are being logged. Whoever has not taken the topic is struck
    /// off at once, so that the log says both or neither.
    pub fn announce_logged(&mut self, network: &mut Network, topic: &Destination) {
        self.list(network, topic, 0);
    }

    fn list(&mut self, network: &mut Network, topic: &Destination, patience_ms: u64) -> bool {
        let now = network.now();
        let key = listed_as(&self.topics, topic).unwrap_or_else(|| self.add(network, topic));
        let Some(listed) = self.topics.get_mut(key) else { return false };
        listed.used_at = now;
        let (version, is_overdue) = (listed.version, now >= listed.added_at + patience_ms);
        if version <= self.announced {
            return true;
        }
        for (broker, peer) in &mut self.peers {
            if !peer.is_in_touch(network, *broker) || peer.taken < version && is_overdue {
                peer.struck_at.get_or_insert(now);
            }
        }
        self.refresh(network);
        version <= self.announced
    }

    fn add<'a>(&mut self, network: &mut Network, topic: &'a Destination) -> &'a str {
        let key = match self.topics.len() / MAX_EXACT_TOPICS {
            _ if topic.reply_address().is_some() => REPLIES,
            0 => topic.name(),
            1 => first_word(topic.name()).unwrap_or(topic.name()),
            _ => "",
        };
        self.publish(network, TopicsUpdate { added: vec![pattern(key)], ..Default::default() });
        let now = network.now();
        let listed = ListedTopic { version: self.version, added_at: now, used_at: now };
        self.topics.insert(key.into(), listed);
        key
    }

    fn publish(&mut self, network: &mut Network, change: TopicsUpdate) {
        self.version += 1;
        let update = TopicsUpdate { version: self.version, is_closed: self.is_closed, ..change };
        let peers: Vec<_> = self.peers.keys().copied().collect();
        network.multicast(&peers, Lane::Live, Body::TopicsUpdate(update), None);
    }

    /// Works out who is informed, and which topics may be fanned out.
    pub fn refresh(&mut self, network: &Network) {
        self.peers.retain(|broker, _| network.wiring().contains(*broker));
        self.informed.clear();
        for (broker, peer) in &mut self.peers {
            let is_current = peer.taken == self.version;
            if peer.struck_at.is_some() && is_current && peer.is_in_touch(network, *broker) {
                (peer.struck_at, peer.missed_others) = (None, false);
                self.logged.insert(*broker);
            }
            self.informed.extend(peer.struck_at.is_none().then_some(broker));
        }
        let taken = |broker: &BrokerId| match self.peers.get(broker) {
            Some(peer) if peer.is_in_touch(network, *broker) => peer.taken,
            Some(_) => 0,
            None => u64::MAX,
        };
        self.announced = self.logged.iter().map(taken).min().unwrap_or(u64::MAX);
    }

    pub fn opened(&mut self, network: &mut Network, broker: BrokerId) {
        let update = TopicsUpdate {
            version: self.version,
            added: self.topics.keys().map(|key| pattern(key)).collect(),
            removed: Vec::new(),
            missed_others: self.peers.entry(broker).or_insert(Peer::UNINFORMED).missed_others,
            is_new: self.is_new,
            is_closed: self.is_closed,
        };
        network.send(broker, Lane::Live, Body::TopicsUpdate(update));
    }

    /// Notes the version that a peer has taken. Zero says that the channel to it has closed.
    pub fn taken(&mut self, network: &Network, broker: BrokerId, version: u64) {
        self.peers.entry(broker).and_modify(|peer| peer.taken = version);
        self.refresh(network);
    }

    pub fn informed(&self) -> &[BrokerId] {
        &self.informed
    }

    /// The latest list of informed peers in the log has committed. Says whether that may let a
    /// fan-out go.
    pub fn committed(&mut self, network: &Network, informed: &[BrokerId]) -> bool {
        let has_shrunk = informed.len() < self.logged.len() && informed == self.informed;
        if has_shrunk {
            self.logged = informed.iter().copied().collect();
            self.refresh(network);
        }
        has_shrunk
    }

    /// Strikes every peer off, since the log is not the one that earlier lives wrote.
    pub fn distrust_log(&mut self) {
        self.peers.values_mut().for_each(|peer| *peer = Peer::UNINFORMED);
    }

    /// Whether an earlier life may have fanned out to topics that `broker` has not heard of.
    pub fn owes_gap(&self, broker: BrokerId) -> bool {
        !self.is_new && self.peers.get(&broker).is_none_or(|peer| peer.missed_others)
    }

    pub fn is_sweep_due(&self, now: u64, is_closed: bool) -> bool {
        now >= self.swept_at + SWEEP_MS || is_closed != self.is_closed
    }

    /// Takes idle topics off the list; or all, if the broker is ending. The `pending` ones have
    /// fan-outs to come, and stay.
    pub fn sweep<'a>(
        &mut self,
        network: &mut Network,
        pending: impl Iterator<Item = &'a Destination>,
        ending: Ending,
    ) {
        let now = network.now();
        let pending: BTreeSet<_> = pending.filter_map(|it| listed_as(&self.topics, it)).collect();
        let struck = self.peers.values().filter_map(|peer| peer.struck_at);
        let needed = struck.filter(|at| now < at + AWAY_MS).min().unwrap_or(u64::MAX);
        let idle_before = match ending {
            Ending::No => needed.min(now.saturating_sub(IDLE_MS)),
            Ending::Stopping | Ending::Closed => u64::MAX,
        };
        let idle = self.topics.extract_if(.., |key, listed| {
            listed.used_at < idle_before && !pending.contains(&**key)
        });
        let removed: Vec<_> = idle.map(|(key, _)| pattern(&key)).collect();
        let was_closed = std::mem::replace(&mut self.is_closed, ending == Ending::Closed);
        self.swept_at = now;
        if !removed.is_empty() {
            self.is_new = false;
            self.peers.values_mut().for_each(|it| it.missed_others |= it.struck_at.is_some());
        }
        if !removed.is_empty() || was_closed != self.is_closed {
            self.publish(network, TopicsUpdate { removed, ..Default::default() });
        }
    }
}

/// Whether a broker expects to fan out no more.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    No,
    Stopping,
    /// It is about to be removed from the network, and has no producers left.
    Closed,
}
