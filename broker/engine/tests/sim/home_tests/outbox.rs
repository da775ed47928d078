//! What an outbox has confirmed and its home cannot take. It waits, or becomes a dead letter.

use spanmq_api::internal::v1::StoreAndForward;

use super::world::*;

const FAR: &str = "queue:far";
const DLQ: &str = "queue:dlq.far";

/// Broker 1 stores and forwards, and broker 2 is the home of what is far.
fn world() -> World {
    let mut world = World::new([FAR, "topic:far"].map(|it| Rule { home: Some(2), ..rule(it) }));
    world.plan.brokers[0].store_and_forward = Some(StoreAndForward::default());
    world.replan();
    world
}

fn limit(world: &mut World, pattern: &str, max_bytes: u64, when_full: WhenFull) {
    let (max_bytes, when_full) = (Some(max_bytes), Some(when_full.into()));
    world.plan.rules.push(Rule { max_bytes, when_full, ..rule(pattern) });
    world.replan();
}

/// The two ways into the outbox of broker 1.
const WAYS: [fn(&mut World, &str, &[Sent]); 2] = [
    |world, to, sent| {
        let answers = world.send(1, 1, Body::Append(append(to, 9, 1, sent, world.now)));
        assert!(matches!(answers[..], [Appended { refusal: None, retry: false, .. }]));
    },
    |world, to, sent| {
        let outputs = sent.iter().map(|(properties, body)| Message {
            options: properties.options.clone(),
            ..message(to, body)
        });
        let messages: Vec<_> = outputs.chain([message("queue:a", "near")]).collect();
        world.commit("c", &[], &messages).unwrap();
    },
];

fn counted(world: &World, step: TraceStep) -> u32 {
    world.seen.steps.iter().filter(|it| it.0 == step).map(|it| it.1.count).sum()
}

fn waiting(world: &mut World) -> u64 {
    world.list("").outboxes.iter().map(|it| it.depth).sum()
}

fn assert_only_letter(world: &mut World, body: &str, reason: &str) {
    let letters = world.receive(DLQ, 9);
    assert_eq!(bodies(&letters), body);
    let given = &letters[0].properties.headers["spanmq-dead-reason"].value;
    assert_eq!(*given, Some(Value::Text(reason.into())));
    assert_eq!((counted(world, TraceStep::DeadLettered), waiting(world)), (1, 0));
}

#[test]
fn a_message_that_can_never_fit_becomes_a_dead_letter_and_displaces_nothing() {
    let policies = [WhenFull::DropOldest, WhenFull::Block, WhenFull::Refuse];
    for (send, when_full) in WAYS.iter().flat_map(|way| policies.map(|it| (way, it))) {
        for (to, name) in [(FAR, FAR), ("topic:far", "topic:far d")] {
            let mut world = world();
            world.receive(name, 1);
            world.cut(1, 2);
            send(&mut world, to, &plain("a too-large b"));
            limit(&mut world, to, 9, when_full);
            world.join(1, 2);
            world.pass(1_000);
            assert_eq!(bodies(&world.receive(name, 9)), "a b");
            assert_only_letter(&mut world, "too-large", "too-large");
        }
    }
}

#[test]
fn a_message_that_expires_on_the_way_becomes_a_dead_letter() {
    for send in WAYS {
        let mut world = world();
        world.cut(1, 2);
        send(&mut world, FAR, &[with("late", |it| it.ttl = seconds(5))]);
        world.pass(60_000);
        assert_eq!(waiting(&mut world), 1);
        world.join(1, 2);
        world.pass(2_000);
        assert_eq!((world.depth(FAR), counted(&world, TraceStep::Expired)), ((0, 0), 1));
        assert_only_letter(&mut world, "late", "expired");
    }
}

