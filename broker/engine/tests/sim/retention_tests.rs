//! Readers that join late, and durable subscriptions that are wound back, under crashes, cuts and
//! moves.

use std::time::Duration;

use spanmq_api::{
    Pattern, Reason,
    internal::v1::{HomeMap, Plan, Retain, Rule},
    timestamp,
    v1::{ListQueuesRequest, Options, Retained, RewindSubscriptionRequest, start::Point},
};
use spanmq_engine::{Actor, Effect, Input, Reply, relay};

use super::{
    for_each_seed, mover, plan,
    producer::Producer,
    reader::{Read, Reader},
    world::World,
};

/// One producer for each. Moves part and join the topics of each store, by their last words.
const TOPICS: [&str; 5] = ["topic:r.a", "topic:r.b", "topic:r.a", "topic:v.a", "topic:v.b"];
const PATTERNS: [&str; 5] = ["topic:r.a", "topic:r.b", "topic:r.*", "topic:r.*", "topic:v.*"];
const BEGINNING: Point = Point::Beginning(true);
const AMPLE: Retain = Retain { max_age_ms: None, max_bytes: Some(1 << 30) };

struct Run {
    world: World,
    plan: Plan,
    producers: Vec<Producer>,
    readers: Vec<Reader>,
    behind: Vec<u32>,
}

impl Run {
    fn new(seed: u64, retain: Retain) -> Self {
        let rule = |pattern: &str| Rule { pattern: pattern.into(), ..Rule::default() };
        let rules = vec![
            Rule { home: Some(1), ..rule("topic:*.a") },
            Rule { retain: Some(retain), ..rule("topic:r.*") },
            Rule { keep_last: Some(true), ..rule("topic:v.*") },
        ];
        let plan = Plan { rules, ..plan(1, &[(2, 1), (3, 2)]) };
        let mut world = World::new(seed, &plan);
        let producer = |(id, topic)| Producer::new(id, topic, false).at(&mut world, 3);
        let producers = TOPICS.into_iter().enumerate().map(producer).collect();
        Self { world, plan, producers, readers: Vec::new(), behind: Vec::new() }
    }

    /// Says whether every message has its outcome, and the plan is in force.
    fn step(&mut self) -> bool {
        let (world, mut is_calm) =
            (&mut self.world, self.plan.moving.is_none() && self.behind.is_empty());
        for producer in &mut self.producers {
            is_calm &= producer.poll(world);
            if !producer.is_connected() {
                let broker = world.any_broker();
                producer.connect(world, broker);
            }
        }
        self.readers.iter_mut().for_each(|reader| _ = reader.poll(world));
        if world.rng.u8(..8) == 0 {
            self.behind.pop().into_iter().for_each(|broker| world.give_plan(broker, &self.plan));
            let mut reports = |broker| {
                let report = world.engine(broker)?.report();
                Some((report.epoch, report.holdings?))
            };
            if mover::advance(&mut self.plan, &mut reports) {
                self.hand_out();
            }
        }
        self.world.step();
        is_calm
    }

    fn hand_out(&mut self) {
        self.behind = self.world.brokers();
        self.world.rng.shuffle(&mut self.behind);
    }

    #[track_caller]
    fn until(&mut self, what: &str, mut is_done: impl FnMut(&mut Self) -> bool) {
        let deadline = self.world.now + 120_000;
        while !(self.step() && is_done(self)) {
            assert!(self.world.now < deadline, "it never happened that {what}");
        }
    }

    fn publish(&mut self, producer: usize, count: usize, bytes: usize) {
        self.producers[producer].publish(&mut self.world, count, bytes);
        self.until("they were confirmed", |_| true);
    }

    /// Gives the topics that end in `a`, and the others, their homes.
    fn begin_move(&mut self, homes: [u32; 2]) {
        let mut to = HomeMap::of(&self.plan);
        (to.rules[0].home, to.default_home) = homes.into();
        if mover::begin(&mut self.plan, to) {
            self.hand_out();
        }
    }

