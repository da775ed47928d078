//! What a home knows of each consumer: its attachment, its credit and what it holds.

use std::collections::BTreeMap;

use foldhash::HashMap;
use spanmq_api::{
    Selector,
    internal::v1::Demand,
    limits::MAX_PREFETCH,
    v1::{DeliveryBatch, Keeper, MessageHolder},
};

use super::{owners::Owners, sticky_keys::StickyKeys};
use crate::{
    batch::overhead_bytes,
    offsets::Offsets,
    request::{ConsumerId, Route},
    state::FilterId,
};

/// How long the deliveries of a consumer that has vanished are kept for it.
pub const GRACE_MS: u64 = 2_000;
/// How long a consumer that has gone is remembered, to turn away its older generations.
pub const TOMBSTONE_MS: u64 = 60_000;
/// A turn has its consumer's priority above these bits, so that a round begins with the highest.
const TURN_BITS: u32 = 56;

/// A place in the round of dispatch, from a priority and a number of [`Consumers::next_number`].
pub fn turn(priority: i8, number: u64) -> u64 {
    u64::from(i8::MAX.abs_diff(priority)) << TURN_BITS | number
}

pub fn number_of(turn: u64) -> u64 {
    turn & ((1 << TURN_BITS) - 1)
}

#[derive(Default)]
pub struct Consumers {
    pub by_id: HashMap<ConsumerId, Box<Consumer>>,
    /// By the queue and the consumer's own name.
    pub by_name: BTreeMap<(u32, String), ConsumerId>,
    /// The consumers that are attached.
    pub by_route: BTreeMap<Route, ConsumerId>,
    /// The last number given out, as an ID or as a turn.
    pub counter: u64,
    pub sticky: StickyKeys,
    pub owners: Owners,
}

#[derive(Default)]
pub struct Consumer {
    pub queue: u32,
    pub name: String,
    pub generation: u64,
    pub held: Offsets,
    /// It has been given a suspect, and has not run empty since.
    pub holds_suspect: bool,
    /// It is left to run empty, so that it can take a suspect.
    pub makes_room: bool,
    /// When it last settled or extended something.
    pub heard_at_ms: u64,
    pub stuck: Option<Stuck>,
    /// Its place in the round of dispatch. The lowest is served first.
    pub turn: u64,
    pub priority: i8,
    pub has_sticky_keys: bool,
    /// How the doctor names it, if it has a client ID.
    pub title: Option<String>,
    /// How a browse names it.
    pub holder: Option<Box<MessageHolder>>,
    /// In place of its destinations' `ackTimeout`.
    pub hold_ms: Option<u64>,
    /// It reads other queues too, and may hold their messages.
    pub is_part: bool,
    /// These two are as in `Declare`.
    pub seniority: u64,
    pub is_stream: bool,
    pub keeper: Option<Keeper>,
    pub attachment: Option<Attachment>,
    /// Its grace is over, and this is only its tombstone.
    pub gone: bool,
    /// The log has been asked for the message that the end of its grace makes a dead letter of.
    pub has_fetched: bool,
}

/// A consumer that let a delivery time out or had it released, and has settled and extended nothing since.
#[derive(Clone, Copy)]
pub struct Stuck {
    /// The message that it is taken to be at work on.
    pub offset: u64,
    /// Other consumers get its share until then.
    pub passed_over_until_ms: u64,
}

/// A consumer's present connection through a relay, and what it declared on that.
pub struct Attachment {
    pub route: Route,
    /// The relay has been told, so deliveries can follow.
    pub confirmed: bool,
    pub since_ms: u64,
    pub selector: Option<Selector>,
    pub filter: FilterId,
    pub prefetch: u64,
    pub key_window: u32,
    pub settles_together: bool,
    pub max_response_bytes: u64,
    pub demand: Demand,
    pub sent_bytes: u64,
    pub sent_messages: u64,
}

/// What a batch counts against a consumer's byte limit: the most that it takes in a response.
pub fn batch_cost(batch: &DeliveryBatch) -> u64 {
    let count = batch.tokens.map_or(0, |tokens| u64::from(tokens.count));
    batch.packed.len() as u64 + count * overhead_bytes(&batch.destination)
}

impl Consumer {
    /// How many more messages it wants, if it reads them.
    pub fn wanted(&self) -> u64 {
        let Some(it) = self.attachment.as_ref().filter(|it| it.confirmed) else { return 0 };
        if self.holds_suspect && !it.settles_together {
            return 0;
        }
        let room = |limit: u64| limit.saturating_sub(self.held.len());
        match it.prefetch {
            0 => room(MAX_PREFETCH.into())
                .min(it.demand.message_limit.saturating_sub(it.sent_messages)),
            prefetch => room(prefetch),
        }
    }

    /// How many more messages it can be sent now.
    pub fn credit(&self) -> u64 {
        let reads = |it: &Attachment| it.sent_bytes < it.demand.byte_limit;
        if self.attachment.as_ref().is_some_and(reads) { self.wanted() } else { 0 }
    }

    /// How many it takes before it has to be heard from.
    pub fn window(&self) -> u64 {
        self.attachment.as_ref().map_or(0, |it| it.prefetch).max(self.wanted())
    }
}

impl Consumers {
    pub fn get(&mut self, id: ConsumerId) -> &mut Consumer {
        self.by_id.get_mut(&id).expect("a consumer's ID is checked before it is used")
    }

    pub fn attached_at(&mut self, route: Route) -> Option<(ConsumerId, &mut Attachment)> {
        let id = *self.by_route.get(&route)?;
        Some((id, self.get(id).attachment.as_mut()?))
    }

    pub fn named(&self, queue: u32, name: &str) -> Option<ConsumerId> {
        self.by_name.get(&(queue, name.to_owned())).copied()
    }

    pub fn has_any(&self, queue: u32) -> bool {
        self.by_name.range((queue, String::new())..).next().is_some_and(|((of, _), _)| *of == queue)
    }

    /// A queue's consumers, oldest first.
    pub fn of(&self, queue: u32) -> Vec<ConsumerId> {
        let named = self.by_name.range((queue, String::new())..(queue + 1, String::new()));
        let mut ids: Vec<_> = named.map(|(_, id)| *id).collect();
        ids.sort_unstable();
        ids
    }

    pub fn next_number(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    pub fn add(&mut self, queue: u32, name: String, generation: u64) -> ConsumerId {
        let id = self.next_number();
        self.by_name.insert((queue, name.clone()), id);
        let consumer = Consumer { queue, name, generation, turn: id, ..Consumer::default() };
        self.by_id.insert(id, consumer.into());
        id
    }

    /// The consumer has settled or extended something.
    pub fn heard_from(&mut self, id: ConsumerId, now_ms: u64) {
        self.by_id.entry(id).and_modify(|it| (it.heard_at_ms, it.stuck) = (now_ms, None));
    }
}
