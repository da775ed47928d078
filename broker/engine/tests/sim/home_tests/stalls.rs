//! Long jobs keep no other queue waiting. The world checks each turn's work, and that no engine
//! reads its disk.

use super::{editing, world::*};

const LONG: &str = "queue:long";
const COUNT: u64 = 60_000;

fn with_backlog() -> World {
    let mut world = World::with_disks([], 256 << 20);
    let reply = |id: u64| with(&" ".repeat(100), |it| it.correlation_id = format!("ID:{id}"));
    for first in (0..COUNT).step_by(500) {
        world.publish(LONG, &Vec::from_iter((first..first + 500).map(reply)));
    }
    world
}

/// Takes turns until `is_done`. In each, a message is published to another queue.
fn beside_another_queue(world: &mut World, other: u64, is_done: impl Fn(&mut World) -> bool) {
    let mut sent = 0;
    while !is_done(world) {
        sent += 1;
        let body = Body::Append(append("queue:other", 7, sent, &plain("m"), world.now));
        world.seen.at(1).push(1, body);
        while world.carry(1, 1) {}
        world.flush(1);
        world.read(1);
        world.write(1);
        world.now += 1;
        let got = world.stream(other).got.len() as u64;
        assert!(got + 4 >= sent && sent < 2_000, "{got} of {sent}");
    }
    assert!(sent > 20, "{sent}");
}

#[test]
fn a_scan_delays_no_other_queue() {
    for selector in ["JMSCorrelationID = 'ID:59999'", "JMSCorrelationID LIKE '%:59999'"] {
        let mut world = with_backlog();
        world.crash(1);
        let other = world.subscribe(1, to("queue:other", 2_000));
        let scan = world.open(1, Subscribe { selector: selector.into(), ..to(LONG, 1) });
        beside_another_queue(&mut world, other, |world| !world.stream(scan).got.is_empty());
    }
}

#[test]
fn a_redrive_delays_no_other_queue() {
    let mut world = with_backlog();
    let worker = world.subscribe(1, to(LONG, 1_000));
    while world.depth(LONG) != (0, 0) {
        let got = world.take(worker);
        world.settle(worker, Action::Reject, &got);
    }
    world.crash(1);
    let other = world.subscribe(1, to("queue:other", 2_000));
    let request =
        RedriveQueueRequest { destination: "queue:dlq.long".into(), ..Default::default() };
    let call = world.begin(1, Call::RedriveQueue(request));
    beside_another_queue(&mut world, other, |world| world.seen.replies.contains_key(&call));
    assert_eq!(world.depth(LONG), (COUNT, 0));
}

#[test]
fn a_removal_a_move_and_a_bounded_purge_delay_no_other_queue() {
    let mut world = with_backlog();
    let other = |world: &mut World, call| {
        world.crash(1);
        let other = world.subscribe(1, to("queue:other", 2_000));
        let call = world.begin(1, call);
        beside_another_queue(world, other, |world| world.seen.replies.contains_key(&call));
        world.seen.replies.remove(&call).unwrap().unwrap()
    };
    let done = |count| Reply::Edited { count, kept: Vec::new() };
    let remove = editing::remove(LONG, "JMSCorrelationID LIKE '%7'");
    assert_eq!(other(&mut world, remove), done(COUNT / 10));

    let mut world = with_backlog();
    assert_eq!(other(&mut world, editing::move_to(LONG, "TRUE", "queue:new")), done(COUNT));
    assert_eq!((world.depth(LONG), world.depth("queue:new")), ((0, 0), (COUNT, 0)));

    let mut world = with_backlog();
    let purge = editing::purge_listed(&mut world, LONG);
    world.publish(LONG, &plain("later"));
    assert_eq!(other(&mut world, purge), Reply::Affected(COUNT));
}

