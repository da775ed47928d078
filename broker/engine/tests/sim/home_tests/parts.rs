//! Consumers of several queues: a durable subscription that has several homes, and a wildcard.

use spanmq_api::internal::v1::HomeRule;

use super::world::*;

const ALL: &str = "topic:t.* d";

fn homed(pattern: &str, home: u32) -> Rule {
    Rule { home: Some(home), ..rule(pattern) }
}

/// `topic:t.b` is on broker 2, and the other topics on broker 1.
fn spanning() -> World {
    let mut world = World::new([homed("topic:t.b", 2)]);
    world.receive(ALL, 1);
    world
}

/// Publishes each word to the topic of its first letter, which is also its key.
fn publish(world: &mut World, words: &str) {
    for word in words.split(' ') {
        world.publish(&format!("topic:t.{}", &word[..1]), &keyed(word));
    }
}

/// By their first letters, and within those in the order that they came in.
fn by_topic(got: &[Got]) -> String {
    let mut got = got.to_vec();
    got.sort_by_key(|it| it.body.as_bytes()[0]);
    bodies(&got)
}

fn parts(world: &mut World) -> Vec<String> {
    let listed = world.list("topic:t.*").queues;
    let mut parts =
        Vec::from_iter(listed.iter().map(|it| format!("{} {}", it.home, it.depth + it.inflight)));
    parts.sort();
    parts
}

fn is_subscribed(world: &mut World, stream: u64) -> bool {
    world.stream(stream).notices.first().is_some_and(|it| it.subscribed.is_some())
}

#[test]
fn a_prefetch_holds_over_all_homes_and_an_idle_home_takes_none_of_it() {
    let mut world = spanning();
    let stream = world.subscribe(3, to(ALL, 6));
    world.publish("topic:t.a", &plain(&numbers(0..50)));
    let first = world.take(stream);
    assert_eq!(bodies(&first), numbers(0..6));
    world.publish("topic:t.b", &plain(&numbers(50..100)));
    assert_eq!((bodies(&world.take(stream)), world.depth("topic:t.*")), ("".into(), (94, 6)));

    assert_eq!(world.settle(stream, Action::Ack, &first), 0);
    let second = world.take(stream);
    let far = second.iter().filter(|it| it.body.len() == 2).count();
    assert_eq!((second.len(), far), (6, 3));
    assert_eq!(world.settle(stream, Action::Ack, &second), 0);
    let mut all = [first, second, world.drain(stream)].concat();
    assert!(all.iter().all(|it| !it.redelivered));
    all.sort_by_key(|it| it.body.parse::<u64>().unwrap() >= 50);
    assert_eq!(bodies(&all), numbers(0..100));
    world.quit(stream);
    assert_eq!(parts(&mut world), ["b1 0", "b2 0"]);
}

#[test]
fn a_pull_holds_over_all_homes_and_is_drained_by_all() {
    let mut world = spanning();
    let stream = world.subscribe(3, to(ALL, 0));
    world.pull(stream, 1, false);
    world.run();
    world.frozen = true;
    publish(&mut world, "a1 b1");
    world.frozen = false;
    let first = world.take(stream);
    assert_eq!((first.len(), world.depth("topic:t.*")), (1, (1, 1)));

    publish(&mut world, "c1");
    world.pull(stream, 9, true);
    let all = [first, world.take(stream)].concat();
    assert_eq!(by_topic(&all), "a1 b1 c1");
    assert!(all.iter().all(|it| !it.redelivered));
    assert_eq!(world.stream(stream).notices.pop().unwrap().drained, Some(Drained { id: 7 }));
}

#[test]
fn a_receive_gathers_from_all_homes_and_starves_none() {
    let mut world = spanning();
    world.publish("topic:t.a", &plain(&["a"; 30].join(" ")));
    world.publish("topic:t.b", &plain(&["b"; 30].join(" ")));
    let singles = Vec::from_iter((0..20).flat_map(|_| world.receive(ALL, 1)));
    let far = singles.iter().filter(|it| it.body == "b").count();
    assert!(singles.len() == 20 && (4..=16).contains(&far), "{far}");
    let rest = world.receive(ALL, 39);
    assert_eq!((rest.len(), world.depth("topic:t.*")), (39, (1, 59)));
    world.ack(&[singles, rest].concat()).unwrap();
    assert_eq!(world.depth("topic:t.*"), (1, 0));
}

