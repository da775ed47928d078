//! After a restart a queue waits for those who may hold its messages, and for no longer.

use super::world::*;

const QUEUE: &str = "queue:q";

fn named(consumer_id: &str, generation: u64) -> Subscribe {
    Subscribe { consumer_id: consumer_id.into(), generation, ..to(QUEUE, 1) }
}

/// Runs a test with a restart that replays records, and with one from a checkpoint.
fn with_each_restart(test: impl Fn(&mut World, &dyn Fn(&mut World))) {
    for has_checkpoint in [false, true] {
        test(&mut World::new([]), &|world| {
            if has_checkpoint {
                world.broker(1).0.home.checkpoint();
                world.run();
            }
            world.crash(1);
        });
    }
}

/// Whether a new consumer gets anything now, after a restart that has left messages in doubt.
fn delivers(world: &mut World) -> bool {
    let late = world.subscribe(3, to(QUEUE, 1));
    let got = world.take(late);
    world.quit(late);
    !got.is_empty()
}

#[test]
fn deliveries_go_on_once_the_last_consumer_has_said_what_it_holds() {
    with_each_restart(|world, restart| {
        let [near, far, gone] = [(3, "near"), (2, "far"), (3, "gone")]
            .map(|(broker, id)| world.subscribe(broker, named(id, 1)));
        world.quit(gone);
        world.publish(QUEUE, &plain("a b c d"));
        let (own, held) = (world.take(near), world.take(far));
        assert_eq!([&own, &held].map(|it| bodies(it)), ["a", "b"]);
        restart(world);
        world.cut(1, 2);
        assert_eq!(world.settle(near, Action::Ack, &own), 0);
        world.pass(1_000);
        assert_eq!(bodies(&world.take(near)), "", "b may be held");

        world.join(1, 2);
        assert_eq!(bodies(&world.drain(near)), "c d");
        assert_eq!(world.settle(far, Action::Ack, &held), 0);
    });
}

#[test]
fn a_consumer_that_does_not_come_back_is_waited_for_once() {
    with_each_restart(|world, restart| {
        let [_, stays] = [1, 3].map(|broker| world.subscribe(broker, to(QUEUE, 1)));
        world.publish(QUEUE, &plain("a b c d e"));
        restart(world);
        world.pass(1_999);
        assert!(!delivers(world));
        world.pass(1);
        assert!(delivers(world));
        restart(world);
        assert!(delivers(world));
        assert_eq!(bodies(&world.take(stays)), "b");
    });
}

#[test]
fn what_a_receive_holds_keeps_the_whole_grace() {
    with_each_restart(|world, restart| {
        world.subscribe(3, to(QUEUE, 1));
        world.publish(QUEUE, &plain("a b c d e"));
        let received = world.receive(QUEUE, 1);
        // Long enough for a roster, were the message not still held.
        world.pass(15_000);
        world.publish(QUEUE, &plain("f"));
        restart(world);
        world.pass(1_999);
        assert!(!delivers(world));
        assert_eq!(world.ack(&received), Ok(Reply::Settled));

        world.pass(1);
        restart(world);
        assert!(delivers(world));
    });
}

#[test]
fn a_client_that_starts_its_count_again_has_not_said_what_it_holds() {
    for (generation, is_believed) in [(1, false), (2, true)] {
        let mut world = World::new([]);
        world.subscribe(1, named("worker", 1));
        world.publish(QUEUE, &plain("a b c"));
        world.crash(1);
        world.subscribe(1, named("worker", generation));
        assert_eq!(delivers(&mut world), is_believed);
    }
}

#[test]
fn a_roster_counts_only_in_the_next_boot() {
    let mut world = World::new([]);
    let gone = world.subscribe(3, to(QUEUE, 1));
    world.publish(QUEUE, &plain("a b"));
    world.quit(gone);
    for _ in 0..2 {
        world.crash(1);
        world.run();
    }
    assert!(!delivers(&mut world));
}
