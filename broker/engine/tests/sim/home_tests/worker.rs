//! A worker that takes one delivery after another sees each key succeed in order, and is charged
//! only for what it may have begun.

use super::world::*;

const Q: &str = "queue:q";
const DLQ: &str = "queue:dlq.q";

fn counts(got: &[Got]) -> String {
    got.iter().map(|got| format!("{}:{}", got.body, got.count)).collect::<Vec<_>>().join(" ")
}

fn timing_out() -> [Rule; 1] {
    [Rule { ack_timeout_ms: Some(9_000), ..rule(Q) }]
}

#[test]
fn a_key_waits_out_the_backoff_of_a_failure() {
    let slow = [Rule { redelivery_delay_ms: Some(20_000), ..rule(Q) }];
    across_restarts_and_a_move(&slow, |world, interrupt| {
        world.publish(Q, &keyed("a0 a1 a2 b0 a3"));
        let worker = world.subscribe(3, to(Q, 32));
        let got = world.take(worker);
        assert_eq!(bodies(&got), "a0 b0");
        world.settle(worker, Action::Ack, &got);
        let got = world.take(worker);
        assert_eq!(bodies(&got), "a1");
        world.settle(worker, Action::Nack, &got);
        interrupt(world);
        world.publish(Q, &keyed("b1"));
        world.pass(10_000);
        assert_eq!(bodies(&world.drain(worker)), "b1");
        world.pass(10_000);
        assert_eq!(bodies(&world.drain(worker)), "a1 a2 a3");
    });
}

#[test]
fn a_worker_that_holds_many_keys_still_gets_what_lies_behind_them() {
    let mut world = World::new([]);
    let message = |key: u64| with(&key.to_string(), |it| it.key = key.to_string());
    world.publish(Q, &(0..300).chain(0..301).map(message).collect::<Vec<_>>());
    let worker = world.subscribe(3, to(Q, 1_000));
    world.pass(10);
    assert_eq!(bodies(&world.take(worker)), numbers(0..301));
}

/// Starts workers until one has nothing to do. Each dies when it reaches `poison`.
fn run_dying_workers(world: &mut World, subscribe: &Subscribe, pause_ms: u64) -> String {
    let mut done = Vec::new();
    'workers: loop {
        let worker = world.subscribe(3, subscribe.clone());
        while let buffer @ [_, ..] = &world.take(worker)[..] {
            for got in buffer {
                if got.body == "poison" {
                    world.vanish(worker);
                    world.pass(pause_ms);
                    continue 'workers;
                }
                assert_eq!(got.count, 1, "{} was charged", got.body);
                assert_eq!(world.settle(worker, Action::Ack, std::slice::from_ref(got)), 0);
                done.push(got.clone());
            }
        }
        return bodies(&done);
    }
}

#[test]
fn a_message_that_kills_its_workers_is_the_only_dead_letter() {
    let together = Subscribe { settles_together: true, ..to(Q, 32) };
    let restarting = Subscribe { consumer_id: "worker".into(), ..to(Q, 32) };
    for (subscribe, pause_ms) in [(to(Q, 32), 2_000), (together, 2_000), (restarting, 100)] {
        let mut world = World::new([]);
        world.publish(Q, &plain(&format!("0 1 poison {}", numbers(2..40))));
        assert_eq!(run_dying_workers(&mut world, &subscribe, pause_ms), numbers(0..40));
        let letters = world.receive(DLQ, 99);
        assert_eq!(bodies(&letters), "poison");
        let deliveries = &letters[0].properties.headers["spanmq-dead-deliveries"];
        assert_eq!(deliveries.value, Some(Value::Integer(10)));
    }
}

#[test]
fn suspects_go_out_alone_and_before_the_rest_of_their_keys() {
    across_restarts_and_a_move(&[], |world, interrupt| {
        world.publish(Q, &keyed("a0 b0 a1 b1 c0"));
        let lost = world.subscribe(3, to(Q, 2));
        world.vanish(lost);
        world.pass(2_000);
        interrupt(world);
        world.pass(2_000);
        let worker = world.subscribe(3, to(Q, 9));
        let first = world.take(worker);
        assert_eq!((counts(&first), first[0].redelivered), ("a0:1".into(), true));
        world.settle(worker, Action::Ack, &first);
        let second = world.take(worker);
        assert_eq!(bodies(&second), "b0");
        assert_eq!(bodies(&world.receive(Q, 9)), "a1 c0");
    });
}

