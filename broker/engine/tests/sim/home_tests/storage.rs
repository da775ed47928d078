//! A home and its disk: compaction, a full disk, and the stored sample of the format.

use std::{fs, path::Path};

use spanmq_engine::Wiring;
use spanmq_home::examination::Examination;
use spanmq_store::Disk;

use super::world::*;

fn used_bytes(world: &World) -> usize {
    let files = world.brokers[&1].disk.contents();
    files.iter().filter(|(name, _)| *name != "ballast").map(|(_, bytes)| bytes.len()).sum()
}

fn kilobytes(count: usize) -> Vec<Sent> {
    vec![(Properties::default(), " ".repeat(1000)); count]
}

#[test]
fn old_messages_do_not_pin_what_passes_them() {
    let mut world = World::with_disks([], 4 << 20);
    world.receive("topic:t slow", 1);
    let consumer = world.subscribe(2, to("queue:busy", 100));
    for round in 0..400 {
        world.publish("queue:idle", &[numbered(round)]);
        world.publish("topic:t", &[numbered(round)]);
        world.publish("queue:busy", &kilobytes(100));
        assert_eq!(world.drain(consumer).len(), 100);
        world.pass(500);
        assert!(used_bytes(&world) < 1_500_000, "{} bytes in round {round}", used_bytes(&world));
    }
    world.crash(1);
    for name in ["queue:idle", "topic:t slow"] {
        assert_eq!(bodies(&world.receive(name, 1000)), numbers(0..400));
    }
}

#[test]
fn one_live_message_does_not_pin_its_batch() {
    let mut world = World::with_disks([], 8 << 20);
    let consumer =
        world.subscribe(2, Subscribe { selector: "n IS NULL".into(), ..to("queue:q", 500) });
    for round in 0..100 {
        world.publish("queue:q", &[kilobytes(100), vec![numbered(round)], kilobytes(100)].concat());
        assert_eq!(world.drain(consumer).len(), 200);
        world.pass(500);
    }
    assert!(used_bytes(&world) < 2_000_000);
    world.crash(1);
    world.pass(2_000);
    let rest = world.subscribe(3, to("queue:q", 500));
    assert_eq!(bodies(&world.take(rest)), numbers(0..100));
}

#[test]
fn a_full_disk_refuses_drains_and_recovers_unaided() {
    for filled_by_others in [false, true] {
        let mut world = World::with_disks([], 1 << 20);
        let mut stored = 0;
        let refusal = loop {
            match world.publish("queue:q", &kilobytes(10)).pop().unwrap().refusal {
                Some(refusal) => break refusal,
                None => stored += 10,
            }
            if filled_by_others && stored == 600 {
                world.brokers[&1].disk.fill(true);
            }
        };
        assert!(refusal.reason == "DISK_FULL" && refusal.message.contains("b1") && stored >= 600);

        world.crash(1);
        let consumer = world.subscribe(2, to("queue:q", 32));
        assert_eq!(world.drain(consumer).len(), stored);
        world.pass(3_000);
        assert_eq!(world.publish("queue:q", &plain("again")).pop().unwrap().refusal, None);
        assert_eq!(bodies(&world.take(consumer)), "again");
    }
}

#[test]
fn producers_are_told_even_when_nothing_can_be_written() {
    let mut world = World::with_disks([], 1 << 20);
    world.run();
    world.brokers[&1].disk.fill(true);
    assert!(world.publish("queue:stuck", &kilobytes(100)).is_empty());
    assert!(world.publish("queue:stuck", &plain("behind")).is_empty());
    assert_eq!(
        world.publish("queue:q", &plain("a"))[0].refusal.as_ref().unwrap().reason,
        "DISK_FULL"
    );

    world.brokers[&1].disk.fill(false);
    world.pass(1_000);
    let refused: Vec<_> = world.answers().iter().map(|it| it.refusal.is_some()).collect();
    assert_eq!((refused, world.depth("")), (vec![false, true], (100, 0)));
}

#[test]
fn a_disk_is_called_full_only_once_it_refuses() {
    let mut world = World::with_disks([], 4 << 20);
    world.publish("queue:q", &kilobytes(100));
    assert!(!world.brokers[&1].home.is_disk_full());
    while world.publish("queue:q", &kilobytes(100)).iter().all(|it| it.refusal.is_none()) {}
    assert!(world.brokers[&1].home.is_disk_full());
}

/// How many kilobytes the destinations take in turn, until one is refused for a minute.
fn fill(world: &mut World, destinations: &[&str]) -> usize {
    let mut takes = |to: &&&str| {
        (0..2).any(|_| {
            let is_taken = world.publish(to, &kilobytes(20)).iter().all(|it| it.refusal.is_none());
            world.pass(if is_taken { 100 } else { 60_000 });
            is_taken
        })
    };
    20 * destinations.iter().cycle().take_while(&mut takes).count()
}