#[test]
fn a_receive_stays_within_its_response_size() {
    let mut world = spanning();
    let large = plain(&"x".repeat(3_000));
    ["topic:t.a", "topic:t.b"].into_iter().for_each(|topic| _ = world.publish(topic, &large));
    let request = ReceiveRequest {
        destination: "topic:t.*".into(),
        durable: "d".into(),
        max_messages: 2,
        max_response_bytes: 4_000,
        ..Default::default()
    };
    let Ok(Reply::Received(batches)) = world.call(Call::Receive(request)) else { panic!() };
    assert_eq!((batches.len(), world.depth("topic:t.*")), (1, (1, 1)));
}

#[test]
fn a_home_that_is_away_stops_no_other_and_gets_its_acknowledgements_later() {
    let mut world = spanning();
    let stream = world.subscribe(3, to(ALL, 1));
    publish(&mut world, "b1 a1 a2");
    let far = world.take(stream);
    world.cut(2, 3);
    let settle = Some(Settle { id: 9, ranges: ranges(&far), ..Settle::default() });
    world.request(stream, ConsumeRequest { settle, ..Default::default() });
    world.pass(5_500);
    let answer = world.stream(stream).notices.pop().unwrap().settled;
    assert_eq!(answer, Some(Settled { id: 9, stale: 1 }));
    assert_eq!(bodies(&world.drain(stream)), "a1 a2");
    let late = world.subscribe(3, to(ALL, 0));
    assert!(is_subscribed(&mut world, late));

    world.crash(2);
    publish(&mut world, "b2");
    world.pass(3_000);
    assert_eq!(bodies(&world.drain(stream)), "b2");
}

#[test]
fn a_silent_home_gives_its_credit_up() {
    let mut world = spanning();
    publish(&mut world, "b1 b2");
    let stream = world.subscribe(3, to(ALL, 1));
    let first = world.take(stream);
    world.seen.congested.insert(3);
    assert_eq!(world.settle(stream, Action::Ack, &first), 0);
    world.seen.congested.clear();
    // Broker 2 has the grant for `b2`, and does not run.
    let a1 = Body::Append(append("topic:t.a", 9, 1, &plain("a1 a2"), world.now));
    world.seen.at(3).push(1, a1);
    for _ in 0..200 {
        world.now += 10;
        for (from, to) in [(3, 1), (1, 3)] {
            while world.carry(from, to) {}
            world.flush(to);
            world.write(to);
        }
        let got = std::mem::take(&mut world.stream(stream).got);
        let settle = Some(Settle { ranges: ranges(&got), ..Settle::default() });
        world.request(stream, ConsumeRequest { settle, ..Default::default() });
    }
    assert!(world.broker(1).0.home.bodies("topic:t.*", "d").is_empty());
    assert_eq!(bodies(&world.drain(stream)), "b2");
}

#[test]
fn a_new_subscription_waits_for_every_home() {
    let mut world = World::new([homed("topic:t.b", 2)]);
    world.cut(2, 3);
    let streams = [(); 2].map(|()| world.subscribe(3, to(ALL, 9)));
    world.pass(10_000);
    assert!(!streams.into_iter().any(|it| is_subscribed(&mut world, it)));
    world.join(2, 3);
    world.run();
    assert!(streams.into_iter().all(|it| is_subscribed(&mut world, it)));
    assert_eq!(parts(&mut world), ["b1 0", "b2 0"]);
}

