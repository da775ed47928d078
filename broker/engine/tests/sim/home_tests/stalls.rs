//! Long jobs neither wait for the disk on the engine's thread, nor keep another queue waiting.

use super::world::*;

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
    let (disk, mut sent) = (world.brokers[&1].disk.clone(), 0);
    while !is_done(world) {
        sent += 1;
        let body = Body::Append(append("queue:other", 7, sent, &plain("m"), world.now));
        world.seen.at(1).push(1, body);
        let reads = disk.reads();
        while world.carry(1, 1) {}
        world.flush(1);
        assert_eq!(disk.reads(), reads, "the engine has read the disk in turn {sent}");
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
