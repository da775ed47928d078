//! Windows and timers on long paths. The rates are in simulated time, so they are exact.

use spanmq_api::{
    budget::Holder,
    internal::v1::{HomeMap, Plan, StoreAndForward},
    v1::Subscribe,
};

use super::{
    consumer::Consumer,
    distance::{Distance, hub_with_sites},
    mover,
    producer::Producer,
    subscriber::Subscriber,
    world::World,
};

const BODY_BYTES: usize = 60_000;
/// Both hold 4.5 MB: over twice a local lane's window, and four times a flow's.
const PATHS: [Distance; 2] = [
    Distance { round_trip_ms: 100, bytes_per_ms: 45_000 },
    Distance { round_trip_ms: 300, bytes_per_ms: 15_000 },
];
const WARM_ROUND_TRIPS: u64 = 8;
const COUNTED_ROUND_TRIPS: u64 = 4;
/// More than a path carries in those.
const BACKLOG: usize = 1_000;
const HUB: u32 = 1;
const SITE: u32 = 2;

fn assert_fills_path(world: &mut World, path: Distance, to: u32, mut step: impl FnMut(&mut World)) {
    world.pass(WARM_ROUND_TRIPS * path.round_trip_ms, &mut step);
    let (before, ms) = (world.work(to).bytes, COUNTED_ROUND_TRIPS * path.round_trip_ms);
    world.pass(ms, &mut step);
    let percent = (world.work(to).bytes - before) * 100 / (ms * path.bytes_per_ms);
    assert!(percent >= 90, "{percent}% of a path of {} ms", path.round_trip_ms);
    assert!(world.crossings.values().all(|count| *count == 1), "something was sent twice");
}

/// Publishes as much as its credit allows.
fn keep_up(world: &mut World, producer: &mut Producer) {
    producer.poll(world);
    while (producer.unanswered() + 1) * BODY_BYTES <= (1 << 20) + producer.extra_window_bytes {
        producer.publish(world, 1, BODY_BYTES);
    }
}

fn fill_queue(world: &mut World, broker: u32) {
    let mut producer = Producer::new(0, "queue:q", false).at(world, broker);
    world.until("the backlog was stored", |world| {
        keep_up(world, &mut producer);
        producer.published.len() >= BACKLOG
    });
    world.until("it was confirmed", |world| producer.poll(world));
}

#[test]
fn a_live_topic_fills_a_long_path() {
    for path in PATHS {
        let mut world = World::apart(1, &hub_with_sites(2), path);
        let mut subscriber = Subscriber::live(&mut world, 3, "topic:t");
        let mut producer = Producer::new(0, "topic:t", true).at(&mut world, SITE);
        // From site to site, so twice as far.
        let path = Distance { round_trip_ms: 2 * path.round_trip_ms, ..path };
        assert_fills_path(&mut world, path, 3, |world| {
            keep_up(world, &mut producer);
            subscriber.poll(world);
        });
        assert_eq!(subscriber.gaps(), []);
    }
}

#[test]
fn one_producer_fills_a_long_path_to_its_home() {
    for path in PATHS {
        let mut world = World::apart(1, &hub_with_sites(1), path);
        let mut producer = Producer::new(0, "queue:q", false).at(&mut world, SITE);
        assert_fills_path(&mut world, path, HUB, |world| keep_up(world, &mut producer));
    }
}

#[test]
fn an_outbox_fills_a_long_path() {
    let mut plan = hub_with_sites(1);
    plan.brokers[1].store_and_forward = Some(StoreAndForward { max_bytes: None });
    for path in PATHS {
        let mut world = World::apart(1, &plan, path);
        world.cut(SITE, HUB);
        fill_queue(&mut world, SITE);
        world.mend();
        world.until("the path is back", |world| world.is_whole());
        assert_fills_path(&mut world, path, HUB, |_| {});
    }
}

#[test]
fn one_consumer_fills_a_long_path_from_its_home() {
    for path in PATHS {
        let mut world = World::apart(1, &hub_with_sites(1), path);
        fill_queue(&mut world, HUB);
        let (destination, prefetch) = ("queue:q".into(), Some(BACKLOG as u32));
        let mut consumer = Consumer::new(Subscribe { destination, prefetch, ..Default::default() });
        consumer.connect(&mut world, SITE);
        assert_fills_path(&mut world, path, SITE, |world| assert!(consumer.read(world)));
    }
}

