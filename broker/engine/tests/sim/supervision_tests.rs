//! Fails each actor, and sees the restart and the escalation.

use spanmq_engine::Actor;

use super::{plan, producer::Producer, subscriber::Subscriber, world::World};

/// A producer and a subscriber on the home, `b1`, and a subscriber on `b2`.
struct Pair {
    world: World,
    producer: Producer,
    near: Subscriber,
    far: Subscriber,
}

impl Pair {
    fn new() -> Self {
        let mut world = World::new(1, &plan(1, &[(1, 2)]));
        let producer = Producer::new(0, "topic:a", false).at(&mut world, 1);
        let [near, far] = [1, 2].map(|broker| Subscriber::live(&mut world, broker, "topic:a"));
        Self { world, producer, near, far }
    }

    fn settle(&mut self) {
        self.world.pass(500, |world| {
            self.producer.poll(world);
            self.near.poll(world);
            self.far.poll(world);
        });
    }

    fn fail(&mut self, actor: Actor, times: usize) {
        for _ in 0..times {
            self.world.engine(1).unwrap().plant_fault(actor);
            self.world.until("the fault struck", |world| {
                world.engine(1).is_none_or(|engine| !engine.has_planted_fault())
            });
        }
        self.settle();
    }

    fn restarted(&self) -> Vec<Actor> {
        self.world.restarts.iter().map(|failure| failure.actor).collect()
    }
}

#[test]
fn a_failed_actor_restarts_as_a_new_incarnation_and_only_its_own_clients_reconnect() {
    for actor in [Actor::Receiver, Actor::Sender, Actor::Ledger] {
        let mut pair = Pair::new();
        let before = pair.world.engine(1).unwrap().incarnation();
        pair.producer.publish(&mut pair.world, 1, 16);
        pair.settle();
        pair.fail(actor, 1);
        assert_eq!(pair.restarted(), [actor]);
        assert!(pair.world.engine(1).unwrap().incarnation() > before);
        assert_eq!(pair.producer.is_connected(), actor != Actor::Receiver);
        assert_eq!(pair.near.is_connected(), actor != Actor::Sender);
        assert_eq!(pair.far.gaps().len(), 1, "{actor:?}");

        pair.producer.connect(&mut pair.world, 1);
        pair.near = Subscriber::live(&mut pair.world, 1, "topic:a");
        pair.producer.publish(&mut pair.world, 2, 16);
        pair.settle();
        assert_eq!(pair.near.numbers_from(0), [2, 3]);
        assert_eq!(pair.far.numbers_from(0), [1, 2, 3]);
    }
}

#[test]
fn what_a_failed_ledger_held_is_sent_to_it_again() {
    let mut pair = Pair::new();
    pair.producer.publish(&mut pair.world, 3, 16);
    pair.fail(Actor::Ledger, 1);
    assert_eq!(pair.producer.unanswered(), 0);
    assert_eq!(pair.far.numbers_from(0), [1, 2, 3]);
}

#[test]
fn a_ledger_that_keeps_failing_takes_the_sender_and_then_the_broker_with_it() {
    let mut pair = Pair::new();
    pair.fail(Actor::Ledger, 4);
    assert_eq!(pair.restarted(), [Actor::Ledger, Actor::Ledger, Actor::Ledger, Actor::Sender]);
    assert!(!pair.near.is_connected() && pair.world.exits.is_empty());

    pair.fail(Actor::Ledger, 12);
    let exits: Vec<_> = pair.world.exits.iter().map(ToString::to_string).collect();
    assert_eq!(exits, ["the Sender failed: the Ledger failed: a planted fault"]);
}

#[test]
fn the_supervisor_gives_up_on_a_child_that_keeps_failing() {
    for actor in [Actor::Receiver, Actor::Sender] {
        let mut pair = Pair::new();
        pair.fail(actor, 4);
        assert_eq!(pair.restarted(), [actor; 3]);
        assert_eq!(pair.world.exits[0].actor, actor);
    }
}

#[test]
fn failures_far_apart_are_not_passed_up() {
    let mut pair = Pair::new();
    for _ in 0..5 {
        pair.fail(Actor::Receiver, 1);
        pair.world.pass(25_000, |_| {});
    }
    assert_eq!((pair.restarted().len(), pair.world.exits.len()), (5, 0));
}
