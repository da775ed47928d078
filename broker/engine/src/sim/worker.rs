//! A simulated consumer of a queue or durable subscription. It declares its whole state on each
//! connection, and otherwise never repeats itself.

use std::collections::BTreeMap;

use spanmq_api::{
    Reason, Token, packed,
    v1::{Action, ConsumeRequest, ConsumeResponse, Pull, Settle, Subscribe},
};

use super::{producer::read_body, world::World};
use crate::{BrokerId, ClientId, Effect, Input};

/// A destination and a durable name.
pub type Source = (&'static str, &'static str);
/// A producer and its number.
type MessageKey = (usize, u64);

/// All that the workers saw of one message from one source.
#[derive(Debug, Default)]
pub struct History {
    pub tokens: Vec<Token>,
    pub unmarked_deliveries: u32,
    pub confirmed_acks: u32,
}

pub type Histories = BTreeMap<(Source, MessageKey), History>;

pub struct Worker {
    subscribe: Subscribe,
    source: Source,
    client: Option<ClientId>,
    is_pulling: bool,
    held: Vec<(Token, MessageKey)>,
    unanswered: BTreeMap<u64, (Action, Token, MessageKey)>,
    settles: u64,
    pub is_attached: bool,
}

impl Worker {
    pub fn new(id: u64, source: Source, prefetch: u32) -> Self {
        let subscribe = Subscribe {
            destination: source.0.into(),
            durable: source.1.into(),
            prefetch: Some(prefetch),
            consumer_id: format!("w{id}"),
            ..Subscribe::default()
        };
        Self {
            subscribe,
            source,
            client: None,
            is_pulling: false,
            held: Vec::new(),
            unanswered: BTreeMap::new(),
            settles: 0,
            is_attached: false,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.client.is_some() && self.held.is_empty() && self.unanswered.is_empty()
    }

    /// Leaves any earlier connection open, as a client does whose network has failed.
    pub fn connect(&mut self, world: &mut World, broker: BrokerId) {
        world.abandoned.extend(self.client);
        self.subscribe.generation += 1;
        let mut subscribe = Box::new(self.subscribe.clone());
        let unanswered = self.unanswered.values().map(|(_, token, _)| *token);
        for token in self.held.iter().map(|(token, _)| *token).chain(unanswered) {
            token.push_onto(&mut subscribe.held);
        }
        let connected =
            |client| Input::ConsumerConnected { client, address: String::new(), subscribe };
        (self.client, self.is_pulling) = (world.connect(broker, connected), false);
        self.unanswered.keys().for_each(|id| self.send_settle(world, *id, true));
    }

    pub fn disconnect(&mut self, world: &mut World) {
        self.client.take().into_iter().for_each(|client| world.disconnect(client));
    }

    fn request(&self, world: &mut World, request: ConsumeRequest) {
        if let Some(client) = self.client {
            world.send(client, Input::Consume { client, request: request.into() });
        }
    }

    fn send_settle(&self, world: &mut World, id: u64, resent: bool) {
        let (action, token, _) = self.unanswered[&id];
        let (action, tokens) = (action.into(), vec![token.to_string()]);
        let settle = Some(Settle { id, action, tokens, resent, ..Settle::default() });
        self.request(world, ConsumeRequest { settle, ..ConsumeRequest::default() });
    }

    /// Reads what has come and settles some of it. If `fails`, it nacks now and then.
    pub fn poll(&mut self, world: &mut World, histories: &mut Histories, fails: bool) {
        let Some(client) = self.client else {
            let broker = world.any_broker();
            return self.connect(world, broker);
        };
        for effect in world.receive(client) {
            match effect {
                Effect::Consumed { response, cost, .. } => {
                    world.send(client, Input::Drained { client, cost });
                    self.take(&response, histories);
                }
                Effect::Close { error: Some(error), .. }
                    if error.reason() == Reason::Unavailable =>
                {
                    self.client = None;
                    return;
                }
                _ => panic!("{effect:?}"),
            }
        }
        while !self.held.is_empty() && world.rng.bool() {
            let (token, key) = self.held.swap_remove(world.rng.usize(..self.held.len()));
            let action = if fails && world.rng.u8(..10) == 0 { Action::Nack } else { Action::Ack };
            self.settles += 1;
            self.unanswered.insert(self.settles, (action, token, key));
            self.send_settle(world, self.settles, false);
        }
        if self.subscribe.prefetch == Some(0) && !std::mem::replace(&mut self.is_pulling, true) {
            let pull = Some(Pull { id: 1, count: 1, no_wait: false });
            self.request(world, ConsumeRequest { pull, ..ConsumeRequest::default() });
        }
    }

    fn take(&mut self, response: &ConsumeResponse, histories: &mut Histories) {
        self.is_attached |= response.subscribed.is_some();
        if let Some(settled) = response.settled {
            let (action, _, key) = self.unanswered.remove(&settled.id).expect("one answer each");
            if action == Action::Ack && settled.stale == 0 {
                histories.get_mut(&(self.source, key)).unwrap().confirmed_acks += 1;
            }
        }
        for batch in &response.batches {
            let tokens = batch.tokens.unwrap();
            for (offset, item) in (tokens.first_offset..).zip(packed::items(&batch.packed)) {
                let was_pulled = std::mem::take(&mut self.is_pulling);
                assert!(
                    was_pulled || self.subscribe.prefetch != Some(0),
                    "a delivery with no credit"
                );
                let (token, key) = (Token { lease: tokens.lease, offset }, read_body(item.body));
                let history = histories.entry((self.source, key)).or_default();
                assert_eq!(history.confirmed_acks, 0, "{key:?} came again after a confirmed ack");
                history.tokens.push(token);
                history.unmarked_deliveries += u32::from(!batch.redelivered);
                self.held.push((token, key));
            }
        }
    }
}
