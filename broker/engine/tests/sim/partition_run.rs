//! Two partitioned queues on the chain `1 - 2 - 3 - 4`. Workers commit each message from the first
//! to the second, where one reader takes it.

use std::collections::BTreeMap;

use spanmq_api::{
    Reason, Token,
    internal::v1::{Plan, Rule, StoreAndForward},
    packed,
    v1::{CommitRequest, Message, Options, ReceiveRequest},
};
use spanmq_engine::{
    ClientId, Effect, Input,
    relay::{Call, Reply},
};

use super::{
    mover, plan,
    producer::{Producer, read_body},
    world::World,
};

pub const IN: &str = "queue:in";
pub const OUT: &str = "queue:out";
pub const KEYS: u64 = 12;
/// It stores and forwards.
pub const EDGE: u32 = 2;

/// A producer's ID and a message's number.
pub type Id = (usize, u64);

/// Receives a few messages and commits them, and repeats each commit until it knows the outcome.
#[derive(Default)]
pub struct Worker {
    call: Option<ClientId>,
    commit: Option<(CommitRequest, Vec<Id>)>,
    /// In the order of its commits.
    pub done: Vec<Id>,
    /// How many of its commits had tokens from several homes.
    pub across_homes: usize,
    pub is_paused: bool,
}

impl Worker {
    fn poll(&mut self, world: &mut World, from: &str, to: Option<&str>) {
        let Some(client) = self.call else {
            let [wait, hold] =
                [200, 1_500].map(|ms| std::time::Duration::from_millis(ms).try_into().ok());
            let receive = ReceiveRequest {
                destination: from.into(),
                max_messages: 8,
                wait,
                hold,
                ..Default::default()
            };
            let call = match &self.commit {
                Some((commit, _)) => Call::Commit(commit.clone()),
                None if self.is_paused => return,
                None => Call::Receive(receive),
            };
            let (broker, deadline) = (world.any_broker(), world.now + 2_000);
            self.call =
                world.connect(broker, |client| Input::Call { client, call: call.into(), deadline });
            return;
        };
        let Some(effect) = world.receive(client).into_iter().next() else { return };
        world.disconnect(client);
        self.call = None;
        match effect {
            Effect::Answered {
                reply: spanmq_engine::Reply::Home(Reply::Received(batches)),
                ..
            } => {
                let (mut commit, mut ids) =
                    (CommitRequest { id: client.to_string(), ..Default::default() }, Vec::new());
                for batch in &batches {
                    assert_eq!(batch.destination, from);
                    let range = batch.tokens.unwrap();
                    for (item, offset) in packed::items(&batch.packed).zip(range.first_offset..) {
                        ids.push(read_body(item.body));
                        if to.is_some() {
                            let number = batch.first_sequence + (offset - range.first_offset);
                            assert_eq!(
                                read_body(item.body).1,
                                number,
                                "a message has another's ID"
                            );
                        }
                        commit.tokens.push(Token { lease: range.lease, offset }.to_string());
                        commit.messages.extend(to.map(|to| Message {
                            destination: to.into(),
                            body: item.body.to_vec().into(),
                            options: item.decode_properties().unwrap().options,
                            ..Message::default()
                        }));
                    }
                }
                let homes = Vec::from_iter(batches.iter().map(|it| it.tokens.unwrap().lease >> 48));
                self.across_homes += usize::from(homes.iter().any(|home| *home != homes[0]));
                self.commit = (!ids.is_empty()).then_some((commit, ids));
            }
            Effect::Answered { .. } => self.done.extend(self.commit.take().unwrap().1),
            Effect::Close { error: Some(error), .. } => match error.reason() {
                Reason::StaleToken => self.commit = None,
                Reason::Unavailable | Reason::OutcomeUnknown => {}
                _ => panic!("{error}"),
            },
            other => panic!("{other:?}"),
        }
    }
}

pub struct Run {
    pub world: World,
    pub plan: Plan,
    /// The first two have keys, and the second is pinned to the edge. The third has none.
    pub producers: Vec<Producer>,
    pub workers: [Worker; 2],
    pub reader: Worker,
    /// The count that `IN` is to get.
    pub wanted: Option<u32>,
    pub recounts: usize,
}

