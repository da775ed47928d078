//! Options, dead letters and administration. Most are checked across a restart too.

use super::world::*;

const Q: &str = "queue:q";

#[test]
fn priority_delay_and_time_to_live() {
    across_restarts(&[], |world, restart| {
        let messages = [
            with("low", |it| it.priority = Some(0)),
            with("late", |it| it.delay = seconds(60)),
            with("usual", |_| {}),
            with("short", |it| it.ttl = seconds(5)),
            with("long", |it| it.ttl = seconds(500)),
            with("high", |it| it.priority = Some(9)),
        ];
        world.publish(Q, &messages);
        restart(world);
        world.pass(6_000);
        assert_eq!(world.depth(Q), (5, 0), "it expires with nobody reading");
        let consumer = world.subscribe(2, to(Q, 9));
        assert_eq!(bodies(&world.drain(consumer)), "high usual long low");
        world.pass(53_990);
        assert!(world.take(consumer).is_empty());
        world.pass(10);
        assert_eq!(bodies(&world.drain(consumer)), "late");
        assert_eq!(world.list(Q).queues[0].bytes, 0);
    });
}

#[test]
fn a_delayed_topic_message_reaches_live_subscribers_late_and_once() {
    across_restarts(&[], |world, restart| {
        world.publish("topic:t", &[with("late", |it| it.delay = seconds(9)), with("now", |_| {})]);
        restart(world);
        world.pass(8_990);
        assert_eq!(world.seen.fanned_out, ["now"]);
        world.pass(10);
        restart(world);
        world.pass(9_000);
        assert_eq!(world.seen.fanned_out, ["now", "late"]);
    });
}

#[test]
fn selectors_split_a_queue_and_see_what_comes_back() {
    let mut world = World::new([]);
    let selecting = |text: &str| Subscribe { selector: text.into(), ..to(Q, 100) };
    let (low, high) =
        (world.subscribe(2, selecting("n < 3")), world.subscribe(3, selecting("n > 19997")));
    world.publish(Q, &(0..20_000).map(numbered).collect::<Vec<_>>());
    let got = world.take(low);
    assert_eq!((bodies(&got), bodies(&world.drain(high))), ("0 1 2".into(), "19998 19999".into()));
    world.settle(low, Action::Release, &got[1..2]);
    assert_eq!(bodies(&world.take(low)), "1");
    assert_eq!(bodies(&world.receive(Q, 2)), "3 4");
}

#[test]
fn a_topic_message_is_stored_once_and_kept_until_the_last_subscription_confirms() {
    across_restarts(&[], |world, restart| {
        let odd = Subscribe { selector: "n IN (1, 3)".into(), ..to("topic:t.a odd", 9) };
        for subscribe in [to("topic:t.* one", 9), to("topic:t.> two", 9), odd.clone()] {
            let stream = world.subscribe(2, subscribe);
            world.quit(stream);
        }
        world.publish("topic:t.a", &[0, 1, 2].map(numbered));
        world.publish("topic:t.b", &plain("only-once"));
        let files = world.brokers[&1].disk.contents().into_values().flatten().collect::<Vec<_>>();
        assert_eq!(files.windows(9).filter(|bytes| bytes == b"only-once").count(), 1);

        let all = "0 1 2 only-once";
        for (subscribe, expected) in
            [(to("topic:t.* one", 9), all), (odd, "1"), (to("topic:t.> two", 9), all)]
        {
            restart(world);
            assert!(!world.brokers[&1].home.live_bytes().is_empty());
            let stream = world.subscribe(3, subscribe);
            world.pass(2_000);
            assert_eq!(bodies(&world.drain(stream)), expected);
        }
        assert!(world.brokers[&1].home.live_bytes().is_empty());
    });
}

#[test]
fn with_a_wide_window_a_key_is_with_one_consumer_at_a_time_and_in_order() {
    across_restarts(&[], |world, restart| {
        let wide = |prefetch| Subscribe { key_window: 9, ..to(Q, prefetch) };
        let (first, second) = (world.subscribe(2, wide(2)), world.subscribe(3, wide(9)));
        world.publish(Q, &keyed("a1 a2 a3 a4 b1 b2"));
        restart(world);
        world.pass(2_000);
        let got = world.take(first);
        assert_eq!((bodies(&got), bodies(&world.drain(second))), ("a1 a2".into(), "b1 b2".into()));

        world.settle(first, Action::Ack, &got[..1]);
        let mut held = world.take(first);
        assert_eq!(bodies(&held), "a3");
        held.insert(0, got[1].clone());
        world.settle(first, Action::Nack, &held);
        world.quit(first);
        assert!(world.take(second).is_empty(), "a4 waits out the backoff of those before it");
        world.pass(1_000);
        assert_eq!(bodies(&world.drain(second)), "a2 a3 a4");
    });
}