#[test]
fn a_subscription_that_only_some_homes_have_made_still_waits_for_the_others() {
    let mut world = World::new([homed("topic:t.b", 2)]);
    let first = world.open(3, to(ALL, 9));
    for home in [1, 2] {
        world.flush(3);
        while world.carry(3, home) || world.write(home) {}
        world.flush(home);
        while world.write(home) {}
        world.flush(home);
    }
    while world.carry(1, 3) || world.carry(2, 3) {}
    world.cut(2, 3);
    world.run();
    world.vanish(first);
    world.crash(1);
    assert_eq!(parts(&mut world), ["b1 0"]);

    let second = world.subscribe(3, to(ALL, 9));
    world.pass(10_000);
    assert!(!is_subscribed(&mut world, second), "broker 2 would keep nothing for it");
    world.join(2, 3);
    world.pass(1_000);
    assert!(is_subscribed(&mut world, second));
    world.quit(second);

    world.crash(1);
    world.cut(2, 3);
    let third = world.subscribe(3, to(ALL, 9));
    world.pass(3_000);
    assert!(is_subscribed(&mut world, third));
}

#[test]
fn a_consumer_that_reconnects_keeps_what_it_holds_at_every_home() {
    let mut world = spanning();
    let worker = |generation| Subscribe { consumer_id: "w".into(), generation, ..to(ALL, 2) };
    let stream = world.subscribe(3, worker(1));
    publish(&mut world, "a1 b1 c1");
    let held = world.take(stream);
    world.vanish(stream);
    let stream = world.subscribe(1, Subscribe { held: ranges(&held), ..worker(2) });
    world.pass(10_000);
    assert_eq!(bodies(&world.take(stream)), "");
    assert_eq!(world.settle(stream, Action::Ack, &held), 0);
    assert_eq!(bodies(&world.take(stream)), "c1");
}

#[test]
fn a_message_that_crashes_its_worker_costs_one_at_another_home_nothing() {
    let mut world =
        World::new([homed("topic:t.b", 2), Rule { max_deliveries: Some(2), ..rule("topic:>") }]);
    world.receive(ALL, 1);
    publish(&mut world, "a1 b1");
    let mut counts = Vec::new();
    for _ in 0..5 {
        let stream = world.subscribe(3, to(ALL, 9));
        while let got @ [_, ..] = &world.take(stream)[..]
            && got.iter().all(|it| it.body != "a1")
        {
            counts.extend(got.iter().map(|it| it.count));
            world.settle(stream, Action::Ack, got);
        }
        world.vanish(stream);
        world.pass(3_000);
    }
    assert_eq!((counts, bodies(&world.receive("queue:dlq.>", 9))), (vec![1], "a1".into()));
}

#[test]
fn a_commit_acknowledges_at_every_home_and_frees_the_prefetch() {
    let mut world = spanning();
    let stream = world.subscribe(3, to(ALL, 2));
    publish(&mut world, "a1 b1 a2 b2");
    let first = world.take(stream);
    world.commit("c", &first, &[]).unwrap();
    assert_eq!([by_topic(&first), by_topic(&world.take(stream))], ["a1 b1", "a2 b2"]);
}

#[test]
fn browse_purge_and_delete_reach_every_home() {
    let mut world = spanning();
    publish(&mut world, "a1 b1 a2 b2 a3");
    let (destination, durable) = (String::from("topic:t.*"), String::from("d"));
    let (mut pages, mut cursor) = (Vec::new(), 0);
    while pages.is_empty() || cursor != 0 {
        let (destination, durable) = (destination.clone(), durable.clone());
        let request = BrowseQueueRequest {
            destination,
            durable,
            max_messages: 2,
            cursor,
            ..Default::default()
        };
        let Ok(Reply::Browsed { batches, cursor: next, .. }) =
            world.call(Call::BrowseQueue(request))
        else {
            panic!()
        };
        pages.push(bodies(&Vec::from_iter(batches.iter().flat_map(unpack))));
        cursor = next;
    }
    assert_eq!(pages, ["a1 a2", "a3", "b1 b2"]);

    let purge = PurgeQueueRequest {
        destination: destination.clone(),
        durable: durable.clone(),
        ..Default::default()
    };
    world.cut(2, 3);
    let waiting = world.begin(3, Call::PurgeQueue(purge.clone()));
    world.pass(61_000);
    assert_eq!(world.seen.replies[&waiting].clone().unwrap_err().reason(), Reason::Unavailable);
    world.join(2, 3);
    assert_eq!(world.call(Call::PurgeQueue(purge)), Ok(Reply::Affected(5)));

    publish(&mut world, "a4 b3");
    let delete = Call::DeleteQueue(DeleteQueueRequest { destination, durable });
    assert_eq!(world.call(delete.clone()), Ok(Reply::Affected(2)));
    assert_eq!((world.call(delete), parts(&mut world)), (Err(Reason::NotFound), vec![]));
}

