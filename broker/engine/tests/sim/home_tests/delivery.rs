//! Consumers: shares, pulls, tokens, reconnects and commits.

use super::world::*;

const Q: &str = "queue:q";

fn named(prefetch: u32, generation: u64, held: &[Got]) -> Subscribe {
    Subscribe { consumer_id: "c".into(), generation, held: ranges(held), ..to(Q, prefetch) }
}

fn marks(got: &[Got]) -> Vec<(bool, u32)> {
    got.iter().map(|got| (got.redelivered, got.count)).collect()
}

#[test]
fn a_waiting_pull_outlives_five_thousand_others_and_a_crash() {
    for others_close in [true, false] {
        let mut world = World::new([]);
        let blocking = world.subscribe(2, to(Q, 0));
        world.pull(blocking, 1, false);
        let timed = |seconds_left| {
            let destination = "queue:timed".into();
            Call::Receive(ReceiveRequest {
                destination,
                wait: seconds(seconds_left),
                ..Default::default()
            })
        };
        let (short, long) = (world.begin(2, timed(5)), world.begin(2, timed(50)));
        for round in 0..100 {
            let name = format!("queue:other.{round}");
            world.publish(&name, &plain(&numbers(0..50)));
            let others = [(); 50].map(|()| world.open(2, to(&name, 0)));
            others.iter().for_each(|other| world.pull(*other, 1, false));
            world.run();
            for other in others {
                let tokens = tokens(&world.stream(other).got);
                assert_eq!(tokens.len(), 1);
                world.begin(
                    2,
                    Call::Commit(CommitRequest {
                        id: other.to_string(),
                        tokens,
                        messages: vec![],
                        ..Default::default()
                    }),
                );
                if others_close {
                    world.request(
                        other,
                        ConsumeRequest { quit: Some(Quit::default()), ..Default::default() },
                    );
                }
            }
        }
        world.run();
        assert_eq!(world.seen.replies.values().filter(|reply| reply.is_ok()).count(), 5000);
        world.crash(1);
        world.pass(4_999);
        assert!(!world.seen.replies.contains_key(&short));
        world.pass(1);
        assert_eq!(world.seen.replies[&short], Ok(Reply::Received(Vec::new())));

        world.publish(Q, &plain("a b"));
        world.publish("queue:timed", &plain("t"));
        assert_eq!(bodies(&world.take(blocking)), "a");
        assert!(matches!(&world.seen.replies[&long], Ok(Reply::Received(it)) if it.len() == 1));
        let others = world.list("queue:other.*").queues;
        assert_eq!(others.iter().map(|it| it.depth + it.inflight).sum::<u64>(), 0);
        assert_eq!(
            others.iter().map(|it| it.consumers).sum::<u64>(),
            if others_close { 0 } else { 5000 }
        );
    }
}

#[test]
fn shares_are_for_each_consumer_and_not_each_broker() {
    for batch in [1, 2, 5, 30] {
        let mut world = World::new([]);
        let consumers = [2, 3, 3].map(|broker| world.subscribe(broker, to(Q, 32)));
        for _ in 0..30 / batch {
            world.publish(Q, &plain(&numbers(0..batch)));
        }
        assert_eq!(consumers.map(|it| world.take(it).len()), [10; 3], "batches of {batch}");
    }
}

#[test]
fn a_consumer_that_comes_back_elsewhere_gets_the_rest() {
    for (name, destination) in [(Q, Q), ("topic:t.> audit", "topic:t.x")] {
        let mut world = World::new([]);
        let first = world.subscribe(2, to(name, 60));
        world.publish(destination, &plain(&numbers(0..100)));
        let got = world.take(first);
        world.settle(first, Action::Ack, &got[..50]);
        world.quit(first);
        let second = world.subscribe(3, to(name, 7));
        assert_eq!(bodies(&world.drain(second)), numbers(50..100));
        assert_eq!(world.depth(""), (0, 0));
        let counts = &world.seen.counts;
        assert_eq!((counts[&Counted::Stored], counts[&Counted::Acknowledged]), (100, 100));
        assert_eq!(counts[&Counted::Dispatched], 100 + counts[&Counted::Returned]);
    }
}

