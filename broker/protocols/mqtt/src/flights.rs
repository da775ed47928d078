//! The deliveries at QoS 1 and 2 that are in flight, and their packet IDs.
//!
//! At QoS 2 each step is in the session before the client or the message's home hears of it. So after
//! any failure, a message that its home delivers again goes out under its old packet ID, or is known
//! to have been received.

use std::collections::{BTreeMap, VecDeque};

use spanmq_api::{Token, v1::Action};

use crate::{
    client::Client,
    codec::{Step, Violation, codes},
    entries::{FIRST_FLIGHT, FlightEntry, Kept, MessageKey},
    protocol::Due,
    session::Mark,
};

/// Flights whose messages may never come again, as after they have expired. The oldest is forgotten.
const MAX_LEFT_OVER: usize = 1_024;
const FLIGHT_BYTES: usize = 256;

/// A delivery's leg and its token there.
pub type Claim = Option<(u64, Token)>;

struct Flight {
    entry: FlightEntry,
    claim: Claim,
    /// This connection has carried it, or its PUBREL, and the client has yet to finish it.
    is_open: bool,
}

/// What to do with a message that has come for the client.
pub enum Start {
    /// It has been sent already.
    Skip,
    Send {
        key: u64,
        id: u16,
        qos: u8,
        is_repeat: bool,
    },
}

#[derive(Default)]
pub struct Flights {
    all: BTreeMap<u64, Flight>,
    by_packet: BTreeMap<u16, u64>,
    by_message: BTreeMap<MessageKey, u64>,
    /// How many count toward the client's Receive Maximum.
    pub open: usize,
    last_key: u64,
    last_id: u16,
    /// The flights whose PUBREL waits for the session.
    received: VecDeque<(Mark, u64)>,
    /// For each leg, the flights of each acknowledgement that its home has yet to answer.
    settling: BTreeMap<u64, VecDeque<Vec<u64>>>,
    /// Those of this turn.
    to_settle: BTreeMap<u64, Vec<(u64, Token)>>,
}

pub fn acknowledge(client: &mut Client, claim: Claim) {
    claim.into_iter().for_each(|(leg, token)| client.legs.settle(leg, Action::Ack, Some(token)));
}

impl Flights {
    /// Takes one from an earlier connection, in the order of their keys.
    pub fn restore(&mut self, key: u64, entry: FlightEntry) {
        let id = entry.packet_id as u16;
        let is_open = entry.is_received && id != 0;
        self.received.extend(is_open.then_some((Mark::default(), key)));
        self.insert(key, Flight { entry, claim: None, is_open });
    }

    fn insert(&mut self, key: u64, flight: Flight) {
        if let id @ 1.. = flight.entry.packet_id as u16 {
            self.by_packet.insert(id, key);
            self.last_id = id;
        }
        self.by_message.extend(flight.entry.message.map(|message| (message, key)));
        self.open += usize::from(flight.is_open);
        self.last_key = key;
        self.all.insert(key, flight);
    }

    /// Whether the client has yet to get a retained message that was sent for a subscription.
    pub fn has_retained(&self, subscription: u64) -> bool {
        let mut open = self.all.values().filter(|it| it.is_open).filter_map(|it| it.entry.message);
        open.any(|it| it.is_retained && it.subscription == subscription)
    }

    /// Whether a message has been sent before, by this connection or an earlier one.
    pub fn knows(&self, message: &MessageKey) -> bool {
        self.by_message.contains_key(message)
    }

    pub fn start(
        &mut self,
        client: &mut Client,
        message: MessageKey,
        qos: u8,
        claim: Claim,
    ) -> Start {
        let known =
            self.by_message.get(&message).and_then(|key| Some((*key, self.all.get_mut(key)?)));
        if let Some((key, flight)) = known {
            let FlightEntry { packet_id, qos, is_received, .. } = flight.entry;
            flight.claim = claim;
            if is_received && !self.received.iter().any(|(_, waiting)| *waiting == key) {
                self.settle(client, key);
                return Start::Skip;
            } else if is_received || std::mem::replace(&mut flight.is_open, true) {
                return Start::Skip;
            }
            self.open += 1;
            return Start::Send { key, id: packet_id as u16, qos: qos as u8, is_repeat: true };
        }
        self.forget_left_over(client);
        let mut ids = (self.last_id..=u16::MAX).skip(1).chain(1..=u16::MAX);
        let id = ids.find(|id| !self.by_packet.contains_key(id)).unwrap_or(1);
        let key = self.last_key.saturating_add(1).max(FIRST_FLIGHT);
        let entry = FlightEntry {
            packet_id: id.into(),
            message: Some(message),
            qos: qos.into(),
            is_received: false,
        };
        client.session.set(key, Kept::Flight(entry));
        self.insert(key, Flight { entry, claim, is_open: true });
        Start::Send { key, id, qos, is_repeat: false }
    }

