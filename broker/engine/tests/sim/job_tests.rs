//! The obvious worker is right (P8), and every confirmed message is accounted for (P9).

use std::collections::BTreeSet;

use spanmq_api::{
    internal::v1::{HomeMap, Plan, Rule},
    packed,
    v1::{
        BrowseQueueRequest, ListQueuesRequest, RedriveQueueRequest, Subscribe, header_value::Value,
    },
};
use spanmq_engine::{
    BrokerId, Effect, Input,
    relay::{Call, Reply},
};
use spanmq_home::planted::{Planted, SIMULATED};
use spanmq_model::{Event, Kind, Verdict, exact};

use super::{
    for_each_seed,
    history::id,
    jobs::{Application, Job, KEYED, QUEUES, SOLO, TIMED, Worker},
    mover, plan,
    producer::{Producer, read_body},
    world::World,
};

/// The ends of the chain `1 - 2 - 3 - 4`. Clients are at the other two.
const HOMES: [BrokerId; 2] = [1, 4];
/// The exclusive consumer that comes first.
const ACTIVE: usize = 0;
const REASON: &str = "spanmq-dead-reason";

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
    application: Application,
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
        let mut run = Self {
            world,
            plan,
            producers,
            workers: Vec::new(),
            application: Application::default(),
        };
        let wishes =
            [(SOLO, ""), (SOLO, ""), (KEYED, ""), (KEYED, ""), (TIMED, "n = 0"), (TIMED, "n = 1")];
        for (number, (queue, selector)) in wishes.into_iter().enumerate() {
            let (destination, selector) = (QUEUES[queue].into(), selector.into());
            let subscribe = Subscribe {
                destination,
                selector,
                exclusive: queue == SOLO,
                consumer_id: format!("w{number}"),
                ..Subscribe::default()
            };
            // The active one is the farther from its first home.
            let brokers = if number == ACTIVE { vec![3] } else { vec![2, 3] };
            run.workers.push(Worker::new(subscribe, brokers));
            while !run.workers[number].consumer.is_attached {
                run.step();
            }
        }
        run
    }

    fn step(&mut self) {
        let world = &mut self.world;
        self.workers.iter_mut().for_each(|worker| worker.poll(world, &mut self.application));
        for producer in &mut self.producers {
            producer.poll(world);
            if !producer.is_connected() {
                producer.connect(world, 2);
            }
        }
        if self.plan.moving.is_some() && world.rng.u8(..10) == 0 {
            let mut reports = |broker| {
                let report = world.engine(broker)?.report();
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

    fn begin(&mut self, call: Call) -> Option<spanmq_engine::ClientId> {
        let deadline = self.world.now + 5_000;
        self.world.connect(2, |client| Input::Call { client, call: call.into(), deadline })
    }

    fn call(&mut self, call: Call) -> Option<Reply> {
        let client = self.begin(call)?;
        loop {
            self.step();
            match self.world.receive(client).into_iter().next() {
                Some(Effect::Answered { reply: spanmq_engine::Reply::Home(reply), .. }) => {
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

    /// Each with the reason in its headers.
    fn dead_letters(&mut self) -> Vec<(Job, String)> {
        let mut letters = Vec::new();
        for queue in QUEUES {
            let destination = queue.replace(':', ":dlq.");
            let browse =
                BrowseQueueRequest { destination, max_messages: 5_000, ..Default::default() };
            if let Some(Reply::Browsed { batches, cursor, .. }) =
                self.call(Call::BrowseQueue(browse))
            {
                assert_eq!(cursor, 0);
                for item in batches.iter().flat_map(|batch| packed::items(&batch.packed)) {
                    let (queue, number) = read_body(item.body);
                    let reason = item.decode_properties().unwrap().headers.remove(REASON);
                    let Some(Value::Text(reason)) = reason.unwrap().value else { panic!() };
                    letters.push((Job(queue, number), reason));
                }
            }
        }
        letters
    }

    /// Judges the history so far, as if it ended with these dead letters. If it keeps the promises,
    /// the dead letters must also be just the jobs that `is_dead` names.
    fn judge(
        &mut self,
        exact: &[exact::Rule],
        is_dead: impl Fn(Job) -> bool,
    ) -> Result<(), Verdict> {
        let (letters, length) = (self.dead_letters(), self.world.history.0.len());
        for (Job(queue, number), reason) in letters.clone() {
            let (destination, id) = (QUEUES[queue].into(), id(queue, number));
            self.world.record(Event::Dead { destination, id, reason });
        }
        let verdict = self.world.history.verdict(exact);
        self.world.history.0.truncate(length);
        if !verdict.is_clean() {
            return Err(verdict);
        }
        let published: usize = self.producers.iter().map(|it| it.published.len()).sum();
        assert!(published > 10 * self.producers.len(), "too little was published");
        let jobs = self.producers.iter().flat_map(|producer| {
            (1..=producer.published.len() as u64).map(|number| Job(producer.id, number))
        });
        let letters: BTreeSet<_> = letters.into_iter().map(|(job, _)| job).collect();
        assert_eq!(letters, jobs.filter(|job| is_dead(*job)).collect());
        Ok(())
    }
}

fn redrive(destination: &str) -> Call {
    Call::RedriveQueue(RedriveQueueRequest {
        destination: destination.into(),
        ..Default::default()
    })
}

fn run(seed: u64, weather: Weather) -> Result<(), Verdict> {
    let mut run = Run::new(seed);
    for _ in 0..16 {
        let ms = run.world.rng.u64(200..1_200);
        run.load_for(ms);
        run.fault(weather);
    }
    run.heal();
    run.load_for(2_000);
    run.settle();
    let mut rules: Vec<exact::Rule> = vec![exact::delays_are_kept];
    if weather == Weather::Restarts {
        rules.extend::<[exact::Rule; 2]>([
            exact::only_work_is_charged,
            exact::no_standby_takes_over,
        ]);
    }
    run.judge(&rules, |job| job.is_unwanted() || job.is_poison() || job.is_rejected())?;

    run.application.is_bug_fixed = true;
    run.call(redrive("queue:dlq.keyed")).unwrap();
    run.settle();
    run.judge(&rules, Job::is_unwanted)
}

fn check(seed: u64, weather: Weather) {
    run(seed, weather).unwrap_or_else(|verdict| panic!("a promise was broken:\n{verdict}"));
}

#[test]
fn while_homes_restart_and_move_the_obvious_worker_is_right() {
    for_each_seed(6, |seed| check(seed, Weather::Restarts));
}

#[test]
fn in_a_storm_keys_keep_their_order_and_nothing_vanishes() {
    for_each_seed(10, |seed| check(seed, Weather::Storm));
}

#[test]
fn each_planted_fault_is_caught() {
    for (fault, kind) in [
        (Planted::NoKeyWindow, Kind::KeyPassed),
        (Planted::ChargeAll, Kind::Overcharged),
        (Planted::NoDelay, Kind::Early),
        (Planted::NoSelector, Kind::Unselected),
        (Planted::NoExclusive, Kind::TwoActive),
        (Planted::LostExpired, Kind::Vanished),
        (Planted::LostDeadLetter, Kind::Vanished),
        (Planted::LostRedrive, Kind::Vanished),
    ] {
        SIMULATED.set(Some(fault));
        let verdict =
            (0..4).find_map(|seed| run(seed, Weather::Restarts).err()).unwrap_or_default();
        assert!(verdict.has(kind), "{fault:?} was not caught:\n{verdict}");
    }
    SIMULATED.set(None);
}
