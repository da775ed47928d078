//! Priorities, sole consumers, holds, remembered pulls and temporary queues.

use super::world::*;

const Q: &str = "queue:q";

#[test]
fn a_higher_priority_takes_all_that_it_has_room_for() {
    let mut world = World::new([]);
    let [low, high, other] =
        [-1, 5, 5].map(|priority| world.subscribe(2, Subscribe { priority, ..to(Q, 2) }));
    world.publish(Q, &plain("a b c"));
    assert_eq!([high, other].map(|it| world.take(it).len()).iter().sum::<usize>(), 3);
    world.publish(Q, &plain("d e"));
    assert_eq!(bodies(&world.take(low)), "e");
}

#[test]
fn a_sole_consumer_is_refused_beside_another_but_not_beside_itself() {
    let mut world = World::new([]);
    let sole = |id: &str| Subscribe { sole: true, consumer_id: id.into(), ..to(Q, 0) };
    let streams =
        [(1, "a"), (2, "b"), (3, "a")].map(|(broker, id)| world.subscribe(broker, sole(id)));
    let ends = streams.map(|it| world.stream(it).end.clone().map(|end| end.unwrap_err().reason()));
    assert_eq!(ends, [Some(Reason::Superseded), Some(Reason::QueueInUse), None]);
}

#[test]
fn a_hold_outlasts_the_ack_timeout_and_what_is_abandoned_is_charged_and_back_at_once() {
    across_restarts_and_a_move(&[], |world, upheaval| {
        let consumer = world.subscribe(3, Subscribe { hold: seconds(7_200), ..to(Q, 1) });
        world.publish(Q, &plain("a"));
        let got = world.take(consumer);
        upheaval(world);
        world.pass(3_600_000);
        assert_eq!(world.settle(consumer, Action::Abandon, &got), 0);
        assert_eq!(world.take(consumer)[0].count, 2);
    });
}

#[test]
fn a_pull_is_remembered_while_it_waits_and_no_longer() {
    let returning = || Subscribe { consumer_id: "c".into(), ..to(Q, 0) };
    let wait = |world: &mut World| {
        let consumer = world.subscribe(3, returning());
        let pull = Some(Pull { count: 1, waits_until_ms: 77, ..Pull::default() });
        world.request(consumer, ConsumeRequest { pull, ..Default::default() });
        world.run();
        consumer
    };
    let remembered = |world: &mut World| {
        let consumer = world.subscribe(2, returning());
        let until_ms =
            world.stream(consumer).notices[0].subscribed.as_ref().unwrap().waited_until_ms;
        world.vanish(consumer);
        until_ms
    };
    across_restarts_and_a_move(&[], |world, upheaval| {
        let consumer = wait(world);
        world.vanish(consumer);
        world.pass(10_000);
        upheaval(world);
        assert_eq!(remembered(world), 77);
        world.pass(4_000_000);
        assert_eq!(remembered(world), 0);

        let consumer = wait(world);
        world.quit(consumer);
        assert_eq!(remembered(world), 0);
        let consumer = wait(world);
        world.publish(Q, &plain("a"));
        world.vanish(consumer);
        assert_eq!(remembered(world), 0);
    });
}

#[test]
fn a_temporary_queue_stores_while_it_has_a_consumer_and_then_goes() {
    let (mut world, name) = (World::new([]), "queue:/temp.1");
    let keeper = world.subscribe(2, to(name, 0));
    world.publish(name, &plain("a"));
    world.pass(3_600_000);
    world.vanish(keeper);
    world.pass(50_000);
    assert_eq!(world.depth(name), (1, 0));
    world.pass(150_000);
    assert!(world.list("").queues.is_empty());
}
