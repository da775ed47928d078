//! Exclusive consumers that have priorities.

use super::world::*;

const Q: &str = "queue:q";

fn exclusive(priority: i32, prefetch: u32) -> Subscribe {
    Subscribe { exclusive: true, priority, ..to(Q, prefetch) }
}

#[test]
fn a_higher_priority_takes_over_once_the_active_one_holds_nothing() {
    let mut world = World::new([]);
    let low = world.subscribe(2, exclusive(1, 2));
    world.publish(Q, &plain("a b c d"));
    let held = world.take(low);
    let [equal, high] = [1, 2].map(|priority| world.subscribe(3, exclusive(priority, 9)));
    world.settle(low, Action::Ack, &held[..1]);
    assert_eq!([low, equal, high].map(|it| bodies(&world.take(it))), ["", "", ""]);
    world.settle(low, Action::Release, &held[1..]);
    assert_eq!([low, equal, high].map(|it| bodies(&world.drain(it))), ["", "", "b c d"]);
    world.quit(high);
    world.publish(Q, &plain("e"));
    assert_eq!([low, equal].map(|it| bodies(&world.drain(it))), ["e", ""]);

    let [older, newer] = [(); 2].map(|()| world.subscribe(3, exclusive(127, 9)));
    world.publish(Q, &plain("f"));
    assert_eq!([low, older, newer].map(|it| bodies(&world.drain(it))), ["", "", "f"]);
}

#[test]
fn the_active_one_goes_on_if_the_other_leaves_or_if_it_waits_for_more_before_it_settles() {
    let mut world = World::new([]);
    let low = world
        .subscribe(2, Subscribe { settles_together: true, hold: seconds(900), ..exclusive(0, 9) });
    world.publish(Q, &plain("a"));
    let brief = world.subscribe(3, exclusive(1, 9));
    world.publish(Q, &plain("b"));
    world.quit(brief);
    let (mut held, high) = (world.take(low), world.subscribe(3, exclusive(1, 9)));
    world.publish(Q, &plain("c"));
    world.pass(29_000);
    assert_eq!((bodies(&held), world.take(low).len()), ("a b".into(), 0));
    world.pass(1_000);
    held.extend(world.take(low));
    assert_eq!(bodies(&held), "a b c");
    world.settle(low, Action::Ack, &held);
    world.publish(Q, &plain("d"));
    assert_eq!([low, high].map(|it| bodies(&world.drain(it))), ["", "d"]);
}

#[test]
fn a_lower_priority_that_is_back_first_after_a_restart_does_not_take_over() {
    across_restarts_and_a_move(&[], |world, upheaval| {
        let [low, high] = [(2, 1), (3, 5)].map(|(at, it)| world.subscribe(at, exclusive(it, 9)));
        world.publish(Q, &plain("a"));
        assert_eq!(bodies(&world.drain(high)), "a");
        upheaval(world);
        let home = world.home_of(Q);
        world.cut(home, 3);
        world.publish(Q, &plain("b"));
        world.pass(1_500);
        world.join(home, 3);
        world.pass(10_000);
        assert_eq!([low, high].map(|it| bodies(&world.drain(it))), ["", "b"]);
    });
}
