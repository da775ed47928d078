//! A simulated live subscriber, which writes down all that it sees.

use spanmq_api::{
    Pattern, Selector, packed,
    v1::{ConsumeRequest, GapReason, Subscribe, TokenRange},
};
use spanmq_engine::{BrokerId, ClientId, Effect, Input};
use spanmq_model::{Event, Source};

use super::{
    history::id,
    producer::{read_body, selected_by},
    world::World,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    Message { producer: usize, number: u64 },
    Gap { reason: GapReason, at: u64 },
}

pub struct Subscriber {
    pub pattern: Pattern,
    pub selector: Selector,
    pub tokens: Vec<TokenRange>,
    /// When its subscribe returned.
    pub live_since: Option<u64>,
    /// Set to spare a large world the look at whether every broker was in reach.
    pub began_whole: bool,
    pub seen: Vec<Seen>,
    /// While false, its connection takes nothing.
    pub is_reading: bool,
    client: Option<ClientId>,
    name: String,
    asked_us: u64,
}

impl Subscriber {
    pub fn new(world: &mut World, broker: BrokerId, pattern: &str) -> Self {
        Self::with(world, broker, Subscribe { destination: pattern.into(), ..Subscribe::default() })
    }

    pub fn with(world: &mut World, broker: BrokerId, subscribe: Subscribe) -> Self {
        let (pattern, selector) =
            (subscribe.destination.parse().unwrap(), subscribe.selector.parse().unwrap());
        let subscribe = Box::new(subscribe);
        let connected =
            |client| Input::ConsumerConnected { client, address: String::new(), subscribe };
        let asked_us = world.now_us();
        let client = world.connect(broker, connected);
        Self {
            pattern,
            selector,
            tokens: Vec::new(),
            live_since: None,
            name: format!("s{}", client.unwrap_or(0)),
            asked_us,
            began_whole: false,
            seen: Vec::new(),
            is_reading: true,
            client,
        }
    }

    /// Waits for the subscribe to return.
    pub fn live(world: &mut World, broker: BrokerId, pattern: &str) -> Self {
        let mut subscriber = Self::new(world, broker, pattern);
        world.until("subscribe returned", |world| subscriber.poll(world).live_since.is_some());
        subscriber
    }

    pub fn is_connected(&self) -> bool {
        self.client.is_some()
    }

    pub fn disconnect(&mut self, world: &mut World) {
        if let Some(client) = self.client.take() {
            world.disconnect(client);
            world.record(Event::Closed { consumer: self.name.clone() });
        }
    }

    pub fn request(&self, world: &mut World, request: ConsumeRequest) {
        let client = self.client.unwrap();
        world.send(client, Input::Consume { client, request: request.into() });
    }

    pub fn poll(&mut self, world: &mut World) -> &Self {
        let Some(client) = self.client.filter(|_| self.is_reading) else { return self };
        for effect in world.receive(client) {
            let Effect::Consumed { response, cost, .. } = effect else {
                self.client = None;
                world.record(Event::Closed { consumer: self.name.clone() });
                break;
            };
            world.send(client, Input::Drained { client, cost });
            assert_eq!(
                response.subscribed.is_some(),
                self.live_since.is_none(),
                "subscribed is first"
            );
            if self.live_since.is_none() {
                self.live_since = Some(world.now);
                world.record(Event::Subscribed {
                    consumer: self.name.clone(),
                    source: Source::new(&self.pattern.to_string(), None),
                    asked_us: self.asked_us,
                    selects: selected_by(self.selector.as_str()),
                    exclusive: false,
                    began_apart: !self.began_whole && !world.is_whole(),
                });
            }
            if let Some(gap) = &response.gap {
                self.seen.push(Seen::Gap { reason: gap.reason(), at: world.now });
                let reason = gap.reason().as_str_name().into();
                world.record(Event::Gap { consumer: self.name.clone(), reason });
            }
            for batch in &response.batches {
                self.tokens.extend(batch.tokens);
                assert!(self.pattern.matches(&batch.destination.parse().unwrap()));
                for (sequence, item) in (batch.first_sequence..).zip(packed::items(&batch.packed)) {
                    let (producer, number) = read_body(item.body);
                    assert_eq!(number, sequence, "a body keeps its ID");
                    let (consumer, id) = (self.name.clone(), id(producer, number));
                    let (redelivered, failures, stamp) = (false, 0, None);
                    world.record(Event::Received { consumer, id, redelivered, failures, stamp });
                    self.seen.push(Seen::Message { producer, number });
                }
            }
        }
        self
    }

    pub fn numbers_from(&self, from: usize) -> Vec<u64> {
        let number = |seen: &Seen| match *seen {
            Seen::Message { producer, number } if producer == from => Some(number),
            _ => None,
        };
        self.seen.iter().filter_map(number).collect()
    }

    pub fn gaps(&self) -> Vec<GapReason> {
        let reason = |seen: &Seen| match seen {
            Seen::Gap { reason, .. } => Some(*reason),
            Seen::Message { .. } => None,
        };
        self.seen.iter().filter_map(reason).collect()
    }
}
