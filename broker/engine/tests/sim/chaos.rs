//! Random networks under random load, with and without faults.

use std::collections::BTreeMap;

use spanmq_api::{
    internal::v1::{HomeMap, Link, Plan, PlannedBroker, PlannedLinks, Rule, StoreAndForward},
    v1::{Action, Subscribe},
};
use spanmq_engine::{Actor, BrokerId, Supervisor};
use spanmq_model::{Event, Id, Outcome, exact};

use super::{
    consumer::Consumer,
    for_each_seed, leaves, mover, plan,
    producer::{Producer, properties},
    subscriber::Subscriber,
    world::World,
};

const TOPICS: [&str; 4] = ["topic:a.b", "topic:a.c", "topic:a.b.c", "topic:z"];
const PATTERNS: [&str; 6] =
    ["topic:a.b", "topic:a.*", "topic:a.>", "topic:*.c", "topic:z", "topic:>"];
const SELECTORS: [&str; 4] = ["", "", "n = 0", "n <> 1"];
const STORED: [&str; 4] = ["queue:a", "queue:a", "queue:b", "topic:z"];
/// Each is a destination and a durable name.
const SOURCES: [(&str, &str); 4] =
    [("queue:a", ""), ("queue:b", ""), ("topic:z", "x"), ("topic:z", "y")];
const WORKERS: usize = 6;
const MAX_BROKERS: BrokerId = 7;
const MAX_UNANSWERED: usize = 64;

struct Run {
    world: World,
    plan: Plan,
    producers: Vec<Producer>,
    subscribers: Vec<Subscriber>,
    workers: Vec<Consumer>,
    /// Names the next worker: two with one name would supersede each other.
    workers_made: u64,
    is_stormy: bool,
    /// Its edits move what is stored, and remove brokers.
    has_moves: bool,
    has_sites: bool,
    switches: u32,
    /// Brokers that have not been given the newest plan.
    behind: Vec<BrokerId>,
}

fn random_plan(rng: &mut fastrand::Rng, epoch: u64, brokers: BrokerId) -> Plan {
    let mut order: Vec<_> = (1..=brokers).collect();
    rng.shuffle(&mut order);
    let bridges: Vec<_> = (1..order.len()).map(|n| (order[n], order[rng.usize(..n)])).collect();
    // What is stored keeps its home; the other topics move with the default.
    let rule = |(pattern, home): (&str, _)| Rule {
        pattern: pattern.into(),
        home: Some(home),
        max_deliveries: Some(u32::MAX),
        redelivery_max_delay_ms: Some(200),
        ..Rule::default()
    };
    let rules = [("queue:a", 1), ("queue:b", 2), ("topic:z", 2)].map(rule).into();
    let mut plan = Plan { default_home: rng.u32(1..=brokers), rules, ..plan(epoch, &bridges) };
    // A link that is dialled and is not in the tree, as after a rewire.
    let (from, to) = (order[0], order[order.len() - 1]);
    if !bridges.contains(&(to, from)) {
        plan.avoided = vec![Link { from, to }];
    }
    for _ in 0..rng.usize(..5) {
        let [from, to] = [(); 2].map(|()| rng.u32(1..=brokers));
        if from != to && !PlannedLinks::of(&plan).all().any(|link| link.peer_of(from) == Some(to)) {
            plan.spares.push(Link { from, to });
        }
    }
    plan.standby = [&plan.spares[..], &plan.avoided].concat();
    if let Some(third) = plan.brokers.get_mut(2) {
        third.store_and_forward = Some(StoreAndForward::default());
    }
    plan
}

fn is_at_rest(engine: &Supervisor) -> bool {
    !engine.is_busy() && engine.report().counters.unwrap().inflight == 0
}

/// Reads what has come, and settles some of it in any order. If `fails`, it nacks now and then.
fn work(worker: &mut Consumer, world: &mut World, fails: bool) {
    if !worker.is_connected() {
        let broker = world.any_broker();
        return worker.connect(world, broker);
    }
    if !worker.read(world) {
        return;
    }
    while !worker.buffer.is_empty() && world.rng.bool() {
        let at = world.rng.usize(..worker.buffer.len());
        let delivery = worker.buffer.swap_remove_back(at).unwrap();
        let action = if fails && world.rng.u8(..10) == 0 { Action::Nack } else { Action::Ack };
        worker.settle(world, delivery, action);
    }
    worker.pull(world);
}

