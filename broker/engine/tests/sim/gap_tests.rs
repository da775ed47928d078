//! A gap comes wherever something of a subscription may be missing, only there, and once.

use spanmq_api::internal::v1::Plan;
use spanmq_engine::BrokerId;

use super::{for_each_seed, plan, producer::Producer, subscriber::Subscriber, world::World};

fn hub_and_spoke() -> Plan {
    Plan { default_home: 2, ..plan(1, &[(1, 2), (3, 2), (4, 2)]) }
}

/// Subscribers to `topic:a` and `topic:b` on `b3`, and a producer of `topic:a` on `b1`.
struct Scene {
    world: World,
    subscribers: [Subscriber; 2],
    producer: Producer,
}

impl Scene {
    fn new(transient: bool) -> Self {
        let mut world = World::new(1, &hub_and_spoke());
        let subscribers = ["topic:a", "topic:b"].map(|it| Subscriber::live(&mut world, 3, it));
        let producer = Producer::new(0, "topic:a", transient).at(&mut world, 1);
        let mut scene = Self { world, subscribers, producer };
        scene.pass(200);
        scene
    }

    fn pass(&mut self, ms: u64) {
        self.world.pass(ms, |world| {
            self.producer.poll(world);
            self.subscribers.iter_mut().for_each(|it| _ = it.poll(world));
        });
    }

    fn publish(&mut self) {
        self.producer.publish(&mut self.world, 1, 16);
        self.pass(300);
        assert_eq!(self.producer.unanswered(), 0);
    }

    fn restart(&mut self, broker: BrokerId, down_ms: u64) {
        self.world.crash(broker);
        self.pass(down_ms);
        self.world.start(broker);
        self.world.mend();
    }

    /// How many each subscriber has had, once all is quiet.
    fn gaps(&mut self) -> [usize; 2] {
        self.pass(5_000);
        self.world.history.check(&[]);
        self.subscribers.each_ref().map(|it| it.gaps().len())
    }
}

#[test]
fn a_restart_gives_one_gap_and_only_for_the_topics_that_the_broker_fanned_out() {
    // The producer's broker fans out a transient message, and the home a persistent one.
    for (transient, source) in [(true, 1), (false, 2)] {
        for (broker, down_ms) in [1, 2, 4].into_iter().flat_map(|it| [(it, 10), (it, 8_000)]) {
            let mut scene = Scene::new(transient);
            scene.publish();
            scene.restart(broker, down_ms);
            let expected = [usize::from(broker == source), 0];
            assert_eq!(scene.gaps(), expected, "{transient}, b{broker}, {down_ms} ms");
        }
    }
}

#[test]
fn a_topic_that_a_broker_has_long_left_alone_has_no_gap() {
    let mut scene = Scene::new(true);
    scene.publish();
    scene.pass(13_000);
    scene.restart(1, 10);
    assert_eq!(scene.gaps(), [0, 0]);
}

#[test]
fn a_broker_that_stops_in_good_order_gives_no_gap() {
    let mut scene = Scene::new(true);
    scene.publish();
    scene.world.engine(1).unwrap().shut_down().unwrap();
    scene.producer.disconnect(&mut scene.world);
    scene.pass(50);
    scene.restart(1, 1_000);
    assert_eq!(scene.gaps(), [0, 0]);
}

#[test]
fn a_long_silence_gives_everybody_one_gap() {
    let mut scene = Scene::new(true);
    scene.publish();
    scene.restart(1, 20_000);
    assert_eq!(scene.gaps(), [1, 1]);
}

#[test]
fn a_subscriber_that_comes_while_a_bystander_is_down_has_no_gap() {
    let mut scene = Scene::new(true);
    scene.publish();
    scene.world.crash(1);
    scene.subscribers[1] = Subscriber::live(&mut scene.world, 3, "topic:b");
    scene.restart(1, 1_000);
    assert_eq!(scene.gaps(), [1, 0]);
}

