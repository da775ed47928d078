//! Which subscribers may have missed something when a channel resets, or a broker leaves them out.
//! Each broker lists the topics that it fans out to, and its trouble concerns only those.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    Pattern,
    internal::v1::{Lane, TopicsTaken, TopicsUpdate, envelope::Body},
    v1::GapReason,
};

use super::{interest::Interests, subscriptions::Subscriptions};
use crate::{
    network::Network,
    plan::{BrokerId, Wiring},
};

/// How long the gap for a reset waits for the new channel's news, so that one gap tells of both.
const REOPEN_MS: u64 = 3_000;
/// More than any broker lists.
const MAX_TOPICS: usize = 1_024;

/// What a broker has said of its fan-outs.
#[derive(Default)]
struct Source {
    /// Unset until it has listed its topics on this channel. Any topic may then be among them.
    topics: Option<BTreeSet<Pattern>>,
    /// It is about to be removed, and will list no more.
    is_closed: bool,
}

/// A gap that the subscribers of some interests have yet to be given.
struct PendingGap {
    interests: BTreeSet<u64>,
    due: u64,
}

#[derive(Default)]
pub struct Gaps {
    /// The brokers that there has been a channel to.
    sources: BTreeMap<BrokerId, Source>,
    /// By the broker that caused each.
    pending: BTreeMap<BrokerId, PendingGap>,
}

impl Gaps {
    fn add(&mut self, broker: BrokerId, interests: BTreeSet<u64>, now: u64) {
        let new = PendingGap { interests: BTreeSet::new(), due: now + REOPEN_MS };
        if !interests.is_empty() {
            self.pending.entry(broker).or_insert(new).interests.extend(interests);
        }
    }

    /// Notes that the interests from version `since` on may have missed a broker's fan-outs.
    pub fn missed(&mut self, interests: &Interests, broker: BrokerId, since: u64, now: u64) {
        let topics = self.sources.get(&broker).and_then(|source| source.topics.as_ref());
        self.add(broker, interests.overlapping(topics, since), now);
    }

    pub fn closed(&mut self, table: &mut Subscriptions, network: &Network, broker: BrokerId) {
        let source = std::mem::take(self.sources.entry(broker).or_default());
        // A broker that is not heard may be fanning out to anything, and cannot say so.
        let (is_heard, has_left) = (network.hears(broker), !network.wiring().contains(broker));
        let topics = source.topics.filter(|_| is_heard || has_left && source.is_closed);
        self.add(broker, table.interests.overlapping(topics.as_ref(), 0), network.now());
        if !is_heard {
            self.deliver(table, network.wiring(), broker);
        }
        if has_left {
            self.sources.remove(&broker);
        }
    }

    /// Takes a change to a broker's list of topics, and answers it.
    pub fn take_topics(
        &mut self,
        interests: &Interests,
        network: &mut Network,
        from: BrokerId,
        update: TopicsUpdate,
    ) {
        // A broker that was never heard before may have had a life that nobody here knows of.
        if self.sources.get(&from).map_or(!update.is_new, |_| update.missed_others) {
            self.add(from, interests.overlapping(None, 0), network.now());
        }
        let parse = |texts: Vec<String>| -> BTreeSet<Pattern> {
            texts.into_iter().filter_map(|text| text.parse().ok()).collect()
        };
        let removed = parse(update.removed);
        // Its answer to these subscribers will not speak for topics that it has ceased to list.
        if let Some(since) = interests.barrier.untaken(from) {
            self.add(from, interests.overlapping(Some(&removed), since), network.now());
        }
        let source = self.sources.entry(from).or_default();
        let topics = source.topics.get_or_insert_default();
        topics.retain(|topic| !removed.contains(topic));
        topics.extend(parse(update.added));
        if topics.len() > MAX_TOPICS {
            *topics = parse(vec!["topic:>".into()]);
        }
        source.is_closed = update.is_closed;
        let taken = TopicsTaken { version: update.version };
        network.send(from, Lane::Control, Body::TopicsTaken(taken));
    }

    pub fn deliver_overdue(&mut self, table: &mut Subscriptions, network: &Network) {
        let slack_ms = 2 * network.farthest_ms();
        let overdue = self.pending.iter().filter(|(_, gap)| gap.due + slack_ms <= network.now());
        for broker in overdue.map(|(broker, _)| *broker).collect::<Vec<_>>() {
            self.deliver(table, network.wiring(), broker);
        }
    }

    /// Gives the gap that this broker has caused, if there is one. No message from it may go first.
    pub fn deliver(&mut self, table: &mut Subscriptions, wiring: &Wiring, broker: BrokerId) {
        let Some(gap) = self.pending.remove(&broker) else { return };
        let detail = match wiring.contains(broker) {
            true => format!("broker {} restarted or was out of reach", wiring.name(broker)),
            false => "a broker left the network".to_owned(),
        };
        let clients = gap.interests.into_iter().flat_map(|id| table.interests.subscribers(id));
        for client in clients.collect::<Vec<_>>() {
            table.push_gap(client, GapReason::Network, &detail);
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.pending.is_empty()
    }
}
