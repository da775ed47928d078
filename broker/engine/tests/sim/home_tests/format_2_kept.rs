//! More stored samples of log format 2: what a home keeps beside messages. Each kind is there
//! once in a checkpoint and once in the records after that.
//!
//! Every later release must pass these tests. Never change a sample; add one for a new format.

use spanmq_api::internal::v1::{Retain, SetPaused};

use super::{
    format_2::{PARTS, load, save},
    two_phase::{leave_in_doubt, received},
    world::*,
};

const HOUR_MS: u64 = 3_600_000;

fn rules() -> [Rule; 2] {
    let retain = Some(Retain { max_age_ms: Some(HOUR_MS), max_bytes: None });
    [
        Rule { retain, ..rule("topic:events.>") },
        Rule { keep_last: Some(true), ..rule("topic:prices.>") },
    ]
}

fn connect(world: &mut World, part: &str, connection: u64) -> (u64, Session) {
    let terms = Some(SessionTerms { expiry_ms: HOUR_MS, ..SessionTerms::default() });
    let session = Some(OpenSession { connection, terms, ..OpenSession::default() }.into());
    let stream =
        world.subscribe(3, Subscribe { session, ..to(&format!("queue:/claim.{part}"), 0) });
    (stream, *world.stream(stream).notices.remove(0).subscribed.unwrap().session.unwrap())
}

/// Makes a durable subscription, and winds it back.
fn rewind(world: &mut World, topic: &str, durable: &str, point: start::Point) -> u64 {
    let stream = world.subscribe(3, to(&format!("{topic} {durable}"), 9));
    let (destination, durable, start) = (topic.into(), durable.into(), Some(point.into()));
    let request = RewindSubscriptionRequest { destination, durable, start };
    world.call(Call::RewindSubscription(request)).unwrap();
    stream
}

fn write_session_keeper_and_pause(world: &mut World, part: &str) {
    let (stream, _) = connect(world, part, 1);
    let change = SessionChange { entries: [(7, "entry".into())].into(), terms: None };
    let settle = Some(Settle { id: 1, session: Some(change.into()), ..Settle::default() });
    world.request(stream, ConsumeRequest { settle, ..Default::default() });
    world.run();
    world.quit(stream);

    let keeper = Some(Keeper { id: 1, generation: 1, keep_ms: HOUR_MS });
    let kept = world.subscribe(3, Subscribe { keeper, ..to(&format!("topic:kept.{part} d"), 9) });
    world.quit(kept);

    let destination = format!("queue:paused.{part}");
    world.publish(&destination, &plain("a"));
    let pause = SetPaused { destination, is_paused: true, ..SetPaused::default() };
    world.call(Call::SetPaused(pause)).unwrap();
}

fn write_retained(world: &mut World, part: &str) {
    let events = format!("topic:events.{part}");
    world.publish(&events, &plain("a b c"));
    let rewound = rewind(world, &events, "d", start::Point::Beginning(true));
    world.quit(rewound);

    world.publish(&format!("topic:prices.{part}"), &plain("old new"));
    for (topic, body) in [("stays", "value"), ("cleared", "gone"), ("cleared", "")] {
        world.publish(&format!("topic:asked.{part}.{topic}"), &[with(body, |it| it.retain = true)]);
    }
}

fn sample() -> World {
    let disk = load("format-2-kept", 1 << 20, |folder| {
        let mut world = World::with_disks(rules(), 1 << 20);
        for part in PARTS {
            write_session_keeper_and_pause(&mut world, part);
            write_retained(&mut world, part);
            if part == PARTS[0] {
                // Long enough for the older price to be let go.
                world.pass(120_000);
            }
            let holder =
                Subscribe { consumer_id: part.into(), ..to(&format!("queue:roster.{part}"), 1) };
            world.subscribe(3, holder);
            world.publish(&format!("queue:roster.{part}"), &plain("held free"));
            if part == PARTS[0] {
                world.broker(1).0.home.checkpoint();
                world.run();
            }
        }
        save(&world, 1, folder);
    });
    let mut world = World::new(rules());
    world.now += 120_000;
    world.start(1, disk);
    world
}

#[test]
fn its_sessions_keepers_and_pauses_hold() {
    let mut world = sample();
    for part in PARTS {
        let entries = [(7, "entry".into())].into();
        assert_eq!(connect(&mut world, part, 2).1, Session { id: 1, generation: 2, entries });
    }
    let paused = world.list("queue:paused.>").queues;
    assert_eq!(Vec::from_iter(paused.iter().map(|it| (it.paused, it.depth))), [(true, 1); 2]);
    world.pass(HOUR_MS / 2);
    assert_eq!(world.list("topic:kept.>").queues.len(), 2);
    world.pass(HOUR_MS);
    assert_eq!(world.list("topic:kept.>").queues.len(), 0);
}

#[test]
fn its_retained_messages_and_values_are_read() {
    let mut world = sample();
    for part in PARTS {
        let events = rewind(
            &mut world,
            &format!("topic:events.{part}"),
            "new",
            start::Point::Beginning(true),
        );
        let prices =
            rewind(&mut world, &format!("topic:prices.{part}"), "new", start::Point::Last(true));
        assert_eq!([events, prices].map(|it| bodies(&world.take(it))), ["a b c", "new"]);
        let rewound = world.subscribe(3, to(&format!("topic:events.{part} d"), 9));
        assert_eq!(bodies(&world.take(rewound)), "a b c");
    }
    // Of each part: its events, its prices, and the value that was not cleared.
    assert_eq!(world.list("").retained.iter().map(|it| it.last_values).sum::<u64>(), 6);
}

#[test]
fn its_rosters_end_the_grace() {
    let mut world = sample();
    for part in PARTS {
        let queue = to(&format!("queue:roster.{part}"), 9);
        let other = world.subscribe(3, queue.clone());
        assert_eq!(bodies(&world.take(other)), "");
        world.subscribe(
            3,
            Subscribe { consumer_id: part.into(), generation: 2, prefetch: Some(0), ..queue },
        );
        assert_eq!(bodies(&world.take(other)), "held free");
    }
}

#[test]
fn a_commit_in_doubt_is_carried_out() {
    for part in PARTS {
        let (mut written, got) = received();
        leave_in_doubt(&mut written, &got[..2], true);
        if part == PARTS[0] {
            [1, 2].into_iter().for_each(|id| written.broker(id).0.home.checkpoint());
            written.run();
        }
        let mut world = World::new(written.plan.rules.clone());
        for id in [1, 2] {
            let name = format!("format-2-doubt/{part}/b{id}");
            world.start(id, load(&name, 64 << 20, |folder| save(&written, id, folder)));
            assert!(world.brokers[&id].home.has_open_commits());
        }
        world.pass(10_000);
        assert_eq!(["queue:two", "queue:out"].map(|it| world.depth(it)), [(0, 0), (1, 0)]);
        assert!(!world.brokers.values().any(|it| it.home.has_open_commits()));
    }
}