#[test]
fn a_call_from_a_relay_that_has_not_heard_of_a_split_takes_no_part_for_the_whole() {
    let mut world = World::new([]);
    world.receive(ALL, 1);
    publish(&mut world, "a1 b1");
    let purge = PurgeQueueRequest {
        destination: "topic:t.*".into(),
        durable: "d".into(),
        ..Default::default()
    };
    let call = world.begin(3, Call::PurgeQueue(purge));
    let delayed = world.seen.channels.remove(&(3, 1)).unwrap();
    split(&mut world);
    world.seen.channels.insert((3, 1), delayed);
    world.pass(100);
    assert_eq!(world.seen.replies[&call].clone().unwrap_err().reason(), Reason::Unavailable);
    assert_eq!(parts(&mut world), ["b1 1", "b2 1"]);
}

#[test]
fn dead_letters_go_back_to_their_parts_and_a_subscription_of_letters_is_redriven() {
    let letters = |pattern, to: &str| Rule { dead_letter: Some(to.into()), ..rule(pattern) };
    let homes = [
        homed("topic:*.b", 2),
        letters("topic:t.a", "topic:dead.a"),
        letters("topic:t.b", "topic:dead.b"),
    ];
    let mut world = World::new(homes);
    world.receive("topic:dead.* d", 1);
    let stream = world.subscribe(3, to(ALL, 9));
    world.publish("topic:t.a", &plain("a1 a2"));
    world.publish("topic:t.b", &plain("b1 b2"));
    let got = world.take(stream);
    world.settle(stream, Action::Reject, &got);
    for (max_messages, redriven, again) in [(3, 3, "a1 a2 b1"), (0, 1, "b2")] {
        let (destination, durable) = ("topic:dead.*".into(), "d".into());
        let request =
            RedriveQueueRequest { destination, durable, max_messages, ..Default::default() };
        let call = world.begin(3, Call::RedriveQueue(request));
        world.pass(100);
        let response = RedriveQueueResponse { redriven, kept: Vec::new() };
        assert_eq!(world.seen.replies[&call], Ok(Reply::Redriven(response)));
        assert_eq!(by_topic(&world.drain(stream)), again);
    }
}

#[test]
fn a_backup_is_restored_once_to_homes_that_divide_its_topics_otherwise() {
    let mut world = spanning();
    publish(&mut world, "a1 b1 c1 a2");
    let saved = ["b1", "b2"].map(|broker| {
        let request = BackUpRequest { broker: broker.into(), ..Default::default() };
        let Ok(Reply::BackedUp(response)) = world.call(Call::BackUp(request)) else { panic!() };
        RestoreRequest { id: "r".into(), part: response.parts[0].clone() }
    });
    let mut world = World::new([homed("topic:t.c", 3)]);
    let restore =
        |world: &mut World| saved.clone().map(|it| world.call(Call::Restore(it)).unwrap());
    assert_eq!(restore(&mut world), [3, 1].map(Reply::Affected));
    assert_eq!(parts(&mut world), ["b1 3", "b3 1"]);
    split(&mut world);
    assert_eq!(restore(&mut world), [0, 0].map(Reply::Affected));
    let stream = world.subscribe(3, to(ALL, 9));
    world.pass(3_000);
    assert_eq!(by_topic(&world.drain(stream)), "a1 a2 b1 c1");
}

