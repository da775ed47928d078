//! Each way in which a confirmed message leaves a queue, and the step that the trace and its
//! counters get for it.

use super::world::*;

const Q: &str = "queue:q";
const DLQ: &str = "queue:dlq.q";
const WEEK_MS: u64 = 7 * 24 * 3_600_000;

/// The steps of the n-th message that was published, after it was first stored.
fn steps(world: &World, n: u64) -> Vec<TraceStep> {
    let series = world.seen.steps[0].1.series;
    let own = world.seen.steps.iter().filter(|(_, ids)| ids.contains(series, n));
    own.map(|(step, _)| *step).skip(1).collect()
}

fn counted(world: &World, step: TraceStep) -> u64 {
    let alike = world.seen.steps.iter().filter(|(other, _)| *other == step);
    alike.map(|(_, ids)| u64::from(ids.count)).sum()
}

fn reason(letter: &Got) -> Value {
    letter.properties.headers["spanmq-dead-reason"].value.clone().unwrap()
}

fn short_lived(body: &str) -> Sent {
    with(body, |it| it.ttl = seconds(5))
}

fn delete(world: &mut World, name: &str) -> Result<Reply, Reason> {
    let Subscribe { destination, durable, .. } = to(name, 0);
    world.call(Call::DeleteQueue(DeleteQueueRequest { destination, durable }))
}

#[test]
fn acknowledged_rejected_and_failed_too_often() {
    let mut world = World::new([Rule { max_deliveries: Some(2), ..rule(Q) }]);
    world.publish(Q, &plain("a b c"));
    let worker = world.subscribe(2, to(Q, 3));
    let got = world.take(worker);
    for (got, action) in got.chunks(1).zip([Action::Ack, Action::Reject, Action::Nack]) {
        world.settle(worker, action, got);
    }
    world.pass(1_000);
    let again = world.take(worker);
    world.settle(worker, Action::Nack, &again);
    assert_eq!(steps(&world, 1), [TraceStep::Acknowledged]);
    assert_eq!(steps(&world, 2), [TraceStep::Rejected, TraceStep::DeadLettered, TraceStep::Stored]);
    assert_eq!(
        steps(&world, 3),
        [TraceStep::Nacked, TraceStep::Nacked, TraceStep::DeadLettered, TraceStep::Stored]
    );
    let reasons: Vec<_> = world.receive(DLQ, 9).iter().map(reason).collect();
    assert_eq!(reasons, ["rejected", "nacked"].map(|it| Value::Text(it.into())));
}

#[test]
fn an_expired_message_is_a_dead_letter_and_can_be_redriven_to_last() {
    across_restarts_and_a_move(&[], |world, interrupt| {
        world.publish(Q, &[short_lived("a")]);
        interrupt(world);
        world.pass(6_000);
        assert!(steps(world, 1).ends_with(&[
            TraceStep::Expired,
            TraceStep::DeadLettered,
            TraceStep::Stored
        ]));
        assert_eq!((world.depth(Q), world.depth(DLQ)), ((0, 0), (1, 0)));
        assert_eq!(world.redrive(DLQ), (1, vec![]));
        world.pass(2 * WEEK_MS);
        assert_eq!(bodies(&world.receive(Q, 9)), "a");
    });
}

#[test]
fn a_message_that_has_expired_on_its_way_is_stored_before_it_leaves() {
    let mut world = World::new([]);
    world.send(2, 1, Body::Append(append(Q, 9, 1, &[short_lived("a")], world.now - 6_000)));
    assert_eq!(steps(&world, 1), [TraceStep::Expired, TraceStep::DeadLettered, TraceStep::Stored]);
}

#[test]
fn a_rule_can_have_expired_messages_dropped_and_a_transient_one_always_is() {
    let mut world = World::new([Rule { drops_expired: Some(true), ..rule(Q) }]);
    world.publish(Q, &[short_lived("a")]);
    let mut transient = append("queue:other", 9, 1, &[short_lived("t")], world.now);
    transient.publication.as_mut().unwrap().transient = true;
    world.send(2, 1, Body::Append(transient));
    world.pass(6_000);
    assert_eq!((steps(&world, 1), world.depth("")), (vec![TraceStep::ExpiredAndDropped], (0, 0)));
    assert_eq!(counted(&world, TraceStep::ExpiredAndDropped), 2);
}

#[test]
fn the_letter_of_an_expired_message_is_kept_for_a_week() {
    across_restarts(&[], |world, restart| {
        world.publish(Q, &[short_lived("a"), short_lived("b")]);
        world.pass(5_000);
        assert_eq!(reason(&world.receive(DLQ, 1)[0]), Value::Text("expired".into()));
        restart(world);
        world.pass(WEEK_MS - 1);
        assert_eq!(world.depth(DLQ), (2, 0));
        world.pass(2_000);
        assert_eq!((world.depth(""), counted(world, TraceStep::LetterDropped)), ((0, 0), 2));
    });
}