#[test]
fn what_is_drained_from_a_full_disk_can_be_used_again_however_it_lay() {
    for queues in [&["queue:a", "queue:b"][..], &["queue:a", "queue:b", "queue:c", "queue:d"]] {
        let mut world = World::with_disks([], 16 << 20);
        let each = fill(&mut world, queues) / queues.len();
        let consumer = world.subscribe(2, to("queue:a", 500));
        let drained = world.drain(consumer).len();
        assert!(drained >= each && each > 10_000 / queues.len());
        let again = fill(&mut world, &["queue:b"]);
        assert!(again > drained * 3 / 4, "{again} after {drained}");

        world.crash(1);
        world.pass(3_000);
        let rest = world.subscribe(2, to("queue:b", 500));
        assert!((each - 20..each + 20).contains(&(world.drain(rest).len() - again)));
    }
}

#[test]
fn a_compaction_copies_little_in_one_turn_and_may_be_cut_short() {
    let mut world = World::with_disks([], 256 << 20);
    for _ in 0..60 {
        world.publish("queue:kept", &kilobytes(300));
        world.publish("queue:gone", &kilobytes(700));
    }
    let purge = PurgeQueueRequest { destination: "queue:gone".into(), ..Default::default() };
    world.call(Call::PurgeQueue(purge)).unwrap();
    let (before, mut slices) = (used_bytes(&world), 0);
    let logged = |world: &World| world.brokers[&1].home.log().usage().replay_bytes;
    for _ in 0..100 {
        let earlier = logged(&world);
        world.now += 500;
        world.read(1);
        world.flush(1);
        let copied = logged(&world).saturating_sub(earlier);
        assert!(copied < 1_500_000, "{copied}");
        slices += usize::from(copied > 500_000);
        world.write(1);
        if slices == 2 && copied > 500_000 {
            world.crash(1);
        }
    }
    assert!(slices > 4 && used_bytes(&world) < before * 3 / 4, "{slices} {}", used_bytes(&world));
    let consumer = world.subscribe(2, to("queue:kept", 500));
    assert_eq!(world.drain(consumer).len(), 18_000);
}

#[test]
fn an_abandoned_subscription_is_named_early_and_stops_no_other_queue() {
    let mut world = World::with_disks([], 16 << 20);
    let findings = |world: &World| -> Vec<_> {
        let wiring = Wiring::new(world.plan.clone(), "b1").unwrap();
        let mut exam = Examination::new(wiring.policy(), None, world.now);
        world.brokers[&1].home.examine(&mut exam);
        let all = exam.finish([].into_iter()).findings.into_iter();
        all.filter(|it| it.problem.contains("\"abandoned\"")).map(|it| it.cause()).collect()
    };
    world.receive("topic:t abandoned", 1);
    world.publish("topic:t", &kilobytes(100));
    assert_eq!(findings(&world), [Cause::NoConsumer]);
    (0..70).for_each(|_| _ = world.publish("topic:t", &kilobytes(100)));
    assert!(findings(&world).contains(&Cause::VolumeNearlyFull));
    fill(&mut world, &["topic:t"]);
    assert!(findings(&world).contains(&Cause::DiskFull) && world.brokers[&1].home.is_disk_full());
    let refusal = world.publish("topic:t", &plain("more")).pop().unwrap().refusal.unwrap();
    assert!(refusal.reason == "DISK_FULL" && refusal.message.contains("subscription to topic:t"));
    assert_eq!(world.commit("c", &[], &[message("topic:t", "more")]), Err(Reason::DiskFull));

    let consumer = world.subscribe(2, to("queue:busy", 100));
    for _ in 0..400 {
        world.publish("queue:busy", &kilobytes(50));
        assert_eq!(world.drain(consumer).len(), 50);
        world.pass(500);
    }
}

#[test]
fn a_rule_deletes_what_has_had_no_consumer_and_counts_its_messages() {
    let unused = |pattern| Rule { delete_unused_after_ms: Some(600_000), ..rule(pattern) };
    let mut world = World::new([unused("queue:a.>"), unused("topic:>")]);
    world.subscribe(2, to("queue:a.attached", 0));
    world.receive("topic:t left", 1);
    let all = ["queue:a.attached", "queue:a.left", "queue:a.polled", "queue:no-rule", "topic:t"];
    let names =
        |world: &mut World| Vec::from_iter(world.list("").queues.into_iter().map(|it| it.name));
    for minute in 0..13 {
        assert!(minute > 9 || minute == 0 || names(&mut world) == all);
        if minute < 9 {
            all.iter().for_each(|to| _ = world.publish(to, &plain("x")));
        }
        let visitor = world.subscribe(3, to("queue:a.polled", 0));
        world.quit(visitor);
        world.pass(60_000);
    }
    world.crash(1);
    assert_eq!(names(&mut world), ["queue:a.attached", "queue:a.polled", "queue:no-rule"]);
    let deleted = world.seen.steps.iter().filter(|(step, _)| *step == TraceStep::Deleted);
    assert_eq!(deleted.map(|(_, ids)| ids.count).sum::<u32>(), 18);
}

