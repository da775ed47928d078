//! Changes to the counts of partitions, step by step.

use serde_json::json;
use spanmq_api::internal::{
    Homes,
    v1::{Holdings, HomeMap, Recount},
};

use super::{
    PARTITIONS_HELD,
    moves_tests::{World, network},
};
use crate::manifest::Network;

fn counted(count: u32) -> Network {
    let rule = json!({"match": "queue:p.>", "partitions": count, "homes": ["a", "b"]});
    network("a-b b-c", json!({"defaultHome": "a", "destinations": [rule]}))
}

impl World {
    fn counts(&self) -> [u32; 2] {
        let homes = Homes::new(Some(&HomeMap::of(&self.plan)));
        ["queue:p.x", "queue:p.y"].map(|name| homes.counts.of(&name.parse().unwrap()))
    }

    /// Reports for a broker that has done its part of the move, and has these queues occupied.
    fn holds(&mut self, broker: &str, occupied: &[&str]) {
        let change = self.plan.moving.as_ref();
        let sealed = change.map_or(0, |it| it.generation);
        let occupied = occupied.iter().map(|name| name.to_string()).collect();
        let recount = Some(Recount { occupied, has_more: false, sealed });
        let rest = change.map(|_| self.caught_up()).unwrap_or_default();
        self.report(broker, Holdings { recount, finished: self.plan.homes_generation, ..rest });
    }

    fn rounds(&mut self, count: usize, occupied_at_b: &[&str]) {
        for _ in 0..count {
            self.holds("b", occupied_at_b);
            self.holds("a", &[]);
            self.holds("c", &[]);
        }
    }
}

#[test]
fn an_occupied_queue_keeps_its_count_with_a_reason_and_holds_up_no_other() {
    let mut world = World::running(counted(2));
    assert_eq!((world.counts(), world.plan.format), ([2, 2], 3));
    world.edit(counted(4));
    assert_eq!(world.counts(), [2, 2]);
    world.rounds(4, &["queue:p.x"]);
    assert_eq!((world.counts(), &world.plan.moving), ([2, 4], &None));
    let pending = world.pending.clone().unwrap();
    assert!(
        pending.reason == PARTITIONS_HELD
            && pending.message.starts_with("queue:p.x keeps its count"),
        "{pending:?}"
    );
    assert!(super::recount::is_awaited(&world.plan, "queue:p.*"));

    world.rounds(4, &[]);
    assert_eq!((world.counts(), &world.pending), ([4, 4], &None));
    let homes = Homes::new(Some(&HomeMap::of(&world.plan)));
    assert_eq!(homes.former_counts(&"queue:p.x".parse().unwrap()), [1, 2].into());
}

#[test]
fn the_first_few_queues_that_keep_their_counts_are_named() {
    let names = ["a", "b", "c", "d", "e", "f"].map(|it| format!("queue:p.{it}"));
    for (count, others) in [
        (2, "paused, and so does queue:p.b: let"),
        (4, "paused, and so do queue:p.b, queue:p.c and queue:p.d: let"),
        (6, "paused, and so do queue:p.b, queue:p.c, queue:p.d and 2 more: let"),
    ] {
        let mut world = World::running(counted(2));
        world.edit(counted(4));
        world.rounds(4, &Vec::from_iter(names[..count].iter().map(String::as_str)));
        let message = world.pending.unwrap().message;
        assert!(message.starts_with("queue:p.a keeps") && message.contains(others), "{message}");
    }
}

#[test]
fn a_seal_is_called_off_when_a_message_has_slipped_in_or_a_home_dies() {
    for dies in [false, true] {
        let mut world = World::running(counted(2));
        world.edit(counted(1));
        world.rounds(1, &[]);
        assert!(world.plan.moving.is_some());
        world.holds("a", &[]);
        assert_eq!(world.counts(), [2, 2], "b has not sealed");
        if dies {
            world.kill("b");
            world.step();
        } else {
            world.holds("b", &["queue:p.x"]);
        }
        assert_eq!((world.counts(), &world.plan.moving), ([2, 2], &None));
    }
}

#[test]
fn partitions_wait_for_a_broker_of_the_last_release_and_leave_it_a_plan_that_it_reads() {
    let mut world = World::running(network("a-b b-c", json!({"defaultHome": "a"})));
    let rule = json!({"match": "queue:p.>", "partitions": 4});
    world.edit(network("a-b b-c", json!({"defaultHome": "a", "destinations": [rule]})));
    for _ in 0..3 {
        world.holds("a", &[]);
        world.holds("b", &[]);
        world.report("c", Holdings::default());
    }
    assert_eq!((world.counts(), world.plan.format), ([1, 1], 1));
    assert_eq!(
        world.pending.as_ref().unwrap().message,
        "partitions wait until broker c has been upgraded"
    );
    world.rounds(3, &[]);
    assert_eq!((world.counts(), world.plan.format), ([4, 4], 3));
}