#[test]
fn a_checkpoint_takes_many_turns_and_misses_no_change_between_them() {
    const QUEUES: u64 = 12_000;
    let (mut world, name) = (with_backlog(), |number: u64| format!("queue:n.{number}"));
    let mut sent = vec![0; QUEUES as usize + 500];
    let mut send = |world: &mut World, number: u64| {
        sent[number as usize] += 1;
        let it = append(&name(number), number, sent[number as usize], &plain("m"), world.now);
        world.seen.at(1).push(1, Body::Append(it));
    };
    for number in 0..QUEUES {
        send(&mut world, number);
        (number % 500 == 0).then(|| world.run());
    }
    let worker = world.subscribe(1, to(LONG, 5_000));
    let mut held = world.take(worker);
    world.broker(1).0.home.begin_checkpoint();
    let mut turns = 0;
    while world.brokers[&1].home.is_checkpointing() {
        // Queues grow, appear and go, before and behind the page that is being encoded.
        let [grows, goes] = [QUEUES + 500, QUEUES].map(|end| world.random.u64(..end));
        send(&mut world, grows);
        let destination = name(goes);
        world.begin(1, Call::DeleteQueue(DeleteQueueRequest { destination, ..Default::default() }));
        let acknowledged = Vec::from_iter(held.drain(..100).step_by(1 + turns % 2));
        world.begin(1, Call::Ack(AckRequest { tokens: tokens(&acknowledged), resent: false }));
        while world.carry(1, 1) {}
        world.flush(1);
        turns += 1;
    }
    assert!(turns > 20, "{turns}");
    world.quit(worker);
    let contents = |world: &mut World| {
        let depths =
            Vec::from_iter((0..QUEUES + 500).map(|it| world.broker(1).0.home.depth(&name(it))));
        let home = &mut world.broker(1).0.home;
        (depths, home.depth(LONG), home.live_bytes())
    };
    let before = contents(&mut world);
    world.crash(1);
    assert!(contents(&mut world) == before);
    let worker = world.subscribe(1, to(LONG, 5_000));
    world.pass(5_000);
    assert_eq!(Some(world.drain(worker).len() as u64), before.1);
}

/// Each job finds nothing in memory, and needs the messages themselves.
#[test]
fn what_a_request_needs_from_the_disk_is_fetched_first() {
    fn purge(world: &mut World, held: &[Got]) {
        world.ack(held).unwrap();
        let request = PurgeQueueRequest { destination: LONG.into(), ..Default::default() };
        world.call(Call::PurgeQueue(request)).unwrap();
    }
    fn back_up(world: &mut World) {
        let request = BackUpRequest { broker: "b1".into(), ..Default::default() };
        let Ok(Reply::BackedUp(read)) = world.call(Call::BackUp(request)) else { panic!() };
        assert_eq!(read.messages, 1_000);
    }
    fn nack(world: &mut World, held: &[Got]) {
        world.call(Call::Nack(NackRequest { tokens: tokens(held), ..Default::default() })).unwrap();
    }
    // With what each leaves in the queue, and among the dead letters.
    type Job = fn(&mut World, &[Got]);
    let jobs: [(Job, [u64; 2]); 7] = [
        (purge, [0, 0]),
        (|world, _| back_up(world), [1_000, 0]),
        (nack, [990, 10]),
        (|world, held| _ = world.ack(held).unwrap(), [990, 0]),
        (|world, held| _ = world.commit("c", held, &[]).unwrap(), [990, 0]),
        (|world, _| _ = world.publish(LONG, &plain(&"m".repeat(50_000))), [958, 0]),
        (|world, _| world.move_all_to(2), [1_000, 0]),
    ];
    let rule = Rule {
        max_deliveries: Some(1),
        max_bytes: Some(1_010_000),
        when_full: Some(WhenFull::DropOldest.into()),
        ..rule(LONG)
    };
    for (number, (job, left)) in jobs.into_iter().enumerate() {
        for is_restarted in [false, true] {
            let mut world = World::new([rule.clone()]);
            world.publish(LONG, &vec![(Properties::default(), "m".repeat(1_000)); 1_000]);
            let held = world.receive(LONG, 10);
            match is_restarted {
                true => world.crash(1),
                // What has been read is dropped once nothing has happened for a while.
                false => world.pass(5_000),
            }
            job(&mut world, &held);
            let home = &world.brokers[&world.plan.default_home].home;
            let depths = [LONG, "queue:dlq.long"].map(|it| home.depth(it).unwrap_or(0));
            assert_eq!(depths, left, "job {number}, restarted: {is_restarted}");
        }
    }
}
