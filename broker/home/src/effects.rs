//! What a home has decided, held until the log has committed what it rests on.

use std::collections::{BTreeMap, VecDeque};

use spanmq_api::{
    Destination,
    internal::v1::{Ids, Publication, ToRelay, envelope::Body, to_relay::Answer},
};

use super::{Counted, Home, Output, Route, delivery::desk::ConsumerId};
use crate::trace_step::TraceStep;

const MAX_UNCOMMITTED: usize = 1 << 18;
/// Messages that wait for their fan-out, for one topic and for all.
const MAX_TOPIC_BYTES: usize = 8 << 20;
const MAX_FANNING_BYTES: usize = 128 << 20;

pub enum Effect {
    Send(u32, Body),
    /// Keeps its order among the others of its topic, while the fan-out is held back.
    InTurn(Destination, Turn),
    Marked {
        queue: u32,
        below: u64,
    },
    Attached(ConsumerId, Route),
    Traced(Destination, TraceStep, Ids),
}

pub enum Turn {
    FanOut(Publication),
    Send(u32, Body),
}

impl Turn {
    fn weight(&self) -> usize {
        size_of::<Self>() + if let Self::FanOut(it) = self { it.packed.len() } else { 0 }
    }
}

#[derive(Default)]
pub struct Effects {
    /// Each with the number of records that must commit first.
    uncommitted: VecDeque<(u64, Effect)>,
    lines: BTreeMap<Destination, VecDeque<Turn>>,
    topic_bytes: BTreeMap<Destination, usize>,
    fanning_bytes: usize,
    prompt: Vec<(u32, Body)>,
    counts: Vec<(Destination, Counted, u64)>,
    steps: Vec<(Destination, TraceStep, Ids)>,
}

pub fn to_relay(route: Route, answer: Answer) -> Body {
    Body::ToRelay(ToRelay { handle: route.handle, answer: Some(answer) })
}

impl Effects {
    pub fn is_full(&self) -> bool {
        self.uncommitted.len() >= MAX_UNCOMMITTED
    }

    pub fn is_held_back(&self) -> bool {
        !self.lines.is_empty()
    }

    pub fn can_fan_out_more(&self, topic: &Destination) -> bool {
        self.fanning_bytes < MAX_FANNING_BYTES
            && self.topic_bytes.get(topic).is_none_or(|bytes| *bytes < MAX_TOPIC_BYTES)
    }

    /// The topics that have a fan-out or a confirm still to come.
    pub fn busy_topics(&self) -> impl Iterator<Item = &Destination> {
        self.topic_bytes.keys()
    }

    pub fn owes_answer(&self, series: u64) -> bool {
        let uncommitted = self.uncommitted.iter().rev().filter_map(|(_, effect)| match effect {
            Effect::Send(_, body) | Effect::InTurn(_, Turn::Send(_, body)) => Some(body),
            _ => None,
        });
        let in_line = self.lines.values().flatten().filter_map(|turn| match turn {
            Turn::Send(_, body) => Some(body),
            Turn::FanOut(_) => None,
        });
        uncommitted.chain(in_line).any(|it| matches!(it, Body::Appended(it) if it.series == series))
    }

    /// Sends at the next flush, with no wait for the log.
    pub fn send(&mut self, peer: u32, body: Body) {
        self.prompt.push((peer, body));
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

    pub fn give_steps(&mut self, out: &mut dyn Output) {
        self.steps
            .drain(..)
            .for_each(|(destination, step, ids)| out.trace(&destination, step, ids));
    }

    /// Nothing meant for one life of a channel may reach the next.
    pub fn forget(&mut self, peer: u32) {
        self.prompt.retain(|(to, _)| *to != peer);
        self.uncommitted.retain(|(_, effect)| match effect {
            Effect::Send(to, _) | Effect::Attached(_, Route { peer: to, .. }) => *to != peer,
            _ => true,
        });
        let turns = self.uncommitted.iter_mut().filter_map(|(_, effect)| match effect {
            Effect::InTurn(_, turn) => Some(turn),
            _ => None,
        });
        for turn in turns.chain(self.lines.values_mut().flatten()) {
            if let Turn::Send(to, _) = turn
                && *to == peer
            {
                *to = NO_PEER;
            }
        }
    }

    fn drain_lines(&mut self, out: &mut dyn Output) {
        self.lines.retain(|topic, line| {
            let mut freed = 0;
            while let Some(turn) =
                line.pop_front_if(|turn| matches!(turn, Turn::Send(..)) || out.may_fan_out(topic))
            {
                freed += turn.weight();
                match turn {
                    Turn::FanOut(publication) => out.fan_out(topic, publication),
                    Turn::Send(NO_PEER, _) => {}
                    Turn::Send(peer, body) => out.send(peer, body),
                }
            }
            self.fanning_bytes -= freed;
            if let Some(bytes) = self.topic_bytes.get_mut(topic) {
                *bytes -= freed;
                if *bytes == 0 {
                    self.topic_bytes.remove(topic);
                }
            }
            !line.is_empty()
        });
    }
}

/// Brokers count from 1.
const NO_PEER: u32 = 0;

impl Home {
    pub(super) fn after_commit(&mut self, effect: Effect) {
        if let Effect::InTurn(topic, turn) = &effect {
            *self.effects.topic_bytes.entry(topic.clone()).or_default() += turn.weight();
            self.effects.fanning_bytes += turn.weight();
            if let Turn::FanOut(_) = turn {
                self.live.expect(topic);
            }
        }
        self.effects.uncommitted.push_back((self.log.appended(), effect));
    }

    pub(super) fn give_out(&mut self, out: &mut dyn Output) {
        self.effects.give_steps(out);
        let committed = self.log.committed();
        while let Some((_, effect)) =
            self.effects.uncommitted.pop_front_if(|(needed, _)| *needed <= committed)
        {
            match effect {
                Effect::Send(peer, body) => self.effects.send(peer, body),
                Effect::InTurn(topic, turn) => {
                    self.effects.lines.entry(topic).or_default().push_back(turn);
                }
                Effect::Marked { queue, below } => {
                    if let Some(state) = self.state.queues.get_mut(&queue) {
                        state.desk.safe_below = below;
                        self.stirred.insert(queue);
                    }
                }
                Effect::Attached(consumer, route) => self.confirm_attached(consumer, route),
                Effect::Traced(destination, step, ids) => out.trace(&destination, step, ids),
            }
        }
        for (peer, body) in self.effects.prompt.drain(..) {
            out.send(peer, body);
        }
        self.effects.drain_lines(out);
        for (destination, what, messages) in self.effects.counts.drain(..) {
            out.count(&destination, what, messages);
        }
    }
}
