//! Producers: confirms, resends, limits and the outbox.

use prost::Message as _;
use spanmq_api::internal::v1::{Envelope, StoreAndForward, Withdraw};

use super::world::*;

const Q: &str = "queue:q";

fn batch(world: &World, first: u64, floor: u64, words: &str) -> Body {
    Body::Append(Append { floor, ..append(Q, 9, first, &plain(words), world.now) })
}

/// Each answer as its next number, and "retry" or the reason of a refusal.
fn told(answers: Vec<Appended>) -> String {
    let one = |it: &Appended| match &it.refusal {
        Some(refusal) => {
            format!("{} ..{}", refusal.reason, it.next_sequence)
        }
        None if it.retry => "retry".to_owned(),
        None => it.next_sequence.to_string(),
    };
    answers.iter().map(one).collect::<Vec<_>>().join(", ")
}

fn limited(when_full: WhenFull) -> World {
    World::new([Rule { max_bytes: Some(9), when_full: Some(when_full.into()), ..rule(Q) }])
}

#[test]
fn p2_nothing_is_confirmed_delivered_or_fanned_out_before_the_sync() {
    let mut world = World::new([]);
    let consumer = world.subscribe(3, to(Q, 9));
    world.frozen = true;
    let resent = batch(&world, 1, 1, "a");
    let early = [
        world.send(2, 1, resent.clone()),
        world.send(3, 1, resent),
        world.publish("topic:t", &plain("t")),
    ];
    assert!(
        early.concat().is_empty()
            && world.take(consumer).is_empty()
            && world.seen.fanned_out.is_empty()
    );

    world.write(1);
    assert_eq!(
        (bodies(&world.take(consumer)), told(world.answers())),
        ("a".into(), "2, 2, 2".into())
    );
    assert_eq!(world.seen.fanned_out, ["t"]);
}

#[test]
fn p3_resends_through_any_broker_are_stored_once_and_holes_are_refused() {
    let mut world = World::new([]);
    for (from, first, floor, words, expected) in [
        (2, 1, 1, "a b", "3"),
        (3, 2, 1, "b c", "4"),
        (2, 6, 4, "f", "OUT_OF_SEQUENCE ..7"),
        (2, 1, 1, "a b", "3"),
        (3, 4, 4, "d", "5"),
        (3, 9, 9, "i", "10"),
    ] {
        assert_eq!(told(world.send(from, 1, batch(&world, first, floor, words))), expected);
        // Records expire in uptime, so a long outage does not count.
        world.now += 10 * 3_600_000;
        world.crash(1);
    }
    assert_eq!(bodies(&world.receive(Q, 9)), "a b c d i");
    assert_eq!(world.seen.counts[&Counted::Duplicate], 3);
    world.pass(3 * 3_600_000);
    assert!(!world.brokers[&1].home.has_resend_records());
}

#[test]
fn an_idempotency_key_is_stored_once_within_its_window() {
    let mut world = World::new([]);
    let keyed = |body: &str| with(body, |it| it.idempotency_key = body[..1].into());
    assert_eq!(told(world.publish(Q, &["a1", "b1", "a2"].map(keyed))), "4");
    world.publish("queue:other", &[keyed("a1")]);
    world.crash(1);
    world.pass(599_000);
    world.publish(Q, &["a3", "c1"].map(keyed));
    world.pass(2_000);
    world.publish(Q, &[keyed("a4")]);
    assert_eq!(bodies(&world.receive(Q, 9)), "a1 b1 c1 a4");
    assert_eq!(world.depth("queue:other"), (1, 0));
}

#[test]
fn a_full_queue_holds_back_only_its_own_producers() {
    let mut world = limited(WhenFull::Block);
    assert_eq!(told(world.send(2, 1, batch(&world, 1, 1, "a b c d"))), "4");
    assert_eq!(told(world.send(3, 1, Body::Append(append(Q, 8, 1, &plain("x"), 0)))), "");
    assert_eq!(told(world.send(2, 1, batch(&world, 5, 1, "e"))), "");
    assert_eq!(told(world.publish("queue:other", &plain("o"))), "2");
    world.send(3, 1, Body::Withdraw(Withdraw { destination: Q.into(), series: 8 }));

    let consumer = world.subscribe(3, to(Q, 9));
    assert_eq!(
        (bodies(&world.drain(consumer)), told(world.answers())),
        ("a b c d e".into(), "5, 6".into())
    );
    assert_eq!(told(world.send(2, 1, batch(&world, 6, 6, "too-large"))), "DESTINATION_FULL ..7");
}