impl Run {
    pub fn new(seed: u64, count: u32) -> Self {
        let mut plan = plan(1, &[(1, 2), (2, 3), (3, 4)]);
        plan.brokers[EDGE as usize - 1].store_and_forward = Some(StoreAndForward::default());
        plan.rules.push(Rule {
            pattern: "queue:>".into(),
            max_deliveries: Some(0),
            redelivery_delay_ms: Some(0),
            ..Rule::default()
        });
        mover::partition(&mut plan, OUT, 3, &[3, 1]);
        mover::partition(&mut plan, IN, count, &[1, 3, 4]);
        let mut world = World::new(seed, &plan);
        let mut producer = |id: usize, broker| {
            let mut producer = Producer::new(id, IN, false);
            producer.options = Box::new(move |number| {
                (id < 2).then(|| Options {
                    key: format!("{id}-{}", number % KEYS),
                    ..Options::default()
                })
            });
            producer.at(&mut world, broker)
        };
        let producers = vec![producer(0, 3), producer(1, EDGE), producer(2, 3)];
        let (workers, reader, wanted, recounts) = Default::default();
        Self { world, plan, producers, workers, reader, wanted, recounts }
    }

    pub fn count(&self) -> u32 {
        self.plan.partitioning.as_ref().unwrap().rules[0].count
    }

    /// Brokers get each plan at different times.
    fn plan_step(&mut self) {
        let (world, before) = (&mut self.world, self.plan.partitioning.clone());
        let mut reports = |broker| {
            let report = world.engine(broker)?.report();
            Some((report.epoch, report.holdings?))
        };
        if !mover::call_off_if_occupied(&mut self.plan, &mut reports) {
            mover::advance(&mut self.plan, &mut reports);
        }
        if self.plan.partitioning != before {
            self.recounts += 1;
        }
        let count = self.count();
        self.wanted.take_if(|wanted| *wanted == count);
        if let Some(count) =
            self.wanted.filter(|_| self.plan.moving.is_none() && self.world.rng.u8(..8) == 0)
        {
            mover::begin_recount(&mut self.plan, IN, count);
        }
        let broker = self.world.any_broker();
        if self.world.engine(broker).is_some_and(|it| it.wiring().plan().epoch < self.plan.epoch) {
            self.world.give_plan(broker, &self.plan);
        }
    }

    /// Moves on everything but the producers.
    pub fn work(&mut self) {
        self.workers.iter_mut().for_each(|worker| worker.poll(&mut self.world, IN, Some(OUT)));
        self.reader.poll(&mut self.world, OUT, None);
        if self.world.rng.u8(..4) == 0 {
            self.plan_step();
        }
        self.world.step();
    }

    pub fn step(&mut self) {
        for producer in &mut self.producers {
            producer.poll(&mut self.world);
            if !producer.is_connected() {
                let broker = if producer.id == 1 { EDGE } else { self.world.any_broker() };
                producer.connect(&mut self.world, broker);
            }
        }
        self.work();
    }

    pub fn until(&mut self, what: &str, step: fn(&mut Self), done: impl Fn(&Self) -> bool) {
        let deadline = self.world.now + 120_000;
        while !done(self) {
            assert!(self.world.now < deadline, "it never happened that {what}");
            step(self);
        }
    }

    pub fn published(&self) -> usize {
        self.producers.iter().map(|it| it.published.len()).sum()
    }

    /// Waits for all that was published. Each message must have come once through both queues, and
    /// those of a key in the order of each worker's commits, which must be their own.
    pub fn check(&mut self) {
        self.until("all arrived", Self::step, |it| {
            let is_at_rest = it.plan.moving.is_none() && it.wanted.is_none();
            is_at_rest
                && it.reader.done.len() >= it.published()
                && it.producers.iter().all(|it| it.unanswered() == 0)
        });
        let end = self.world.now + 2_500;
        self.until("any double has come", Self::step, |it| it.world.now > end);
        let all = self
            .producers
            .iter()
            .flat_map(|it| (1..=it.published.len() as u64).map(|number| (it.id, number)));
        let (mut read, mut worked) =
            (self.reader.done.clone(), [&self.workers[0].done[..], &self.workers[1].done].concat());
        [&mut read, &mut worked].into_iter().for_each(|ids| ids.sort_unstable());
        assert_eq!((&read, &worked), (&all.collect(), &read));
        for worker in &self.workers {
            let onward = Vec::from_iter(
                self.reader.done.iter().copied().filter(|id| worker.done.contains(id)),
            );
            for ids in [&worker.done, &onward] {
                let mut reached = BTreeMap::new();
                for (producer, number) in ids.iter().filter(|id| id.0 < 2) {
                    let before = reached.insert((producer, number % KEYS), number);
                    assert!(
                        before < Some(number),
                        "{number} of producer {producer} came after {before:?}"
                    );
                }
            }
        }
    }
}
