//! Seeded runs of consumers of several queues, with crashes, resets, reconnects, and moves that
//! divide and join a durable subscription.

use std::collections::{BTreeMap, BTreeSet};

use super::world::*;
use crate::for_each_seed;

const WORDS: [&str; 4] = ["a", "b", "c", "d"];
const PREFETCH: u32 = 3;

#[derive(Default)]
struct Producer {
    made: u64,
    sent: u64,
    confirmed: u64,
}

#[derive(Default)]
struct Worker {
    stream: u64,
    generation: u64,
    /// What its pulls have asked for and not had.
    wanted: usize,
    held: Vec<Got>,
    unanswered: BTreeMap<u64, Got>,
}

struct Run {
    world: World,
    /// `topic` or `queue`.
    kind: &'static str,
    producers: [Producer; 4],
    /// The first has a prefetch, and the second pulls.
    workers: [Worker; 2],
    /// For each destination, the highest number that a worker has had.
    reached: BTreeMap<String, u64>,
    acknowledged: BTreeSet<String>,
    last_id: u64,
    is_calm: bool,
}

impl Run {
    fn new(seed: u64) -> Self {
        let kind = if seed % 4 == 3 { "queue" } else { "topic" };
        let home = |word| Rule { home: Some(1), ..rule(&format!("{kind}:t.{word}")) };
        let lenient = Rule { max_deliveries: Some(0), ..rule(&format!("{kind}:>")) };
        let mut world = World::with_disks([home("a"), home("b"), home("c"), lenient], 1 << 20);
        world.random.seed(seed);
        world.may_wait_for_disk = true;
        let (producers, workers, reached, acknowledged, last_id, is_calm) = Default::default();
        let mut run =
            Self { world, kind, producers, workers, reached, acknowledged, last_id, is_calm };
        (0..2).for_each(|index| run.connect(index));
        run.world.run();
        run
    }

    fn connect(&mut self, index: usize) {
        let (worker, world) = (&mut self.workers[index], &mut self.world);
        if worker.generation > 0 {
            world.vanish(worker.stream);
        }
        (worker.generation, worker.wanted) = (worker.generation + 1, 0);
        let name = if self.kind == "topic" { "topic:t.* d" } else { "queue:t.*" };
        let subscribe = Subscribe {
            consumer_id: format!("w{index}"),
            generation: worker.generation,
            packed: true,
            held: ranges(worker.held.iter().chain(worker.unanswered.values())),
            ..to(name, if index == 0 { PREFETCH } else { 0 })
        };
        let broker = world.random.u32(1..=3);
        worker.stream = world.open(broker, subscribe);
        for (id, got) in &worker.unanswered {
            let settle =
                Some(Settle { id: *id, ranges: ranges([got]), resent: true, ..Settle::default() });
            world.request(worker.stream, ConsumeRequest { settle, ..Default::default() });
        }
    }

    fn produce(&mut self, index: usize) {
        for (_, appended) in self.world.seen.appended.drain(..) {
            assert_eq!(appended.refusal, None);
            let producer = &mut self.producers[appended.series as usize];
            producer.confirmed = producer.confirmed.max(appended.next_sequence.saturating_sub(1));
            producer.sent *= u64::from(!appended.retry);
        }
        let (producer, world, word) = (&mut self.producers[index], &mut self.world, WORDS[index]);
        if !self.is_calm && producer.made < producer.confirmed + 5 {
            producer.made += world.random.u64(..3);
        }
        let destination = format!("{}:t.{word}", self.kind);
        let numbers = producer.sent.max(producer.confirmed) + 1..=producer.made;
        let home = world.home_of(&destination);
        if !numbers.is_empty() && !world.is_cut(3, home) {
            let make = |number| with(&format!("{word}-{number}"), |it| it.key = word.into());
            let messages = Vec::from_iter(numbers.clone().map(make));
            let append = append(&destination, index as u64, *numbers.start(), &messages, world.now);
            let append = Append { floor: producer.confirmed + 1, pinned: false, ..append };
            world.seen.at(3).push(home, Body::Append(append));
            producer.sent = producer.made;
        }
    }

