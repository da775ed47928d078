//! Which subscribers may have missed something when a channel resets, or a broker leaves them out.
//! Each broker lists the topics that it fans out to, and its trouble concerns only those.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    Pattern,
    internal::v1::{InterestTaken, Lane, TopicsTaken, TopicsUpdate, envelope::Body},
    v1::GapReason,
};

use super::Live;
use crate::{BrokerId, context::Context};

/// How long the gap for a reset waits for the new channel's news, so that one gap tells of both.
const REOPEN_MS: u64 = 3_000;
/// More than any broker lists.
const MAX_TOPICS: usize = 1_024;

#[derive(Default)]
struct Source {
    /// Unset until it has listed its topics on this channel. Any topic may then be among them.
    topics: Option<BTreeSet<Pattern>>,
    is_closed: bool,
}

/// A gap that is waiting.
struct Owed {
    interests: BTreeSet<u64>,
    due: u64,
}

#[derive(Default)]
pub struct Sources {
    /// The brokers that there has been a channel to.
    known: BTreeMap<BrokerId, Source>,
    owed: BTreeMap<BrokerId, Owed>,
}

impl Sources {
    fn topics(&self, broker: BrokerId) -> Option<&BTreeSet<Pattern>> {
        self.known.get(&broker)?.topics.as_ref()
    }

    fn owe(&mut self, broker: BrokerId, interests: BTreeSet<u64>, now: u64) {
        let new = Owed { interests: BTreeSet::new(), due: now + REOPEN_MS };
        if !interests.is_empty() {
            self.owed.entry(broker).or_insert(new).interests.extend(interests);
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.owed.is_empty()
    }
}

impl Live {
    pub fn closed(&mut self, cx: &Context, broker: BrokerId) {
        self.barrier.forget(broker);
        let source = std::mem::take(self.sources.known.entry(broker).or_default());
        // A broker that is not heard may be fanning out to anything, and cannot say so.
        let (is_heard, has_left) = (cx.network.hears(broker), !cx.wiring().contains(broker));
        let topics = source.topics.filter(|_| is_heard || has_left && source.is_closed);
        self.sources.owe(broker, self.interest.overlapping(topics.as_ref(), 0), cx.now());
        if !is_heard {
            self.tell_owed(cx, broker);
        }
        if has_left {
            self.sources.known.remove(&broker);
        }
    }

    pub(super) fn take_topics(&mut self, cx: &mut Context, from: BrokerId, update: TopicsUpdate) {
        // A broker that was never heard before may have had a life that nobody here knows of.
        let missed_others = match self.sources.known.get(&from) {
            Some(_) => update.missed_others,
            None => !update.is_new,
        };
        if missed_others {
            self.sources.owe(from, self.interest.overlapping(None, 0), cx.now());
        }
        let parse = |texts: Vec<String>| -> BTreeSet<Pattern> {
            texts.into_iter().filter_map(|text| text.parse().ok()).collect()
        };
        let removed = parse(update.removed);
        // Its answer to these subscribers will not speak for topics that it has ceased to list.
        if let Some(since) = self.barrier.untaken(from) {
            self.sources.owe(from, self.interest.overlapping(Some(&removed), since), cx.now());
        }
        let source = self.sources.known.entry(from).or_default();
        let topics = source.topics.get_or_insert_default();
        topics.retain(|topic| !removed.contains(topic));
        topics.extend(parse(update.added));
        if topics.len() > MAX_TOPICS {
            *topics = parse(vec!["topic:>".into()]);
        }
        source.is_closed = update.is_closed;
        let taken = TopicsTaken { version: update.version };
        cx.network.send(from, Lane::Control, Body::TopicsTaken(taken));
    }

    pub(super) fn interest_taken(&mut self, cx: &Context, from: BrokerId, taken: InterestTaken) {
        if let Some(since) = self.barrier.take(from, taken) {
            let missed = self.interest.overlapping(self.sources.topics(from), since);
            self.sources.owe(from, missed, cx.now());
        }
        self.tell_owed(cx, from);
    }

    pub(super) fn skipped(&mut self, cx: &Context, from: BrokerId) {
        self.sources.owe(from, self.interest.overlapping(self.sources.topics(from), 0), cx.now());
        self.tell_owed(cx, from);
    }

    pub(super) fn tell_overdue(&mut self, cx: &Context) {
        let overdue = self.sources.owed.iter().filter(|(_, owed)| owed.due <= cx.now());
        for broker in overdue.map(|(broker, _)| *broker).collect::<Vec<_>>() {
            self.tell_owed(cx, broker);
        }
    }

    /// Gives the gap that is waiting for this broker's sake. No message from it may go first.
    pub(super) fn tell_owed(&mut self, cx: &Context, broker: BrokerId) {
        let Some(owed) = self.sources.owed.remove(&broker) else { return };
        let detail = match cx.wiring().contains(broker) {
            true => format!("broker {} restarted or was out of reach", cx.wiring().name(broker)),
            false => "a broker left the network".to_owned(),
        };
        let clients = owed.interests.into_iter().flat_map(|id| self.interest.subscribers(id));
        for client in clients.collect::<Vec<_>>() {
            if let Some((buffer, member)) = self.buffer_of(client) {
                buffer.push_gap_for(member.as_slice(), GapReason::Network, &detail);
            }
        }
    }
}