#[test]
fn keys_keep_their_promise_whatever_consumers_do() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut world = World::new([Rule {
            max_deliveries: Some(0),
            redelivery_max_delay_ms: Some(50),
            ..rule(Q)
        }]);
        let words: Vec<_> = (100..400).map(|n| format!("{}{n}", random.char('a'..='f'))).collect();
        world.publish(Q, &keyed(&words.join(" ")));
        let mut open = std::collections::BTreeSet::from_iter(words);
        let key_window = seed as u32 % 4 + 1;
        let mut consumers = [1, 3, 8].map(|prefetch| {
            (world.subscribe(2, Subscribe { key_window, ..to(Q, prefetch) }), Vec::<Got>::new())
        });
        for _ in 0..3000 {
            for (stream, held) in &mut consumers {
                for got in world.take(*stream) {
                    let earlier = open.range(got.body[..1].to_owned()..got.body.clone());
                    let mine = |body: &String| held.iter().any(|it| it.body == *body);
                    assert!(earlier.into_iter().all(mine), "seed {seed}: {got:?} overtook");
                    let of_key = held.iter().filter(|it| it.body[..1] == got.body[..1]).count();
                    assert!(of_key < key_window as usize, "seed {seed}: {got:?} is one too many");
                    held.push(got);
                }
            }
            let keys = |held: &[Got]| {
                held.iter()
                    .map(|it| it.body.as_bytes()[0])
                    .collect::<std::collections::BTreeSet<_>>()
            };
            let [a, b, c] = consumers.each_ref().map(|(_, held)| keys(held));
            assert!(a.is_disjoint(&b) && a.is_disjoint(&c) && b.is_disjoint(&c), "seed {seed}");

            let (stream, held) = &mut consumers[random.usize(..3)];
            if !held.is_empty() {
                let got = held.remove(random.usize(..held.len()));
                let action =
                    [Action::Ack, Action::Ack, Action::Nack, Action::Release][random.usize(..4)];
                assert_eq!(world.settle(*stream, action, std::slice::from_ref(&got)), 0);
                open.retain(|body| action != Action::Ack || *body != got.body);
            }
            world.pass(10);
            if open.is_empty() {
                break;
            }
        }
        assert_eq!(world.depth(Q), (0, 0), "seed {seed}");
    }
}

#[test]
fn a_key_moves_on_when_its_next_message_expires() {
    let mut world = World::new([]);
    let mut messages = keyed("a1 a2 a3");
    messages[1].0.options.as_mut().unwrap().ttl = seconds(1);
    world.publish(Q, &messages);
    let got = world.receive(Q, 1);
    assert!(world.receive(Q, 1).is_empty());
    world.ack(&got).unwrap();
    world.pass(1_000);
    assert_eq!(bodies(&world.receive(Q, 9)), "a3");
}

#[test]
fn the_oldest_exclusive_consumer_gets_everything() {
    let mut world = World::new([]);
    let shared = world.subscribe(2, to(Q, 9));
    let [older, newer] =
        [2, 3].map(|at| world.subscribe(at, Subscribe { exclusive: true, ..to(Q, 2) }));
    world.publish(Q, &plain("a b c"));
    assert_eq!([older, newer, shared].map(|it| bodies(&world.take(it))), ["a b", "", ""]);
    world.quit(older);
    assert_eq!([newer, shared].map(|it| bodies(&world.take(it))), ["a b", ""]);
    world.quit(newer);
    assert_eq!(bodies(&world.take(shared)), "a b c");
}