    /// Has the workers read what has come, and checks it.
    fn read(&mut self) {
        for (index, worker) in self.workers.iter_mut().enumerate() {
            let stream = self.world.stream(worker.stream);
            let count = stream.got.len();
            for got in stream.got.drain(..) {
                assert!(!self.acknowledged.contains(&got.body), "{} came after its ack", got.body);
                let (word, number) = got.body.split_once('-').unwrap();
                let (reached, number) =
                    (self.reached.entry(word.into()).or_default(), number.parse::<u64>().unwrap());
                assert!(number <= *reached + 1, "{} has passed {reached}", got.body);
                *reached = number.max(*reached);
                worker.held.push(got);
            }
            for notice in stream.notices.drain(..) {
                let is_revoked = |got: &Got| {
                    let Token { lease, offset } = got.token;
                    notice
                        .revoked
                        .iter()
                        .any(|it| it.lease == lease && spanmq_api::span_of(it).contains(&offset))
                };
                worker.held.retain(|got| !is_revoked(got));
                if let Some(Settled { id, stale }) = notice.settled {
                    let (oldest, got) = worker.unanswered.pop_first().unwrap();
                    assert_eq!(id, oldest);
                    self.acknowledged.extend((stale == 0).then_some(got.body));
                }
            }
            match index {
                0 => assert!(worker.held.len() <= PREFETCH as usize),
                _ => {
                    worker.wanted = worker.wanted.checked_sub(count).expect("more than was pulled")
                }
            }
        }
    }

    fn work(&mut self, index: usize) {
        if self.world.stream(self.workers[index].stream).end.is_some() {
            self.connect(index);
        }
        let (worker, world) = (&mut self.workers[index], &mut self.world);
        let count =
            if self.is_calm { worker.held.len() } else { world.random.usize(..=worker.held.len()) };
        for got in worker.held.drain(..count) {
            self.last_id += 1;
            let settle =
                Some(Settle { id: self.last_id, ranges: ranges([&got]), ..Settle::default() });
            worker.unanswered.insert(self.last_id, got);
            world.request(worker.stream, ConsumeRequest { settle, ..Default::default() });
        }
        if index == 1 {
            let no_wait = world.random.bool();
            worker.wanted = world.random.usize(..3);
            world.pull(worker.stream, worker.wanted as u32, no_wait);
        }
    }

    fn resend(&mut self) {
        self.producers.iter_mut().for_each(|producer| producer.sent = 0);
    }

    fn step(&mut self) {
        let random = &mut self.world.random;
        let (a, b, index) = (random.u32(1..=3), random.u32(1..=3), random.usize(..4));
        match random.u32(..1000) {
            0..2 => {
                self.world.crash(a);
                self.resend();
            }
            2..5 if a != b => {
                self.world.cut(a, b);
                self.resend();
            }
            5..50 => self.world.join(a, b),
            50..53 => self.connect(index % 2),
            53..59 if self.world.plan.moving.is_none() => {
                self.world.begin_move(|homes| match index {
                    3 if b == 1 => {
                        homes.default_home = a;
                        homes.rules.iter_mut().for_each(|rule| rule.home = a);
                    }
                    3 => (homes.rules[0].home, homes.default_home) = (b, a),
                    rule => homes.rules[rule].home = a,
                });
            }
            59..110 => {
                if self.world.advance_move() {
                    self.resend();
                }
                self.world.give_plan(a);
            }
            110..111 => self.world.now += 2_500,
            111..160 => self.world.now += self.world.random.u64(..100),
            160..200 => self.produce(index),
            200..280 => self.work(index % 2),
            280..450 => self.world.flush(a),
            450..480 => _ = self.world.read(a),
            480..620 => _ = self.world.write(a),
            _ => _ = (0..self.world.random.u8(..20)).all(|_| self.world.carry(a, b)),
        }
        self.read();
    }

    /// Once the faults stop, everything arrives. Returns how many moves there have been.
    fn finish(mut self) -> u64 {
        self.is_calm = true;
        [(1, 2), (1, 3), (2, 3)].into_iter().for_each(|(a, b)| self.world.join(a, b));
        for _ in 0..300 {
            self.world.advance_move();
            self.world.replan();
            self.resend();
            (0..4).for_each(|index| self.produce(index));
            (0..2).for_each(|index| self.work(index));
            self.world.pass(100);
            self.read();
        }
        assert_eq!(self.world.plan.moving, None);
        for (word, producer) in WORDS.into_iter().zip(&self.producers) {
            assert_eq!((producer.confirmed, self.reached[word]), (producer.made, producer.made));
        }
        assert!(self.workers.iter().all(|it| it.unanswered.is_empty()));
        for broker in self.world.brokers.values() {
            assert!(broker.home.live_bytes().is_empty());
            assert_eq!(broker.home.holdings().unwrap().stranded, None);
        }
        self.world.plan.homes_generation
    }
}

#[test]
fn nothing_is_lost_or_passed_under_faults_and_moves() {
    let mut have_moved = Vec::new();
    for_each_seed(12, |seed| {
        let mut run = Run::new(seed);
        (0..10_000).for_each(|_| run.step());
        have_moved.push(run.finish() > 0);
    });
    assert!(have_moved.contains(&true));
}
