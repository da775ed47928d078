//! Many brokers with many subscriptions, all different.

use std::time::{Duration, Instant};

use super::{plan, producer::Producer, subscriber::Subscriber, world::World};

const SAMPLE: u32 = 20;

/// There are no faults here, and asking every broker whether that is so would be most of the cost.
fn subscribe(world: &mut World, broker: u32, topic: &str) -> Subscriber {
    let mut subscriber = Subscriber::new(world, broker, topic);
    subscriber.began_whole = true;
    subscriber
}

fn wait_until_live(world: &mut World, subscriber: &mut Subscriber) {
    world.until("it subscribed", |world| subscriber.poll(world).live_since.is_some());
}

/// The bytes on bridges, and the time of all brokers together, for one subscribe on its own.
fn cost_of_one(world: &mut World, round: &str) -> (u64, Duration) {
    // What came before is first acknowledged and freed.
    world.pass(3_000, |_| {});
    let (bytes, started) = (world.payload_bytes, Instant::now());
    for number in 0..SAMPLE {
        let mut subscriber = subscribe(world, 1, &format!("topic:{round}.{number}"));
        wait_until_live(world, &mut subscriber);
    }
    ((world.payload_bytes - bytes) / u64::from(SAMPLE), started.elapsed() / SAMPLE)
}

/// Each broker has up to four children.
fn converge(brokers: u32, subscriptions: u32) {
    let bridges: Vec<_> = (2..=brokers).map(|id| (id, (id + 2) / 4)).collect();
    let mut world = World::new(1, &plan(1, &bridges));
    let before = cost_of_one(&mut world, "first");

    let (topic, started) = (|number| format!("topic:t.{number}"), world.now);
    let numbered = |number| subscribe(&mut world, number % brokers + 1, &topic(number));
    let mut all: Vec<_> = (0..subscriptions).map(numbered).collect();
    all.iter_mut().for_each(|subscriber| wait_until_live(&mut world, subscriber));
    let converged_ms = world.now - started;
    let after = cost_of_one(&mut world, "later");
    println!("converged in {converged_ms} simulated ms; one subscribe: {before:?}, then {after:?}");
    // IDs and versions have grown by a byte or two.
    assert!(after.0 <= before.0 * 11 / 10, "{before:?}, then {after:?}");

    // Each broker reaches a subscriber on another.
    for broker in 1..=brokers {
        let number = (broker * 7 + subscriptions / 2) % subscriptions;
        let mut producer = Producer::new(0, &topic(number), true).at(&mut world, broker);
        producer.publish(&mut world, 1, 16);
        let subscriber = &mut all[number as usize];
        world.until("it arrived", |world| !subscriber.poll(world).seen.is_empty());
        assert_eq!((subscriber.numbers_from(0), subscriber.gaps()), (vec![1], vec![]));
        producer.disconnect(&mut world);
    }
}

#[test]
fn a_subscribe_costs_the_bridges_no_more_among_thousands() {
    converge(16, 4_000);
}

#[test]
#[ignore = "a measurement, in 19 GiB"]
fn the_largest_network_converges() {
    converge(256, 100_000);
}

#[test]
#[ignore = "a measurement"]
fn a_few_brokers_converge_on_as_many_subscriptions() {
    converge(16, 100_000);
}
