//! Moves: what goes with a destination, and what happens when one is cut short.

use std::{fs, path::Path};

use super::{storage::open_sample, world::*};

fn homes(world: &mut World) -> Vec<String> {
    world.list("").queues.iter().map(|it| format!("{} {}", it.name, it.home)).collect()
}

/// Runs until the sources have copied all, and stops short of the switch.
fn prepare(world: &mut World, home: u32) {
    assert!(world.begin_move(|homes| homes.default_home = home));
    world.replan();
    world.pass(100);
}

fn holds_nothing(world: &World, broker: u32) -> bool {
    let home = &world.brokers[&broker].home;
    !home.has_queues() && home.live_bytes().is_empty()
}

#[test]
fn a_backlog_moves_with_its_priorities_delays_failures_and_expiries() {
    let mut world = World::new([Rule { redelivery_delay_ms: Some(30_000), ..rule("queue:>") }]);
    world.publish("queue:q", &plain("acked nacked usual"));
    let got = world.receive("queue:q", 2);
    world.ack(&got[..1]).unwrap();
    world
        .call(Call::Nack(NackRequest { tokens: tokens(&got[1..]), ..Default::default() }))
        .unwrap();
    let options = [
        with("late", |it| it.delay = seconds(60)),
        with("high", |it| it.priority = Some(9)),
        with("expiring", |it| it.ttl = seconds(10)),
    ];
    world.publish("queue:q", &options);
    world.publish("topic:t", &[with("scheduled", |it| it.delay = seconds(60))]);

    world.move_all_to(2);
    assert!(holds_nothing(&world, 1));
    world.pass(11_000);
    let got = world.receive("queue:q", 9);
    assert_eq!(bodies(&got), "high usual");
    assert!(got.iter().all(|it| !it.redelivered));
    world.pass(50_000);
    let got = world.receive("queue:q", 9);
    assert_eq!((bodies(&got), got[0].count), ("nacked late".into(), 2));
    assert_eq!(world.seen.fanned_out, ["scheduled"]);
}

#[test]
fn consumers_follow_and_their_tokens_stay_good_over_several_moves() {
    let mut world = World::new([]);
    let stream = world.subscribe(3, to("queue:q", 2));
    world.publish("queue:q", &plain("a b c d e f"));
    let (streamed, received) = (world.take(stream), world.receive("queue:q", 2));
    for home in [2, 3, 1, 2] {
        world.move_all_to(home);
        world.pass(3_000);
        assert_eq!(world.depth("queue:q"), (2, 4));
    }
    world.ack(&received[..1]).unwrap();
    world.commit("c", &received[1..], &[message("queue:q", "g")]).unwrap();
    assert_eq!(world.settle(stream, Action::Ack, &streamed), 0);
    let rest = world.drain(stream);
    assert_eq!(bodies(&rest), "e f g");
    assert!(rest.iter().all(|it| !it.redelivered));
    assert_eq!(world.ack(&received[..1]), Err(Reason::StaleToken));
}

#[test]
fn a_token_outlives_the_broker_that_gave_it() {
    let mut world = World::new([]);
    world.publish("queue:q", &plain("a b"));
    let got = world.receive("queue:q", 2);
    world.move_all_to(2);
    world.plan.brokers.remove(0);
    [2, 3].into_iter().for_each(|id| world.give_plan(id));
    world.ack(&got[..1]).unwrap();
    world.pass(3 * 3_600_000);
    assert_eq!(world.ack(&got[1..]), Err(Reason::StaleToken));
    assert!(world.brokers.values().all(|it| !it.home.has_aliases()));
}

#[test]
fn resends_idempotency_keys_and_commits_are_known_at_the_new_home() {
    let mut world = World::new([]);
    let keyed = |body, key: &str| [with(body, |it| it.idempotency_key = key.into())];
    world.publish("queue:q", &keyed("a", "early"));
    world.commit("early", &[], &[message("queue:q", "b")]).unwrap();
    prepare(&mut world, 3);
    world.publish("queue:q", &keyed("c", "late"));
    world.commit("late", &[], &[message("queue:q", "d")]).unwrap();
    world.finish_move();

    world.sequences.clear();
    world.publish("queue:q", &plain("resent resent"));
    for (key, body) in [("early", "b"), ("late", "d")] {
        world.publish("queue:q", &keyed("repeated", key));
        world.commit(key, &[], &[message("queue:q", body)]).unwrap();
    }
    assert_eq!(bodies(&world.receive("queue:q", 99)), "a b c d");
}

