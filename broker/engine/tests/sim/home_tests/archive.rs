//! Idempotency keys, resend records and outcomes of commits that have left memory for the log.

use std::ops::Range;

use spanmq_api::budget::Budget;

use super::world::*;

const Q: &str = "queue:q";
/// Enough for two runs of the archive.
const MANY: u64 = 100_000;

fn publish_keys(world: &mut World, numbers: impl Iterator<Item = u64>) -> Vec<Appended> {
    let keyed = |number: u64| with("", |it| it.idempotency_key = number.to_string());
    let all = Vec::from_iter(numbers.map(keyed));
    all.chunks(1_000).flat_map(|some| world.publish(Q, some)).collect()
}

fn runs(world: &World, broker: u32) -> usize {
    world.brokers[&broker].home.archived_runs()
}

/// Each of these is tried with another sample, since a look brings an entry back into memory.
fn after_each_upheaval(world: &mut World, mut check: impl FnMut(&mut World, Range<u64>)) {
    assert!(runs(world, 1) >= 2);
    check(world, 0..MANY);
    world.crash(1);
    check(world, 1..MANY);
    // What passes through leaves the runs in segments that are mostly dead.
    let first_segment =
        |world: &World| *world.brokers[&1].home.log().usage().segments.keys().next().unwrap();
    let before = first_segment(world);
    for _ in 0..2 {
        world.publish("queue:bulk", &vec![(Properties::default(), " ".repeat(100_000)); 200]);
        for destination in [Q, "queue:bulk"] {
            let destination = destination.into();
            world
                .call(Call::PurgeQueue(PurgeQueueRequest { destination, ..Default::default() }))
                .unwrap();
        }
        (0..10).for_each(|_| world.pass(1_000));
    }
    assert!(first_segment(world) > before);
    world.crash(1);
    check(world, 2..MANY);
    world.move_all_to(3);
    check(world, 3..MANY);
    assert!(runs(world, 3) >= 2);
}

#[test]
fn a_key_is_known_for_its_whole_window_and_no_longer() {
    let mut world = World::with_disks([], 256 << 20);
    publish_keys(&mut world, 0..MANY);
    after_each_upheaval(&mut world, |world, numbers| {
        let (depth, new) = (world.depth(Q).0, MANY + numbers.start);
        publish_keys(world, numbers.step_by(97).chain([new]));
        assert_eq!(world.depth(Q).0, depth + 1);
    });
    world.pass(700_000);
    let depth = world.depth(Q).0;
    publish_keys(&mut world, (4..MANY).step_by(1_000));
    assert_eq!((world.depth(Q).0, runs(&world, 3)), (depth + 100, 0));
}

#[test]
fn a_resend_is_known_among_many_producers() {
    let mut world = World::with_disks([], 256 << 20);
    let send = |world: &mut World, numbers: &mut dyn Iterator<Item = u64>| {
        for some in Vec::from_iter(numbers).chunks(1_000) {
            for number in some {
                let series = xxhash_rust::xxh3::xxh3_64(&number.to_le_bytes());
                let (body, home) = (
                    Body::Append(append(Q, series, 1, &plain("m"), world.now)),
                    world.plan.default_home,
                );
                world.seen.at(2).push(home, body);
            }
            world.run();
            let answers = world.answers();
            assert_eq!(answers.len(), some.len());
            assert!(answers.iter().all(|it| it.refusal.is_none() && it.next_sequence == 2));
        }
    };
    send(&mut world, &mut (0..MANY));
    after_each_upheaval(&mut world, |world, numbers| {
        let (depth, new) = (world.depth(Q).0, MANY + numbers.start);
        send(world, &mut numbers.step_by(97).chain([new]));
        assert_eq!(world.depth(Q).0, depth + 1);
    });
}

#[test]
fn a_commit_is_done_once_among_many() {
    let mut world = World::with_disks([], 256 << 20);
    let commit = |world: &mut World, numbers: &mut dyn Iterator<Item = u64>| {
        for some in Vec::from_iter(numbers).chunks(1_000) {
            for number in some {
                let (id, messages) = (number.to_string(), vec![message(Q, "m")]);
                world.begin(
                    1,
                    Call::Commit(CommitRequest {
                        id,
                        messages,
                        tokens: Vec::new(),
                        ..Default::default()
                    }),
                );
            }
            world.run();
            let replies = std::mem::take(&mut world.seen.replies);
            assert_eq!(replies.values().filter(|it| it.is_ok()).count(), some.len());
        }
    };
    commit(&mut world, &mut (0..MANY));
    after_each_upheaval(&mut world, |world, numbers| {
        let (depth, new) = (world.depth(Q).0, MANY + numbers.start);
        commit(world, &mut numbers.step_by(97).chain([new]));
        assert_eq!(world.depth(Q).0, depth + 1);
    });
}

#[test]
fn a_producer_waits_while_there_is_no_memory_for_its_keys() {
    for broker in [1, 2] {
        let (mut world, budget) = (World::new([]), Budget::default());
        world.broker(1).0.home.set_budget(&budget);
        let send = |world: &mut World, sequence, messages: &[Sent]| {
            world.send(broker, 1, Body::Append(append(Q, 7, sequence, messages, world.now)));
            world.depth(Q).0
        };
        let keyed = |key: &str| [with(key, |it| it.idempotency_key = key.into())];
        assert_eq!(send(&mut world, 1, &keyed("a")), 1);
        budget.set_limit(100);
        world.pass(10);
        assert_eq!([send(&mut world, 2, &plain("b")), send(&mut world, 3, &keyed("c"))], [2, 2]);
        budget.set_limit(1 << 30);
        (0..2).for_each(|_| world.pass(100));
        // There was no room for it to wait either, so its sender was told to come again.
        assert_eq!(send(&mut world, 3, &keyed("c")), 3);
        assert_eq!(bodies(&world.receive(Q, 9)), "a b c");
    }
}