#[test]
fn a_clean_close_costs_no_delivery() {
    let mut world = World::new([Rule { max_deliveries: Some(2), ..rule(Q) }]);
    world.publish(Q, &plain(&numbers(0..100)));
    for round in 0..11 {
        let consumer = world.subscribe(2, to(Q, 100));
        assert_eq!(marks(&world.take(consumer)), [(round > 0, 1); 100]);
        world.quit(consumer);
    }
    assert_eq!((world.depth(Q), world.depth("queue:dlq.>")), ((100, 0), (0, 0)));
}

#[test]
fn a_commit_whose_answer_is_lost_happens_once() {
    for crash in [false, true] {
        let mut world = World::new([Rule { home: Some(2), ..rule("queue:far") }]);
        world.publish(Q, &plain("a"));
        let got = world.receive(Q, 1);
        let messages = [message("queue:near", "n"), message("queue:far", "f")];
        let request = CommitRequest {
            id: "t".into(),
            tokens: tokens(&got),
            messages: messages.to_vec(),
            ..Default::default()
        };
        let call = world.begin(3, Call::Commit(request));
        while world.carry(3, 1) || world.write(1) {}
        world.cut(1, 3);
        if crash {
            world.crash(1)
        } else {
            world.join(1, 3)
        }
        world.pass(3_000);

        let first = world.seen.replies[&call].clone().unwrap();
        assert_eq!(world.commit("t", &got, &messages), Ok(first.clone()));
        let stored = [world.receive("queue:near", 9), world.receive("queue:far", 9)].concat();
        assert_eq!(
            first,
            Reply::Committed(CommitResponse {
                duplicates: vec![false; stored.len()],
                ids: stored.into_iter().map(|it| it.id).collect()
            })
        );
        assert_eq!(world.depth(Q), (0, 0));
    }
}

#[test]
fn a_commit_that_fails_does_nothing_and_fails_the_same_way_again() {
    let limited = Rule { max_bytes: Some(6), ..rule(Q) };
    let mut world = World::new([limited]);
    world.publish(Q, &plain("a b"));
    let got = world.receive(Q, 2);
    let (one, two) = ([message(Q, "c")], [message(Q, "c"), message(Q, "d")]);

    assert_eq!(world.commit("2", &got[..1], &two), Err(Reason::DestinationFull));
    assert_eq!(world.commit("3", &got[..1], &[message("q", "")]), Err(Reason::InvalidName));
    assert_eq!(
        world.commit("4", &[], &vec![message(Q, ""); 10_001]),
        Err(Reason::TransactionTooLarge)
    );
    assert_eq!(world.depth(Q), (0, 2));
    assert!(world.commit("5", &got[..1], &one).is_ok(), "a full queue takes what nets to nothing");
    assert_eq!(world.commit("6", &got, &one), Err(Reason::StaleToken));
    assert_eq!(world.depth(Q), (1, 1));

    world.crash(1);
    assert_eq!(world.commit("2", &got[..1], &two), Err(Reason::DestinationFull));
    assert_eq!(world.commit("2", &got[1..], &[]), Err(Reason::CommitConflict));
    assert!(world.commit("7", &got[1..], &[]).is_ok(), "a token outlives a restart");
}

#[test]
fn a_consumer_that_never_reads_holds_little_and_slows_nobody() {
    let mut world = World::new([]);
    let stalled = world.open(2, to(Q, 10_000));
    world.stream(stalled).stalled = true;
    let reading = world.subscribe(2, to(Q, 10));
    for _ in 0..50 {
        world.publish(Q, &vec![(Properties::default(), " ".repeat(10_000)); 10]);
    }
    let read = world.drain(reading).len();
    assert!(world.stream(stalled).unread < 1_100_000);
    assert_eq!(read + world.take(stalled).len(), 500);

    world.quit(reading);
    world.publish(Q, &plain("more"));
    assert!(world.take(stalled).is_empty());
    world.stream(stalled).stalled = false;
    assert_eq!(bodies(&world.take(stalled)), "more");
}