#[test]
fn a_move_fills_a_long_path() {
    for path in PATHS {
        let mut plan = hub_with_sites(1);
        let mut world = World::apart(1, &plan, path);
        fill_queue(&mut world, HUB);
        let to = HomeMap::of(&Plan { default_home: SITE, ..plan.clone() });
        mover::begin(&mut plan, to);
        [HUB, SITE].into_iter().for_each(|broker| world.give_plan(broker, &plan));
        assert_fills_path(&mut world, path, SITE, |_| {});
    }
}

/// The most that the hub has had on its way, in MiB, while it fans out at full speed.
fn fan_out(world: &mut World, ms: u64) -> usize {
    let sites = world.brokers().into_iter().skip(1);
    let mut subscribers = Vec::from_iter(sites.map(|it| Subscriber::live(world, it, "topic:t")));
    let (mut producer, mut most) = (Producer::new(0, "topic:t", true).at(world, HUB), 0);
    world.pass(ms, |world| {
        keep_up(world, &mut producer);
        subscribers.iter_mut().for_each(|it| _ = it.poll(world));
        most = most.max(world.engine(HUB).unwrap().budget().held(Holder::Bridges));
        assert!(world.is_whole());
    });
    assert!(subscribers.iter().all(|it| it.gaps().is_empty() && !it.seen.is_empty()));
    most >> 20
}

#[test]
fn a_thin_path_gets_no_wider_window_and_stays_within_reach() {
    let path = Distance { round_trip_ms: 300, bytes_per_ms: 40 };
    assert_eq!(fan_out(&mut World::apart(1, &hub_with_sites(1), path), 30_000), 2);
}

#[test]
fn windows_keep_within_the_budgets_of_both_ends() {
    let path = Distance { round_trip_ms: 300, bytes_per_ms: 1_000_000 };
    // A quarter of the hub's is for bridges. A site gives half of what it has for deliveries.
    for (sites, small, most_mib) in [(4, HUB, 20), (1, SITE, 6)] {
        let mut world = World::apart(1, &hub_with_sites(sites), path);
        world.engine(small).unwrap().budget().set_limit(100 << 20);
        world.pass(2_000, |_| {});
        let held_mib = fan_out(&mut world, 2_000);
        assert!((most_mib / 2..=most_mib).contains(&held_mib), "{held_mib} MiB");
    }
}

/// How long after `lose` it is until broker 3 has `SITE` out of reach.
fn time_to_notice(round_trip_ms: u64, lose: impl FnOnce(&mut World)) -> u64 {
    let mut world = World::apart(1, &hub_with_sites(40), Distance { round_trip_ms, ..PATHS[0] });
    world.pass(5_000, |_| {});
    let (began, reaches) = (world.now, |world: &mut World| world.engine(3).unwrap().reaches(SITE));
    assert!(reaches(&mut world));
    lose(&mut world);
    world.until("it was missed", |world| !reaches(world));
    let took_ms = world.now - began;
    world.mend();
    world.start(SITE);
    world.until("it was back", |world| world.is_whole());
    took_ms
}

#[test]
fn a_site_learns_from_its_hub_that_another_is_lost() {
    assert!(time_to_notice(4, |world| world.crash(SITE)) < 50);
    assert!((2_000..3_200).contains(&time_to_notice(4, |world| world.silence(SITE))));
    assert!((5_600..7_200).contains(&time_to_notice(300, |world| world.silence(SITE))));
}

#[test]
fn a_stall_of_a_long_path_loses_nobody_and_a_long_silence_gives_a_gap() {
    let mut world = World::apart(1, &hub_with_sites(2), PATHS[1]);
    let mut subscriber = Subscriber::live(&mut world, 3, "topic:t");
    world.pass(30_000, |world| assert!(world.is_whole()));
    world.silence(SITE);
    world.pass(4_000, |world| assert!(world.is_whole()));
    world.mend();
    world.pass(5_000, |world| assert!(subscriber.poll(world).gaps().is_empty()));
    world.silence(SITE);
    world.until("a gap came", |world| !subscriber.poll(world).gaps().is_empty());
}
