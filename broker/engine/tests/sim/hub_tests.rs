//! Many sites on one hub, whose work for each must not grow with their number.

use super::{
    distance::{Distance, hub_with_sites},
    producer::Producer,
    subscriber::Subscriber,
    world::World,
};

const HUB: u32 = 1;
const PATH: Distance = Distance { round_trip_ms: 40, bytes_per_ms: 10_000 };
const PHASES: [&str; 4] =
    ["at a cold start", "at rest", "under traffic", "as one leaves and returns"];
const UNITS: [&str; 4] = ["packets", "targets", "bytes", "steps"];
const PHASE_MS: u64 = 6_000;

/// The hub's work for each site, in each phase.
fn work_for_each(sites: u32) -> [[f64; 4]; 4] {
    let mut world = World::apart(1, &hub_with_sites(sites), PATH);
    world.pass(4_000, |_| {});
    let cold = world.work(HUB) - Default::default();
    let phase = |world: &mut World, script: &mut dyn FnMut(&mut World)| {
        let (before, end) = (world.work(HUB), world.now + PHASE_MS);
        script(world);
        world.pass(end - world.now, |_| {});
        world.work(HUB) - before
    };
    let rest = phase(&mut world, &mut |_| {});

    // Each site sends the hub's queue an order a second, and gets a price from the hub as often.
    let all = 2..=sites + 1;
    let subscribe = |site| {
        let mut subscriber = Subscriber::new(&mut world, site, "topic:prices");
        subscriber.began_whole = true;
        subscriber
    };
    let mut subscribers = Vec::from_iter(all.clone().map(subscribe));
    for subscriber in &mut subscribers {
        world.until("it subscribed", |world| subscriber.poll(world).live_since.is_some());
    }
    let till = |site| Producer::new(site as usize, "queue:orders", false).at(&mut world, site);
    let mut producers = Vec::from_iter(all.map(till));
    producers.push(Producer::new(0, "topic:prices", true).at(&mut world, HUB));
    world.pass(2_000, |_| {});
    let traffic = phase(&mut world, &mut |world| {
        for _ in 0..5 {
            let began = world.now;
            for (index, producer) in (1..).zip(&mut producers) {
                producer.publish(world, 1, 100);
                let due = began + 1_000 * index / u64::from(sites + 1);
                world.until("the next is due", |world| world.now >= due);
            }
        }
    });
    assert!(producers.iter_mut().all(|it| it.poll(&mut world)));
    assert!(
        subscribers.iter_mut().all(|it| it.poll(&mut world).numbers_from(0) == [1, 2, 3, 4, 5])
    );

    let churn = phase(&mut world, &mut |world| {
        world.crash(2);
        world.pass(2_000, |_| {});
        assert_eq!(world.engine(3).unwrap().report().unreachable, [2]);
        world.start(2);
    });
    assert!(world.is_whole());
    [cold, rest, traffic, churn].map(|work| work.map(|count| count as f64 / f64::from(sites)))
}

fn compare(sizes: &[u32]) {
    let all = Vec::from_iter(sizes.iter().map(|sites| work_for_each(*sites)));
    for (phase, name) in PHASES.iter().enumerate() {
        for (unit, of) in UNITS.iter().enumerate() {
            let row = Vec::from_iter(all.iter().map(|it| it[phase][unit]));
            println!("{of} for each of {sizes:?} sites {name}: {row:.0?}");
            // Every pair of sites opens a channel at a cold start. IDs grow by a byte, and
            // a phase may catch one keepalive more.
            let is_flat = row.iter().all(|it| *it <= row[0] * 1.25);
            assert!(is_flat || phase == 0, "{of} {name} grow");
        }
    }
}

#[test]
fn a_hubs_work_for_each_site_does_not_grow() {
    compare(&[12, 50]);
}

#[test]
#[ignore = "a measurement"]
fn two_hundred_sites_converge_on_one_hub() {
    compare(&[25, 50, 100, 200]);
}
