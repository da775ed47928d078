//! Writes messages to the client, in order and within its Receive Maximum.

use std::collections::VecDeque;

use prost::Message as _;
use spanmq_api::v1::Delivery;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    client::Client,
    codec::{Outgoing, Version},
    convert::{self, Own},
    entries::MessageKey,
    flights::{Claim, Flights, Start, acknowledge},
    names,
    session::Mark,
};

/// Deliveries in flight, unless the client asks for fewer.
pub const MAX_WINDOW: u16 = 128;
/// Past this much that waits, no more is asked for. Past twice that, what still comes goes back.
const ENOUGH_BYTES: usize = 512 << 10;
const WAITING_BYTES: usize = 512;

/// How a subscription has a message sent.
#[derive(Clone, Copy)]
pub struct Manner {
    pub subscription: u64,
    pub subscription_id: u32,
    pub qos: u8,
    pub retain_as_published: bool,
    /// It was there before the subscription.
    pub is_retained: bool,
}

struct Waiting {
    delivery: Delivery,
    manner: Manner,
    claim: Claim,
}

#[derive(Default)]
pub struct Deliveries {
    /// From the first message above QoS 0 on.
    flights: Option<Box<Flights>>,
    pub window: usize,
    /// For room in the window.
    waiting: VecDeque<Waiting>,
    /// Packets that wait for the session to store their packet IDs.
    held: VecDeque<(Mark, Vec<u8>)>,
    /// Of those two.
    waiting_bytes: usize,
    held_bytes: usize,
    /// The last destination, with its topic.
    last: (String, String),
}

fn size(delivery: &Delivery) -> usize {
    delivery.encoded_len() + WAITING_BYTES
}

impl Deliveries {
    pub fn flights(&mut self) -> &mut Flights {
        self.flights.get_or_insert_default()
    }

    /// How many more may be in flight.
    fn window_left(&self) -> usize {
        self.window.saturating_sub(self.flights.as_ref().map_or(0, |it| it.open))
    }

    /// Whether a subscription's retained message is in flight.
    pub fn has_retained_in_flight(&self, subscription: u64) -> bool {
        self.flights.as_ref().is_some_and(|it| it.has_retained(subscription))
    }

    /// How many more stored messages it wants. A member of a group takes only what it can send now.
    pub fn room(&self, is_shared: bool) -> u32 {
        let most = if is_shared { self.window_left() } else { MAX_WINDOW.into() };
        let most = if self.waiting_bytes < ENOUGH_BYTES { most } else { 0 };
        most.saturating_sub(self.waiting.len()) as u32
    }

    pub fn is_overfull(&self) -> bool {
        self.waiting_bytes > 2 * ENOUGH_BYTES
    }

    /// Whether retained messages have yet to be written.
    pub fn has_retained_unsent(&self) -> bool {
        !self.held.is_empty() || self.waiting.iter().any(|it| it.manner.is_retained)
    }

    /// False if it is larger than the client can take.
    fn write(
        &mut self,
        client: &mut Client,
        (delivery, own): (&Delivery, &Own),
        manner: Manner,
        (id, is_repeat): (u16, bool),
    ) -> bool {
        if self.last.0 != delivery.destination {
            self.last = (delivery.destination.clone(), names::topic(&delivery.destination));
        }
        let properties = match client.replies.version {
            Version::V5 => {
                convert::properties(delivery, own, manner.subscription_id, client.now_ms)
            }
            _ => Vec::new(),
        };
        let was_retained = delivery.options.as_ref().is_some_and(|it| it.retain);
        client.replies.publish(Outgoing {
            topic: &self.last.1,
            qos: manner.qos,
            id,
            is_repeat,
            retain: manner.is_retained || manner.retain_as_published && was_retained,
            properties: &properties,
            payload: &delivery.body,
        })
    }

    /// Writes a message at QoS 0, ahead of any that wait.
    pub fn send_now(&mut self, client: &mut Client, message: (&Delivery, &Own), manner: Manner) {
        self.write(client, message, Manner { qos: 0, ..manner }, (0, false));
    }

    pub fn push(&mut self, delivery: Delivery, manner: Manner, claim: Claim) {
        self.waiting_bytes += size(&delivery);
        self.waiting.push_back(Waiting { delivery, manner, claim });
    }

    /// Drops what waits for a subscription that has ended.
    pub fn withdraw(&mut self, subscription: u64) {
        self.waiting.retain(|it| it.manner.subscription != subscription);
        self.waiting_bytes = self.waiting.iter().map(|it| size(&it.delivery)).sum();
    }

    /// What the client cannot take counts as delivered, as the specification asks.
    fn start(&mut self, client: &mut Client, Waiting { delivery, mut manner, claim }: Waiting) {
        let (Manner { subscription, is_retained, .. }, own) = (manner, Own::of(&delivery));
        let message = MessageKey { subscription, id: xxh3_64(delivery.id.as_bytes()), is_retained };
        let (is_known, before) = (
            self.flights.as_ref().is_some_and(|it| it.knows(&message)),
            client.replies.bytes.len(),
        );
        if !is_known && convert::left_ms(&delivery, client.now_ms) == Some(0) {
            return acknowledge(client, claim);
        } else if !is_known && manner.qos == 0 {
            self.send_now(client, (&delivery, &own), manner);
            acknowledge(client, claim);
        } else if let Start::Send { key, id, qos, is_repeat } =
            self.flights().start(client, message, manner.qos, claim)
        {
            manner.qos = qos;
            if !self.write(client, (&delivery, &own), manner, (id, is_repeat)) {
                self.flights().finish(client, key);
            }
        }
        let mark = if manner.qos == 2 { client.session.mark() } else { Mark::default() };
        if client.replies.bytes.len() > before
            && !(self.held.is_empty() && client.session.has_stored(mark))
        {
            self.held_bytes += client.replies.bytes.len() - before;
            self.held.push_back((mark, client.replies.bytes.split_off(before)));
        }
    }

    pub fn flush(&mut self, client: &mut Client) {
        self.flights.iter_mut().for_each(|it| it.flush(client));
        while let Some((_, packet)) = self.held.pop_front_if(|it| client.session.has_stored(it.0)) {
            self.held_bytes -= packet.len();
            client.replies.bytes.extend(packet);
        }
        while self.held_bytes < ENOUGH_BYTES
            && let has_room = self.window_left() > 0
            && let Some(next) = self.waiting.pop_front_if(|it| has_room || it.manner.qos == 0)
        {
            self.waiting_bytes -= size(&next.delivery);
            self.start(client, next);
        }
        self.flights.iter_mut().for_each(|it| it.flush(client));
        if self.waiting.is_empty() && self.held.is_empty() {
            (self.waiting, self.held) = Default::default();
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.waiting_bytes
            + self.held_bytes
            + self.flights.as_ref().map_or(0, |it| it.memory_bytes())
    }
}
