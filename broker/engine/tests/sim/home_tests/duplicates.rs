//! What a home says of duplicates and of repeated commits, and for how long it can say it.

use spanmq_api::internal::v1::{ToHome, record::Change, to_home::Request, to_relay::Answer};
use spanmq_home::testing::remembered;
use xxhash_rust::xxh3::xxh3_128;

use super::world::*;

const Q: &str = "queue:q";

/// Its idempotency key is the first letter of its body.
fn keyed(body: &str) -> Sent {
    with(body, |it| it.idempotency_key = body[..1].into())
}

fn output(destination: &str, body: &str) -> Message {
    Message { options: keyed(body).0.options, ..message(destination, body) }
}

/// The numbers that the answer calls duplicates, and from where it lists them.
fn send(world: &mut World, first: u64, known_below: u64, words: &str) -> (Vec<u64>, u64) {
    let messages: Vec<_> = words.split(' ').map(keyed).collect();
    let append = Append { known_below, ..append(Q, 9, first, &messages, world.now) };
    let answer = world.send(3, world.home_of(Q), Body::Append(append)).pop().unwrap();
    assert_eq!(answer.next_sequence, first + messages.len() as u64);
    let numbers = answer.duplicates.iter().flat_map(|it| it.start..it.start + it.count);
    (numbers.collect(), answer.duplicates_from)
}

fn commit(world: &mut World, id: &str, messages: &[Message]) -> Result<Vec<bool>, Reason> {
    let Reply::Committed(response) = world.commit(id, &[], messages)? else { panic!() };
    Ok(response.duplicates)
}

/// What a home's memory must outlast.
const UPHEAVALS: [fn(&mut World); 4] = [
    |_| {},
    |world| world.crash(1),
    |world| {
        world.broker(1).0.home.checkpoint();
        world.run();
        world.crash(1);
    },
    |world| world.move_all_to(2),
];

#[test]
fn a_resend_gets_its_first_answer_until_its_producer_is_known_to_have_that() {
    let mut world = World::new([]);
    for upheaval in UPHEAVALS {
        upheaval(&mut world);
        assert_eq!(send(&mut world, 1, 1, "a a b"), (vec![2], 0));
        assert_eq!(send(&mut world, 4, 1, "b a c"), (vec![4, 5], 4));
        assert_eq!(send(&mut world, 2, 1, "a b b"), (vec![2, 4], 0));
    }
    // The key is free again, and the message that found it taken is still not stored.
    world.pass(700_000);
    assert_eq!(send(&mut world, 5, 1, "a c a"), (vec![5], 5));
    assert_eq!(send(&mut world, 8, 8, "d"), (vec![], 0));
    assert_eq!(bodies(&world.receive(Q, 9)), "a b c a d");
}

#[test]
fn a_commit_id_stands_for_one_request_and_its_outcome() {
    let mut world = World::new([]);
    let bodies = ["a", "b", "c", "d", "e", "f", "g", "h", "a", "i"];
    let mut messages = bodies.map(|body| output(Q, body)).to_vec();
    messages.insert(1, output("queue:another", "a"));
    let expected: Vec<_> = (0..messages.len()).map(|index| index == 9).collect();
    for upheaval in UPHEAVALS {
        upheaval(&mut world);
        world.pass(1_000);
        assert_eq!(commit(&mut world, "mixed", &messages), Ok(expected.clone()));
        assert_eq!(commit(&mut world, "plain", &[message(Q, "p")]), Ok(vec![false]));
        for id in ["mixed", "plain"] {
            assert_eq!(commit(&mut world, id, &[message(Q, "other")]), Err(Reason::CommitConflict));
        }
    }
    assert_eq!(world.depth(Q), (10, 0));
}

#[test]
fn a_commit_that_was_stored_with_no_digest_is_taken_for_the_same() {
    let mut world = World::new([]);
    let stored = remembered([xxh3_128(b"old")], 60_000);
    world.broker(1).0.home.log_change(Change::Commits(stored));
    assert_eq!(commit(&mut world, "old", &[message(Q, "m")]), Ok(vec![false]));
    assert_eq!(world.depth(Q), (0, 0));
}

#[test]
fn a_relay_that_does_not_ask_for_duplicates_gets_the_answer_that_it_knows() {
    let mut world = World::new([]);
    let messages = vec![output(Q, "a"), output(Q, "a")];
    world.begin(3, Call::Commit(CommitRequest { messages, ..Default::default() }));
    let sent = world.seen.channels.get_mut(&(3, 1)).unwrap().back_mut().unwrap();
    let Body::ToHome(ToHome { request: Some(Request::Transaction(it)), .. }) = sent else {
        panic!()
    };
    it.wants_duplicates = false;
    while world.carry(3, 1) || world.write(1) {}
    world.flush(1);
    let is_done =
        |it: &Body| matches!(it, Body::ToRelay(it) if matches!(it.answer, Some(Answer::Done(_))));
    assert!(world.seen.channels[&(1, 3)].iter().any(is_done));
}

#[test]
fn a_duplicate_needs_no_room() {
    let mut world = World::new([Rule { max_bytes: Some(9), ..rule(Q) }]);
    assert_eq!(commit(&mut world, "", &[output(Q, "a")]), Ok(vec![false]));
    assert_eq!(commit(&mut world, "", &[output(Q, "a, and too large")]), Ok(vec![true]));
    assert_eq!(commit(&mut world, "", &[output(Q, "b")]), Err(Reason::DestinationFull));
}

#[test]
fn a_key_that_an_outbox_has_taken_is_still_new_to_the_home_that_learns_of_it() {
    let mut world = World::new([Rule { home: Some(3), ..rule("queue:far") }]);
    let via_outbox = |body| [output("queue:a", body), output("queue:far", body)];
    world.cut(1, 3);
    let id = world.begin(
        1,
        Call::Commit(CommitRequest { messages: via_outbox("k1").into(), ..Default::default() }),
    );
    world.run();
    assert!(world.seen.replies[&id].is_ok());
    // Broker 3 is given all that broker 1 remembers, while the message is still in the outbox.
    for keys in world.brokers[&1].home.idempotency_keys() {
        world.broker(3).0.home.log_change(Change::IdempotencyKeys(keys));
    }
    world.join(1, 3);
    assert_eq!(commit(&mut world, "", &via_outbox("k2")), Ok(vec![true, true]));
    assert_eq!(bodies(&world.receive("queue:far", 9)), "k1");
}
