//! The first stored sample of log format 2: what that added to queues and their delivery, once in a
//! checkpoint and once in the records after that.
//!
//! Every later release must pass these tests. Never change the sample; add one for a new format.

use std::{fs, path::Path, sync::Arc};

use spanmq_api::internal::v1::{Informed, record::Change};
use spanmq_home::Replay;
use spanmq_store::{Disk, Replayed};

use super::world::*;

/// Each names the destinations of one half of the sample: up to the checkpoint, and after it.
pub const PARTS: [&str; 2] = ["before", "after"];
/// The dead letters of two bodies of this size take over a tenth of [`SMALL_DISK_BYTES`].
const EXPIRED_BYTES: usize = 3_500;
const SMALL_DISK_BYTES: u64 = 64 << 10;

fn rules() -> [Rule; 1] {
    [Rule { home: Some(2), ..rule("topic:far.>") }]
}

fn exclusive(part: &str, consumer_id: &str) -> Subscribe {
    let queue = to(&format!("queue:exclusive.{part}"), 9);
    Subscribe { exclusive: true, consumer_id: consumer_id.into(), ..queue }
}

/// This selector means 8 in version 1 of the language, and 10 in version 0.
fn octal(part: &str) -> Subscribe {
    Subscribe { selector: "n = 010".into(), ..to(&format!("topic:octal.{part} d"), 9) }
}

/// Sends messages whose bodies are their idempotency keys, and returns the duplicates' numbers.
fn send_keys(world: &mut World, part: &str, first: u64, keys: &str) -> Vec<u64> {
    let keyed = |key| with(key, |it| it.idempotency_key = key.into());
    let messages: Vec<_> = keys.split(' ').map(keyed).collect();
    let (queue, series) = (format!("queue:keys.{part}"), part.len() as u64);
    let append =
        Append { known_below: first, ..append(&queue, series, first, &messages, world.now) };
    let answer = world.send(3, 1, Body::Append(append)).pop().unwrap();
    answer.duplicates.iter().flat_map(|it| it.start..it.start + it.count).collect()
}

/// Commits one message twice under one idempotency key, and returns which were duplicates.
fn commit_twice(world: &mut World, part: &str, body: &str) -> Result<Vec<bool>, Reason> {
    let options = with(body, |it| it.idempotency_key = "k".into()).0.options;
    let output = Message { options, ..message(&format!("queue:commit.{part}"), body) };
    let Reply::Committed(response) = world.commit(part, &[], &[output.clone(), output])? else {
        panic!("a commit has another answer");
    };
    Ok(response.duplicates)
}

fn write_sample(folder: &Path) {
    let mut world = World::with_disks(rules(), 1 << 20);
    // So what is redriven to broker 2 stays in the outbox.
    world.seen.congested.insert(2);
    for (part, informed) in PARTS.into_iter().zip([vec![2], vec![2, 3]]) {
        world.broker(1).0.home.log_change(Change::Informed(Informed { brokers: informed }));
        world.subscribe(3, exclusive(part, "chosen"));
        world.subscribe(3, octal(part));
        send_keys(&mut world, part, 1, "a a");
        send_keys(&mut world, part, 3, "b b");
        commit_twice(&mut world, part, "first").unwrap();

        let expiring = with(&" ".repeat(EXPIRED_BYTES), |it| it.ttl = seconds(1));
        world.publish(&format!("queue:expired.{part}"), &[expiring]);
        world.publish(&format!("queue:suspects.{part}"), &plain("a b c"));
        let lost = world.subscribe(3, to(&format!("queue:suspects.{part}"), 2));
        world.vanish(lost);

        let far = world.subscribe(3, to(&format!("topic:far.{part} d"), 9));
        world.publish(&format!("topic:far.{part}"), &plain("redriven"));
        let got = world.take(far);
        world.settle(far, Action::Reject, &got);
        assert_eq!(world.redrive(&format!("queue:dlq.far.{part}")).0, 1);

        world.pass(2_000);
        if part == PARTS[0] {
            world.broker(1).0.home.checkpoint();
            world.run();
        }
    }
    save(&world, 1, folder);
}

