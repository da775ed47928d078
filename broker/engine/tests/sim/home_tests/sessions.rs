//! Sessions, wills, keepers and the values that messages ask for, whatever happens to their home.

use bytes::Bytes;
use spanmq_api::internal::v1::HomeRule;

use super::{backup, world::*};

const CLAIM: &str = "queue:/claim.c";
const WILLS: &str = "topic:wills watcher";
const KEPT: &str = "topic:t.* kept";
const HOUR_MS: u64 = 3_600_000;

/// Its will is its number.
fn connect(world: &mut World, broker: u32, connection: u64, will_delay_ms: u64) -> (u64, Session) {
    let will = Some(message("topic:wills", &connection.to_string()).into());
    let terms = Some(SessionTerms { expiry_ms: HOUR_MS, will, will_delay_ms });
    let session = Some(OpenSession { connection, terms, ..OpenSession::default() }.into());
    let stream = world.subscribe(broker, Subscribe { session, ..to(CLAIM, 0) });
    (stream, *world.stream(stream).notices.remove(0).subscribed.unwrap().session.unwrap())
}

fn store(world: &mut World, stream: u64, key: u64, value: &'static str) {
    let change = SessionChange { entries: [(key, value.into())].into(), terms: None };
    let settle = Some(Settle { id: 1, session: Some(change.into()), ..Settle::default() });
    world.request(stream, ConsumeRequest { settle, ..Default::default() });
    world.run();
}

fn keep(world: &mut World, broker: u32, id: u64, generation: u64, keep_ms: u64) -> u64 {
    let keeper = Some(Keeper { id, generation, keep_ms });
    world.subscribe(broker, Subscribe { keeper, ..to(KEPT, 9) })
}

fn end_of(world: &mut World, stream: u64) -> Option<Reason> {
    Some(world.stream(stream).end.clone()?.unwrap_err().reason())
}

#[test]
fn a_session_is_its_latest_connections_and_ends_after_its_expiry() {
    across_restarts_and_a_move(&[], |world, upheaval| {
        let wills = world.subscribe(3, to(WILLS, 9));
        let (first, _) = connect(world, 2, 1, 10_000);
        [(1, "a"), (2, "b"), (1, "")].into_iter().for_each(|(at, it)| store(world, first, at, it));
        upheaval(world);
        world.pass(60_000);
        let (second, session) = connect(world, 3, 2, 10_000);
        assert_eq!(session, Session { id: 1, generation: 2, entries: [(2, "b".into())].into() });
        assert_eq!(end_of(world, first), Some(Reason::Superseded));
        world.quit(second);
        world.pass(9_000);
        assert_eq!(bodies(&world.drain(wills)), "");
        world.crash(world.home_of(CLAIM));
        world.pass(5_000);
        assert_eq!(bodies(&world.drain(wills)), "2");
        world.pass(HOUR_MS - 15_000);
        assert_eq!(world.list(CLAIM).queues.len(), 1);
        world.pass(2_000);
        assert!(world.list(CLAIM).queues.is_empty());
    });
}

#[test]
fn a_connection_that_was_cut_off_leaves_its_will_and_takes_the_session_from_no_later_one() {
    let mut world = World::new([]);
    world.pass(60_000);
    let (wills, (first, _)) = (world.subscribe(3, to(WILLS, 9)), connect(&mut world, 2, 1, 0));
    for (away_ms, expected) in [(4_000, ""), (6_000, "1")] {
        world.cut(1, 2);
        world.pass(away_ms);
        world.join(1, 2);
        assert_eq!(
            (bodies(&world.drain(wills)), end_of(&mut world, first)),
            (expected.into(), None)
        );
    }
    world.cut(1, 2);
    let (second, _) = connect(&mut world, 3, 2, 0);
    store(&mut world, first, 1, "late");
    world.join(1, 2);
    assert_eq!(bodies(&world.drain(wills)), "1");
    assert_eq!([first, second].map(|it| end_of(&mut world, it)), [Some(Reason::Superseded), None]);
    assert!(connect(&mut world, 3, 3, 0).1.entries.is_empty());
}

