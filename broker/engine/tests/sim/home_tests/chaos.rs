//! Seeded runs with crashes, torn writes, resets, reconnects and moves, checked against the promises.
//!
//! Producers publish to two queues and a topic. Workers acknowledge, fail and withdraw at random,
//! and those of `queue:in` commit a copy of each message to `queue:out`, at another home.

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

use spanmq_api::internal::v1::StoreAndForward;
use spanmq_model::{Event, Id, Outcome, Settling, Source, Stamp, exact};

use super::world::*;
use crate::{
    for_each_seed,
    history::{History, id, settling},
};

const PRODUCED: [&str; 3] = ["queue:in", "queue:keyed", "topic:t"];
const CONSUMED: [&str; 5] = ["queue:in", "queue:keyed", "queue:out", "topic:t a", "topic:t b"];

struct Producer {
    destination: &'static str,
    broker: u32,
    /// Stores and forwards at its broker, which it never leaves.
    pinned: bool,
    made: u64,
    sent: u64,
    confirmed: u64,
}

struct Worker {
    name: &'static str,
    stream: u64,
    generation: u64,
    prefetch: u32,
    held: Vec<Got>,
    /// By the ID of a settle, or of a commit.
    unanswered: BTreeMap<u64, (Action, Vec<Got>)>,
    /// The call that is out for each commit, and its broker.
    commits: BTreeMap<u64, (u64, u32)>,
}

struct Run {
    world: World,
    producers: Vec<Producer>,
    workers: Vec<Worker>,
    history: History,
    /// The bodies that a commit has tried to copy, and how many commits of each have succeeded.
    commits: BTreeMap<String, u32>,
    last_id: u64,
    calm: bool,
    has_moves: bool,
}

fn subscription(index: usize, worker: &Worker) -> Subscribe {
    let unanswered = worker.unanswered.values().flat_map(|(_, got)| got);
    Subscribe {
        consumer_id: format!("w{index}"),
        generation: worker.generation,
        held: ranges(worker.held.iter().chain(unanswered)),
        ..to(worker.name, worker.prefetch)
    }
}

fn source(name: &str) -> Source {
    let Subscribe { destination, durable, .. } = to(name, 0);
    Source::new(&destination, (!durable.is_empty()).then_some(&durable))
}

/// The copies in `queue:out` are in no order, so each counts as from a producer of its own.
fn id_in(name: &str, body: &str) -> Id {
    let (producer, number) = body.split_once('-').unwrap();
    match name {
        "queue:out" => Id(format!("the commit of {body}"), 1),
        _ => id(producer.parse().unwrap(), number.parse().unwrap()),
    }
}

/// Keys are left out, since these workers settle in any order.
fn sent(id: Id, destination: &str) -> Event {
    let (destination, options) = (destination.into(), spanmq_model::Options::default());
    Event::Sent { id, destination, transient: false, has_one_path: false, options }
}

impl Run {
    fn new(seed: u64) -> Self {
        let lenient = |pattern| Rule {
            max_deliveries: Some(0),
            ack_timeout_ms: Some(4_000),
            redelivery_max_delay_ms: Some(300),
            ..rule(pattern)
        };
        let rules = [
            Rule { home: Some(2), max_bytes: Some(2_000), ..rule("queue:out") },
            Rule { home: Some(1), max_bytes: Some(3_000), ..rule("queue:keyed") },
            lenient("queue:>"),
            lenient("topic:>"),
        ];
        let mut world = World::with_disks(rules, 512 << 10);
        world.random.seed(seed);
        // Here a step can be so late that what was fetched for it has gone again.
        world.may_wait_for_disk = true;
        world.plan.brokers[2].store_and_forward = Some(StoreAndForward { max_bytes: None });
        world.replan();
        let producers = [false, true].into_iter().flat_map(|pinned| {
            PRODUCED.map(|destination| Producer {
                destination,
                broker: 3,
                pinned,
                made: 0,
                sent: 0,
                confirmed: 0,
            })
        });
        let (mut workers, mut history) = (Vec::new(), History::default());
        for (name, prefetch) in CONSUMED.into_iter().flat_map(|name| [(name, 0), (name, 6)]) {
            let (held, unanswered, commits) = Default::default();
            let mut worker =
                Worker { name, stream: 0, generation: 1, prefetch, held, unanswered, commits };
            worker.stream = world.subscribe(2, subscription(workers.len(), &worker));
            let subscribed = Event::Subscribed {
                consumer: format!("w{}", workers.len()),
                source: source(name),
                asked_us: 0,
                selects: Vec::new(),
                exclusive: false,
                began_apart: false,
            };
            history.record(world.now, subscribed);
            workers.push(worker);
        }
        Self {
            world,
            producers: producers.collect(),
            workers,
            history,
            commits: BTreeMap::new(),
            last_id: 0,
            calm: false,
            has_moves: seed % 2 == 1,
        }
    }