#[test]
fn a_token_from_a_lost_disk_settles_no_new_message() {
    let mut world = World::new([]);
    world.publish("queue:q", &plain("old"));
    let old = world.receive("queue:q", 1);
    world.start(1, FakeDisk::new(1 << 20));
    world.publish("queue:q", &plain("new"));
    assert_eq!(bodies(&world.receive("queue:q", 1)), "new");
    assert_eq!(world.ack(&old), Err(Reason::StaleToken));
}

#[test]
fn restarts_do_not_leave_segments_behind() {
    let mut world = World::new([]);
    for _ in 0..40 {
        world.crash(1);
        world.pass(1_500);
    }
    assert!(world.brokers[&1].disk.list().unwrap().len() < 15);
}

fn sample_rules() -> [Rule; 2] {
    [
        Rule { home: Some(2), ..rule("queue:far") },
        Rule { redelivery_delay_ms: Some(50_000), ..rule("queue:>") },
    ]
}

/// Makes the same history before a checkpoint and after it.
fn write_sample(folder: &Path) {
    let mut world = World::with_disks(sample_rules(), 128 << 10);
    world.plan.rules[0].home = Some(9);
    world.replan();
    for part in ["before", "after"] {
        let queue = format!("queue:{part}");
        let subscribe =
            Subscribe { selector: "n > 0".into(), ..to(&format!("topic:{part}.> d"), 0) };
        world.subscribe(3, subscribe);
        world.publish(&format!("topic:{part}.x"), &[0, 1].map(numbered));
        world.publish(&queue, &plain("purged"));
        world
            .call(Call::PurgeQueue(PurgeQueueRequest {
                destination: queue.clone(),
                ..Default::default()
            }))
            .unwrap();
        world.publish(&queue, &plain("acked nacked usual"));
        let got = world.receive(&queue, 2);
        world
            .call(Call::Nack(NackRequest { tokens: tokens(&got[1..]), ..Default::default() }))
            .unwrap();
        let messages = [
            with("high", |it| (it.priority, it.idempotency_key) = (Some(9), "k".into())),
            with("expired", |it| it.ttl = seconds(1)),
            with("late", |it| it.delay = seconds(90)),
        ];
        world.publish(&queue, &messages);
        world.commit(part, &got[..1], &[message("queue:far", part)]).unwrap();
        if part == "before" {
            world.broker(1).0.home.checkpoint();
            world.run();
        }
    }
    fs::create_dir_all(folder).unwrap();
    for (name, bytes) in
        world.brokers[&1].disk.contents().into_iter().filter(|it| it.0 != "ballast")
    {
        fs::write(folder.join(name), bytes).unwrap();
    }
}

pub fn open_sample(folder: &Path) -> FakeDisk {
    let disk = FakeDisk::new(1 << 20);
    for file in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = file.file_name().into_string().unwrap();
        disk.create(&name).and_then(|()| disk.write(&name, 0, &fs::read(file.path())?)).unwrap();
    }
    disk
}

/// Every later release must pass this. Never change the sample; add one for a new format.
#[test]
fn a_store_of_format_1_opens() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("samples/format-1");
    if std::env::var_os("SPANMQ_WRITE_SAMPLE").is_some() && !folder.exists() {
        write_sample(&folder);
    }
    let mut world = World::new(sample_rules());
    world.start(1, open_sample(&folder));
    world.pass(5_000);
    for part in ["before", "after"] {
        let queue = format!("queue:{part}");
        world.publish(&queue, &plain("a resend"));
        world.sequences.insert(queue.clone(), 8);
        world.publish(&queue, &[with("a repeat", |it| it.idempotency_key = "k".into())]);
        world.commit(part, &[], &[message(&queue, "a repeat")]).unwrap();
        assert_eq!(bodies(&world.receive(&queue, 9)), "high usual");
        let stream = world.subscribe(
            3,
            Subscribe { selector: "n > 0".into(), ..to(&format!("topic:{part}.> d"), 9) },
        );
        assert_eq!(bodies(&world.take(stream)), "1");
    }
    assert_eq!(bodies(&world.receive("queue:far", 9)), "before after");
    world.pass(90_000);
    for queue in ["queue:before", "queue:after"] {
        let got = world.receive(queue, 9);
        assert_eq!((bodies(&got), got[0].count), ("nacked late".into(), 2));
    }
}