impl Run {
    /// Every third seed has sites.
    fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let brokers = rng.u32(2..MAX_BROKERS);
        let mut plan = random_plan(&mut rng, 1, brokers);
        let has_sites = seed % 3 == 2;
        if has_sites {
            leaves::assign(&mut plan);
        }
        let mut world = World::new(rng.u64(..), &plan);
        world.max_delay_ms = rng.u64(..30);
        let live: Vec<_> = (0..6).map(|_| (rng.choice(TOPICS).unwrap(), rng.bool())).collect();
        let kinds = live.into_iter().chain(STORED.map(|destination| (destination, false)));
        let producers = kinds.enumerate().map(|(id, (destination, transient))| {
            let broker = world.any_broker();
            Producer::new(id, destination, transient).at(&mut world, broker)
        });
        let sources = SOURCES.into_iter().cycle().take(WORKERS);
        let workers = sources.enumerate().map(|(number, (destination, durable))| {
            Consumer::new(Subscribe {
                destination: destination.into(),
                durable: durable.into(),
                prefetch: rng.choice([0, 1, 32]),
                consumer_id: format!("w{number}"),
                ..Subscribe::default()
            })
        });
        let mut run = Self {
            producers: producers.collect(),
            workers: workers.collect(),
            workers_made: WORKERS as u64,
            world,
            plan,
            subscribers: Vec::new(),
            is_stormy: false,
            has_moves: false,
            has_sites,
            switches: 0,
            behind: Vec::new(),
        };
        // A durable subscription keeps only what comes after it was made.
        while !run.workers.iter().all(|worker| worker.is_attached) {
            run.run_for(10, |_| {});
        }
        run
    }

    fn one_in(&mut self, steps: u32) -> bool {
        self.world.rng.u32(..steps) == 0
    }

    /// Says whether every client has its answers.
    fn poll_clients(&mut self) -> bool {
        let world = &mut self.world;
        for subscriber in &mut self.subscribers {
            subscriber.poll(world);
        }
        let mut all_answered = true;
        for worker in &mut self.workers {
            work(worker, world, self.is_stormy);
            all_answered &= worker.is_idle();
        }
        for producer in &mut self.producers {
            all_answered &= producer.poll(world);
            if !producer.is_connected() {
                let broker = world.any_broker();
                producer.connect(world, broker);
            }
        }
        all_answered
    }

    fn load(&mut self) {
        let (publishes, subscribes, leaves) = (self.one_in(6), self.one_in(150), self.one_in(400));
        let world = &mut self.world;
        let producer = world.rng.choice(&mut self.producers).unwrap();
        if publishes && producer.is_connected() && producer.unanswered() < MAX_UNANSWERED {
            // The large ones fill windows and travel in fragments.
            let (count, bytes) =
                if world.rng.u8(..40) == 0 { (2, 300_000) } else { (world.rng.usize(1..6), 16) };
            producer.publish(world, count, bytes);
        }
        if subscribes {
            let (broker, pattern) = (world.any_broker(), world.rng.choice(PATTERNS).unwrap());
            let (destination, selector) =
                (pattern.into(), world.rng.choice(SELECTORS).unwrap().into());
            let subscribe = Subscribe { destination, selector, ..Subscribe::default() };
            self.subscribers.push(Subscriber::with(world, broker, subscribe));
        }
        if leaves && let Some(subscriber) = world.rng.choice(&mut self.subscribers) {
            subscriber.disconnect(world);
        }
    }

    fn fault(&mut self) {
        let world = &mut self.world;
        let broker = world.any_broker();
        match world.rng.u8(..15) {
            0 | 1 => {
                let link = world.rng.choice(&self.plan.bridges).unwrap();
                world.cut(link.from, link.to);
            }
            2 => world.mend(),
            3 => world.loss = world.rng.choice([0.0, 0.0, 0.02, 0.3]).unwrap(),
            4 | 11 => world.crash(broker),
            5 | 6 => world.brokers().into_iter().for_each(|broker| world.start(broker)),
            7 => {
                let actor =
                    world.rng.choice([Actor::Receiver, Actor::Sender, Actor::Ledger]).unwrap();
                world.engine(broker).into_iter().for_each(|engine| engine.plant_fault(actor));
            }
            8 if self.has_moves => self.edit(),
            8 => {
                let brokers =
                    (self.plan.brokers.len() as u32 + world.rng.u32(..2)).min(MAX_BROKERS);
                self.plan = random_plan(&mut world.rng, self.plan.epoch + 1, brokers);
                if self.has_sites {
                    leaves::assign(&mut self.plan);
                }
                self.behind = (1..=brokers).collect();
                world.rng.shuffle(&mut self.behind);
            }
            9 => {
                // The first two stay put, so that their gaps must be exactly in place.
                let producer = world.rng.choice(&mut self.producers[2..]).unwrap();
                if world.rng.bool() {
                    producer.disconnect(world);
                }
                producer.connect(world, broker);
            }
            10 => {
                if let Some(subscriber) = world.rng.choice(&mut self.subscribers) {
                    // One that is not live yet would not know when it became so.
                    subscriber.is_reading =
                        subscriber.live_since.is_none() || !subscriber.is_reading;
                }
            }
            12 => world.rng.choice(&mut self.workers).unwrap().connect(world, broker),
            13 => {
                let at = world.rng.usize(..self.workers.len());
                self.replace_worker(at);
            }
            _ => {
                // Long enough, now and then, for channels to reset.
                let ms = world.rng.choice([300, 300, 3_500, 17_000]).unwrap();
                self.run_for(ms, |run| {
                    if run.one_in(10) {
                        run.load();
                    }
                });
            }
        }
    }

    fn replace_worker(&mut self, at: usize) {
        self.workers[at].replace(&mut self.world, format!("w{}", self.workers_made));
        self.workers[at].subscribe.prefetch = Some(self.world.rng.u32(..3));
        self.workers_made += 1;
    }

    /// Gives the destinations new homes, and may add a broker and mark one for removal.
    fn edit(&mut self) {
        let (mut next, rng) = (self.plan.clone(), &mut self.world.rng);
        if next.brokers.len() < MAX_BROKERS as usize && rng.bool() {
            let id = next.next_broker_id;
            let store_and_forward = (rng.u8(..3) == 0).then(StoreAndForward::default);
            let name = format!("b{id}");
            next.brokers.push(PlannedBroker { id, name, store_and_forward, ..Default::default() });
            next.next_broker_id += 1;
        }
        let mut staying: Vec<_> = next.brokers.iter_mut().filter(|it| !it.leaving).collect();
        if staying.len() > 2 && rng.bool() {
            staying.swap_remove(rng.usize(..staying.len())).leaving = true;
        }
        let staying: Vec<_> = staying.iter().map(|broker| broker.id).collect();
        let mut homes = HomeMap::of(&next);
        for home in homes.rules.iter_mut().map(|it| &mut it.home).chain([&mut homes.default_home]) {
            if !staying.contains(home) || rng.bool() {
                *home = *rng.choice(&staying).unwrap();
            }
        }
        if mover::begin(&mut next, homes) {
            self.hand_out(next);
        }
    }

    fn hand_out(&mut self, mut next: Plan) {
        let mut order: Vec<_> = next.brokers.iter().map(|broker| broker.id).collect();
        let rng = &mut self.world.rng;
        rng.shuffle(&mut order);
        if next.brokers.len() != self.plan.brokers.len() {
            let link = |n| Link { from: order[n], to: order[rng.usize(..n)] };
            next.bridges = (1..order.len()).map(link).collect();
            (next.standby, next.spares, next.avoided) = Default::default();
        }
        if self.has_sites {
            leaves::assign(&mut next);
        }
        let gone = self.world.brokers().into_iter().filter(|broker| !order.contains(broker));
        gone.for_each(|broker| self.world.remove(broker));
        self.switches += u32::from(next.homes_generation > self.plan.homes_generation);
        (self.plan, self.behind) = (next, order);
    }

    /// One broker hears of the plan, and the plan goes on if it can.
    fn operate(&mut self) {
        if let Some(broker) = self.behind.pop() {
            self.world.give_plan(broker, &self.plan);
        }
        let mut next = self.plan.clone();
        let mut reports = |broker| {
            let report = self.world.engine(broker)?.report();
            Some((report.epoch, report.holdings?))
        };
        if mover::advance(&mut next, &mut reports) {
            self.hand_out(next);
        }
    }

    fn is_in_force(&self) -> bool {
        let is_changing =
            self.plan.moving.is_some() || self.plan.brokers.iter().any(|it| it.leaving);
        !is_changing && self.behind.is_empty()
    }

    fn run_for(&mut self, ms: u64, each_step: impl Fn(&mut Self)) {
        let end = self.world.now + ms;
        while self.world.now < end {
            each_step(self);
            self.poll_clients();
            self.world.step();
        }
    }

    fn heal(&mut self) {
        let world = &mut self.world;
        self.behind.drain(..).for_each(|broker| world.give_plan(broker, &self.plan));
        world.mend();
        (world.loss, self.is_stormy) = (0.0, false);
        self.subscribers.iter_mut().for_each(|subscriber| subscriber.is_reading = true);
        self.settle();
    }

    /// Runs until nothing has been waiting for a while.
    fn settle(&mut self) {
        let (mut deadline, mut quiet_since, mut looked_at) =
            (self.world.now + 60_000, self.world.now, 0);
        while self.world.now < quiet_since + 2_500 {
            // One pull at a time over a long, slow chain can take minutes, and is still progress.
            let records = &self.world.history.0;
            let mut news = records[std::mem::replace(&mut looked_at, records.len())..].iter();
            if news.any(|it| matches!(it.event, Event::Settled { outcome: Outcome::Confirmed, .. }))
            {
                deadline = self.world.now + 60_000;
            }
            assert!(self.world.now < deadline, "the network never settled on {:?}", self.plan);
            self.world.brokers().into_iter().for_each(|broker| self.world.start(broker));
            if !self.is_in_force() {
                self.operate();
                quiet_since = self.world.now;
            }
            if !(self.poll_clients() && self.world.is_whole() && self.world.all_engines(is_at_rest))
            {
                quiet_since = self.world.now;
            }
            self.world.step();
        }
    }

    fn check(&mut self) {
        assert!(self.producers.iter().all(|it| it.unanswered() == 0), "a message has no outcome");
        let exact = [exact::stored_once_and_in_order, exact::acknowledgements_are_final];
        self.world.history.check(&exact);
    }

    /// For each message of each queue and durable subscription, whether each delivery was marked.
    fn marks(&self) -> impl Iterator<Item = Vec<bool>> {
        let (mut sources, mut marks) = (BTreeMap::new(), BTreeMap::<(_, &Id), Vec<_>>::new());
        for record in &self.world.history.0 {
            match &record.event {
                Event::Subscribed { consumer, source, .. } => _ = sources.insert(consumer, source),
                Event::Received { consumer, id, redelivered, stamp: Some(_), .. } => {
                    marks.entry((sources[consumer], id)).or_default().push(*redelivered);
                }
                _ => {}
            }
        }
        marks.into_values()
    }

    /// With no fault, a message crosses a bridge at most once each way, and nothing is resent.
    fn check_one_copy(&mut self) {
        let twice = self.world.crossings.iter().find(|(_, count)| **count > 1);
        assert_eq!(twice, None, "(series, number, from, to) crossed more than once");
        for broker in self.world.brokers() {
            assert_eq!(self.world.counters(broker).duplicates, 0, "duplicates at b{broker}");
        }
    }

    /// After the faults, every subscriber gets the next messages, and leaves no interest behind.
    fn check_recovery(&mut self) {
        self.producers.iter_mut().for_each(|producer| producer.publish(&mut self.world, 3, 16));
        self.settle();
        for subscriber in self.subscribers.iter_mut().filter(|s| s.is_connected()) {
            for producer in
                self.producers.iter().filter(|p| subscriber.pattern.matches(&p.destination))
            {
                let wanted = |number: &u64| subscriber.selector.matches(&properties(*number));
                let last = (1..=producer.published.len() as u64).rfind(wanted);
                assert_eq!(
                    subscriber.numbers_from(producer.id).pop(),
                    last,
                    "from p{}",
                    producer.id
                );
            }
            subscriber.disconnect(&mut self.world);
        }
        self.settle();
        self.check();
        assert!(self.world.all_engines(Supervisor::knows_no_interest));
    }
}