#[test]
fn a_restore_that_was_cut_short_goes_on_after_the_homes_have_been_joined() {
    let mut world = World::new([]);
    world.receive(ALL, 1);
    for word in ["a1", "b1", "a2", "b2", "a3", "b3"] {
        let large = (Properties::default(), word.to_owned() + &" ".repeat(600_000));
        world.publish(&format!("topic:t.{}", &word[..1]), &[large]);
    }
    let (mut parts, mut request) =
        (Vec::new(), BackUpRequest { broker: "b1".into(), ..Default::default() });
    while parts.is_empty() || !request.cursor.is_empty() {
        let Ok(Reply::BackedUp(read)) = world.call(Call::BackUp(request.clone())) else { panic!() };
        let restore = |part| Call::Restore(RestoreRequest { id: "r".into(), part });
        parts.extend(read.parts.into_iter().map(restore));
        request.cursor = read.cursor;
    }
    // The run goes on by itself, or is started again from the top.
    for (first, counts) in [(1, &[1, 2][..]), (0, &[0, 1, 2])] {
        let mut world = World::new([homed("topic:t.b", 2)]);
        assert_eq!(world.call(parts[0].clone()), Ok(Reply::Affected(2)));
        world.cut(2, 3);
        let halfway = world.begin(3, parts[1].clone());
        world.pass(61_000);
        assert!(world.seen.replies[&halfway].is_err());
        world.join(2, 3);
        world.begin_move(|homes| homes.rules.clear());
        world.finish_move();
        for (part, count) in parts[first..].iter().zip(counts) {
            assert_eq!(world.call(part.clone()), Ok(Reply::Affected(*count)));
        }
        let stream = world.subscribe(3, to(ALL, 9));
        world.pass(3_000);
        assert_eq!(by_topic(&world.drain(stream)), "a1 a2 a3 b1 b2 b3");
    }
}

fn split(world: &mut World) {
    world.plan.rules.push(rule("topic:t.b"));
    world.begin_move(|homes| {
        homes.rules.push(HomeRule { pattern: "topic:t.b".into(), home: 2, homes: Vec::new() })
    });
    world.finish_move();
}

#[test]
fn a_split_takes_each_message_along_with_its_topic() {
    let mut world = World::new([Rule { redelivery_delay_ms: Some(0), ..rule("topic:>") }]);
    let stream = world.subscribe(3, to(ALL, 2));
    publish(&mut world, "a1 b1 a2 b2 b3");
    let got = world.take(stream);
    world.settle(stream, Action::Nack, &got[1..]);
    let held = [got[0].clone(), world.take(stream).remove(0)];
    split(&mut world);
    assert_eq!(parts(&mut world), ["b1 2", "b2 3"]);
    publish(&mut world, "b4");

    // The message that has moved goes out again, so its old token must not seem to settle it.
    let resent = AckRequest { tokens: tokens(&held[1..]), resent: true };
    assert_eq!(world.call(Call::Ack(resent)), Err(Reason::StaleToken));
    assert_eq!(world.settle(stream, Action::Ack, &held[..1]), 0);
    let rest = world.drain(stream);
    assert_eq!(by_topic(&rest), "a2 b1 b2 b3 b4");
    let again =
        Vec::from_iter(rest.iter().filter(|it| it.redelivered).map(|it| (&*it.body, it.count)));
    assert_eq!(again, [("b1", 2)]);
    assert!(world.brokers.values().all(|it| it.home.live_bytes().is_empty()));
}

#[test]
fn a_resent_ack_is_not_confirmed_for_a_message_that_left_before_its_queue_moved() {
    let mut world = World::new([]);
    let stream = world.subscribe(3, to(ALL, 9));
    publish(&mut world, "b1");
    let held = world.take(stream);
    world.vanish(stream);
    split(&mut world);
    world.move_all_to(3);
    let resent = AckRequest { tokens: tokens(&held), resent: true };
    assert_eq!(world.call(Call::Ack(resent)), Err(Reason::StaleToken));
    assert_eq!(parts(&mut world), ["b2 1", "b3 0"]);
}