#[test]
fn letters_of_expired_messages_take_a_tenth_of_the_disk_and_displace_no_others() {
    const DISK: u64 = 4 << 20;
    for is_far in [false, true] {
        let home = Some(if is_far { 3 } else { 1 });
        let mut world = World::with_disks([Rule { home, ..rule(DLQ) }], DISK);
        world.cut(1, 3);
        world.publish(Q, &plain("rejected"));
        let worker = world.subscribe(2, to(Q, 1));
        let got = world.take(worker);
        world.settle(worker, Action::Reject, &got);
        world.quit(worker);
        for round in 0..60 {
            let answers = world.publish(Q, &vec![short_lived(&format!("{round:<10000}")); 10]);
            assert!(answers.iter().all(|it| it.refusal.is_none()), "{answers:?}");
            world.pass(7_000);
            if round % 20 == 10 {
                world.broker(1).0.home.checkpoint();
                world.run();
                world.crash(1);
                world.cut(1, 3);
            }
        }
        world.join(1, 3);
        world.pass(2_000);
        let kept = world.list(DLQ).queues.remove(0);
        assert!((DISK / 11..DISK / 10 + 200).contains(&kept.bytes), "{kept:?}");
        assert_eq!(kept.depth + counted(&world, TraceStep::LetterDropped), 601);
        let reader = world.subscribe(2, to(DLQ, 9));
        let letters = world.drain(reader);
        assert_eq!([&letters[0].body, &letters[letters.len() - 1].body], ["rejected", "59"]);
    }
}

#[test]
fn dropped_for_room_purged_deleted_and_moved() {
    let when_full = Some(WhenFull::DropOldest.into());
    let mut world = World::new([Rule { max_bytes: Some(9), when_full, ..rule(Q) }]);
    world.publish(Q, &plain("a b c"));
    let held = world.receive(Q, 1);
    world.publish(Q, &plain("d"));
    let purge = PurgeQueueRequest { destination: Q.into(), ..Default::default() };
    assert_eq!(world.call(Call::PurgeQueue(purge)), Ok(Reply::Affected(2)));
    world.move_all_to(2);
    assert_eq!(delete(&mut world, Q), Ok(Reply::Affected(held.len() as u64)));
    let rest = [2, 3, 4].map(|n| steps(&world, n));
    assert_eq!(rest, [[TraceStep::Dropped], [TraceStep::Purged], [TraceStep::Purged]]);
    assert_eq!(
        steps(&world, 1),
        [TraceStep::Released, TraceStep::Moved, TraceStep::Released, TraceStep::Deleted]
    );
}

#[test]
fn a_purge_counts_what_it_has_no_time_to_name() {
    let mut world = World::new([]);
    (0..5).for_each(|_| _ = world.publish(Q, &plain("a b")));
    world.broker(1).0.home.trace_as_purged(Q, 1);
    world.run();
    assert_eq!([8, 9, 10].map(|n| steps(&world, n).len()), [0, 1, 1]);
    assert_eq!(counted(&world, TraceStep::Purged), 10);
}

/// Has the subscription dead-letter one message, and leaves it without a consumer.
fn dead_letter_from(world: &mut World, name: &str) {
    let worker = world.subscribe(3, to(name, 1));
    world.publish("topic:t.a", &[numbered(1)]);
    let got = world.take(worker);
    world.settle(worker, Action::Reject, &got);
    world.quit(worker);
}

/// With the dead letters at the topic's home, and at another.
fn near_and_far() -> [World; 2] {
    [1, 2].map(|home| World::new([Rule { home: Some(home), ..rule("queue:dlq.>") }]))
}

#[test]
fn a_redrive_keeps_a_letter_that_has_nowhere_to_go() {
    for mut world in near_and_far() {
        dead_letter_from(&mut world, "topic:t.* d");
        delete(&mut world, "topic:t.* d").unwrap();
        assert_eq!(world.redrive("queue:dlq.t.a"), (0, vec![(1, Reason::NotFound)]));

        let picky = Subscribe { selector: "n = 2".into(), ..to("topic:t.* d", 1) };
        let picky = world.subscribe(3, picky);
        assert_eq!(world.redrive("queue:dlq.t.a"), (0, vec![(1, Reason::SubscriptionConflict)]));
        world.quit(picky);
        delete(&mut world, "topic:t.* d").unwrap();

        let worker = world.subscribe(3, to("topic:t.* d", 1));
        assert_eq!(world.redrive("queue:dlq.t.a"), (1, vec![]));
        assert_eq!((bodies(&world.drain(worker)), world.depth("")), ("1".into(), (0, 0)));
        assert_eq!(counted(&world, TraceStep::Redriven), 1);
    }
}

#[test]
fn a_redrive_keeps_a_letter_whose_home_is_away_or_does_not_answer() {
    let [_, mut world] = near_and_far();
    dead_letter_from(&mut world, "topic:t.* d");
    world.cut(1, 2);
    assert_eq!(world.redrive("queue:dlq.t.a"), (0, vec![(1, Reason::Unavailable)]));

    world.join(1, 2);
    world.run();
    let request = RedriveQueueRequest { destination: "queue:dlq.t.a".into(), ..Default::default() };
    let call = world.begin(3, Call::RedriveQueue(request));
    world.carry(3, 2);
    world.flush(2);
    assert!(world.seen.channels.remove(&(2, 1)).is_some_and(|lookup| !lookup.is_empty()));
    world.pass(4_000);
    let Ok(Reply::Redriven(response)) = &world.seen.replies[&call] else { panic!() };
    assert_eq!((response.redriven, response.kept[0].count), (0, 1));
}

#[test]
fn a_redrive_reaches_only_the_subscription_that_failed() {
    for mut world in near_and_far() {
        let other = world.subscribe(3, to("topic:t.> d", 1));
        dead_letter_from(&mut world, "topic:t.* d");
        assert_eq!(bodies(&world.drain(other)), "1");
        assert_eq!(world.redrive("queue:dlq.t.a"), (1, vec![]));
        assert!(world.take(other).is_empty());
        assert_eq!(bodies(&world.receive("topic:t.* d", 9)), "1");
    }
}