#[test]
fn a_channel_without_room_holds_back_only_its_own_consumers() {
    let mut world = World::new([]);
    let (far, near) = (world.subscribe(3, to(Q, 5)), world.subscribe(2, to(Q, 2)));
    world.seen.congested.insert(3);
    world.publish(Q, &plain("a b c"));
    assert_eq!((bodies(&world.take(near)), world.take(far).len()), ("a b".into(), 0));
    world.seen.congested.clear();
    world.pass(20);
    assert_eq!(bodies(&world.stream(far).got), "c");
}

#[test]
fn a_message_that_crosses_a_withdrawal_goes_back_unmarked_and_in_order() {
    let mut world = World::new([]);
    let consumer = world.subscribe(3, to(Q, 0));
    world.pull(consumer, 2, false);
    world.run();
    for (number, body) in [(1, "a"), (2, "b")] {
        let append = append(Q, 9, number, &plain(body), world.now);
        world.seen.at(2).push(1, Body::Append(append));
        world.carry(2, 1);
        world.flush(1);
        world.write(1);
        world.flush(1);
    }
    world.pull(consumer, 0, false);
    assert!(world.carry(1, 3));
    world.pull(consumer, 5, true);
    let got = world.take(consumer);
    assert_eq!((bodies(&got), marks(&got)), ("a b".into(), vec![(false, 1); 2]));
    assert_eq!(world.stream(consumer).notices.pop().unwrap().drained, Some(Drained { id: 7 }));

    world.publish(Q, &plain("c"));
    assert!(world.take(consumer).is_empty(), "a drained pull is over");
}

#[test]
fn a_quick_reconnect_redelivers_only_what_is_not_declared() {
    let mut world = World::new([]);
    world.publish(Q, &plain("a b c"));
    let first = world.subscribe(2, named(3, 1, &[]));
    let got = world.take(first);
    let other = world.subscribe(2, to(Q, 1));
    world.cut(1, 2);
    world.pass(1_500);

    let second = world.subscribe(3, named(3, 2, &got[..2]));
    let again = world.take(second);
    assert_eq!((bodies(&again), marks(&again)), ("c".into(), vec![(true, 1)]));
    world.join(1, 2);
    world.pass(10_000);
    assert_eq!(world.stream(first).end.clone().unwrap().unwrap_err().reason(), Reason::Superseded);
    assert!(world.take(other).is_empty());
    assert_eq!(world.settle(second, Action::Ack, &got), 1, "the first token of c is stale");

    world.quit(second);
    let late = world.subscribe(2, named(3, 1, &[]));
    assert!(world.stream(late).end.is_some(), "the tombstone turns it away");
}

#[test]
fn a_vanished_consumer_fails_its_deliveries_after_the_grace() {
    let mut world = World::new([]);
    world.publish(Q, &plain("a"));
    let (first, second) = (world.subscribe(2, to(Q, 1)), world.subscribe(3, to(Q, 1)));
    world.vanish(first);
    world.pass(1_999);
    assert!(world.take(second).is_empty());
    world.pass(1);
    assert_eq!(marks(&world.take(second)), [(true, 2)]);
}

#[test]
fn after_a_crash_consumers_keep_what_they_hold_and_the_rest_is_marked() {
    let mut world = World::new([]);
    world.publish(Q, &plain(&numbers(0..1000)));
    let (keeper, lost) = (world.subscribe(2, to(Q, 2)), world.subscribe(1, to(Q, 2)));
    let held = world.take(keeper);
    assert_eq!(bodies(&world.take(lost)), "2 3");
    world.crash(1);
    world.pass(2_000);

    let newcomer = world.subscribe(3, to(Q, 1000));
    let rest = world.take(newcomer);
    assert_eq!(bodies(&rest), numbers(2..1000));
    assert!(rest[0].redelivered && rest[1].redelivered && !rest[900].redelivered);
    assert_eq!(world.settle(keeper, Action::Ack, &held), 0);
}

#[test]
fn a_clean_stop_marks_nothing_that_was_not_delivered() {
    let mut world = World::new([]);
    world.publish(Q, &plain("a b"));
    let got = world.receive(Q, 1);
    world.ack(&got).unwrap();
    world.broker(1).0.home.shut_down();
    world.write(1);
    world.crash(1);
    assert_eq!(marks(&world.receive(Q, 9)), [(false, 1)]);
}