    fn any_broker(&mut self) -> u32 {
        self.world.random.u32(1..=3)
    }

    fn produce(&mut self, index: usize) {
        for (_, appended) in self.world.seen.appended.drain(..) {
            let producer = &mut self.producers[appended.series as usize];
            if let Some(refusal) = appended.refusal {
                // Of a batch that came by a broker that its producer has left, and after a hole.
                assert!(!producer.pinned && refusal.reason == "OUT_OF_SEQUENCE", "{refusal:?}");
                producer.sent = 0;
                continue;
            }
            for number in producer.confirmed + 1..appended.next_sequence {
                let (id, outcome) = (id(appended.series as usize, number), Outcome::Confirmed);
                self.history.record(self.world.now, Event::Published { id, outcome });
                producer.confirmed = number;
            }
            if appended.retry {
                producer.sent = 0;
            }
        }
        let (producer, world) = (&mut self.producers[index], &mut self.world);
        if !self.calm && producer.made < producer.confirmed + 20 {
            for _ in 0..world.random.u64(..5) {
                producer.made += 1;
                self.history
                    .record(world.now, sent(id(index, producer.made), producer.destination));
            }
        }
        let home =
            if producer.pinned { producer.broker } else { world.home_of(producer.destination) };
        let numbers = producer.sent.max(producer.confirmed) + 1..=producer.made;
        if !numbers.is_empty() && !world.is_cut(producer.broker, home) {
            let key =
                |number: u64| if index % 3 == 1 { (number % 3).to_string() } else { String::new() };
            let make = |number| {
                with(&format!("{:90}", format!("{index}-{number}")), |it| it.key = key(number))
            };
            let messages: Vec<_> = numbers.clone().map(make).collect();
            let append =
                append(producer.destination, index as u64, *numbers.start(), &messages, world.now);
            let append =
                Append { floor: producer.confirmed + 1, pinned: producer.pinned, ..append };
            world.seen.at(producer.broker).push(home, Body::Append(append));
            producer.sent = producer.made;
        }
    }

    fn read(&mut self, index: usize) {
        let (worker, now, history) = (&mut self.workers[index], self.world.now, &mut self.history);
        let (stream, name) = (self.world.stream(worker.stream), worker.name);
        let consumer = || format!("w{index}");
        let settled = |got: &Got, how, is_done| {
            let outcome = if is_done { Outcome::Confirmed } else { Outcome::Unknown };
            Event::Settled { consumer: consumer(), id: id_in(name, &got.body), how, outcome }
        };
        for got in stream.got.drain(..) {
            let Token { lease, offset } = got.token;
            let received = Event::Received {
                consumer: consumer(),
                id: id_in(name, &got.body),
                redelivered: got.redelivered,
                failures: got.count - 1,
                stamp: Some(Stamp { message_id: got.id.clone(), offset, lease }),
            };
            history.record(now, received);
            worker.held.push(got);
        }
        // One stale token does not say which of the others were settled.
        for answer in stream.notices.drain(..).filter_map(|notice| notice.settled) {
            let (action, got) = worker.unanswered.remove(&answer.id).unwrap();
            for got in got {
                history.record(now, settled(&got, settling(action), answer.stale == 0));
            }
        }
        for (id, (call, _)) in worker.commits.clone() {
            let Some(result) = self.world.seen.replies.remove(&call) else { continue };
            worker.commits.remove(&id);
            match result.map_err(|error| error.reason()) {
                Err(Reason::Unavailable | Reason::OutcomeUnknown) => continue,
                Err(reason) => assert_eq!(reason, Reason::StaleToken),
                Ok(_) => {
                    for got in &worker.unanswered[&id].1 {
                        *self.commits.entry(got.body.clone()).or_default() += 1;
                        let (id, outcome) = (id_in("queue:out", &got.body), Outcome::Confirmed);
                        history.record(now, Event::Published { id, outcome });
                        history.record(now, settled(got, Settling::Commit, true));
                    }
                }
            }
            worker.unanswered.remove(&id);
        }
    }