fn stormy_run(seed: u64) -> Run {
    storm(Run::new(seed))
}

fn storm(mut run: Run) -> Run {
    run.is_stormy = true;
    for _ in 0..40 {
        let ms = run.world.rng.u64(..400);
        run.run_for(ms, |run| {
            run.load();
            if run.one_in(if run.has_moves { 12 } else { 60 }) {
                run.operate();
            }
        });
        if run.has_moves && run.one_in(4) {
            run.edit();
        }
        run.fault();
    }
    run.heal();
    run
}

#[test]
fn with_no_fault_each_subscriber_gets_one_copy_and_no_gap() {
    for_each_seed(15, |seed| {
        let mut run = Run::new(seed);
        run.run_for(6_000, Run::load);
        run.settle();
        run.check();
        assert!(run.subscribers.iter().all(|subscriber| subscriber.gaps().is_empty()));
        assert!(run.marks().all(|marks| marks == [false]));
        assert_eq!(run.world.denials, []);
        run.check_one_copy();
        run.check_recovery();
    });
}

#[test]
fn under_faults_nothing_is_doubled_reordered_or_lost_in_silence() {
    for_each_seed(50, |seed| {
        let mut run = stormy_run(seed);
        run.check();
        run.check_recovery();
    });
}

#[test]
fn with_no_fault_moves_and_removals_redeliver_nothing() {
    for_each_seed(10, |seed| {
        let mut run = Run { has_moves: true, ..Run::new(seed) };
        for _ in 0..6 {
            run.edit();
            let ms = run.world.rng.u64(..2_000);
            run.run_for(ms, |run| {
                run.load();
                if run.one_in(5) {
                    run.operate();
                }
            });
        }
        run.settle();
        run.check();
        assert!(run.switches > 0);
        // A consumer that is sent away may not have read all that it was sent.
        let is_whole = run.plan.brokers.len() + 1 == run.plan.next_broker_id as usize;
        assert_eq!(run.marks().find(|it| *it != [false] && (is_whole || *it != [true])), None);
        run.check_recovery();
    });
}

