//! How long resend records last.

use spanmq_api::internal::v1::SeriesTaken;

use super::world::*;

const Q: &str = "queue:q";
const HOUR_MS: u64 = 3_600_000;

fn far() -> World {
    World::new([Rule { home: Some(2), ..rule("queue:far") }])
}

/// A commit with no tokens is done at the home of its first destination.
fn via_outbox(body: &str) -> Vec<Message> {
    vec![message("queue:a", body), message("queue:far", body)]
}

#[test]
fn a_producer_that_is_blocked_for_three_hours_goes_on() {
    let mut world = World::new([Rule { max_bytes: Some(9), ..rule(Q) }]);
    for (first, words) in [(1, "a b c d"), (5, "e")] {
        let append = Append { floor: 1, ..append(Q, 9, first, &plain(words), world.now) };
        world.send(2, 1, Body::Append(append));
    }
    world.pass(3 * HOUR_MS);
    let consumer = world.subscribe(3, to(Q, 9));
    assert_eq!(bodies(&world.drain(consumer)), "a b c d e");
    let answers = world.answers();
    assert!(answers.iter().all(|it| it.refusal.is_none()));
    assert_eq!(answers.last().unwrap().next_sequence, 6);
}

#[test]
fn the_record_of_an_outbox_goes_once_the_outbox_is_done() {
    let mut world = far();
    for id in ["a", "b"] {
        world.commit(id, &[], &via_outbox(id)).unwrap();
        assert!(world.brokers[&2].home.has_resend_records());
        world.pass(4 * HOUR_MS);
        assert!(!world.brokers[&2].home.has_resend_records());
    }
    assert_eq!(bodies(&world.receive("queue:far", 9)), "a b");
}

#[test]
fn the_record_of_an_outbox_stays_while_the_outbox_may_resend() {
    let mut world = far();
    let messages = via_outbox("once");
    world.begin(1, Call::Commit(CommitRequest { messages, ..Default::default() }));
    for _ in 0..10 {
        world.carry(1, 1);
        world.flush(1);
        world.write(1);
        world.carry(1, 2);
    }
    // The home has stored it, and its answer is lost.
    assert!(world.brokers[&2].home.has_resend_records());
    world.cut(1, 2);
    world.pass(24 * HOUR_MS);
    world.join(1, 2);
    world.run();
    assert!(world.list("").outboxes.is_empty());
    assert_eq!(bodies(&world.receive("queue:far", 9)), "once");
}

#[test]
fn the_records_of_outboxes_leave_room_for_producers() {
    let mut world = World::new([]);
    for series in 0..1_000_000 {
        let taken = SeriesTaken { series, next_sequence: 2, lasting: true, ..Default::default() };
        world.broker(1).0.home.assume_series(taken);
    }
    assert_eq!(world.publish(Q, &plain("a"))[0].refusal, None);
}
