//! A simulated reader of retained topics, which comes back at its cursor. With a durable name, it
//! acknowledges all that it gets.

use spanmq_api::{
    Error, Reason, message_id, packed,
    v1::{ConsumeRequest, Pull, Settle, Subscribe, start::Point},
};
use spanmq_engine::{BrokerId, ClientId, Effect, Input};

use super::{producer::read_body, world::World};

#[derive(Clone, Debug, PartialEq)]
pub enum Read {
    Message { producer: usize, number: u64, id: String },
    Gap,
}

pub struct Reader {
    pub subscribe: Subscribe,
    pub read: Vec<Read>,
    pub is_subscribed: bool,
    pub refusal: Option<Error>,
    client: Option<ClientId>,
}

impl Reader {
    pub fn new(pattern: &str, point: Point) -> Self {
        let (destination, start) = (pattern.into(), Some(point.into()));
        let subscribe = Subscribe { destination, start, ..Subscribe::default() };
        Self { subscribe, read: Vec::new(), is_subscribed: false, refusal: None, client: None }
    }

    pub fn durable(mut self, name: &str) -> Self {
        self.subscribe.durable = name.into();
        self
    }

    /// What the connection before had yet to bring is lost.
    pub fn connect(&mut self, world: &mut World, broker: BrokerId) {
        self.disconnect(world);
        let subscribe = self.subscribe.clone().into();
        let connected =
            |client| Input::ConsumerConnected { client, address: String::new(), subscribe };
        self.client = world.connect(broker, connected);
    }

    pub fn disconnect(&mut self, world: &mut World) {
        self.client.take().into_iter().for_each(|client| world.disconnect(client));
    }

    /// Connects if it must, and takes what has come.
    pub fn poll(&mut self, world: &mut World) -> &Self {
        let Some(client) = self.client else {
            let broker = world.any_broker();
            self.refusal.is_none().then(|| self.connect(world, broker));
            return self;
        };
        let request = |world: &mut World, request: ConsumeRequest| {
            world.send(client, Input::Consume { client, request: request.into() });
        };
        for effect in world.receive(client) {
            let Effect::Consumed { response, cost, .. } = effect else {
                let Effect::Close { error, .. } = effect else { panic!("{effect:?}") };
                (self.client, self.refusal) =
                    (None, error.filter(|it| it.reason() != Reason::Unavailable));
                return self;
            };
            world.send(client, Input::Drained { client, cost });
            self.is_subscribed |= response.subscribed.is_some();
            assert!(self.is_subscribed, "subscribed is first");
            self.read.extend(response.gap.as_ref().map(|_| Read::Gap));
            for batch in &response.batches {
                for (sequence, item) in (batch.first_sequence..).zip(packed::items(&batch.packed)) {
                    let ((producer, number), id) =
                        (read_body(item.body), message_id(batch.series, sequence));
                    assert_eq!(number, sequence, "a body keeps its ID");
                    self.read.push(Read::Message { producer, number, id });
                }
                if let Some(tokens) = batch.tokens {
                    let settle = Some(Settle { ranges: vec![tokens], ..Settle::default() });
                    request(world, ConsumeRequest { settle, ..ConsumeRequest::default() });
                }
            }
            if !response.cursor.is_empty() {
                self.subscribe.cursor = response.cursor;
            }
        }
        if self.subscribe.prefetch == Some(0) {
            let pull = Some(Pull { count: world.rng.u32(1..4), ..Pull::default() });
            request(world, ConsumeRequest { pull, ..ConsumeRequest::default() });
        }
        self
    }

    pub fn numbers_from(&self, from: usize) -> Vec<u64> {
        let number = |read: &Read| match *read {
            Read::Message { producer, number, .. } if producer == from => Some(number),
            _ => None,
        };
        self.read.iter().filter_map(number).collect()
    }

    pub fn gaps(&self) -> usize {
        self.read.iter().filter(|read| **read == Read::Gap).count()
    }
}
