//! Seeded runs with crashes, torn writes, resets, reconnects and moves, checked against the promises.
//!
//! Producers publish to two queues and a topic. Workers acknowledge, fail and withdraw at random,
//! and those of `queue:in` commit a copy of each message to `queue:out`, at another home.

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

use spanmq_api::internal::v1::StoreAndForward;

use super::world::*;

const SEEDS: u64 = 40;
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

/// What is known of one message in one queue.
#[derive(Default)]
struct History {
    tokens: BTreeSet<Token>,
    unmarked: u32,
    /// And confirmed.
    acknowledged: bool,
    ack_sent: bool,
    ids: BTreeSet<String>,
}

struct Run {
    world: World,
    producers: Vec<Producer>,
    workers: Vec<Worker>,
    histories: BTreeMap<(&'static str, String), History>,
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
        let mut workers = Vec::new();
        for (name, prefetch) in CONSUMED.into_iter().flat_map(|name| [(name, 0), (name, 6)]) {
            let (held, unanswered, commits) = Default::default();
            let mut worker =
                Worker { name, stream: 0, generation: 1, prefetch, held, unanswered, commits };
            worker.stream = world.subscribe(2, subscription(workers.len(), &worker));
            workers.push(worker);
        }
        let (histories, commits) = Default::default();
        Self {
            world,
            producers: producers.collect(),
            workers,
            histories,
            commits,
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
            assert_eq!(appended.refusal, None);
            let producer = &mut self.producers[appended.series as usize];
            producer.confirmed = producer.confirmed.max(appended.next_sequence.saturating_sub(1));
            if appended.retry {
                producer.sent = 0;
            }
        }
        let (producer, world) = (&mut self.producers[index], &mut self.world);
        if !self.calm && producer.made < producer.confirmed + 20 {
            producer.made += world.random.u64(..5);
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

    /// P4, as each worker reads what it was sent.
    fn read(&mut self, index: usize) {
        let worker = &mut self.workers[index];
        let stream = self.world.stream(worker.stream);
        for got in stream.got.drain(..) {
            let history = self.histories.entry((worker.name, got.body.clone())).or_default();
            assert!(history.tokens.insert(got.token), "{got:?} has a token for the second time");
            history.unmarked += u32::from(!got.redelivered);
            assert!(history.unmarked <= 1, "{got:?} is not marked");
            history.ids.insert(got.id.clone());
            assert_eq!(history.ids.len(), 1, "{got:?} was stored twice");
            worker.held.push(got);
        }
        for settled in stream.notices.drain(..).filter_map(|notice| notice.settled) {
            let (action, got) = worker.unanswered.remove(&settled.id).unwrap();
            for got in got {
                let history = self.histories.get_mut(&(worker.name, got.body)).unwrap();
                history.acknowledged |= action == Action::Ack && settled.stale == 0;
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
                        self.histories
                            .get_mut(&(worker.name, got.body.clone()))
                            .unwrap()
                            .acknowledged = true;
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
            let messages = got.iter().map(|got| message("queue:out", &got.body)).collect();
            let commit =
                Call::Commit(CommitRequest { id: id.to_string(), tokens: tokens(got), messages });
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
            for got in got.iter().filter(|_| action == Action::Ack) {
                self.histories.get_mut(&(worker.name, got.body.clone())).unwrap().ack_sent = true;
            }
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
                self.check_final();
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
            350..500 => self.world.flush(a),
            500..600 => _ = self.world.write(a),
            _ => _ = (0..self.world.random.u8(..20)).all(|_| self.world.carry(a, b)),
        }
    }

    /// What each home has, read from its state.
    fn stored(&mut self, name: &str) -> Vec<String> {
        let Subscribe { destination, durable, .. } = to(name, 0);
        let home = &mut self.world.broker(self.world.home_of(&destination)).0.home;
        let bodies = home.bodies(&destination, &durable).into_iter();
        bodies.map(|body| String::from_utf8_lossy(&body).trim_end().to_owned()).collect()
    }

    /// A confirmed acknowledgement is final (P4), and each producer's messages lie in order (P3).
    fn check_final(&mut self) {
        // Until the move is over, the plan does not say where a queue is.
        let is_moving = self.world.plan.moving.is_some();
        for name in CONSUMED.into_iter().filter(|_| !is_moving) {
            let mut last = BTreeMap::new();
            for body in self.stored(name) {
                let acknowledged =
                    self.histories.get(&(name, body.clone())).is_some_and(|it| it.acknowledged);
                assert!(!acknowledged, "{body} is back in {name}");
                let (producer, number) = body.split_once('-').unwrap();
                let number: u64 = number.parse().unwrap();
                let before = last.insert(producer.to_owned(), number);
                assert!(
                    name == "queue:out" || before < Some(number),
                    "{body} is out of order in {name}"
                );
            }
        }
    }

    /// Once the faults stop, everything arrives, and each commit has happened once.
    fn finish(mut self) -> usize {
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
        let mut expected = 0;
        for (index, producer) in self.producers.iter().enumerate() {
            assert_eq!(producer.confirmed, producer.made);
            let names =
                [&["queue:in", "queue:out"][..], &["queue:keyed"], &["topic:t a", "topic:t b"]]
                    [index % 3];
            for (name, number) in
                names.iter().flat_map(|name| (1..=producer.made).map(move |n| (*name, n)))
            {
                let body = format!("{index}-{number}");
                assert!(
                    name != "queue:in" || self.commits.get(&body) == Some(&1),
                    "{body} was not committed once"
                );
                assert!(
                    self.histories.get(&(name, body)).is_some_and(|it| it.ack_sent),
                    "{index}-{number} is lost from {name}"
                );
                expected += 1;
            }
        }
        assert_eq!(self.histories.len(), expected);
        let fanned_out = &self.world.seen.fanned_out;
        assert_eq!(fanned_out.iter().collect::<BTreeSet<_>>().len(), fanned_out.len());
        expected
    }
}

/// `SPANMQ_HOME_SEEDS=FIRST..END` runs others.
#[test]
fn the_promises_hold_under_faults() {
    let chosen = std::env::var("SPANMQ_HOME_SEEDS").ok();
    let (first, end) = chosen
        .as_ref()
        .and_then(|it| it.split_once(".."))
        .map_or((0, SEEDS), |(a, b)| (a.parse().unwrap(), b.parse().unwrap()));
    let mut messages = 0;
    for seed in first..end {
        let result = std::panic::catch_unwind(|| {
            let mut run = Run::new(seed);
            (0..6_000).for_each(|_| run.step());
            run.check_final();
            run.finish()
        });
        messages +=
            result.unwrap_or_else(|_| panic!("replay with SPANMQ_HOME_SEEDS={seed}..{}", seed + 1));
    }
    assert!(messages as u64 > 300 * (end - first), "only {messages} messages got through");
}