#[test]
fn a_join_puts_a_long_backlog_before_what_is_published_meanwhile() {
    let mut world = spanning();
    publish(&mut world, "a1");
    (0..20)
        .for_each(|n| _ = world.publish("topic:t.b", &plain(&numbers(n * 1_000..(n + 1) * 1_000))));
    world.begin_move(|homes| homes.rules.clear());
    world.replan();
    world.pass(100);
    assert!(world.advance_move());
    world.replan();
    world.run();
    let last = Body::Append(append("topic:t.b", 9, 1, &plain("20000"), world.now));
    while world.send(2, 1, last.clone())[0].retry {
        world.pass(10);
    }
    world.finish_move();
    assert_eq!(parts(&mut world), ["b1 20002"]);
    let stream = world.subscribe(3, to(ALL, 5_000));
    assert!(bodies(&world.drain(stream)) == format!("a1 {}", numbers(0..20_001)));
}

/// The next move would let new messages pass a backlog that a crash had displaced again.
#[test]
fn a_join_is_not_finished_before_it_has_committed() {
    let mut world = spanning();
    (0..20).for_each(|_| _ = world.publish("topic:t.b", &plain(&numbers(0..1_000))));
    world.begin_move(|homes| homes.rules.clear());
    world.replan();
    world.pass(100);
    assert!(world.advance_move());
    world.replan();
    let finished = |world: &World| world.brokers[&1].home.holdings().map(|it| it.finished);
    while finished(&world) != Some(world.plan.homes_generation) {
        world.now += 10;
        for id in [2, 1] {
            while world.carry(3 - id, id) || world.read(id) || world.write(id) {}
            world.flush(id);
        }
    }
    world.crash(1);
    assert_eq!(world.broker(1).0.home.bodies("topic:t.*", "d").len(), 20_000);
}

#[test]
fn a_part_that_moves_whole_keeps_its_tokens_and_homes_can_swap_topics() {
    let mut world = spanning();
    let stream = world.subscribe(3, to(ALL, 2));
    publish(&mut world, "a1 b1 a2 b2");
    let held = world.take(stream);
    world.begin_move(|homes| homes.rules[0].home = 3);
    world.finish_move();
    assert_eq!(world.settle(stream, Action::Ack, &held), 0);
    let got = world.take(stream);
    assert!(by_topic(&got) == "a2 b2" && got.iter().all(|it| !it.redelivered));
    world.quit(stream);

    publish(&mut world, "b3");
    world.begin_move(|homes| (homes.rules[0].home, homes.default_home) = (1, 3));
    world.finish_move();
    assert_eq!(parts(&mut world), ["b1 2", "b3 1"]);
}

#[test]
fn a_wildcard_reads_the_queues_of_every_home_and_those_that_come_later() {
    let mut world = World::new([homed("queue:o.b", 2)]);
    world.publish("queue:o.a", &plain("a1 a2"));
    world.publish("queue:other", &plain("x"));
    let stream = world.subscribe(3, to("queue:o.*", 3));
    world.publish("queue:o.b", &plain("b1 b2"));
    world.publish("queue:o.c", &plain("c1"));
    let held = world.take(stream);
    assert_eq!((by_topic(&held), world.depth("queue:o.*")), ("a1 a2 b1".into(), (2, 3)));

    world.move_all_to(3);
    assert_eq!(world.settle(stream, Action::Ack, &held), 0);
    assert_eq!(by_topic(&world.drain(stream)), "b2 c1");
    world.quit(stream);
    assert!(world.list("").queues.iter().all(|it| it.consumers == 0));

    world.publish("queue:/temp.t", &plain("private"));
    assert_eq!(bodies(&world.receive("queue:>", 9)), "x");
}

#[test]
fn a_wildcard_that_matches_too_many_queues_is_refused() {
    let mut world = World::new([]);
    for number in 0..=1_024 {
        let message = append(&format!("queue:o.{number}"), number, 1, &plain("x"), world.now);
        world.seen.at(2).push(1, Body::Append(message));
    }
    world.run();
    let stream = world.subscribe(3, to("queue:o.*", 1));
    let error = world.stream(stream).end.clone().unwrap().unwrap_err();
    assert_eq!(error.message(), "queue:o.* matches over 1024 queues, the limit");
}
