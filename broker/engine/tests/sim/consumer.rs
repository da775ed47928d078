//! A simulated consumer of a queue or durable subscription. It declares its whole state on each
//! connection, and otherwise never repeats itself.

use std::collections::{BTreeMap, VecDeque};

use spanmq_api::{
    Reason, Token, packed,
    v1::{Action, ConsumeRequest, ConsumeResponse, Pull, Settle, Subscribe},
};
use spanmq_engine::{BrokerId, ClientId, Effect, Input};
use spanmq_model::{Event, Outcome, Source};

use super::{
    history::{id, settling, stamp},
    producer::{read_body, selected_by},
    world::World,
};

#[derive(Clone, Copy)]
pub struct Delivery {
    token: Token,
    pub producer: usize,
    pub number: u64,
}

pub struct Consumer {
    pub subscribe: Subscribe,
    /// What it has been given and has not settled, oldest first.
    pub buffer: VecDeque<Delivery>,
    pub is_attached: bool,
    asked_us: Option<u64>,
    client: Option<ClientId>,
    is_pulling: bool,
    unanswered: BTreeMap<u64, (Action, Delivery)>,
    settles: u64,
    /// The settles up to this one have been sent on an earlier connection too, if still unanswered.
    resent_up_to: u64,
}

impl Consumer {
    pub fn new(subscribe: Subscribe) -> Self {
        Self {
            subscribe,
            buffer: VecDeque::new(),
            is_attached: false,
            asked_us: None,
            client: None,
            is_pulling: false,
            unanswered: BTreeMap::new(),
            settles: 0,
            resent_up_to: 0,
        }
    }

    pub fn is_connected(&self) -> bool {
        self.client.is_some()
    }

    pub fn is_idle(&self) -> bool {
        self.is_connected() && self.buffer.is_empty() && self.unanswered.is_empty()
    }

    /// Leaves any earlier connection open, as a client does whose network has failed.
    pub fn connect(&mut self, world: &mut World, broker: BrokerId) {
        world.abandoned.extend(self.client);
        self.asked_us.get_or_insert(world.now_us());
        self.subscribe.generation += 1;
        let mut subscribe = Box::new(self.subscribe.clone());
        for delivery in self.buffer.iter().chain(self.unanswered.values().map(|(_, it)| it)) {
            delivery.token.push_onto(&mut subscribe.held);
        }
        let connected =
            |client| Input::ConsumerConnected { client, address: String::new(), subscribe };
        (self.client, self.is_pulling) = (world.connect(broker, connected), false);
        self.resent_up_to = self.settles;
        self.unanswered.keys().for_each(|id| self.send_settle(world, *id, true));
    }

    /// It dies with all that it holds, and one with this ID takes its place.
    pub fn replace(&mut self, world: &mut World, consumer_id: String) {
        self.client.into_iter().for_each(|client| world.disconnect(client));
        self.unanswered.values().for_each(|it| self.record_settled(world, *it, Outcome::Unknown));
        world.record(Event::Closed { consumer: self.subscribe.consumer_id.clone() });
        *self = Self::new(Subscribe { consumer_id, generation: 0, ..self.subscribe.clone() });
    }

    /// Reads what has come. False if its connection has ended.
    pub fn read(&mut self, world: &mut World) -> bool {
        let Some(client) = self.client else { return false };
        for effect in world.receive(client) {
            match effect {
                Effect::Consumed { response, cost, .. } => {
                    world.send(client, Input::Drained { client, cost });
                    self.take(world, &response);
                }
                Effect::Close { error: Some(error), .. }
                    if error.reason() == Reason::Unavailable =>
                {
                    self.client = None;
                    return false;
                }
                _ => panic!("{effect:?}"),
            }
        }
        true
    }

    pub fn settle(&mut self, world: &mut World, delivery: Delivery, action: Action) {
        self.settles += 1;
        self.unanswered.insert(self.settles, (action, delivery));
        self.send_settle(world, self.settles, false);
    }

    /// Asks for one message, if it has no prefetch and is not waiting for one.
    pub fn pull(&mut self, world: &mut World) {
        if self.subscribe.prefetch == Some(0) && !std::mem::replace(&mut self.is_pulling, true) {
            let pull = Some(Pull { id: 1, count: 1, ..Pull::default() });
            self.request(world, ConsumeRequest { pull, ..ConsumeRequest::default() });
        }
    }

    fn request(&self, world: &mut World, request: ConsumeRequest) {
        if let Some(client) = self.client {
            world.send(client, Input::Consume { client, request: request.into() });
        }
    }

    fn send_settle(&self, world: &mut World, id: u64, resent: bool) {
        let (action, delivery) = self.unanswered[&id];
        let (action, tokens) = (action.into(), vec![delivery.token.to_string()]);
        let settle = Some(Settle { id, action, tokens, resent, ..Settle::default() });
        self.request(world, ConsumeRequest { settle, ..ConsumeRequest::default() });
    }

    fn record_settled(
        &self,
        world: &mut World,
        (action, it): (Action, Delivery),
        outcome: Outcome,
    ) {
        let (consumer, id) = (self.subscribe.consumer_id.clone(), id(it.producer, it.number));
        world.record(Event::Settled { consumer, id, how: settling(action), outcome });
    }

    fn take(&mut self, world: &mut World, response: &ConsumeResponse) {
        let Subscribe { consumer_id, destination, durable, selector, .. } = &self.subscribe;
        if response.subscribed.is_some() && !std::mem::replace(&mut self.is_attached, true) {
            world.record(Event::Subscribed {
                consumer: consumer_id.clone(),
                source: Source::new(destination, (!durable.is_empty()).then_some(durable)),
                asked_us: self.asked_us.unwrap(),
                selects: selected_by(selector),
                exclusive: self.subscribe.exclusive,
                began_apart: false,
            });
        }
        if let Some(settled) = response.settled {
            let settle = self.unanswered.remove(&settled.id).expect("one answer each");
            let outcome = match settled.stale {
                0 => Outcome::Confirmed,
                // The first copy may yet arrive, after a restart has made its token good again.
                _ if settled.id <= self.resent_up_to => Outcome::Unknown,
                _ => Outcome::Refused,
            };
            self.record_settled(world, settle, outcome);
        }
        for batch in &response.batches {
            assert!(self.is_attached, "a delivery before `subscribed`");
            let tokens = batch.tokens.unwrap();
            for (index, item) in (0..).zip(packed::items(&batch.packed)) {
                let has_credit =
                    std::mem::take(&mut self.is_pulling) || self.subscribe.prefetch != Some(0);
                assert!(has_credit, "a delivery with no credit");
                let (producer, number) = read_body(item.body);
                let token = Token { lease: tokens.lease, offset: tokens.first_offset + index };
                self.buffer.push_back(Delivery { token, producer, number });
                world.record(Event::Received {
                    consumer: consumer_id.clone(),
                    id: id(producer, number),
                    redelivered: batch.redelivered,
                    failures: batch.delivery_count - 1,
                    stamp: stamp(batch, index),
                });
            }
        }
    }
}
