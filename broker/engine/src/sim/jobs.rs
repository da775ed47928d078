//! Jobs with keys, delays and times to live, and the obvious worker: it takes one delivery after
//! another, and fails, rejects or dies on some.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use spanmq_api::{
    Token, packed,
    v1::{Action, ConsumeRequest, ConsumeResponse, Options, Settle, Subscribe},
};

use super::{producer::read_body, world::World};
use crate::{BrokerId, ClientId, Effect, Input};

/// Each has one producer, whose ID is its place here.
pub const QUEUES: [&str; 3] = ["queue:keyed", "queue:timed", "queue:solo"];
pub const KEYED: usize = 0;
pub const TIMED: usize = 1;
pub const SOLO: usize = 2;
pub const KEYS: u64 = 4;
pub const DELAY_MS: u64 = 700;

/// A queue's place in [`QUEUES`], and a message's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Job(pub usize, pub u64);

impl Job {
    pub fn is_delayed(self) -> bool {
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

/// What the workers have done.
#[derive(Default)]
pub struct Journal {
    /// The first success of each job, in order, with its worker.
    pub successes: Vec<(Job, usize)>,
    pub jobs: BTreeMap<Job, Entry>,
    /// Until then workers reject some jobs, and die on others.
    pub is_bug_fixed: bool,
}

#[derive(Default)]
pub struct Entry {
    pub first_delivered_ms: u64,
    pub has_succeeded: bool,
    /// How often a worker began it and did not succeed.
    pub failures: u32,
    /// The most failures that a delivery said it had.
    pub charged: u32,
}

pub struct Worker {
    number: usize,
    subscribe: Subscribe,
    /// The brokers that it may connect to.
    brokers: Vec<BrokerId>,
    client: Option<ClientId>,
    buffer: VecDeque<(Token, Job)>,
    unanswered: BTreeMap<u64, (Action, Token)>,
    settles: u64,
    lives: u64,
    pub is_attached: bool,
}

impl Worker {
    pub fn new(number: usize, subscribe: Subscribe, brokers: Vec<BrokerId>) -> Self {
        let (client, buffer, unanswered) = Default::default();
        let (settles, lives, is_attached) = Default::default();
        Self { number, subscribe, brokers, client, buffer, unanswered, settles, lives, is_attached }
    }

    /// It loses all that it holds, and starts again as another consumer.
    pub fn die(&mut self, world: &mut World) {
        self.client.take().into_iter().for_each(|client| world.disconnect(client));
        self.buffer.clear();
        self.unanswered.clear();
        self.lives += 1;
    }

    fn connect(&mut self, world: &mut World) {
        self.subscribe.consumer_id = format!("w{}-{}", self.number, self.lives);
        self.subscribe.generation += 1;
        let mut subscribe = Box::new(self.subscribe.clone());
        let unanswered = self.unanswered.values().map(|(_, token)| *token);
        for token in unanswered.chain(self.buffer.iter().map(|(token, _)| *token)) {
            token.push_onto(&mut subscribe.held);
        }
        let broker = *world.rng.choice(&self.brokers).unwrap();
        let address = String::new();
        self.client =
            world.connect(broker, |client| Input::ConsumerConnected { client, address, subscribe });
        self.unanswered.keys().for_each(|id| self.send(world, *id, true));
    }

    fn send(&self, world: &mut World, id: u64, resent: bool) {
        let (action, token) = self.unanswered[&id];
        let (action, tokens) = (action.into(), vec![token.to_string()]);
        let settle = Some(Settle { id, action, tokens, resent, ..Settle::default() });
        let request = ConsumeRequest { settle, ..ConsumeRequest::default() }.into();
        self.client.into_iter().for_each(|client| {
            world.send(client, Input::Consume { client, request: Box::clone(&request) })
        });
    }

    pub fn poll(&mut self, world: &mut World, journal: &mut Journal) {
        let Some(client) = self.client else { return self.connect(world) };
        for effect in world.receive(client) {
            let Effect::Consumed { response, cost, .. } = effect else {
                self.client = None;
                return;
            };
            world.send(client, Input::Drained { client, cost });
            self.take(&response, world.now, journal);
        }
        if world.rng.u8(..24) == 0
            && let Some((token, job)) = self.buffer.pop_front()
        {
            self.work(world, token, job, journal);
        }
    }

    fn take(&mut self, response: &ConsumeResponse, now_ms: u64, journal: &mut Journal) {
        self.is_attached |= response.subscribed.is_some();
        response.settled.iter().for_each(|settled| _ = self.unanswered.remove(&settled.id));
        for batch in &response.batches {
            let tokens = batch.tokens.unwrap();
            for (offset, item) in (tokens.first_offset..).zip(packed::items(&batch.packed)) {
                let (queue, number) = read_body(item.body);
                let (job, selector) = (Job(queue, number), &self.subscribe.selector);
                let is_selected = selector.is_empty() || *selector == format!("n = {}", number % 3);
                assert!(is_selected, "{job:?} does not match the selector");
                let first = Entry { first_delivered_ms: now_ms, ..Entry::default() };
                let entry = journal.jobs.entry(job).or_insert(first);
                entry.charged = entry.charged.max(batch.delivery_count - 1);
                self.buffer.push_back((Token { lease: tokens.lease, offset }, job));
            }
        }
    }

    fn work(&mut self, world: &mut World, token: Token, job: Job, journal: &mut Journal) {
        let (has_bug, entry) = (!journal.is_bug_fixed, journal.jobs.get_mut(&job).unwrap());
        let action = if has_bug && job.is_poison() {
            entry.failures += 1;
            return self.die(world);
        } else if has_bug && job.is_rejected() {
            Action::Reject
        } else if job.fails_once() && entry.failures == 0 {
            Action::Nack
        } else {
            Action::Ack
        };
        if action != Action::Ack {
            entry.failures += 1;
        } else if !std::mem::replace(&mut entry.has_succeeded, true) {
            journal.successes.push((job, self.number));
        }
        self.settles += 1;
        self.unanswered.insert(self.settles, (action, token));
        self.send(world, self.settles, false);
    }
}