#[test]
fn a_key_keeps_its_consumer_and_its_order() {
    let mut world = World::new([Rule { redelivery_delay_ms: Some(30_000), ..rule("queue:>") }]);
    let keyed = |(body, key): (_, &str)| with(body, |it| it.key = key.into());
    world.publish(
        "queue:q",
        &[("x1", "x"), ("y1", "y"), ("x2", "x"), ("y2", "y"), ("z", "z")].map(keyed),
    );
    let owner = world.subscribe(2, to("queue:q", 0));
    world.pull(owner, 2, false);
    let got = world.take(owner);
    assert_eq!(bodies(&got), "x1 y1");
    world.settle(owner, Action::Nack, &got[1..]);
    world.move_all_to(3);
    assert_eq!(bodies(&world.receive("queue:q", 9)), "z");
    world.pass(30_000);
    assert_eq!(bodies(&world.receive("queue:q", 9)), "y1");
}

#[test]
fn durable_subscriptions_move_together_and_share_their_messages_still() {
    let mut world = World::new([Rule { home: Some(2), ..rule("topic:other") }]);
    let selective = Subscribe { selector: "n > 1".into(), ..to("topic:t.> b", 0) };
    for subscribe in [to("topic:t.> a", 0), selective.clone(), to("topic:other c", 0)] {
        let stream = world.subscribe(3, subscribe);
        world.quit(stream);
    }
    world.publish("topic:other", &plain("stays"));
    world.publish("topic:t.x", &[0, 1, 2].map(numbered));
    let stored = |world: &World, id| world.brokers[&id].home.live_bytes().values().sum::<u64>();
    let before = stored(&world, 1) + stored(&world, 2);
    let got = world.receive("topic:t.> a", 1);
    world.ack(&got).unwrap();
    world.move_all_to(2);
    assert!(stored(&world, 2) < before + 16);

    world.receive("topic:t.> new", 1);
    world.publish("topic:t.x", &[numbered(3)]);
    world.crash(2);
    world.move_all_to(3);
    world.pass(2_000);
    let stream = world.subscribe(1, Subscribe { prefetch: Some(9), ..selective });
    assert_eq!(bodies(&world.take(stream)), "2 3");
    for (name, expected) in
        [("topic:t.> a", "1 2 3"), ("topic:t.> new", "3"), ("topic:other c", "stays")]
    {
        assert_eq!(bodies(&world.receive(name, 9)), expected);
    }
}

#[test]
fn a_move_that_is_called_off_leaves_nothing_at_its_target() {
    let mut world = World::new([]);
    world.publish("queue:q", &plain("a b"));
    prepare(&mut world, 2);
    assert!(!holds_nothing(&world, 2));
    assert_eq!(homes(&mut world), ["queue:q b1"]);
    world.move_all_to(1);
    assert!(holds_nothing(&world, 2));
    assert_eq!(bodies(&world.receive("queue:q", 9)), "a b");
}

#[test]
fn a_copy_goes_on_from_where_it_was_after_either_side_restarts() {
    let mut world = World::new([]);
    world.publish("queue:q", &plain(&numbers(0..1_000)));
    prepare(&mut world, 2);
    let copied = world.brokers[&2].home.live_bytes();
    for broker in [2, 1] {
        world.crash(broker);
        world.pass(500);
    }
    world.finish_move();
    assert_eq!(world.brokers[&2].home.live_bytes(), copied);
    assert_eq!(bodies(&world.receive("queue:q", 1_000)), numbers(0..1_000));
}

