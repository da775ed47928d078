//! Reading a home out, and adding that to another network.

use bytes::Bytes;
use prost::Message as _;
use spanmq_api::internal::v1::BackupPart;

use super::world::*;

/// Quick to make, for a test that makes many.
const SMALL_DISK: u64 = 256 << 10;

pub fn read(world: &mut World, broker: &str, outboxes: bool, cursor: Bytes) -> BackUpResponse {
    let request = BackUpRequest { broker: broker.into(), outboxes, cursor, ..Default::default() };
    let Ok(Reply::BackedUp(response)) = world.call(Call::BackUp(request)) else { panic!() };
    response
}

pub fn restore(world: &mut World, id: &str, part: &Bytes) -> Result<Reply, Reason> {
    world.call(Call::Restore(RestoreRequest { id: id.into(), part: part.clone() }))
}

#[test]
fn a_backup_of_a_growing_queue_ends_and_a_restore_takes_each_part_once_and_in_order() {
    let mut world = World::new([]);
    let large = |number: u64| number.to_string() + &" ".repeat(600_000);
    let publish =
        |world: &mut World, n| world.publish("queue:q", &[(Properties::default(), large(n))]);
    (0..5).for_each(|number| _ = publish(&mut world, number));
    let (mut parts, mut cursor) = (Vec::new(), Bytes::new());
    loop {
        let response = read(&mut world, "b1", false, cursor);
        parts.extend(response.parts);
        cursor = response.cursor;
        if cursor.is_empty() {
            break;
        }
        (0..3).for_each(|_| _ = publish(&mut world, 99));
    }

    let mut world = World::new([Rule { home: Some(2), ..rule("queue:q") }]);
    assert_eq!(restore(&mut world, "r", &parts[1]), Err(Reason::OutOfSequence));
    let counts = [0, 0, 1, 0, 2, 2].map(|part| restore(&mut world, "r", &parts[part]).unwrap());
    assert_eq!(counts, [2, 0, 2, 0, 1, 0].map(Reply::Affected));
    let stream = world.subscribe(1, to("queue:q", 9));
    let got = world.drain(stream);
    assert_eq!(bodies(&got), numbers(0..5));
    assert!(got.iter().all(|it| it.redelivered));
}

#[test]
fn what_waits_in_an_outbox_is_restored_and_what_is_restored_is_not_fanned_out() {
    let mut world = World::new([Rule { home: Some(2), ..rule("queue:far") }]);
    world.receive("topic:t d", 1);
    world.publish("topic:t", &plain("a"));
    world.cut(1, 2);
    world.commit("c", &[], &[message("queue:a", "b"), message("queue:far", "c")]).unwrap();
    let parts = [false, true].map(|outboxes| read(&mut world, "b1", outboxes, Bytes::new()).parts);

    let mut world = World::new([]);
    parts.iter().flatten().for_each(|part| _ = restore(&mut world, "r", part).unwrap());
    for (name, body) in [("topic:t d", "a"), ("queue:a", "b"), ("queue:far", "c")] {
        assert_eq!(bodies(&world.receive(name, 9)), body);
    }
    assert_eq!(world.seen.fanned_out, [""; 0]);
}

fn step(
    world: &mut World,
    broker: u32,
    step: BackUpStep,
    outboxes: bool,
    cursor: Bytes,
) -> Result<BackUpResponse, Reason> {
    let (broker, snapshot, step) = (format!("b{broker}"), "s".into(), step.into());
    let reply =
        world.call(Call::BackUp(BackUpRequest { broker, outboxes, cursor, snapshot, step }))?;
    let Reply::BackedUp(response) = reply else { panic!() };
    Ok(response)
}

pub fn tell(world: &mut World, broker: u32, what: BackUpStep) -> Result<(), Reason> {
    step(world, broker, what, false, Bytes::new()).map(drop)
}

/// A new network with what the sealed snapshots of these brokers hold.
pub fn restored(world: &mut World, brokers: &[u32], disk_bytes: u64) -> World {
    let mut new = World::with_disks([], disk_bytes);
    for (outboxes, broker) in
        [false, true].into_iter().flat_map(|it| brokers.iter().map(move |id| (it, *id)))
    {
        let mut cursor = Some(Bytes::new());
        while let Some(from) = cursor {
            let response = step(world, broker, BackUpStep::Read, outboxes, from).unwrap();
            response.parts.iter().for_each(|part| _ = restore(&mut new, "r", part).unwrap());
            cursor = Some(response.cursor).filter(|it| !it.is_empty());
        }
    }
    new
}

fn pass_on(world: &mut World, from: &str, to: &str) {
    let got = world.receive(from, 1);
    world.commit("", &got, &[message(to, &got[0].body)]).unwrap();
}

