//! Jobs with keys, delays and times to live, and the obvious worker: it takes one delivery after
//! another, and fails, rejects or dies on some.

use std::{collections::BTreeSet, time::Duration};

use spanmq_api::v1::{Action, Options, Subscribe};
use spanmq_engine::BrokerId;
use spanmq_model::{Event, Work};

use super::{consumer::Consumer, history::id, world::World};

/// Each has one producer, whose ID is its place here.
pub const QUEUES: [&str; 3] = ["queue:keyed", "queue:timed", "queue:solo"];
pub const KEYED: usize = 0;
pub const TIMED: usize = 1;
pub const SOLO: usize = 2;
const KEYS: u64 = 4;
const DELAY_MS: u64 = 700;

/// A queue's place in [`QUEUES`], and a message's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Job(pub usize, pub u64);

impl Job {
    fn is_delayed(self) -> bool {
        self.0 == TIMED && self.1.is_multiple_of(2)
    }

    /// No worker's selector matches it, so it expires.
    pub fn is_unwanted(self) -> bool {
        self.0 == TIMED && self.1 % 3 == 2
    }

    pub fn is_poison(self) -> bool {
        self.0 == KEYED && self.1 % 30 == 9
    }

    pub fn is_rejected(self) -> bool {
        self.0 == KEYED && self.1 % 20 == 14
    }

    fn fails_once(self) -> bool {
        self.1 % 7 == 3
    }

    pub fn options(self) -> Option<Options> {
        let after = |ms| Duration::from_millis(ms).try_into().ok();
        Some(Options {
            key: if self.0 == KEYED { (self.1 % KEYS).to_string() } else { String::new() },
            delay: after(DELAY_MS).filter(|_| self.is_delayed()),
            ttl: after(2 * DELAY_MS).filter(|_| self.is_unwanted()),
            ..Options::default()
        })
    }
}

/// What the workers' own code remembers.
#[derive(Default)]
pub struct Application {
    has_failed: BTreeSet<Job>,
    /// Until then workers reject some jobs, and die on others.
    pub is_bug_fixed: bool,
}

pub struct Worker {
    pub consumer: Consumer,
    /// The brokers that it may connect to.
    brokers: Vec<BrokerId>,
}

impl Worker {
    pub fn new(subscribe: Subscribe, brokers: Vec<BrokerId>) -> Self {
        Self { consumer: Consumer::new(subscribe), brokers }
    }

    /// It loses all that it holds, and starts again as another consumer.
    pub fn die(&mut self, world: &mut World) {
        let next = format!("{}+", self.consumer.subscribe.consumer_id);
        self.consumer.replace(world, next);
    }

    pub fn poll(&mut self, world: &mut World, application: &mut Application) {
        if !self.consumer.is_connected() {
            let broker = *world.rng.choice(&self.brokers).unwrap();
            return self.consumer.connect(world, broker);
        }
        if !self.consumer.read(world) || world.rng.u8(..24) > 0 {
            return;
        }
        let Some(delivery) = self.consumer.buffer.pop_front() else { return };
        let (job, has_bug) = (Job(delivery.producer, delivery.number), !application.is_bug_fixed);
        let action = if has_bug && job.is_poison() {
            None
        } else if has_bug && job.is_rejected() {
            Some(Action::Reject)
        } else if job.fails_once() && application.has_failed.insert(job) {
            Some(Action::Nack)
        } else {
            Some(Action::Ack)
        };
        let (consumer, id) = (self.consumer.subscribe.consumer_id.clone(), id(job.0, job.1));
        let result = match action {
            Some(Action::Ack) => Work::Succeeded,
            Some(_) => Work::Failed,
            None => Work::Crashed,
        };
        world.record(Event::Worked { consumer, id, result });
        match action {
            Some(action) => self.consumer.settle(world, delivery, action),
            None => self.die(world),
        }
    }
}