    fn edit(&mut self, change: impl FnOnce(&mut Plan)) {
        change(&mut self.plan);
        self.plan.epoch += 1;
        self.hand_out();
        self.until("the plan was in force", |_| true);
    }

    fn restart(&mut self, broker: u32) {
        self.world.crash(broker);
        self.world.start(broker);
    }

    /// What a new reader has once it has been quiet for a while.
    fn read(&mut self, mut reader: Reader) -> Reader {
        let (mut count, mut since) = (0, self.world.now);
        self.until("the reader was quiet", |run| {
            let length = reader.poll(&mut run.world).read.len() + usize::from(reader.is_subscribed);
            if std::mem::replace(&mut count, length) != length {
                since = run.world.now;
            }
            reader.refusal.is_some() || reader.is_subscribed && run.world.now > since + 1_500
        });
        reader.disconnect(&mut self.world);
        reader
    }

    fn call(&mut self, call: relay::Call) -> relay::Reply {
        let (call, deadline) = (call.into(), self.world.now + 60_000);
        let client =
            self.world.connect(3, |client| Input::Call { client, call, deadline }).unwrap();
        let mut effects = Vec::new();
        self.until("the call was answered", |run| {
            effects = run.world.receive(client);
            !effects.is_empty()
        });
        match effects.remove(0) {
            Effect::Answered { reply: Reply::Home(reply), .. } => reply,
            other => panic!("{other:?}"),
        }
    }

    fn rewind(&mut self, pattern: &str, point: Point) -> u64 {
        let (destination, durable, start) = (pattern.into(), "d".into(), Some(point.into()));
        let request = RewindSubscriptionRequest { destination, durable, start };
        let reply = self.call(relay::Call::RewindSubscription(request));
        let relay::Reply::Rewound(response) = reply else { panic!("{reply:?}") };
        response.rewound
    }

    fn retained(&mut self, pattern: &str) -> Vec<Retained> {
        let request = ListQueuesRequest { destination: pattern.into(), ..Default::default() };
        let reply = self.call(relay::Call::ListQueues(request));
        let relay::Reply::Listed(listed) = reply else { panic!("{reply:?}") };
        listed.retained
    }

    fn join(&mut self) {
        let rng = &mut self.world.rng;
        let pattern = rng.choice(PATTERNS).unwrap();
        let mut reader =
            Reader::new(pattern, if rng.bool() { BEGINNING } else { Point::Last(true) });
        reader.subscribe.prefetch = (rng.u8(..4) == 0).then_some(0);
        if reader.subscribe.start == Some(BEGINNING.into()) && pattern != "topic:v.*" && rng.bool()
        {
            reader.subscribe.selector = "n <> 1".into();
        }
        self.readers.push(reader);
    }

    fn fault(&mut self) {
        let (broker, world) = (self.world.any_broker(), &mut self.world);
        match world.rng.u8(..11) {
            0 => world.cut(2, if broker == 1 { 1 } else { 3 }),
            1 | 2 => world.mend(),
            3 => world.crash(broker),
            4 | 5 => world.brokers().into_iter().for_each(|broker| world.start(broker)),
            6 => {
                let actor = world.rng.choice([Actor::Sender, Actor::Ledger]).unwrap();
                world.engine(broker).into_iter().for_each(|engine| engine.plant_fault(actor));
            }
            7 => world
                .rng
                .choice(&mut self.readers)
                .into_iter()
                .for_each(|it| it.connect(world, broker)),
            _ => {
                let homes = [broker, world.any_broker()];
                self.begin_move(homes);
            }
        }
    }