/// Writes a broker's store as a sample.
pub fn save(world: &World, broker: u32, folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    let files = world.brokers[&broker].disk.contents();
    for (name, bytes) in files.into_iter().filter(|(name, _)| name != "ballast") {
        fs::write(folder.join(name), bytes).unwrap();
    }
}

fn sample(disk_bytes: u64) -> FakeDisk {
    load("format-2", disk_bytes, write_sample)
}

/// A sample on a disk of this size. With `SPANMQ_WRITE_SAMPLE`, one that is missing is written.
pub fn load(name: &str, disk_bytes: u64, write: impl FnOnce(&Path)) -> FakeDisk {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("samples").join(name);
    if std::env::var_os("SPANMQ_WRITE_SAMPLE").is_some() && !folder.exists() {
        write(&folder);
    }
    let disk = FakeDisk::new(disk_bytes);
    for file in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (name, bytes) =
            (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap());
        assert!(bytes.starts_with(b"spanmq\r\n\x02\0\0\0"), "{name} is not of format 2");
        disk.create(&name).and_then(|()| disk.write(&name, 0, &bytes)).unwrap();
    }
    disk
}

#[test]
fn a_store_of_format_2_opens() {
    let mut world = World::new(rules());
    let wide = world.subscribe(3, to("topic:far.> d", 9));
    let narrow = PARTS.map(|part| world.subscribe(3, to(&format!("topic:far.{part} d"), 9)));
    world.start(1, sample(1 << 20));
    world.pass(5_000);
    assert_eq!(world.brokers[&1].home.informed(), [2, 3]);
    assert_eq!(world.depth("queue:dlq.expired.>"), (2, 0));

    for (part, narrow) in PARTS.into_iter().zip(narrow) {
        let worker = world.subscribe(3, to(&format!("queue:suspects.{part}"), 9));
        let got = world.take(worker);
        assert_eq!((bodies(&got), got[0].count), ("a".into(), 1), "a suspect goes out alone");

        let [other, chosen] = ["other", "chosen"].map(|id| world.subscribe(3, exclusive(part, id)));
        world.publish(&format!("queue:exclusive.{part}"), &plain("x"));
        assert_eq!([other, chosen].map(|it| bodies(&world.take(it))), ["", "x"]);

        world.publish(&format!("topic:octal.{part}"), &[8, 10].map(numbered));
        let stream = world.subscribe(3, octal(part));
        assert_eq!(bodies(&world.take(stream)), "8");

        // Number 2 was a duplicate too, but its producer is known to have heard that.
        assert_eq!(send_keys(&mut world, part, 1, "a a b b"), [4]);
        assert_eq!(commit_twice(&mut world, part, "first"), Ok(vec![false, true]));

        assert_eq!(bodies(&world.take(narrow)), "redriven");
    }
    assert!(world.take(wide).is_empty(), "a letter goes back to its own pattern alone");

    // The relay would notice a reused commit ID itself, so it is made to forget them.
    world.crash(3);
    for part in PARTS {
        assert_eq!(commit_twice(&mut world, part, "other"), Err(Reason::CommitConflict));
    }
}

#[test]
fn its_checkpoint_names_the_informed_brokers() {
    let log = FileLog::open(Arc::new(sample(1 << 20)), 0).unwrap();
    let mut replay = Replay::default();
    let only_checkpoint = |replayed| match replayed {
        Replayed::Checkpoint(_) => replay.apply(replayed),
        Replayed::Record(..) => Ok(()),
    };
    log.replay(only_checkpoint).unwrap();
    let policy = Policy::new(&Plan::default(), 1);
    assert_eq!(Home::resume(log, replay, policy).informed(), [2]);
}

#[test]
fn its_letters_of_expired_messages_count_toward_their_part_of_the_disk() {
    let mut world = World::new(rules());
    world.start(1, sample(SMALL_DISK_BYTES));
    world.pass(5_000);
    assert_eq!(world.depth("queue:dlq.expired.>"), (1, 0));
}
