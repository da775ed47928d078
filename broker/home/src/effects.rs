//! What a home has decided to send, count and trace, held until the log has committed its grounds.

use std::collections::{BTreeMap, VecDeque};

use spanmq_api::{
    Destination, Kind,
    internal::v1::{Ids, Publication, envelope::Body, to_relay::Answer},
};

use crate::{
    offsets::{Offsets, length},
    request::{ConsumerId, Route, to_relay},
    trace_step::TraceStep,
};

const MAX_UNCOMMITTED: usize = 1 << 18;
/// Stands for a peer whose channel has closed. Brokers count from 1.
const NO_PEER: u32 = 0;

/// Where a home's effects go.
pub trait Output {
    /// Sends on the homes lane.
    fn send(&mut self, peer: u32, body: Body);
    fn has_room(&self, peer: u32) -> bool;
    /// How much more than to a local broker one sender may have on its way to this one.
    fn extra_bytes(&self, _peer: u32) -> usize {
        0
    }
    /// Whether the peer also has the memory for deliveries.
    fn may_deliver(&self, peer: u32) -> bool {
        self.has_room(peer)
    }
    /// A fan-out will follow the commit of what is being logged.
    fn expect_fan_out(&mut self, _: &Destination) {}
    /// The brokers that know every topic that this one fans out to, for the log to record.
    fn informed(&self) -> Option<&[u32]> {
        None
    }
    fn may_fan_out(&mut self, topic: &Destination) -> bool;
    /// Returns the messages that went to no live subscriber.
    fn fan_out(&mut self, topic: &Destination, publication: Publication) -> Vec<Ids>;
    fn count(&mut self, destination: &Destination, what: Counted, messages: u64);
    fn trace(&mut self, _: &Destination, _: TraceStep, _: Ids) {}
}

/// What has happened to messages, for the counters. The engine counts by these too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Counted {
    /// Taken in, from a producer or a bridge.
    Enqueued,
    /// Taken into the log, from a producer, a commit or an outbox.
    Stored,
    /// Dropped as a resend, or for a repeated idempotency key.
    Duplicate,
    /// Handed to a consumer that owes no confirmation.
    Delivered,
    /// Handed to a bridge.
    Forwarded,
    /// Handed to a consumer that owes a confirmation; or, after a restart, claimed by one. One of
    /// the next two follows.
    Dispatched,
    Acknowledged,
    /// Released, failed or timed out.
    Returned,
    /// Of those dispatched, sent over a bridge.
    Relayed,
}

/// Something to do once the log has committed.
pub enum Effect {
    Send(u32, Body),
    OnTopic(Destination, TopicEffect),
    /// A queue may deliver the offsets below this.
    Marked(u32, u64),
    /// A consumer's relay may be told that it is attached.
    Attached(ConsumerId, Route),
    Traced(Destination, TraceStep, Ids),
}

/// An effect that keeps its order among those of its topic, even while the fan-out is held back.
pub enum TopicEffect {
    /// With the places in it of the messages that this home keeps.
    FanOut(Publication, Offsets),
    Send(u32, Body),
}

impl TopicEffect {
    fn weight(&self) -> usize {
        size_of::<Self>() + if let Self::FanOut(it, _) = self { it.packed.len() } else { 0 }
    }
}

/// A message is unwanted only if it is neither sent to anybody nor kept for anybody.
fn fan_out(out: &mut dyn Output, topic: &Destination, publication: Publication, kept: &Offsets) {
    let start = publication.first_sequence;
    for unsent in out.fan_out(topic, publication) {
        let place = unsent.first - start;
        for run in kept.gaps(place..place + u64::from(unsent.count)).filter(|it| !it.is_empty()) {
            let ids = Ids { first: start + run.start, count: length(&run) as u32, ..unsent };
            out.trace(topic, TraceStep::Unwanted, ids);
        }
    }
}

#[derive(Default)]
pub struct Effects {
    /// Each with the number of records that must commit first.
    uncommitted: VecDeque<(u64, Effect)>,
    /// Committed effects that wait until their topic may fan out.
    by_topic: BTreeMap<Destination, VecDeque<TopicEffect>>,
    /// The weight of each topic's effects, committed or not, and the sum of those.
    topic_bytes: BTreeMap<Destination, usize>,
    pub fanning_bytes: usize,
    /// Topics with new fan-outs that the output has not heard of.
    pub new_topics: Vec<Destination>,
    /// These three go out at the next flush.
    sends: Vec<(u32, Body)>,
    counts: Vec<(Destination, Counted, u64)>,
    steps: Vec<(Destination, TraceStep, Ids)>,
}

impl Effects {
    pub fn is_full(&self) -> bool {
        self.uncommitted.len() >= MAX_UNCOMMITTED
    }

    pub fn is_held_back(&self) -> bool {
        !self.by_topic.is_empty()
    }