#[test]
fn what_waits_for_room_is_bounded() {
    let mut world = World::new([Rule { max_bytes: Some(2 << 20), ..rule(Q) }]);
    let large = " ".repeat(1 << 20);
    let offer =
        |series| Body::Append(append(Q, series, 1, &[(Properties::default(), large.clone())], 0));
    let answers: Vec<_> = (0..20).map(|series| told(world.send(2, 1, offer(series)))).collect();
    assert_eq!(answers, [&["2"][..], &[""; 15], &["retry"; 4]].concat());
    assert_eq!(told(world.send(2, 1, offer(0))), "2", "a resend needs no room");
}

#[test]
fn a_refusal_stands_until_the_floor_has_passed_it() {
    let mut world = limited(WhenFull::Refuse);
    assert_eq!(told(world.send(2, 1, batch(&world, 1, 1, "a b c d"))), "4, DESTINATION_FULL ..5");
    let consumer = world.subscribe(3, to(Q, 9));
    world.drain(consumer);
    assert_eq!(told(world.send(2, 1, batch(&world, 5, 1, "e"))), "DESTINATION_FULL ..6");
    assert_eq!(told(world.send(2, 1, batch(&world, 5, 5, "e"))), "DESTINATION_FULL ..6");
    assert_eq!(told(world.send(2, 1, batch(&world, 6, 6, "f"))), "7");
    assert_eq!(bodies(&world.drain(consumer)), "f");
}

#[test]
fn drop_oldest_spares_what_a_consumer_holds() {
    let mut world = limited(WhenFull::DropOldest);
    world.publish(Q, &plain("a b"));
    let held = world.receive(Q, 1);
    assert_eq!(told(world.publish(Q, &plain("c d e f"))), "7");
    assert_eq!(bodies(&world.receive(Q, 9)), "e f");
    assert_eq!(world.ack(&held), Ok(Reply::Settled));
}

#[test]
fn what_can_never_fit_is_refused_at_once_and_displaces_nothing() {
    for when_full in [WhenFull::DropOldest, WhenFull::Block, WhenFull::Refuse] {
        let mut world = limited(when_full);
        let answers = world.send(2, 1, batch(&world, 1, 1, "a b too-large c"));
        assert_eq!(told(answers), "3, DESTINATION_FULL ..5");
        assert_eq!(world.depth(Q), (2, 0));
    }
    // Nor does it wait behind a producer that is blocked.
    let mut world = limited(WhenFull::Block);
    world.publish(Q, &plain("a b c d"));
    assert_eq!(told(world.send(3, 1, batch(&world, 1, 1, "too-large"))), "DESTINATION_FULL ..2");
}

#[test]
fn a_topic_refuses_a_large_message_only_if_a_subscription_would_take_it() {
    let when_full = Some(WhenFull::DropOldest.into());
    let mut world = World::new([Rule { max_bytes: Some(9), when_full, ..rule("topic:t") }]);
    assert_eq!(told(world.publish("topic:t", &plain("too-large"))), "2");
    world.receive("topic:t d", 1);
    assert_eq!(told(world.publish("topic:t", &plain("a too-large"))), "3, DESTINATION_FULL ..4");
    assert_eq!(
        (world.depth("topic:t"), world.seen.fanned_out.join(" ")),
        ((1, 0), "too-large a".into())
    );
}

#[test]
fn a_delay_is_not_rounded_past_the_time_to_live() {
    let mut world = World::new([]);
    let consumer = world.subscribe(3, to(Q, 9));
    let ms = |ms| std::time::Duration::from_millis(ms).try_into().ok();
    world.publish(Q, &[with("brief", |it| (it.delay, it.ttl) = (ms(1_001), ms(1_009)))]);
    world.pass(2_000);
    assert_eq!(bodies(&world.take(consumer)), "brief");
}