    fn send(&mut self, index: usize, id: u64, resent: bool) {
        let broker = self.any_broker();
        let worker = &mut self.workers[index];
        let (action, got) = &worker.unanswered[&id];
        if worker.name != "queue:in" || *action != Action::Ack {
            let settle = Settle {
                hold: None,
                session: None,
                id,
                action: (*action).into(),
                ranges: ranges(got),
                resent,
                tokens: vec![],
            };
            self.world.request(
                worker.stream,
                ConsumeRequest { settle: Some(settle), ..Default::default() },
            );
        } else if let Entry::Vacant(out) = worker.commits.entry(id) {
            for got in got {
                if let Entry::Vacant(first) = self.commits.entry(got.body.clone()) {
                    first.insert(0);
                    let copy = sent(id_in("queue:out", &got.body), "queue:out");
                    self.history.record(self.world.now, copy);
                }
            }
            let messages = got.iter().map(|got| message("queue:out", &got.body)).collect();
            let commit = Call::Commit(CommitRequest {
                id: id.to_string(),
                tokens: tokens(got),
                messages,
                ..Default::default()
            });
            out.insert((self.world.begin(broker, commit), broker));
        }
    }

    fn reconnect(&mut self, index: usize) {
        let broker = self.any_broker();
        let worker = &mut self.workers[index];
        self.world.vanish(worker.stream);
        worker.generation += 1;
        worker.stream = self.world.open(broker, subscription(index, worker));
        for id in worker.unanswered.keys().copied().collect::<Vec<_>>() {
            self.send(index, id, true);
        }
    }

    fn work(&mut self, index: usize) {
        self.read(index);
        if self.world.stream(self.workers[index].stream).end.is_some() {
            self.reconnect(index);
        }
        let (worker, random) = (&mut self.workers[index], &mut self.world.random);
        let count = if self.calm { worker.held.len() } else { random.usize(..=worker.held.len()) };
        let action = if self.calm || random.u8(..5) > 0 { Action::Ack } else { Action::Nack };
        let (wanted, no_wait) =
            (if self.calm { 5 } else { random.u32(..4) }, !self.calm && random.bool());
        if worker.prefetch == 0 {
            self.world.pull(worker.stream, wanted, no_wait);
        }
        let mut due: Vec<_> = worker
            .unanswered
            .iter()
            .filter(|(_, it)| worker.name == "queue:in" && it.0 == Action::Ack)
            .map(|(id, _)| *id)
            .collect();
        if count > 0 {
            let got: Vec<_> = worker.held.drain(..count).collect();
            self.last_id += 1;
            worker.unanswered.insert(self.last_id, (action, got));
            due.push(self.last_id);
        }
        due.into_iter().for_each(|id| self.send(index, id, false));
    }

    /// Producers resend after a reset, and calls are lost with their broker.
    fn after_fault(&mut self, crashed: Option<u32>) {
        self.producers.iter_mut().for_each(|producer| producer.sent = 0);
        for worker in &mut self.workers {
            worker.commits.retain(|_, (_, broker)| Some(*broker) != crashed);
        }
    }

    fn operate(&mut self) {
        if self.world.advance_move() {
            self.after_fault(None);
        }
    }