#[test]
fn a_broker_that_fanned_out_unheard_before_it_crashed_gives_a_gap() {
    let mut scene = Scene::new(true);
    scene.world.cut(1, 2);
    scene.publish();
    scene.restart(1, 10);
    assert_eq!(scene.gaps(), [1, 1]);

    scene.restart(1, 10);
    assert_eq!(scene.gaps(), [1, 1], "the next restart owes nothing");
}

#[test]
fn a_home_that_crashes_between_its_log_and_its_fan_out_gives_a_gap() {
    let mut missed = 0;
    for crash_after_ms in (0..30).step_by(2) {
        let mut scene = Scene::new(false);
        scene.producer.publish(&mut scene.world, 1, 16);
        scene.pass(crash_after_ms);
        scene.restart(2, 10);
        scene.gaps();
        missed += usize::from(scene.subscribers[0].numbers_from(0).is_empty());
    }
    assert!(missed > 0, "no crash fell at the right moment");
}

#[test]
fn a_broker_that_comes_back_with_an_empty_disk_gives_everybody_a_gap() {
    let mut scene = Scene::new(true);
    scene.world.remove(4);
    scene.pass(10);
    scene.world.give_plan(4, &hub_and_spoke());
    assert_eq!(scene.gaps(), [1, 1]);
}

#[test]
fn more_topics_than_a_broker_lists_still_have_their_gaps() {
    for (name, expected) in [("many.", [0, 0]), ("many", [1, 1])] {
        let mut scene = Scene::new(true);
        let topic = |number| format!("topic:{name}{number}");
        let mut last = Subscriber::live(&mut scene.world, 3, &topic(299));
        for number in 0..300 {
            let mut producer = Producer::new(number, &topic(number), true).at(&mut scene.world, 1);
            producer.publish(&mut scene.world, 1, 16);
            scene.pass(2);
        }
        scene.pass(500);
        scene.restart(1, 10);
        assert_eq!(scene.gaps(), expected);
        assert_eq!(last.poll(&mut scene.world).gaps().len(), 1);
    }
}

/// With little traffic, lists of topics change all the time, and no gap hides behind another.
#[test]
fn under_faults_a_rare_message_is_never_lost_in_silence() {
    for_each_seed(20, |seed| {
        let mut world = World::new(seed, &hub_and_spoke());
        let subscriber = |n: u32| Subscriber::live(&mut world, n + 1, &format!("topic:t{n}"));
        let mut subscribers: Vec<_> = (0..4).map(subscriber).collect();
        let (mut producers, mut broker) = (Vec::<Producer>::new(), 1);
        let topic = |world: &mut World| format!("topic:t{}", world.rng.u8(..4));
        for round in 0..=24 {
            // Several things in a row mostly happen to one broker.
            if world.rng.u8(..4) == 0 {
                broker = world.any_broker();
            }
            let mut ms = world.rng.u64(..20);
            match world.rng.u8(..13) {
                _ if round == 24 => {
                    world.mend();
                    (1..=4).for_each(|broker| world.start(broker));
                    ms = 6_000;
                }
                0..4 => {
                    let (topic, transient) = (topic(&mut world), world.rng.bool());
                    let producer = Producer::new(producers.len(), &topic, transient);
                    producers.push(producer.at(&mut world, broker));
                    producers.last_mut().unwrap().publish(&mut world, 1, 16);
                }
                4 => {
                    let (topic, broker) = (topic(&mut world), world.any_broker());
                    subscribers.push(Subscriber::new(&mut world, broker, &topic));
                }
                5 | 6 => world.cut(broker, 2),
                7 => world.mend(),
                8..11 => {
                    world.crash(broker);
                    world.start(broker);
                    subscribers.push(Subscriber::new(&mut world, broker, "topic:*"));
                }
                _ => ms = world.rng.choice([150, 150, 150, 150, 3_500, 3_500, 16_000]).unwrap(),
            }
            world.pass(ms, |world| {
                subscribers.iter_mut().for_each(|it| _ = it.poll(world));
                for producer in &mut producers {
                    if !producer.poll(world) && !producer.is_connected() {
                        producer.connect(world, broker);
                    }
                }
            });
        }
        world.history.check(&[]);
    });
}