    /// Ends with every reader having the last message that it wants of each producer.
    fn storm(&mut self) {
        for round in 0..40 {
            for _ in 0..self.world.rng.u32(..150) {
                let world = &mut self.world;
                let (producer, count) =
                    (world.rng.choice(&mut self.producers).unwrap(), world.rng.usize(1..6));
                if world.rng.u8(..5) == 0 && producer.is_connected() && producer.unanswered() < 32 {
                    let bytes = if world.rng.u8(..60) == 0 { 100_000 } else { 16 };
                    producer.publish(world, count, bytes);
                }
                self.step();
            }
            if round % 3 == 0 {
                self.join();
            }
            self.fault();
        }
        self.world.mend();
        // A planted fault may yet end a broker.
        let is_up = |engine: &spanmq_engine::Supervisor| !engine.has_planted_fault();
        self.world.until("all brokers were up", |world| {
            world.brokers().into_iter().for_each(|broker| world.start(broker));
            world.all_engines(is_up)
        });
        self.until("all was whole", |_| true);
    }

    /// The numbers that a reader should have of a producer, had it missed nothing.
    fn wanted(&self, reader: &Reader, producer: &Producer) -> Vec<u64> {
        let pattern: Pattern = reader.subscribe.destination.parse().unwrap();
        let count =
            if pattern.matches(&producer.destination) { producer.published.len() } else { 0 };
        let is_selected = |number: &u64| reader.subscribe.selector.is_empty() || number % 3 != 1;
        (1..=count as u64).filter(is_selected).collect()
    }

    fn finish(&mut self) {
        self.until("all readers had started", |run| run.readers.iter().all(|it| it.is_subscribed));
        for producer in 0..TOPICS.len() {
            self.publish(producer, 3, 16);
            self.until("all readers had the last message", |run| {
                let (producer, refusal) = (
                    &run.producers[producer],
                    run.readers.iter().find_map(|it| it.refusal.as_ref()),
                );
                assert_eq!(refusal, None);
                let has_last = |it: &Reader| {
                    it.numbers_from(producer.id).pop() == run.wanted(it, producer).pop()
                };
                run.readers.iter().all(has_last)
            });
        }
    }
}

fn stormy_run(seed: u64, retain: Retain) -> Run {
    let mut run = Run::new(seed, retain);
    run.readers.push(Reader::new("topic:r.*", BEGINNING).durable("d"));
    run.until("the subscription was made", |run| run.readers[0].is_subscribed);
    run.readers.remove(0).disconnect(&mut run.world);
    run.storm();
    run.finish();
    run
}

#[test]
fn under_faults_and_moves_a_late_reader_has_no_hole_no_double_and_no_gap() {
    for_each_seed(8, |seed| {
        let mut run = stormy_run(seed, AMPLE);
        for (reader, producer) in
            run.readers.iter().flat_map(|it| run.producers.iter().map(move |p| (it, p)))
        {
            let (got, wanted) = (reader.numbers_from(producer.id), run.wanted(reader, producer));
            let is_whole = reader.subscribe.start == Some(BEGINNING.into()) && producer.id < 3;
            let is_right = if is_whole { got == wanted } else { wanted.ends_with(&got) };
            assert!(
                is_right && reader.gaps() == 0,
                "{:?} has {got:?} of p{}",
                reader.subscribe.destination,
                producer.id
            );
        }
        // The subscription has all already. Once it has taken them, it gets all again, in order.
        assert_eq!(run.rewind("topic:r.*", BEGINNING), 0);
        let total: u64 = run.producers[..3].iter().map(|it| it.published.len() as u64).sum();
        for _ in 0..2 {
            let reader = run.read(Reader::new("topic:r.*", BEGINNING).durable("d"));
            for producer in &run.producers {
                assert_eq!(reader.numbers_from(producer.id), run.wanted(&reader, producer));
            }
            assert_eq!(run.rewind("topic:r.*", BEGINNING), total);
        }
        let last = run.read(Reader::new("topic:v.*", Point::Last(true)));
        for producer in &run.producers[3..] {
            assert_eq!(last.numbers_from(producer.id), [producer.published.len() as u64]);
        }
    });
}