#[test]
fn a_paused_fan_out_holds_back_the_confirms_of_its_topic() {
    let mut world = World::new([]);
    world.seen.fan_out_paused = true;
    assert!(
        [world.publish("topic:t", &plain("a")), world.publish("topic:t", &plain("b"))]
            .concat()
            .is_empty()
    );
    assert_eq!(told(world.publish(Q, &plain("q"))), "2");
    world.seen.fan_out_paused = false;
    world.pass(20);
    assert_eq!(
        (world.seen.fanned_out.join(" "), told(world.answers())),
        ("a b".into(), "2, 3".into())
    );
}

#[test]
fn store_and_forward_confirms_while_the_home_is_out_of_reach() {
    let mut world = World::new([]);
    assert_eq!(told(world.send(2, 2, batch(&world, 1, 1, "a"))), "retry", "it is not the home");
    world.plan.brokers[1].store_and_forward = Some(StoreAndForward { max_bytes: Some(9) });
    world.replan();
    world.cut(1, 2);
    assert_eq!(told(world.send(2, 2, batch(&world, 1, 1, "a b c d"))), "4");
    assert_eq!(world.list("").outboxes[0].depth, 3);

    // The home stores them, and its answer is lost.
    world.join(1, 2);
    world.flush(2);
    while world.carry(2, 1) || world.write(1) {}
    world.crash(2);
    world.run();
    assert_eq!(told(world.send(2, 2, batch(&world, 4, 4, "d"))), "5");
    let got = world.receive(Q, 9);
    assert_eq!((bodies(&got), got[3].id.as_str()), ("a b c d".into(), "0000000000000009-4"));
    assert!(world.list("").outboxes.is_empty());

    // The messages of an emptied store are not taken for old ones.
    world.start(2, FakeDisk::new(1 << 20));
    world.send(2, 2, batch(&world, 5, 5, "e"));
    assert_eq!(bodies(&world.receive(Q, 9)), "e");
}

#[test]
fn mangled_envelopes_cause_no_panic_and_leave_a_log_that_replays() {
    let mut world = World::new([Rule { max_deliveries: Some(1), ..rule(Q) }]);
    let options = with("o", |it| (it.key, it.ttl, it.delay) = ("k".into(), seconds(9), seconds(1)));
    world.publish(Q, &plain(&numbers(0..50)));
    let got = world.receive(Q, 9);
    let stream = world
        .open(3, Subscribe { held: ranges(&got[..3]), selector: "n IS NULL".into(), ..to(Q, 0) });
    world.pull(stream, 3, true);
    world.begin(3, Call::Nack(NackRequest { tokens: tokens(&got[3..6]), ..Default::default() }));
    world.begin(
        3,
        Call::Commit(CommitRequest {
            id: "t".into(),
            tokens: tokens(&got[6..]),
            messages: vec![message(Q, "m")],
            ..Default::default()
        }),
    );
    world.begin(
        3,
        Call::BrowseQueue(BrowseQueueRequest {
            destination: Q.into(),
            cursor: 3,
            ..Default::default()
        }),
    );
    let mut samples = Vec::from(world.seen.channels[&(3, 1)].clone());
    samples.push(Body::Append(append(Q, 5, 1, &[options, numbered(1)], world.now)));

    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..5_000 {
        let mut bytes =
            Envelope { body: random.choice(&samples).cloned(), epoch: 0 }.encode_to_vec();
        for _ in 0..random.u8(1..3) {
            let at = random.usize(..bytes.len());
            bytes[at] = [0, 1, 0x7f, random.u8(..)][random.usize(..4)];
        }
        if let Ok(Envelope { body: Some(body), .. }) = Envelope::decode(&bytes[..]) {
            world.send(3, 1, body);
            world.pass(random.u64(..50));
        }
    }
    for (first, floor) in [(u64::MAX, 0), (u64::MAX - 1, u64::MAX), (0, 0)] {
        world.send(2, 1, batch(&world, first, floor, "x"));
    }
    world.crash(1);
    assert_eq!(told(world.publish("queue:after", &plain("a"))), "2");
}
