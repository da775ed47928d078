//! A producer that a full queue holds back for longer than anything is resent.

use spanmq_api::internal::v1::{Plan, Rule};
use spanmq_engine::Actor;

use super::{plan, producer::Producer, world::World};

fn pass_minutes(world: &mut World, producer: &mut Producer, minutes: u64) {
    for _ in 0..minutes {
        world.now += 60_000;
        world.pass(100, |world| _ = producer.poll(world));
    }
}

/// It has more than its home takes at once, and more than fits in the home's line of waiting ones.
#[test]
fn a_blocked_producer_is_refused_nothing_however_long_it_waits() {
    for (crowd, restarts) in [(0, false), (0, true), (9, false)] {
        let rule = Rule { pattern: "queue:q".into(), max_bytes: Some(50_000), ..Rule::default() };
        let mut world = World::new(1, &Plan { rules: vec![rule], ..plan(1, &[]) });
        let mut begin = |id| {
            let mut producer = Producer::new(id, "queue:q", false).at(&mut world, 1);
            producer.publish(&mut world, 80, 16_000);
            world.pass(100, |_| {});
            producer
        };
        let _ahead: Vec<_> = (0..crowd).map(&mut begin).collect();
        let mut producer = begin(crowd);
        pass_minutes(&mut world, &mut producer, 150);
        if restarts {
            world.engine(1).unwrap().plant_fault(Actor::Ledger);
        }
        pass_minutes(&mut world, &mut producer, 30);
        assert!(producer.unanswered() > 70);

        world.give_plan(1, &plan(2, &[]));
        world.until("all was confirmed", |world| producer.poll(world));
    }
}