#[test]
fn one_consumer_runs_empty_for_a_suspect_and_another_follows_if_it_is_slow() {
    let mut world = World::new([]);
    let [lost, slow, quick] = [(); 3].map(|()| world.subscribe(3, to(Q, 3)));
    world.publish(Q, &plain(&numbers(0..6)));
    let (suspects, mut held) = (world.take(lost), world.take(quick));
    world.take(slow);
    world.vanish(lost);
    world.pass(2_000);
    world.publish(Q, &plain("x y z"));
    assert!(world.take(slow).is_empty(), "it makes room");
    held.extend(world.take(quick));
    assert_eq!(held.len(), 3, "the others go on");

    world.pass(1_000);
    world.settle(quick, Action::Ack, &held[..1]);
    assert!(world.take(quick).is_empty());
    world.settle(quick, Action::Ack, &held[1..]);
    assert_eq!(bodies(&world.drain(quick)[..2]), bodies(&suspects));
}

#[test]
fn a_consumer_that_settles_together_is_not_left_waiting_for_a_full_batch() {
    let mut world = World::new([]);
    world.publish(Q, &keyed("a0 a1 a2 a3 a4"));
    for expected in ["a0:1 a1:1 a2:1", "a0:1 a1:1 a2:1", "a0:2 a1:1 a2:1"] {
        let worker = world.subscribe(3, Subscribe { settles_together: true, ..to(Q, 3) });
        assert_eq!(counts(&world.take(worker)), expected);
        world.vanish(worker);
        world.pass(2_000);
    }
}

#[test]
fn the_clock_does_not_run_in_the_buffer() {
    across_restarts_and_a_move(&timing_out(), |world, interrupt| {
        world.publish(Q, &plain(&numbers(0..20)));
        let worker = world.subscribe(3, to(Q, 32));
        let buffer = world.take(worker);
        interrupt(world);
        for got in buffer.chunks(1) {
            world.pass(3_000);
            assert_eq!(world.settle(worker, Action::Ack, got), 0);
        }
        assert!(world.take(worker).is_empty());
    });
}

#[test]
fn a_hung_worker_is_charged_for_its_oldest_and_the_rest_go_to_another() {
    let mut world = World::new(timing_out());
    world.publish(Q, &plain("a b c"));
    let (hung, other) = (world.subscribe(3, to(Q, 9)), world.subscribe(2, to(Q, 1)));
    assert_eq!(bodies(&world.take(hung)), "a b c");
    world.pass(9_000);
    assert_eq!(counts(&world.drain(other)), "b:1 c:1");
    world.pass(1_000);
    assert_eq!(counts(&world.drain(other)), "a:2");
    assert!(world.take(hung).is_empty());
}

#[test]
fn a_hung_worker_that_is_alone_is_charged_for_one_message_only() {
    let mut world = World::new(timing_out());
    world.publish(Q, &plain("a b c"));
    let hung = world.subscribe(3, to(Q, 9));
    world.pass(3 * 9_000 + 4_000);
    world.quit(hung);
    assert_eq!(counts(&world.receive(Q, 9)), "a:4 b:1 c:1");
}

#[test]
fn the_oldest_times_out_alone_while_others_are_settled() {
    let mut world = World::new(timing_out());
    world.publish(Q, &plain("a b c"));
    let worker = world.subscribe(3, to(Q, 9));
    let got = world.take(worker);
    world.pass(8_000);
    world.settle(worker, Action::Ack, &got[1..2]);
    world.pass(2_000);
    assert_eq!(counts(&world.take(worker)), "a:2");
    assert_eq!(world.settle(worker, Action::Ack, &got[2..]), 0);
}

fn receive_for(world: &mut World, max_messages: u32, hold_s: u64) -> Vec<Got> {
    let (destination, wait, hold) = (Q.into(), seconds(0), seconds(hold_s));
    let request = ReceiveRequest { destination, max_messages, wait, hold, ..Default::default() };
    let Ok(Reply::Received(batches)) = world.call(Call::Receive(request)) else { panic!() };
    batches.iter().flat_map(unpack).collect()
}