    fn forget_left_over(&mut self, client: &mut Client) {
        if self.all.len() >= self.open + MAX_LEFT_OVER
            && let Some((&key, flight)) = self.all.iter().find(|(_, it)| !it.is_open)
        {
            if let FlightEntry { packet_id: id @ 1.., qos: 2, .. } = flight.entry {
                // The client may still hold that ID.
                client.replies.step(Step::Rel, id as u16);
            }
            self.change(client, key, |entry| (entry.packet_id, entry.message) = (0, None));
        }
    }

    /// Changes a flight and its entry. It ends once neither side has it.
    fn change(&mut self, client: &mut Client, key: u64, change: impl FnOnce(&mut FlightEntry)) {
        let Some(flight) = self.all.get_mut(&key) else { return };
        let before = flight.entry;
        change(&mut flight.entry);
        let entry = flight.entry;
        if entry.packet_id == 0 {
            self.by_packet.remove(&(before.packet_id as u16));
            self.open -= usize::from(std::mem::take(&mut flight.is_open));
        }
        if let Some(message) = before.message.filter(|_| entry.message.is_none()) {
            self.by_message.remove(&message);
        }
        if entry.packet_id == 0 && entry.message.is_none() {
            self.all.remove(&key);
            client.session.remove(key);
        } else {
            client.session.set(key, Kept::Flight(entry));
        }
    }

    /// Ends a flight at once, and acknowledges its message.
    pub fn finish(&mut self, client: &mut Client, key: u64) {
        acknowledge(client, self.all.get(&key).and_then(|it| it.claim));
        self.change(client, key, |entry| (entry.packet_id, entry.message) = (0, None));
    }

    /// Has the home of a message that the client has received let go of it. With no claim, the home
    /// may have done so for an earlier connection, or may yet deliver it again.
    fn settle(&mut self, client: &mut Client, key: u64) {
        let Some(flight) = self.all.get_mut(&key) else { return };
        match flight.claim.take() {
            Some((leg, token)) => self.to_settle.entry(leg).or_default().push((key, token)),
            None if flight.entry.message.is_some_and(|it| it.is_retained) => {
                self.change(client, key, |entry| entry.message = None);
            }
            None => {}
        }
    }

    /// Takes a PUBACK, a PUBREC or a PUBCOMP. One for an unknown ID is a repeat.
    pub fn step(
        &mut self,
        client: &mut Client,
        step: Step,
        id: u16,
        code: u8,
    ) -> Result<(), Violation> {
        let Some((key, flight)) =
            self.by_packet.get(&id).and_then(|key| Some((*key, self.all.get_mut(key)?)))
        else {
            if step == Step::Rec && code < codes::UNSPECIFIED {
                client.replies.step(Step::Rel, id);
            }
            return Ok(());
        };
        match (step, flight.entry.qos, flight.entry.is_received) {
            (Step::Ack, 1, _) => self.finish(client, key),
            (Step::Rec, 2, false) if code >= codes::UNSPECIFIED => self.finish(client, key),
            (Step::Rec, 2, false) => {
                self.open += usize::from(!std::mem::replace(&mut flight.is_open, true));
                self.change(client, key, |entry| entry.is_received = true);
                self.received.push_back((client.session.mark(), key));
            }
            // Its PUBREL has gone out on this connection, or is about to.
            (Step::Rec, 2, true) => {}
            (Step::Comp, 2, true) => self.change(client, key, |entry| entry.packet_id = 0),
            _ => {
                return Err(Violation::new(
                    codes::PROTOCOL_ERROR,
                    "it is not the next step for its packet ID",
                ));
            }
        }
        Ok(())
    }

    /// Takes a home's answer to a leg's oldest awaited acknowledgement. A stale one may come again.
    pub fn settled(&mut self, client: &mut Client, leg: u64, has_stale: bool) {
        let keys = self.settling.get_mut(&leg).and_then(VecDeque::pop_front);
        for key in keys.into_iter().flatten().filter(|_| !has_stale) {
            self.change(client, key, |entry| entry.message = None);
        }
        self.settling.retain(|leg, waiting| !waiting.is_empty() && client.legs.get(*leg).is_some());
    }

    pub fn flush(&mut self, client: &mut Client) {
        while let Some((_, key)) = self.received.pop_front_if(|it| client.session.has_stored(it.0))
        {
            if let Some(id @ 1..) = self.all.get(&key).map(|it| it.entry.packet_id) {
                client.replies.step(Step::Rel, id as u16);
            }
            self.settle(client, key);
        }
        for (number, claims) in std::mem::take(&mut self.to_settle) {
            let Some(leg) = client.legs.get_mut(number) else { continue };
            claims.iter().for_each(|(_, token)| leg.settle(Action::Ack, *token));
            leg.await_settled(client.link.promise(Due::Nothing));
            self.settling
                .entry(number)
                .or_default()
                .push_back(claims.iter().map(|it| it.0).collect());
        }
        if self.all.is_empty() && self.last_key != 0 {
            // An empty map keeps a node.
            (self.all, self.by_packet, self.by_message) = Default::default();
        }
    }

    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.all.len() * FLIGHT_BYTES
    }
}
