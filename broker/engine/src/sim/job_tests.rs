//! The obvious worker is right (P8), and every confirmed message is accounted for (P9).

use std::{collections::BTreeSet, panic};

use spanmq_api::{
    internal::v1::{HomeMap, Plan, Rule},
    packed,
    v1::{BrowseQueueRequest, ListQueuesRequest, RedriveQueueRequest, Subscribe},
};
use spanmq_home::planted::{Planted, SIMULATED};

use super::{
    for_each_seed,
    jobs::{DELAY_MS, Job, Journal, KEYED, KEYS, QUEUES, SOLO, TIMED, Worker},
    mover, plan,
    producer::{Producer, read_body},
    world::World,
};
use crate as core;
use crate::{
    BrokerId, Effect, Input,
    relay::{Call, Reply},
};

/// The ends of the chain `1 - 2 - 3 - 4`. Clients are at the other two.
const HOMES: [BrokerId; 2] = [1, 4];
/// The exclusive consumer that comes first.
const ACTIVE: usize = 0;

#[derive(Clone, Copy, PartialEq)]
enum Weather {
    /// Homes crash and move, and clients stay connected.
    Restarts,
    /// Any broker, bridge or worker fails too.
    Storm,
}

struct Run {
    world: World,
    plan: Plan,
    producers: Vec<Producer>,
    workers: Vec<Worker>,
    journal: Journal,
}

impl Run {
    fn new(seed: u64) -> Self {
        let rule = |pattern: &str, home| Rule {
            pattern: pattern.into(),
            home: Some(home),
            max_deliveries: Some(5),
            redelivery_delay_ms: Some(150),
            ..Rule::default()
        };
        let rules = vec![rule("queue:dlq.>", 4), rule("queue:>", 1)];
        let plan = Plan { rules, ..plan(1, &[(1, 2), (2, 3), (3, 4)]) };
        let mut world = World::new(seed, &plan);
        let producer = |(id, queue)| {
            let options = Box::new(move |number| Job(id, number).options());
            let mut producer = Producer::new(id, queue, false);
            producer.options = options;
            producer.at(&mut world, 2)
        };
        let producers = QUEUES.into_iter().enumerate().map(producer).collect();
        let mut run =
            Self { world, plan, producers, workers: Vec::new(), journal: Journal::default() };
        let wishes =
            [(SOLO, ""), (SOLO, ""), (KEYED, ""), (KEYED, ""), (TIMED, "n = 0"), (TIMED, "n = 1")];
        for (number, (queue, selector)) in wishes.into_iter().enumerate() {
            let (destination, selector) = (QUEUES[queue].into(), selector.into());
            let subscribe = Subscribe {
                destination,
                selector,
                exclusive: queue == SOLO,
                ..Subscribe::default()
            };
            // The active one is the farther from its first home.
            let brokers = if number == ACTIVE { vec![3] } else { vec![2, 3] };
            run.workers.push(Worker::new(number, subscribe, brokers));
            while !run.workers[number].is_attached {
                run.step();
            }
        }
        run
    }

    fn step(&mut self) {
        let world = &mut self.world;
        self.workers.iter_mut().for_each(|worker| worker.poll(world, &mut self.journal));
        for producer in &mut self.producers {
            producer.poll(world);
            if !producer.is_connected() {
                producer.connect(world, 2);
            }
        }
        if self.plan.moving.is_some() && world.rng.u8(..10) == 0 {
            let mut reports = |broker| {
                let report = world.core(broker)?.report();
                Some((report.epoch, report.holdings?))
            };
            mover::advance(&mut self.plan, &mut reports);
            (1..=4).for_each(|broker| world.give_plan(broker, &self.plan));
        }
        world.step();
    }

    fn load_for(&mut self, ms: u64) {
        let end = self.world.now + ms;
        while self.world.now < end {
            let (producer, count) = (self.world.rng.usize(..150), self.world.rng.usize(1..4));
            if let Some(producer) = self.producers.get_mut(producer).filter(|it| it.is_connected())
            {
                producer.publish(&mut self.world, count, 16);
            }
            self.step();
        }
    }

    fn fault(&mut self, weather: Weather) {
        let rng = &mut self.world.rng;
        let (home, broker, worker) = (rng.choice(HOMES).unwrap(), rng.u32(1..=4), rng.usize(..6));
        match rng.u8(..if weather == Weather::Storm { 8 } else { 4 }) {
            0 | 1 => {
                self.world.crash(home);
                self.world.start(home);
            }
            2 => {
                let mut homes = HomeMap::of(&self.plan);
                homes.rules[worker % 2].home = home;
                mover::begin(&mut self.plan, homes);
            }
            3 => _ = self.begin(redrive("queue:dlq.keyed")),
            4 => self.world.crash(broker),
            5 => self.world.cut(broker.min(3), broker.min(3) + 1),
            6 => self.workers[worker].die(&mut self.world),
            _ => self.heal(),
        }
    }

    fn heal(&mut self) {
        self.world.mend();
        (1..=4).for_each(|broker| self.world.start(broker));
    }

    fn begin(&mut self, call: Call) -> Option<core::ClientId> {
        let deadline = self.world.now + 5_000;
        self.world.connect(2, |client| Input::Call { client, call: call.into(), deadline })
    }

    fn call(&mut self, call: Call) -> Option<Reply> {
        let client = self.begin(call)?;
        loop {
            self.step();
            match self.world.receive(client).into_iter().next() {
                Some(Effect::Answered { reply: core::Reply::Home(reply), .. }) => {
                    return Some(reply);
                }
                Some(_) => return None,
                None => {}
            }
        }
    }