#[test]
fn what_a_full_queue_would_refuse_waits_in_the_outbox() {
    for send in WAYS {
        let mut world = world();
        limit(&mut world, FAR, 3, WhenFull::Refuse);
        world.publish(FAR, &plain("a"));
        send(&mut world, FAR, &plain("b c"));
        world.pass(60_000);
        assert_eq!((waiting(&mut world), counted(&world, TraceStep::Posted)), (2, 2));
        world.crash(2);
        world.pass(3_000);
        let consumer = world.subscribe(3, to(FAR, 9));
        assert_eq!((bodies(&world.drain(consumer)), waiting(&mut world)), ("a b c".into(), 0));
    }
}

#[test]
fn what_a_full_disk_refuses_waits_in_the_outbox() {
    for send in WAYS {
        let mut world = world();
        world.start(2, FakeDisk::new(1 << 20));
        let large = || [(Properties::default(), " ".repeat(100_000))];
        while world.publish(FAR, &large())[0].refusal.is_none() {}
        send(&mut world, FAR, &[(Properties::default(), "kept".to_owned() + &large()[0].1)]);
        world.pass(1_000);
        assert_eq!(waiting(&mut world), 1);
        let purge = PurgeQueueRequest { destination: FAR.into(), ..Default::default() };
        world.call(Call::PurgeQueue(purge)).unwrap();
        world.pass(10_000);
        assert_eq!(bodies(&world.receive(FAR, 9)), "kept");
    }
}

fn reject(world: &mut World, name: &str) {
    let tokens = tokens(&world.receive(name, 1));
    world.call(Call::Nack(NackRequest { tokens, reject: true, ..Default::default() })).unwrap();
}

#[test]
fn a_dead_letter_that_can_never_fit_waits_for_an_empty_queue() {
    let mut world = world();
    limit(&mut world, DLQ, 9, WhenFull::DropOldest);
    world.publish(DLQ, &plain("a"));
    world.publish(FAR, &plain("letter"));
    reject(&mut world, FAR);
    world.publish(DLQ, &plain("b"));
    world.pass(1_000);
    assert_eq!((waiting(&mut world), counted(&world, TraceStep::Dropped)), (1, 0));
    let got = world.receive(DLQ, 9);
    assert_eq!(bodies(&got), "a b");
    world.ack(&got).unwrap();
    world.pass(1_000);
    assert_only_letter(&mut world, "letter", "rejected");
}

#[test]
fn a_redriven_message_whose_subscription_goes_meanwhile_is_a_dead_letter_again() {
    let mut world = world();
    world.receive("topic:far d", 1);
    world.publish("topic:far", &plain("job"));
    reject(&mut world, "topic:far d");
    world.seen.congested.insert(2);
    assert_eq!(world.redrive(DLQ), (1, vec![]));
    let delete = DeleteQueueRequest { destination: "topic:far".into(), durable: "d".into() };
    world.call(Call::DeleteQueue(delete)).unwrap();
    world.seen.congested.clear();
    world.pass(1_000);
    assert_eq!((world.depth(DLQ), counted(&world, TraceStep::DeadLettered)), ((1, 0), 2));

    world.receive("topic:far d", 1);
    assert_eq!(world.redrive(DLQ), (1, vec![]));
    assert_eq!(bodies(&world.receive("topic:far d", 1)), "job");
}

#[test]
fn an_option_of_a_later_release_outlasts_a_dead_lettering_and_a_redrive() {
    let (mut world, unknown) = (world(), b"\x9a\x06\x05later");
    let mut append = append(FAR, 9, 1, &plain("m"), world.now);
    let packed = [&[10, 0x12, 8][..], unknown, b"\x01m"].concat();
    append.publication.as_mut().unwrap().packed = packed.clone().into();
    world.send(3, 2, Body::Append(append));
    reject(&mut world, FAR);
    assert_eq!(world.redrive(DLQ), (1, vec![]));
    let browse = BrowseQueueRequest { destination: FAR.into(), ..Default::default() };
    let Ok(Reply::Browsed { batches, .. }) = world.call(Call::BrowseQueue(browse)) else {
        panic!()
    };
    assert_eq!(batches[0].packed, packed);
}
