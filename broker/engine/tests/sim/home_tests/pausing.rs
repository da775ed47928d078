//! A paused queue delivers nothing, charges nothing and stays, whatever happens to its home.

use spanmq_api::internal::v1::{HomeRule, SetPaused};

use super::{two_phase::causes, world::*};

const Q: &str = "queue:q";
const PARTS: &str = "topic:t.* d";

fn set_paused(world: &mut World, name: &str, is_paused: bool) {
    let Subscribe { destination, durable, .. } = to(name, 0);
    world.call(Call::SetPaused(SetPaused { destination, durable, is_paused })).unwrap();
}

fn paused(world: &mut World) -> Vec<bool> {
    world.list("").queues.iter().map(|it| it.paused).collect()
}

#[test]
fn a_pause_outlasts_a_restart_and_a_move_and_so_does_its_end() {
    across_restarts_and_a_move(&[], |world, restart| {
        let stream = world.subscribe(3, to(Q, 9));
        (0..2).for_each(|_| set_paused(world, Q, true));
        restart(world);
        world.publish(Q, &plain("a b"));
        world.pass(10_000);
        assert!(world.take(stream).is_empty() && world.receive(Q, 9).is_empty());
        assert_eq!(causes(world, world.plan.default_home), [Cause::Paused]);
        (0..2).for_each(|_| set_paused(world, Q, false));
        assert_eq!(bodies(&world.drain(stream)), "a b");
        world.crash(world.plan.default_home);
        assert_eq!(paused(world), [false]);
    });
}

#[test]
fn a_pause_that_begins_or_ends_while_its_queue_is_copied_arrives() {
    for is_paused in [true, false] {
        let mut world = World::new([]);
        world.publish(Q, &plain("a"));
        set_paused(&mut world, Q, !is_paused);
        world.begin_move(|homes| homes.default_home = 2);
        world.replan();
        world.pass(100);
        set_paused(&mut world, Q, is_paused);
        world.finish_move();
        world.crash(2);
        assert_eq!(paused(&mut world), [is_paused]);
    }
}

#[test]
fn a_pause_holds_in_every_part_of_a_subscription_that_is_divided_and_joined() {
    let mut world = World::new([rule("topic:t.b")]);
    let stream = world.subscribe(3, to(PARTS, 9));
    set_paused(&mut world, PARTS, true);
    world.begin_move(|homes| {
        homes.rules.push(HomeRule { pattern: "topic:t.b".into(), home: 2, homes: Vec::new() })
    });
    world.finish_move();
    assert_eq!(paused(&mut world), [true, true]);
    set_paused(&mut world, PARTS, false);
    assert_eq!(paused(&mut world), [false, false]);
    set_paused(&mut world, PARTS, true);
    world.publish("topic:t.b", &plain("b"));
    world.begin_move(|homes| (homes.rules, homes.default_home) = (Vec::new(), 3));
    world.finish_move();
    world.pass(3_000);
    assert_eq!((paused(&mut world), world.take(stream).len()), (vec![true], 0));
    set_paused(&mut world, PARTS, false);
    assert_eq!(bodies(&world.drain(stream)), "b");
}

#[test]
fn a_backup_keeps_the_pause_even_of_an_empty_queue() {
    let mut world = World::new([]);
    world.receive("queue:empty", 1);
    [Q, "queue:running"].into_iter().for_each(|name| _ = world.publish(name, &plain("a")));
    ["queue:empty", Q].into_iter().for_each(|name| set_paused(&mut world, name, true));
    let request = BackUpRequest { broker: "b1".into(), ..Default::default() };
    let Ok(Reply::BackedUp(saved)) = world.call(Call::BackUp(request)) else { panic!() };

    let mut world = World::new([]);
    let stream = world.subscribe(3, to(Q, 9));
    for part in saved.parts {
        world.call(Call::Restore(RestoreRequest { id: "r".into(), part })).unwrap();
    }
    assert_eq!((paused(&mut world), world.take(stream).len()), (vec![true, true, false], 0));
}

#[test]
fn a_pause_charges_nothing_and_still_takes_acknowledgements_and_rejections() {
    let mut world = World::new([Rule { max_deliveries: Some(1), ..rule(Q) }]);
    world.publish(Q, &plain("acked rejected nacked timed-out lost"));
    let (worker, lost) = (world.subscribe(3, to(Q, 4)), world.subscribe(3, to(Q, 1)));
    let got = world.take(worker);
    set_paused(&mut world, Q, true);
    for (action, got) in [Action::Ack, Action::Reject, Action::Nack].into_iter().zip(got.chunks(1))
    {
        assert_eq!(world.settle(worker, action, got), 0);
    }
    world.vanish(lost);
    world.pass(3_600_000);
    assert_eq!((world.depth(Q), world.depth("queue:dlq.q")), ((3, 0), (1, 0)));
    set_paused(&mut world, Q, false);
    let again = world.drain(worker);
    assert_eq!(bodies(&again), "nacked timed-out lost");
    assert!(again.iter().all(|it| it.redelivered && it.count == 1));
}

#[test]
fn a_paused_queue_is_not_deleted_as_unused_or_idle() {
    let mut world = World::new([Rule { delete_unused_after_ms: Some(600_000), ..rule(Q) }]);
    world.receive("queue:empty", 1);
    world.publish(Q, &plain("a"));
    world.pass(500_000);
    ["queue:empty", Q].into_iter().for_each(|name| set_paused(&mut world, name, true));
    world.pass(2 * 3_600_000);
    ["queue:empty", Q].into_iter().for_each(|name| set_paused(&mut world, name, false));
    world.pass(500_000);
    assert_eq!(paused(&mut world), [false, false]);
    world.pass(3_600_000);
    assert_eq!(paused(&mut world), [false; 0]);
}