#[test]
fn where_retention_passes_a_reader_a_gap_stands_before_each_hole() {
    let mut holes = 0;
    let mut check = |seed| {
        let run = stormy_run(seed, Retain { max_age_ms: Some(2_000), max_bytes: Some(2_000) });
        for reader in run.readers.iter().filter(|it| it.subscribe.selector.is_empty()) {
            // For each producer, its last number and whether a gap has come since.
            let mut last = [(0, true); TOPICS.len()];
            for read in &reader.read {
                let &Read::Message { producer, number, .. } = read else {
                    last.iter_mut().for_each(|it| it.1 = true);
                    continue;
                };
                let (before, has_gap) = std::mem::replace(&mut last[producer], (number, false));
                assert!(
                    number == before + 1 || has_gap && number > before,
                    "p{producer}: {before}, {number}"
                );
                holes += usize::from(before > 0 && number > before + 1);
            }
        }
    };
    for_each_seed(5, &mut check);
    // In these a reader starts while a store from an earlier home is trimmed less than the next.
    [457, 922].into_iter().for_each(check);
    assert!(holes > 0);
}

#[test]
fn a_start_at_a_time_or_an_id_holds_across_restarts_and_moves() {
    let mut run = Run::new(0, AMPLE);
    run.publish(0, 2_000, 400);
    run.publish(1, 5, 16);
    let between = timestamp(run.world.now + 1);
    run.world.pass(10, |_| {});
    run.publish(0, 10, 16);
    run.publish(1, 5, 16);
    let all = run.read(Reader::new("topic:r.a", BEGINNING));
    let Read::Message { id, .. } = all.read[1_499].clone() else { panic!() };
    for homes in [[1, 1], [2, 1], [3, 3]] {
        run.begin_move(homes);
        run.until("the move was over", |_| true);
        run.restart(homes[0]);
        let from_time = run.read(Reader::new("topic:r.*", Point::Time(between)));
        assert_eq!(from_time.numbers_from(0), Vec::from_iter(2_001..=2_010));
        assert_eq!(from_time.numbers_from(1), Vec::from_iter(6..=10));
        let from_id = run.read(Reader::new("topic:r.*", Point::AfterId(id.clone())));
        assert_eq!(from_id.numbers_from(0), Vec::from_iter(1_501..=2_010));
        assert_eq!((from_id.numbers_from(1).len(), from_id.gaps() + from_time.gaps()), (10, 0));
    }
    let unknown = run.read(Reader::new("topic:r.*", Point::AfterId("000000000000000a-1".into())));
    assert_eq!(unknown.refusal.unwrap().reason(), Reason::NotFound);
}

#[test]
fn the_limits_hold_over_a_move_and_an_earlier_start_has_a_gap_first() {
    let mut run = Run::new(0, Retain { max_age_ms: Some(30_000), max_bytes: Some(10_500) });
    run.publish(0, 30, 1_000);
    run.begin_move([2, 2]);
    run.until("the move was over", |_| true);
    run.publish(0, 4, 1_000);
    let kept = Vec::from_iter(25..=34);
    let from_beginning = run.read(Reader::new("topic:r.a", BEGINNING));
    assert_eq!((from_beginning.numbers_from(0), from_beginning.gaps()), (kept.clone(), 0));
    let early = || Reader::new("topic:r.a", Point::Time(timestamp(1)));
    for reader in [early(), early().durable("d")] {
        let reader = run.read(reader);
        assert_eq!(
            (reader.numbers_from(0), &reader.read[0], reader.gaps()),
            (kept.clone(), &Read::Gap, 1)
        );
    }
    run.world.pass(30_000, |_| {});
    assert_eq!(run.retained("topic:r.a")[0].messages, 0);
}