#[test]
fn a_connection_with_no_expiry_ends_if_its_subscriptions_may_have_gone() {
    let mut world = World::new([]);
    let session = Some(OpenSession { connection: 1, ..OpenSession::default() }.into());
    let stream = world.subscribe(2, Subscribe { session, ..to(CLAIM, 0) });
    for (away_ms, end) in [(50_000, None), (60_000, Some(Reason::NotFound))] {
        world.cut(1, 2);
        world.pass(away_ms);
        world.join(1, 2);
        world.run();
        assert_eq!(end_of(&mut world, stream), end);
    }
}

#[test]
fn a_subscription_goes_with_its_last_keeper_in_every_part() {
    across_restarts_and_a_move(&[rule("topic:t.b")], |world, upheaval| {
        let streams = [(1, 0), (2, HOUR_MS)].map(|(id, keep_ms)| keep(world, 3, id, 1, keep_ms));
        streams.into_iter().for_each(|stream| world.vanish(stream));
        upheaval(world);
        let rule = HomeRule { pattern: "topic:t.b".into(), home: 3, homes: Vec::new() };
        world.begin_move(|homes| homes.rules.push(rule));
        world.finish_move();
        world.pass(HOUR_MS);
        assert_eq!(world.list("topic:>").queues.len(), 2);
        world.pass(200_000);
        assert_eq!(world.list("topic:>").queues.len(), 0);
    });
}

#[test]
fn a_keepers_later_generation_gets_what_the_earlier_held() {
    let mut world = World::new([]);
    let (old, other) = (keep(&mut world, 2, 1, 1, HOUR_MS), keep(&mut world, 2, 2, 1, 0));
    world.quit(other);
    world.publish("topic:t.a", &plain("a"));
    let (new, late) = (keep(&mut world, 3, 1, 2, 0), keep(&mut world, 2, 1, 1, HOUR_MS));
    assert_eq!(bodies(&world.take(new)), "a");
    assert_eq!([old, late].map(|it| end_of(&mut world, it)), [Some(Reason::Superseded); 2]);
    world.quit(new);
    assert!(world.list("").queues.is_empty());
}

#[test]
fn a_keepers_later_generation_keeps_its_order_across_a_move() {
    let mut world = World::new([]);
    let old = keep(&mut world, 3, 1, 1, HOUR_MS);
    world.publish("topic:t.a", &plain("a"));
    assert_eq!(bodies(&world.take(old)), "a");
    world.vanish(old);
    world.move_all_to(2);
    world.publish("topic:t.a", &plain("b"));
    let new = keep(&mut world, 1, 1, 2, HOUR_MS);
    assert_eq!(bodies(&world.take(new)), "a b");
}

fn retain(world: &mut World, topic: &str, body: &str) {
    world.publish(topic, &[with(body, |it| it.retain = true), with("plain", |_| {})]);
}

fn last_values(world: &mut World) -> u64 {
    world.list("").retained.iter().map(|it| it.last_values).sum()
}

#[test]
fn a_value_that_a_message_has_asked_for_stays_until_it_is_cleared() {
    across_restarts_and_a_move(&[], |world, upheaval| {
        ["topic:a", "topic:b", "topic:c"].into_iter().for_each(|topic| retain(world, topic, "1"));
        world.publish("topic:d", &plain("1"));
        world.pass(HOUR_MS);
        upheaval(world);
        [("topic:a", "2"), ("topic:b", "")].into_iter().for_each(|(to, it)| retain(world, to, it));
        world.pass(HOUR_MS);
        assert_eq!(last_values(world), 2);
    });
}

#[test]
fn a_backup_has_sessions_keepers_and_values_and_no_wills() {
    let mut world = World::new([]);
    let (stream, _) = connect(&mut world, 2, 1, 0);
    store(&mut world, stream, 1, "a");
    keep(&mut world, 2, 1, 1, HOUR_MS);
    world.receive(WILLS, 1);
    retain(&mut world, "topic:a", "1");
    let parts = backup::read(&mut world, "b1", false, Bytes::new()).parts;

    let mut world = World::new([]);
    parts.iter().for_each(|part| _ = backup::restore(&mut world, "r", part).unwrap());
    world.pass(60_000);
    let (_, session) = connect(&mut world, 2, 2, 0);
    assert_eq!((session.id, session.entries.len(), last_values(&mut world)), (1, 1, 1));
    world.pass(2 * HOUR_MS);
    assert_eq!((world.list("topic:t.*").queues.len(), world.depth("topic:wills")), (0, (0, 0)));
}