    /// Runs until only dead letters are left.
    fn settle(&mut self) {
        let (deadline, mut quiet_rounds) = (self.world.now + 600_000, 0);
        // A listing is not of one moment, so a message between two homes can be missing from one.
        while quiet_rounds < 3 {
            assert!(self.world.now < deadline, "the queues never emptied");
            (0..50).for_each(|_| self.step());
            let listed = self.call(Call::ListQueues(ListQueuesRequest::default()));
            let is_empty = matches!(listed, Some(Reply::Listed(all))
                if all.unreachable.is_empty()
                    && all.outboxes.is_empty()
                    && all.queues.iter().all(|it| it.name.contains("dlq") || it.depth + it.inflight == 0));
            let is_sent =
                self.plan.moving.is_none() && self.producers.iter().all(|it| it.unanswered() == 0);
            quiet_rounds = if is_empty && is_sent { quiet_rounds + 1 } else { 0 };
        }
    }

    fn dead_letters(&mut self) -> BTreeSet<Job> {
        let mut letters = BTreeSet::new();
        for queue in QUEUES {
            let destination = queue.replace(':', ":dlq.");
            let browse =
                BrowseQueueRequest { destination, max_messages: 5_000, ..Default::default() };
            if let Some(Reply::Browsed { batches, cursor }) = self.call(Call::BrowseQueue(browse)) {
                assert_eq!(cursor, 0);
                for item in batches.iter().flat_map(|batch| packed::items(&batch.packed)) {
                    let (queue, number) = read_body(item.body);
                    assert!(letters.insert(Job(queue, number)), "a dead letter is there twice");
                }
            }
        }
        letters
    }

    /// Each confirmed job has succeeded, or is a dead letter, as `is_dead` has it.
    fn check_accounts(&mut self, is_dead: impl Fn(Job) -> bool) {
        let letters = self.dead_letters();
        for producer in &self.producers {
            assert!(producer.published.len() > 10, "too little was published");
            for job in (1..=producer.published.len() as u64).map(|number| Job(producer.id, number))
            {
                let has_succeeded = self.journal.jobs.get(&job).is_some_and(|it| it.has_succeeded);
                assert!(has_succeeded || letters.contains(&job), "{job:?} has vanished");
                assert_eq!(
                    letters.contains(&job),
                    is_dead(job),
                    "whether {job:?} is a dead letter"
                );
            }
        }
    }

    fn check_workers(&self, weather: Weather) {
        let mut latest = [0; KEYS as usize];
        for &(job @ Job(queue, number), worker) in &self.journal.successes {
            if queue == KEYED {
                let before = std::mem::replace(&mut latest[(number % KEYS) as usize], number);
                assert!(before < number, "{job:?} was passed by a later one of its key");
            }
            let may_take_over = weather == Weather::Storm;
            assert!(
                queue != SOLO || worker == ACTIVE || may_take_over,
                "{job:?} went to the standby"
            );
        }
        for (job, entry) in &self.journal.jobs {
            let due_ms = self.producers[job.0].published[job.1 as usize - 1].at + DELAY_MS;
            assert!(!job.is_delayed() || entry.first_delivered_ms >= due_ms, "{job:?} came early");
            // In a storm a worker is also cut off with the one message that it has, or is to get.
            let is_fair = entry.charged <= entry.failures || weather == Weather::Storm;
            assert!(is_fair, "{job:?} was charged though it was not begun");
        }
    }
}

fn redrive(destination: &str) -> Call {
    Call::RedriveQueue(RedriveQueueRequest {
        destination: destination.into(),
        ..Default::default()
    })
}

fn run(seed: u64, weather: Weather) {
    let mut run = Run::new(seed);
    for _ in 0..16 {
        let ms = run.world.rng.u64(200..1_200);
        run.load_for(ms);
        run.fault(weather);
    }
    run.heal();
    run.load_for(2_000);
    run.settle();
    run.check_workers(weather);
    run.check_accounts(|job| job.is_unwanted() || job.is_poison() || job.is_rejected());

    run.journal.is_bug_fixed = true;
    run.call(redrive("queue:dlq.keyed")).unwrap();
    run.settle();
    run.check_accounts(Job::is_unwanted);
}

#[test]
fn while_homes_restart_and_move_the_obvious_worker_is_right() {
    for_each_seed(6, |seed| run(seed, Weather::Restarts));
}

#[test]
fn in_a_storm_keys_keep_their_order_and_nothing_vanishes() {
    for_each_seed(10, |seed| run(seed, Weather::Storm));
}

#[test]
fn each_planted_fault_is_caught() {
    for (fault, complaint) in [
        (Planted::NoKeyWindow, "was passed by a later one of its key"),
        (Planted::ChargeAll, "was charged though it was not begun"),
        (Planted::NoDelay, "came early"),
        (Planted::NoSelector, "does not match the selector"),
        (Planted::NoExclusive, "went to the standby"),
        (Planted::LostExpired, "has vanished"),
        (Planted::LostDeadLetter, "has vanished"),
        (Planted::LostRedrive, "has vanished"),
    ] {
        SIMULATED.set(Some(fault));
        let failure =
            panic::catch_unwind(|| (0..4).for_each(|seed| run(seed, Weather::Restarts))).err();
        let said = failure.and_then(|it| it.downcast::<String>().ok()).unwrap_or_default();
        assert!(said.contains(complaint), "{fault:?} was not caught: {said}");
    }
    SIMULATED.set(None);
}