    /// One topic may hold half of the room.
    pub fn can_fan_out_more(&self, topic: &Destination, room_bytes: usize) -> bool {
        self.topic_bytes.get(topic).map_or(0, |bytes| *bytes) + self.fanning_bytes < room_bytes
            || topic.kind() == Kind::Queue
    }

    /// The topics that have a fan-out or a confirm still to come.
    pub fn pending_topics(&self) -> impl Iterator<Item = &Destination> {
        self.topic_bytes.keys()
    }

    /// Whether an answer to this series has yet to go out.
    pub fn owes_answer(&self, series: u64) -> bool {
        let answers = |body: &Body| matches!(body, Body::Appended(it) if it.series == series);
        let on_topic = |it: &TopicEffect| matches!(it, TopicEffect::Send(_, body) if answers(body));
        let is_owed = |(_, effect): &(u64, Effect)| match effect {
            Effect::Send(_, body) => answers(body),
            Effect::OnTopic(_, effect) => on_topic(effect),
            _ => false,
        };
        self.uncommitted.iter().rev().any(is_owed) || self.by_topic.values().flatten().any(on_topic)
    }

    /// Holds an effect until `records` records have committed.
    pub fn hold(&mut self, records: u64, effect: Effect) {
        if let Effect::OnTopic(topic, effect) = &effect {
            *self.topic_bytes.entry(topic.clone()).or_default() += effect.weight();
            self.fanning_bytes += effect.weight();
            if matches!(effect, TopicEffect::FanOut(..)) && self.new_topics.last() != Some(topic) {
                self.new_topics.push(topic.clone());
            }
        }
        self.uncommitted.push_back((records, effect));
    }

    pub fn pop_committed(&mut self, committed: u64) -> Option<Effect> {
        Some(self.uncommitted.pop_front_if(|(needed, _)| *needed <= committed)?.1)
    }

    pub fn send_on_topic(&mut self, topic: Destination, effect: TopicEffect) {
        self.by_topic.entry(topic).or_default().push_back(effect);
    }

    /// Sends at the next flush, with no wait for the log.
    pub fn send(&mut self, peer: u32, body: Body) {
        self.sends.push((peer, body));
    }

    pub fn tell(&mut self, route: Route, answer: Answer) {
        self.send(route.peer, to_relay(route, answer));
    }

    pub fn count(&mut self, destination: &Destination, what: Counted, messages: u64) {
        match self.counts.last_mut() {
            Some((last, same, sum)) if *same == what && last == destination => *sum += messages,
            _ => self.counts.push((destination.clone(), what, messages)),
        }
    }

    pub fn trace(&mut self, destination: &Destination, step: TraceStep, ids: Ids) {
        self.steps.push((destination.clone(), step, ids));
    }

    /// Drops what waits for a peer: nothing meant for one life of a channel may reach the next.
    pub fn forget(&mut self, peer: u32) {
        self.sends.retain(|(to, _)| *to != peer);
        let cancel = |effect: &mut TopicEffect| match effect {
            TopicEffect::Send(to, _) if *to == peer => *to = NO_PEER,
            _ => {}
        };
        self.by_topic.values_mut().flatten().for_each(cancel);
        self.uncommitted.retain_mut(|(_, effect)| match effect {
            Effect::Send(to, _) | Effect::Attached(_, Route { peer: to, .. }) => *to != peer,
            Effect::OnTopic(_, effect) => {
                cancel(effect);
                true
            }
            _ => true,
        });
    }

    pub fn flush_trace(&mut self, out: &mut dyn Output) {
        self.steps.drain(..).for_each(|(to, step, ids)| out.trace(&to, step, ids));
    }

    /// Gives out the sends, fan-outs and counts that no longer wait for anything.
    pub fn flush(&mut self, out: &mut dyn Output) {
        self.sends.drain(..).for_each(|(peer, body)| out.send(peer, body));
        self.by_topic.retain(|topic, waiting| {
            let mut freed = 0;
            while let Some(effect) = waiting
                .pop_front_if(|it| matches!(it, TopicEffect::Send(..)) || out.may_fan_out(topic))
            {
                freed += effect.weight();
                match effect {
                    TopicEffect::FanOut(publication, kept) => {
                        fan_out(out, topic, publication, &kept)
                    }
                    TopicEffect::Send(NO_PEER, _) => {}
                    TopicEffect::Send(peer, body) => out.send(peer, body),
                }
            }
            self.fanning_bytes -= freed;
            if let Some(bytes) = self.topic_bytes.get_mut(topic) {
                *bytes -= freed;
                if *bytes == 0 {
                    self.topic_bytes.remove(topic);
                }
            }
            !waiting.is_empty()
        });
        self.counts.drain(..).for_each(|(to, what, messages)| out.count(&to, what, messages));
    }
}