#[test]
fn the_brokers_finish_a_switch_that_only_one_of_them_has_heard_of() {
    for told in [1, 2] {
        let mut world = World::new([]);
        let stream = world.subscribe(3, to("queue:q", 9));
        prepare(&mut world, 2);
        assert!(world.advance_move());
        world.give_plan(told);
        world.pass(500);
        world.publish("queue:q", &plain("a"));
        assert_eq!(bodies(&world.take(stream)), "a");
        assert_eq!(homes(&mut world), ["queue:q b2"]);
    }
}

#[test]
fn a_source_that_has_released_serves_no_more_even_on_an_older_plan() {
    let mut world = World::new([]);
    world.publish("queue:q", &plain("a"));
    let old = world.plan.clone();
    prepare(&mut world, 2);
    assert!(world.advance_move());
    world.cut(1, 2);
    world.replan();
    world.run();

    world.plan = old;
    world.crash(1);
    world.cut(1, 2);
    let late = Body::Append(append("queue:q", 9, 1, &plain("b"), world.now));
    let [answer] = &world.send(3, 1, late)[..] else { panic!() };
    assert!(answer.retry);
    let stream = world.subscribe(3, to("queue:q", 9));
    world.pass(3_000);
    assert_eq!(bodies(&world.take(stream)), "");
    world.join(1, 2);
    world.pass(3_000);
    assert_eq!(bodies(&world.take(stream)), "a");
}

#[test]
fn a_target_without_room_says_so_and_the_source_serves_on() {
    let mut world = World::new([]);
    world.start(2, FakeDisk::new(1 << 20));
    let large = "x".repeat(500_000);
    (0..4).for_each(|_| _ = world.publish("queue:q", &plain(&large)));
    prepare(&mut world, 2);
    assert!(!world.advance_move());
    let departing = world.brokers[&1].home.holdings().unwrap().departing;
    assert_eq!(departing[0].obstacle, "broker b2 has too little room on its disk");
    assert!(holds_nothing(&world, 2));
    for _ in 0..4 {
        let got = world.receive("queue:q", 1);
        world.ack(&got).unwrap();
    }
    world.finish_move();
}

#[test]
fn producers_that_outrun_the_copy_wait_for_it_but_not_for_a_silent_target() {
    let mut world = World::with_disks([], 256 << 20);
    prepare(&mut world, 3);
    world.seen.congested.insert(3);
    let large = plain(&"x".repeat(1 << 20));
    let confirmed = (0..20).map(|_| world.publish("queue:q", &large).len()).sum::<usize>();
    assert_eq!(confirmed, 16);
    world.pass(1_100);
    assert_eq!(world.answers().len(), 4);
}

#[test]
fn a_consumers_commits_keep_their_order_across_a_move() {
    let mut world = World::new([Rule { home: Some(3), ..rule("queue:out") }]);
    world.publish("queue:in", &plain("a b"));
    let got = world.receive("queue:in", 2);
    let commit = |world: &mut World, got: &Got| {
        let (tokens, messages) =
            (vec![got.token.to_string()], vec![message("queue:out", &got.body)]);
        let call = world.begin(
            2,
            Call::Commit(CommitRequest {
                id: got.id.clone(),
                tokens,
                messages,
                ..Default::default()
            }),
        );
        world.run();
        assert!(world.seen.replies[&call].is_ok());
    };
    world.cut(1, 3);
    commit(&mut world, &got[0]);
    prepare(&mut world, 2);
    assert!(world.advance_move());
    world.replan();
    world.pass(500);
    commit(&mut world, &got[1]);
    world.pass(500);
    world.join(1, 3);
    world.finish_move();
    assert_eq!(bodies(&world.receive("queue:out", 9)), "a b");
}

/// Leaves `old` on broker 1, as when a switch goes on without its source, and `new` on broker 2.
fn with_a_stranded_queue() -> World {
    let mut world = World::new([Rule { home: Some(1), ..rule("queue:other") }]);
    world.publish("queue:q", &plain("old"));
    prepare(&mut world, 2);
    assert!(world.advance_move());
    world.cut(1, 2);
    world.replan();
    world.run();
    world.plan.moving = None;
    world.replan();
    world.publish("queue:q", &plain("new"));
    assert_eq!(world.brokers[&1].home.holdings().unwrap().stranded.unwrap().count, 1);
    world.join(1, 2);
    world
}