#[test]
fn last_values_outlive_compaction_and_restarts_and_go_with_their_rule() {
    let mut run = Run::new(0, AMPLE);
    run.publish(4, 2, 16);
    for _ in 0..40 {
        run.publish(3, 10, 100_000);
    }
    run.world.pass(70_000, |_| {});
    let listed = run.retained("topic:v.*").remove(0);
    assert_eq!((listed.messages, listed.last_values, listed.bytes / 1_000), (2, 2, 100));
    let early = run.read(Reader::new("topic:v.*", Point::Time(timestamp(1))));
    assert_eq!(
        (early.numbers_from(3), early.numbers_from(4), early.gaps()),
        (vec![400], vec![2], 0)
    );
    run.restart(1);
    run.publish(3, 1, 16);
    let reader = run.read(Reader::new("topic:v.*", BEGINNING));
    assert_eq!((reader.numbers_from(3), reader.numbers_from(4)), (vec![401], vec![2]));
    assert!(run.retained("topic:v.*")[0].bytes < 1_000);

    // A plan from before the rule, as a replica may start with, drops nothing.
    let older = Plan { epoch: 0, rules: run.plan.rules[..2].into(), ..run.plan.clone() };
    run.world.crash(1);
    run.world.give_plan(1, &older);
    run.world.start(1);
    run.world.pass(2_000, |_| {});
    run.edit(|plan| plan.rules[2].pattern = "topic:*.b".into());
    assert_eq!(run.read(Reader::new("topic:v.b", BEGINNING)).numbers_from(4), [2]);
    assert_eq!(run.retained("topic:v.*").iter().map(|it| it.messages).sum::<u64>(), 1);
    run.edit(|plan| plan.rules.truncate(2));
    assert_eq!(run.retained("topic:v.*"), []);
    let refusal = run.read(Reader::new("topic:v.b", BEGINNING)).refusal.unwrap();
    assert!(refusal.reason() == Reason::NotRetained && refusal.message().contains("keepLast"));
}

#[test]
fn a_wildcard_reader_gets_transient_delayed_and_unretained_messages_once_each() {
    let mut run = Run::new(0, AMPLE);
    for (topic, transient) in [("topic:r.t", true), ("topic:plain", false), ("topic:r.late", false)]
    {
        let producer = Producer::new(run.producers.len(), topic, transient).at(&mut run.world, 2);
        run.producers.push(producer);
    }
    let delay = Duration::from_secs(5).try_into().ok();
    run.producers[7].options = Box::new(move |_| Some(Options { delay, ..Options::default() }));
    let ttl = Duration::from_millis(1).try_into().ok();
    run.producers[0].options = Box::new(move |number| {
        Some(Options { ttl: ttl.filter(|_| number == 1), ..Options::default() })
    });
    [0, 5, 6, 7].into_iter().for_each(|producer| run.publish(producer, 1, 16));
    run.readers.push(Reader::new("topic:>", BEGINNING));
    run.until("it had started", |run| run.readers[0].is_subscribed);
    [0, 5, 6].into_iter().for_each(|producer| run.publish(producer, 1, 16));
    assert_eq!(run.read(Reader::new("topic:r.late", BEGINNING)).read, []);
    run.until("the delay was over", |run| !run.readers[0].numbers_from(7).is_empty());
    let numbers = [0, 5, 6, 7].map(|producer| run.readers[0].numbers_from(producer));
    assert_eq!((numbers, run.readers[0].gaps()), ([vec![2], vec![1, 2], vec![2], vec![1]], 0));
    run.readers[0].connect(&mut run.world, 1);
    run.until("it heard what it may have missed", |run| run.readers[0].gaps() == 1);
}

#[test]
fn a_crash_does_not_cut_the_filling_of_a_new_subscription_short() {
    for homes in [[1, 1], [2, 2]] {
        let mut run = Run::new(0, AMPLE);
        (0..4).for_each(|_| run.publish(0, 5_000, 16));
        run.begin_move(homes);
        run.until("the move was over", |_| true);
        run.readers.push(Reader::new("topic:r.a", BEGINNING).durable("d"));
        run.readers[0].subscribe.prefetch = Some(4_096);
        run.world.max_delay_ms = 0;
        run.until("the subscription was made", |run| run.readers[0].is_subscribed);
        assert_eq!(run.readers[0].read, [], "it is still being filled");
        run.restart(homes[0]);
        run.publish(0, 1, 16);
        run.until("it had all", |run| run.readers[0].read.len() >= 20_001);
        assert!(run.readers[0].numbers_from(0).into_iter().eq(1..=20_001));
    }
}
