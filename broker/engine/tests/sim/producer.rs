//! A simulated producer that numbers its messages and resends the persistent ones.

use std::collections::VecDeque;

use bytes::BytesMut;
use spanmq_api::{
    Destination, packed,
    v1::{
        Batch, HeaderValue, OpenProducer, Options, ProduceRequest, Properties, header_value::Value,
    },
};
use spanmq_engine::{BrokerId, ClientId, Effect, Input};
use spanmq_model::{Colour, Event, Outcome};

use super::{
    history::{colour, id},
    world::World,
};

pub struct Producer {
    pub id: usize,
    pub destination: Destination,
    pub transient: bool,
    /// The size of each message that it has sent. Number `n` is at `n - 1`.
    pub published: Vec<usize>,
    /// For the messages that it sends from now on, by their numbers.
    pub options: Box<dyn Fn(u64) -> Option<Options>>,
    /// As its last outcomes said.
    pub extra_window_bytes: usize,
    connections: u32,
    /// What the first broker to answer said.
    pinned_to: Option<String>,
    client: Option<ClientId>,
    unanswered: VecDeque<u64>,
}

/// The producer and number that a body starts with.
pub fn read_body(body: &[u8]) -> (usize, u64) {
    let word = |at: usize| u64::from_le_bytes(body[at..at + 8].try_into().unwrap());
    (word(0) as usize, word(8))
}

/// The header `n` is the message's number, modulo 3.
pub fn properties(number: u64) -> Properties {
    let n = HeaderValue::from(Value::Integer((number % 3) as i64));
    Properties { headers: [("n".into(), n)].into(), options: None }
}

/// The values of the header `n` that a selector lets through.
pub fn selected_by(selector: &str) -> Vec<Colour> {
    let numbers: &[u64] = match selector {
        "" => &[],
        "n = 0" => &[0],
        "n = 1" => &[1],
        "n <> 1" => &[0, 2],
        _ => panic!("the model does not know {selector}"),
    };
    numbers.iter().copied().map(colour).collect()
}

impl Producer {
    pub fn new(id: usize, destination: &str, transient: bool) -> Self {
        Self {
            id,
            destination: destination.parse().unwrap(),
            transient,
            published: Vec::new(),
            options: Box::new(|_| None),
            extra_window_bytes: 0,
            connections: 0,
            pinned_to: None,
            client: None,
            unanswered: VecDeque::new(),
        }
    }

    pub fn at(mut self, world: &mut World, broker: BrokerId) -> Self {
        self.connect(world, broker);
        self
    }

    pub fn is_connected(&self) -> bool {
        self.client.is_some()
    }

    pub fn unanswered(&self) -> usize {
        self.unanswered.len()
    }

    /// Leaves any earlier connection open, as a client does whose network has failed.
    pub fn connect(&mut self, world: &mut World, broker: BrokerId) {
        let connected = |client| Input::ProducerConnected { client, address: String::new() };
        world.abandoned.extend(self.client);
        self.client = world.connect(broker, connected);
        self.connections += 1;
        if self.transient && self.connections == 2 {
            world.history.reroute(self.id);
        }
        let open = OpenProducer {
            producer_id: format!("p{}", self.id),
            resumed: self.pinned_to.is_some(),
            pinned_to: self.pinned_to.clone().unwrap_or_default(),
            ..OpenProducer::default()
        };
        self.request(world, ProduceRequest { open: Some(open), ..ProduceRequest::default() });
        if self.transient {
            self.unanswered.clear();
        }
        // As a real client does, it sends nothing until it knows whether it is pinned.
        self.read(world);
        let mut again: &[u64] = &Vec::from(self.unanswered.clone());
        while self.is_connected() && !again.is_empty() {
            let batch = again.split_off(..world.rng.usize(1..=again.len())).unwrap();
            self.send(world, batch);
        }
    }

    pub fn disconnect(&mut self, world: &mut World) {
        self.client.take().into_iter().for_each(|client| world.disconnect(client));
    }

    pub fn publish(&mut self, world: &mut World, count: usize, body_bytes: usize) {
        let numbers = self.prepare(world, count, body_bytes);
        self.send(world, &numbers);
    }

    /// Numbers messages, which then go out with its next connection.
    pub fn prepare(&mut self, world: &mut World, count: usize, body_bytes: usize) -> Vec<u64> {
        let first = self.published.len() as u64 + 1;
        let numbers: Vec<_> = (first..first + count as u64).collect();
        for &number in &numbers {
            self.published.push(body_bytes);
            world.record(self.sent(number));
        }
        self.unanswered.extend(&numbers);
        numbers
    }

    fn sent(&self, number: u64) -> Event {
        let Options { key, delay, ttl, .. } = (self.options)(number).unwrap_or_default();
        let [delay_ms, ttl_ms] = [delay, ttl].map(|it| it.map_or(0, packed::milliseconds));
        let (key, colour) = (key.parse().ok(), Some(colour(number)));
        Event::Sent {
            id: id(self.id, number),
            destination: self.destination.to_string(),
            transient: self.transient,
            // A home may move.
            has_one_path: self.transient && self.connections == 1,
            options: spanmq_model::Options { key, colour, delay_ms, ttl_ms },
        }
    }

    fn send(&self, world: &mut World, numbers: &[u64]) {
        let mut buffer = BytesMut::new();
        for number in numbers {
            let mut body = vec![0; self.published[*number as usize - 1]];
            body[..16]
                .copy_from_slice([self.id as u64, *number].map(u64::to_le_bytes).as_flattened());
            packed::push(
                &mut buffer,
                &Properties { options: (self.options)(*number), ..properties(*number) },
                &body,
            );
        }
        let batch = Batch {
            destination: self.destination.to_string(),
            transient: self.transient,
            first_sequence: numbers[0],
            floor: self.unanswered[0],
            packed: buffer.freeze(),
        };
        self.request(world, ProduceRequest { batches: vec![batch], ..ProduceRequest::default() });
    }

    fn request(&self, world: &mut World, request: ProduceRequest) {
        if let Some(client) = self.client {
            world.send(client, Input::Produce { client, request: request.into() });
        }
    }

    /// Reads its outcomes, and says whether it has them all.
    pub fn poll(&mut self, world: &mut World) -> bool {
        self.read(world);
        self.unanswered.is_empty()
    }

    fn read(&mut self, world: &mut World) {
        for effect in self.client.map(|client| world.receive(client)).unwrap_or_default() {
            let Effect::Produced { response, .. } = effect else {
                let Effect::Close { error: Some(error), .. } = effect else { panic!("{effect:?}") };
                assert_eq!(error.reason(), spanmq_api::Reason::Unavailable, "{error}");
                self.client = None;
                break;
            };
            if let Some(opened) = response.opened {
                self.pinned_to.get_or_insert(opened.pinned_to);
            }
            self.extra_window_bytes = response.extra_window_bytes as usize;
            for outcome in response.batch_outcomes {
                assert_eq!(outcome.refusal, None);
                for number in
                    outcome.first_sequence..outcome.first_sequence + u64::from(outcome.count)
                {
                    assert_eq!(self.unanswered.pop_front(), Some(number), "outcomes come in order");
                    world.record(Event::Published {
                        id: id(self.id, number),
                        outcome: Outcome::Confirmed,
                    });
                }
            }
        }
    }
}