/// The job goes round: by a commit within a home and one to another, as a dead letter, and back.
#[test]
fn snapshots_hold_a_job_whenever_it_moves() {
    let queues = ["queue:in", "queue:near", "queue:far", "queue:dlq.far"];
    let moves: [fn(&mut World); 4] = [
        |it| pass_on(it, "queue:in", "queue:near"),
        |it| pass_on(it, "queue:near", "queue:far"),
        |it| {
            let tokens = tokens(&it.receive("queue:far", 1));
            it.call(Call::Nack(NackRequest { tokens, ..Default::default() })).unwrap();
        },
        |it| {
            let redrive =
                RedriveQueueRequest { destination: "queue:dlq.far".into(), ..Default::default() };
            it.call(Call::RedriveQueue(redrive)).unwrap();
        },
    ];
    let (begin, seal) = (BackUpStep::Begin, BackUpStep::Seal);
    // Each of the first eight bits says whether a move or a step of the backup comes next.
    for order in (0..1 << 9).filter(|order: &u32| (order & 0xff).count_ones() == 4) {
        let far = Rule { home: Some(2), max_deliveries: Some(1), ..rule("queue:far") };
        let mut world = World::with_disks([far], SMALL_DISK);
        world.publish("queue:in", &plain("job"));
        let first = 1 + (order >> 8);
        let mut steps = [(1, begin), (2, begin), (first, seal), (3 - first, seal)].into_iter();
        let mut moves = moves.iter();
        for bit in 0..8 {
            match order >> bit & 1 {
                0 => moves.next().unwrap()(&mut world),
                _ => steps
                    .next()
                    .map(|(broker, what)| tell(&mut world, broker, what))
                    .unwrap()
                    .unwrap(),
            }
        }
        let mut new = restored(&mut world, &[1, 2], SMALL_DISK);
        let copies = queues.map(|queue| new.depth(queue).0);
        assert_ne!(copies, [0; 4], "order {order:b}");
        assert!(copies[0] + copies[1] <= 1, "a commit within a home is whole or absent: {order:b}");
    }
}

#[test]
fn a_snapshot_keeps_its_segments_through_compaction_and_until_it_goes() {
    for is_released in [true, false] {
        let mut world = World::with_disks([], 16 << 20);
        let large =
            |number: u64| (Properties::default(), number.to_string() + &" ".repeat(200_000));
        (0..20).for_each(|number| _ = world.publish("queue:q", &[large(number)]));
        for what in [BackUpStep::Begin, BackUpStep::Seal] {
            tell(&mut world, 1, what).unwrap();
        }
        let consumer = world.subscribe(1, to("queue:q", 9));
        for number in 20..60 {
            world.publish("queue:q", &[large(number)]);
            world.drain(consumer);
            world.pass(2_000);
        }
        let mut new = restored(&mut world, &[1], 16 << 20);
        let stream = new.subscribe(1, to("queue:q", 9));
        assert_eq!(bodies(&new.drain(stream)), numbers(0..20));

        match is_released {
            true => tell(&mut world, 1, BackUpStep::Release).map(|()| world.pass(5_000)).unwrap(),
            false => world.pass(400_000),
        }
        assert!(world.brokers[&1].home.log().usage().segments.values().sum::<u64>() < 2 << 20);
        assert_eq!(tell(&mut world, 1, BackUpStep::Read), Err(Reason::NotFound));
    }
}

#[test]
fn a_snapshot_is_read_only_if_it_is_whole() {
    let mut world = World::new([]);
    world.publish("queue:q", &plain("a"));
    tell(&mut world, 1, BackUpStep::Begin).unwrap();
    assert_eq!(tell(&mut world, 1, BackUpStep::Read), Err(Reason::InvalidRequest));
    world.crash(1);
    assert_eq!(tell(&mut world, 1, BackUpStep::Seal), Err(Reason::NotFound));

    // Once it is sealed, a move takes nothing from it.
    for what in [BackUpStep::Begin, BackUpStep::Seal] {
        tell(&mut world, 1, what).unwrap();
    }
    world.move_all_to(2);
    assert_eq!(restored(&mut world, &[1], SMALL_DISK).depth("queue:q"), (1, 0));
}

#[test]
fn a_part_that_makes_no_sense_is_refused() {
    let mut world = World::new([]);
    world.publish("queue:q", &plain("a"));
    let good = read(&mut world, "b1", false, Bytes::new()).parts.remove(0);
    let changes: [fn(&mut BackupPart); 7] = [
        |it| it.created = None,
        |it| it.created.as_mut().unwrap().role = 9,
        |it| it.created.as_mut().unwrap().pattern = "queue:>".into(),
        |it| it.messages[0].destination = "queue:other".into(),
        |it| it.messages[0].packed.truncate(1),
        |it| it.messages[0].first_sequence = u64::MAX,
        |it| it.messages_before = u64::MAX,
    ];
    for change in changes {
        let mut part = BackupPart::decode(good.clone()).unwrap();
        change(&mut part);
        assert_eq!(
            restore(&mut world, "r", &part.encode_to_vec().into()),
            Err(Reason::InvalidRequest)
        );
    }
    assert_eq!(world.depth(""), (1, 0));
}