#[test]
fn under_faults_moves_and_removals_lose_and_double_nothing() {
    for_each_seed(20, |seed| {
        let mut run = storm(Run { has_moves: true, ..Run::new(seed) });
        run.check();
        run.check_recovery();
        let removed = run.plan.next_broker_id as usize - 1 - run.plan.brokers.len();
        println!("seed {seed}: {} moves, {removed} removals", run.switches);
        assert!(run.switches > 0);
        assert!(
            run.world.all_engines(|engine| engine.report().holdings.unwrap().stranded.is_none())
        );
    });
}

/// A home refuses a batch for a hole in its numbers. Before that answer is back, the hole has been
/// filled and the batch sent again, so the producer must hear only that both are stored.
#[test]
fn a_batch_that_is_being_sent_again_is_not_refused() {
    let mut world = World::new(0, &plan(1, &[(2, 1)]));
    let mut producer = Producer::new(0, "queue:a", false).at(&mut world, 2);
    producer.prepare(&mut world, 1, 16);
    producer.publish(&mut world, 1, 16);
    world.until("the home refused the batch", |world| world.refusals > 0);
    producer.connect(&mut world, 2);
    world.until("both were confirmed", |world| producer.poll(world));

    let (destination, consumer_id) = ("queue:a".into(), "w".into());
    let mut worker = Consumer::new(Subscribe { destination, consumer_id, ..Subscribe::default() });
    world.pass(1_000, |world| work(&mut worker, world, false));
    world.history.check(&[exact::stored_once_and_in_order]);
}

#[test]
fn workers_that_are_replaced_in_one_millisecond_are_told_apart() {
    let mut run = Run::new(0);
    run.run_for(1_000, Run::load);
    let now = run.world.now;
    // These two take from one queue.
    [0, SOURCES.len()].into_iter().for_each(|at| run.replace_worker(at));
    assert_eq!(run.world.now, now);
    run.run_for(1_000, Run::load);
    run.settle();
    assert!(run.workers.iter().all(|worker| worker.is_attached));
    run.check();
}

#[test]
fn a_seed_replays_exactly() {
    let seen = |run: Run| run.subscribers.into_iter().flat_map(|s| s.seen).collect::<Vec<_>>();
    let first = seen(stormy_run(3));
    assert!(!first.is_empty() && first == seen(stormy_run(3)));
}