#[test]
fn failures_back_off_then_dead_letter_and_can_be_redriven() {
    let rules = [
        Rule { home: Some(2), ..rule("queue:dlq.>") },
        Rule { max_deliveries: Some(3), redelivery_multiplier: Some(3.0), ..rule("queue:>") },
    ];
    across_restarts(&rules, |world, restart| {
        world.publish(Q, &[with("poison", |it| it.idempotency_key = "k".into())]);
        let consumer = world.subscribe(3, to(Q, 1));
        let mut got = world.take(consumer);
        let id = got[0].id.clone();
        for (count, backoff_ms) in [(2, 1_000), (3, 3_000)] {
            world.settle(consumer, Action::Nack, &got);
            restart(world);
            world.pass(backoff_ms - 1);
            assert!(world.take(consumer).is_empty());
            world.pass(1);
            got = world.take(consumer);
            assert_eq!((got[0].redelivered, got[0].count), (true, count));
        }
        world.settle(consumer, Action::Nack, &got);
        assert_eq!(world.depth(Q), (0, 0));

        let undertaker = world.subscribe(3, to("queue:dlq.q", 1));
        for _ in 0..5 {
            let letter = world.take(undertaker);
            let header = |name: &str| letter[0].properties.headers[name].value.clone().unwrap();
            assert_eq!(header("spanmq-dead-reason"), Value::Text("nacked".into()));
            assert_eq!(header("spanmq-dead-destination"), Value::Text(Q.into()));
            assert_eq!((header("spanmq-dead-deliveries"), &letter[0].id), (Value::Integer(3), &id));
            world.settle(undertaker, Action::Nack, &letter);
            world.pass(300_000);
        }
        world.quit(undertaker);
        world.publish("queue:dlq.q", &plain("stranger"));
        assert_eq!(world.redrive("queue:dlq.q"), (1, vec![(1, Reason::InvalidRequest)]));
        let back = world.take(consumer);
        assert_eq!((&back[0].id, back[0].count, back[0].properties.headers.len()), (&id, 1, 0));
        assert_eq!(world.depth("queue:dlq.>"), (1, 0));
    });
}

#[test]
fn a_subscriptions_dead_letter_is_redriven_to_it_alone() {
    let mut world = World::new([Rule { max_deliveries: Some(1), ..rule("topic:t") }]);
    let [failing, other] = ["topic:t a", "topic:t b"].map(|name| world.subscribe(2, to(name, 1)));
    world.publish("topic:t", &plain("m"));
    let got = world.take(failing);
    world.settle(failing, Action::Nack, &got);
    assert_eq!(world.redrive("queue:dlq.t"), (1, vec![]));
    assert_eq!([failing, other].map(|it| bodies(&world.drain(it))), ["m", "m"]);
    assert_eq!(world.seen.fanned_out, ["m"]);
}

#[test]
fn browse_purge_and_delete() {
    across_restarts(&[], |world, restart| {
        world.publish(Q, &(0..10).map(numbered).collect::<Vec<_>>());
        let consumer = world.subscribe(2, to(Q, 2));
        let destination = || Q.to_owned();
        let (mut pages, mut cursor) = (Vec::new(), 0);
        while pages.is_empty() || cursor != 0 {
            let (selector, durable) = ("n > 4".into(), String::new());
            let browse = BrowseQueueRequest {
                destination: destination(),
                durable,
                selector,
                max_messages: 3,
                cursor,
            };
            let Ok(Reply::Browsed { batches, cursor: next, .. }) =
                world.call(Call::BrowseQueue(browse))
            else {
                panic!()
            };
            pages.push(bodies(&batches.iter().flat_map(unpack).collect::<Vec<_>>()));
            cursor = next;
        }
        assert_eq!(pages, ["5 6 7", "8 9"]);

        let purge = Call::PurgeQueue(PurgeQueueRequest {
            destination: destination(),
            ..Default::default()
        });
        assert_eq!(world.call(purge), Ok(Reply::Affected(8)));
        restart(world);
        world.run();
        assert_eq!(world.depth(Q), (0, 2));

        let delete = Call::DeleteQueue(DeleteQueueRequest {
            destination: destination(),
            ..Default::default()
        });
        assert_eq!(world.call(delete.clone()), Err(Reason::QueueInUse));
        let got = world.take(consumer);
        world.vanish(consumer);
        world.run();
        assert_eq!(world.call(delete.clone()), Ok(Reply::Affected(2)));
        restart(world);
        assert_eq!(world.call(delete), Err(Reason::NotFound));
        world.publish(Q, &plain("new new"));
        assert_eq!(world.receive(Q, 2).len(), 2);
        assert_eq!(world.ack(&got), Err(Reason::StaleToken));
        world.pass(5_000);
    });
}

#[test]
fn an_empty_queue_goes_when_idle_and_a_durable_subscription_stays() {
    let mut world = World::new([]);
    world.receive("queue:empty", 1);
    world.receive("topic:t d", 1);
    world.publish(Q, &plain("a"));
    world.pass(3_700_000);
    assert_eq!(world.list("").queues.iter().map(|it| &it.name).collect::<Vec<_>>(), [Q, "topic:t"]);
}