    fn step(&mut self) {
        let (a, b) = (self.any_broker(), self.any_broker());
        let (producer, worker) = (self.world.random.usize(..6), self.world.random.usize(..10));
        match self.world.random.u32(..1000) {
            0..3 => {
                self.world.brokers[&a].disk.fail_after(self.world.random.u32(..8));
                let log = self.world.broker(a).0.home.log_mut();
                _ = log.take_job(0).map(|job| job.run());
                self.world.crash(a);
                self.after_fault(Some(a));
                self.inspect();
            }
            3..8 if a != b => {
                self.world.cut(a, b);
                self.after_fault(None);
            }
            8..40 => self.world.join(a, b),
            40..48 => self.reconnect(worker),
            48..55 if !self.producers[producer].pinned => {
                (self.producers[producer].broker, self.producers[producer].sent) = (a, 0);
            }
            600..603 if self.has_moves => {
                self.world.begin_move(|homes| match worker % 3 {
                    2 => homes.default_home = a,
                    rule => homes.rules[rule].home = a,
                });
            }
            603..640 if self.has_moves => {
                self.operate();
                self.world.give_plan(a);
            }
            55..58 => self.world.now += 2_500,
            58..120 => self.world.now += self.world.random.u64(..300),
            120..180 => self.produce(producer),
            180..350 => self.work(worker),
            350..470 => self.world.flush(a),
            470..500 => _ = self.world.read(a),
            500..600 => _ = self.world.write(a),
            _ => _ = (0..self.world.random.u8(..20)).all(|_| self.world.carry(a, b)),
        }
    }

    /// Records what each home has. Until a move is over, the plan does not say where a queue is.
    fn inspect(&mut self) {
        let is_moving = self.world.plan.moving.is_some();
        for name in CONSUMED.into_iter().filter(|_| !is_moving) {
            let Subscribe { destination, durable, .. } = to(name, 0);
            let home = &mut self.world.broker(self.world.home_of(&destination)).0.home;
            let bodies = home.bodies(&destination, &durable);
            let ids = bodies.iter().map(|it| id_in(name, String::from_utf8_lossy(it).trim_end()));
            let inspected = Event::Inspected { source: source(name), ids: ids.collect() };
            self.history.record(self.world.now, inspected);
        }
    }

    /// Once the faults stop, everything arrives, and each commit has happened once.
    fn finish(mut self) -> u64 {
        self.calm = true;
        [(1, 2), (1, 3), (2, 3)].into_iter().for_each(|(a, b)| self.world.join(a, b));
        for _ in 0..120 {
            self.operate();
            self.world.replan();
            (0..6).for_each(|index| self.produce(index));
            (0..10).for_each(|index| self.work(index));
            self.world.pass(200);
        }
        let listed = self.world.list("");
        assert!(
            listed.outboxes.is_empty()
                && listed.queues.iter().all(|it| it.depth + it.inflight + it.bytes == 0),
            "{listed:?}"
        );
        assert!(self.world.brokers.values().all(|it| it.home.live_bytes().is_empty()));
        self.history.check(&[exact::stored_once_and_in_order, exact::disks_are_right]);
        let mut expected = 0;
        for (index, producer) in self.producers.iter().enumerate() {
            assert_eq!(producer.confirmed, producer.made);
            for number in (1..=producer.made).filter(|_| producer.destination == "queue:in") {
                let body = format!("{index}-{number}");
                assert_eq!(self.commits.get(&body), Some(&1), "{body} was not committed once");
            }
            expected += producer.made * if producer.destination == "queue:keyed" { 1 } else { 2 };
        }
        let fanned_out = &self.world.seen.fanned_out;
        assert_eq!(fanned_out.iter().collect::<BTreeSet<_>>().len(), fanned_out.len());
        expected
    }
}

#[test]
fn the_promises_hold_under_faults() {
    let (mut messages, mut runs) = (0, 0);
    for_each_seed(40, |seed| {
        let mut run = Run::new(seed);
        (0..6_000).for_each(|_| run.step());
        run.inspect();
        (messages, runs) = (messages + run.finish(), runs + 1);
    });
    assert!(messages > 300 * runs, "only {messages} messages got through");
}