#[test]
fn what_is_stranded_is_served_once_its_broker_is_the_home_again() {
    let mut world = with_a_stranded_queue();
    world.move_all_to(1);
    assert_eq!(world.brokers[&1].home.holdings().unwrap().stranded, None);
    assert_eq!(bodies(&world.receive("queue:q", 9)), "new old");
}

#[test]
fn what_is_stranded_joins_a_queue_that_is_being_served_and_disturbs_no_consumer() {
    let mut world = with_a_stranded_queue();
    let stream = world.subscribe(3, to("queue:q", 9));
    let held = world.take(stream);
    world.begin_move(|homes| homes.rules[0].home = 2);
    world.finish_move();
    assert_eq!(world.settle(stream, Action::Ack, &held), 0);
    assert_eq!(bodies(&world.drain(stream)), "old");
    world.quit(stream);
}

#[test]
fn an_outbox_for_a_forgotten_home_does_not_keep_a_move_from_ending() {
    let mut world = World::new([Rule { home: Some(3), ..rule("queue:far") }]);
    world.publish("queue:q", &plain("a"));
    let got = world.receive("queue:q", 1);
    world.cut(1, 3);
    let messages = vec![message("queue:far", "b")];
    world.begin(
        2,
        Call::Commit(CommitRequest {
            id: "c".into(),
            tokens: tokens(&got),
            messages,
            ..Default::default()
        }),
    );
    prepare(&mut world, 2);
    assert!(world.advance_move());
    world.replan();
    world.pass(1_000);
    assert!(!world.advance_move());
    world.plan.brokers[2].forgotten = true;
    world.finish_move();
}

#[test]
fn a_closing_outbox_gives_its_resend_records_to_the_homes_while_others_move() {
    let mut world = World::new([]);
    world.plan.brokers[2].store_and_forward = Some(Default::default());
    world.replan();
    let sent = Body::Append(append("queue:q", 9, 1, &plain("a"), world.now));
    world.send(3, 3, sent.clone());
    world.plan.brokers[2].closing = true;
    prepare(&mut world, 2);
    assert!(world.brokers[&3].home.holdings().unwrap().drained);
    let late = Body::Append(append("queue:q", 9, 2, &plain("b"), world.now));
    assert!(world.send(3, 3, late)[0].retry);

    world.send(2, 1, sent);
    assert_eq!(bodies(&world.receive("queue:q", 9)), "a");
}

/// Every later release must pass this. Never change the sample; add one for a new format.
#[test]
fn a_store_that_was_stopped_in_a_move_opens_and_finishes_it() {
    let mut world = World::with_disks([], 128 << 10);
    world.receive("topic:t d", 1);
    world.publish("topic:t", &plain("a b"));
    world.publish("queue:q", &plain("a b"));
    let got = world.receive("queue:q", 1);
    world.move_all_to(2);
    world.broker(2).0.home.checkpoint();
    world.publish("queue:q", &plain("c"));
    prepare(&mut world, 3);
    world.broker(3).0.home.checkpoint();
    assert!(world.advance_move());
    world.cut(2, 3);
    world.replan();
    world.run();

    for id in [2, 3] {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("samples/moving-1/b{id}"));
        if std::env::var_os("SPANMQ_WRITE_SAMPLE").is_some() && !folder.exists() {
            fs::create_dir_all(&folder).unwrap();
            let disk = &world.brokers[&id].disk;
            for (name, bytes) in disk.contents().into_iter().filter(|it| it.0 != "ballast") {
                fs::write(folder.join(name), bytes).unwrap();
            }
        }
        world.start(id, open_sample(&folder));
        world.cut(2, 3);
    }
    world.join(2, 3);
    world.finish_move();
    world.ack(&got).unwrap();
    world.pass(2_000);
    assert_eq!(bodies(&world.receive("queue:q", 9)), "b c");
    assert_eq!(bodies(&world.receive("topic:t d", 9)), "a b");
}
