//! Reading a home out, and adding that to another network.

use bytes::Bytes;
use prost::Message as _;
use spanmq_api::internal::v1::BackupPart;

use super::world::*;

fn read(world: &mut World, broker: &str, outboxes: bool, cursor: Bytes) -> BackUpResponse {
    let request = BackUpRequest { broker: broker.into(), outboxes, cursor };
    let Ok(Reply::BackedUp(response)) = world.call(Call::BackUp(request)) else { panic!() };
    response
}

fn restore(world: &mut World, id: &str, part: &Bytes) -> Result<Reply, Reason> {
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