#[test]
fn a_receive_holds_a_key_for_the_time_that_it_asks_and_can_extend_that() {
    for moves in [false, true] {
        let mut world = World::new([Rule { redelivery_delay_ms: Some(0), ..rule(Q) }]);
        world.publish(Q, &keyed("a0 a1"));
        let got = receive_for(&mut world, 9, 5);
        if moves {
            world.move_all_to(2);
        }
        let extend = |hold| Call::Extend(ExtendRequest { tokens: tokens(&got), hold });
        for (hold, held_s) in [(None, 5), (seconds(60), 60), (None, 60)] {
            assert_eq!(world.call(extend(hold)), Ok(Reply::Settled));
            world.pass(held_s * 1_000 - 1);
            assert!(world.receive(Q, 9).is_empty());
        }
        world.pass(1);
        assert_eq!(counts(&world.receive(Q, 9)), "a0:2");
        assert_eq!(world.call(extend(None)), Err(Reason::StaleToken));
        assert_eq!(world.call(extend(seconds(0))), Err(Reason::InvalidRequest));
    }
}

#[test]
fn a_receive_that_loses_several_is_charged_for_none() {
    let mut world = World::new([]);
    world.publish(Q, &plain("a b"));
    assert_eq!(counts(&receive_for(&mut world, 9, 5)), "a:1 b:1");
    world.pass(5_000);
    assert_eq!(counts(&receive_for(&mut world, 9, 5)), "a:1");
    world.pass(6_000);
    assert_eq!([(); 2].map(|()| counts(&world.receive(Q, 9))), ["a:2", "b:1"]);
}

fn exclusive(world: &mut World, broker: u32, name: &str) -> u64 {
    let (consumer_id, generation) = (name.into(), world.now);
    world.subscribe(broker, Subscribe { exclusive: true, consumer_id, generation, ..to(Q, 9) })
}

#[test]
fn the_active_exclusive_consumer_stays_active_though_the_standby_is_back_first() {
    across_restarts_and_a_move(&[], |world, interrupt| {
        let (active, standby) = (exclusive(world, 3, ""), exclusive(world, 2, ""));
        world.publish(Q, &plain("a"));
        assert_eq!(bodies(&world.drain(active)), "a");
        interrupt(world);
        let home = world.home_of(Q);
        world.cut(home, 3);
        world.publish(Q, &plain("b"));
        world.pass(1_500);
        world.join(home, 3);
        world.pass(60_000);
        assert_eq!([active, standby].map(|it| bodies(&world.drain(it))), ["b", ""]);
    });
}

#[test]
fn the_standby_takes_over_from_one_that_does_not_come_back_and_keeps_the_queue() {
    across_restarts(&[], |world, restart| {
        let (active, standby) = (exclusive(world, 1, "active"), exclusive(world, 2, ""));
        world.vanish(active);
        restart(world);
        world.publish(Q, &plain("a"));
        world.pass(5_000);
        assert_eq!(bodies(&world.drain(standby)), "a");
        let late = exclusive(world, 3, "active");
        world.publish(Q, &plain("b"));
        assert_eq!([late, standby].map(|it| bodies(&world.drain(it))), ["", "b"]);
    });
}

#[test]
fn nobody_waits_for_a_nameless_consumer_that_ended_with_its_home() {
    let mut world = World::new([]);
    let (_ended, standby) = (exclusive(&mut world, 1, ""), exclusive(&mut world, 2, ""));
    world.crash(1);
    world.publish(Q, &plain("a"));
    assert_eq!(bodies(&world.drain(standby)), "a");
}

#[test]
fn a_body_that_a_consumer_cannot_read_holds_up_only_its_key() {
    let mut world = World::new([]);
    let large = format!("a{}", "x".repeat(2_000));
    world.publish(Q, &keyed(&format!("{large} a1 b0")));
    let small = world.subscribe(3, Subscribe { max_response_bytes: 1_000, ..to(Q, 9) });
    assert_eq!(bodies(&world.drain(small)), "b0");
    let got = world.receive(Q, 9);
    assert_eq!(bodies(&got), large);
    world.ack(&got).unwrap();
    assert_eq!(bodies(&world.drain(small)), "a1");
}