#[test]
fn a_timeout_ends_a_token_unless_it_is_extended() {
    let mut world = World::new([Rule { ack_timeout_ms: Some(10_000), ..rule(Q) }]);
    world.publish(Q, &plain("a b"));
    let consumer = world.subscribe(2, to(Q, 2));
    let got = world.take(consumer);
    world.pass(9_000);
    world.settle(consumer, Action::Extend, &got[..1]);
    world.pass(9_000);
    world.settle(consumer, Action::Extend, &got[1..]);
    assert!(world.take(consumer).is_empty());
    world.pass(2_000);
    let again = world.take(consumer);
    assert_eq!((bodies(&again), marks(&again)), ("a".into(), vec![(true, 2)]));

    assert_eq!(world.ack(&got), Err(Reason::StaleToken));
    assert_eq!(world.ack(&again), Ok(Reply::Settled));
    assert_eq!(world.ack(&again), Err(Reason::StaleToken));
    assert_eq!(world.depth(Q), (0, 0));
}

#[test]
fn a_stale_token_stays_stale_when_the_count_of_returns_comes_round() {
    let mut world = World::new([]);
    world.publish(Q, &plain("a"));
    let first = world.subscribe(2, to(Q, 1));
    let old = world.take(first);
    world.quit(first);
    world.broker(1).0.home.assume_returns(Q, u16::MAX);
    let new = world.receive(Q, 1);
    assert_eq!(world.ack(&old), Err(Reason::StaleToken));
    assert_eq!(world.ack(&new), Ok(Reply::Settled));
}

#[test]
fn a_message_that_memory_has_no_place_for_is_not_called_damage() {
    let mut world = World::new([]);
    world.publish(Q, &plain("a"));
    let home = &mut world.broker(1).0.home;
    for error in home.read_beside(Q) {
        assert!(!error.is_damage() && error.to_string().contains("in memory"), "{error}");
    }
}

#[test]
fn p6_every_call_ends_while_its_home_is_out_of_reach() {
    let mut world = World::new([]);
    world.publish(Q, &plain("a"));
    let tokens = tokens(&world.receive(Q, 1));
    let purge = Call::PurgeQueue(PurgeQueueRequest { destination: Q.into(), ..Default::default() });
    let mut calls = vec![
        world.begin(3, Call::Ack(AckRequest { tokens: tokens.clone(), resent: false })),
        world.begin(3, purge),
    ];
    world.cut(1, 3);
    calls.push(world.begin(3, Call::Ack(AckRequest { tokens, resent: false })));
    calls.push(
        world.begin(
            3,
            Call::Receive(ReceiveRequest { destination: Q.into(), ..Default::default() }),
        ),
    );
    assert_eq!(world.list("").unreachable, ["b1"]);
    world.pass(60_000);
    let reasons: Vec<_> =
        calls.iter().map(|id| world.seen.replies[id].clone().unwrap_err().reason()).collect();
    let (unknown, again) = (Reason::OutcomeUnknown, Reason::Unavailable);
    assert_eq!(reasons, [unknown, unknown, again, again]);
}

#[test]
fn a_bad_subscription_ends_with_its_reason() {
    let mut world = World::new([]);
    world.publish(Q, &plain(&"x".repeat(2000)));
    world.subscribe(2, to("topic:t d", 1));
    for (subscribe, reason, cause) in [
        (to("queue:/temp.*", 1), Reason::InvalidPattern, "no wildcard"),
        (to("queue:q d", 1), Reason::InvalidRequest, "only for topics"),
        (Subscribe { selector: "a =".into(), ..to(Q, 1) }, Reason::InvalidSelector, "position 4"),
        (
            Subscribe { selector: "a".into(), ..to("topic:t d", 1) },
            Reason::SubscriptionConflict,
            "\"d\"",
        ),
    ] {
        let stream = world.subscribe(3, subscribe);
        let error = world.stream(stream).end.clone().unwrap().unwrap_err();
        assert!(error.reason() == reason && error.message().contains(cause), "{error}");
    }
    assert_eq!(marks(&world.receive(Q, 1)), [(false, 1)]);
}
