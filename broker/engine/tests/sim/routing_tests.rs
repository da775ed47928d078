//! Set pieces for routing, back-pressure and gaps.

use std::collections::BTreeSet;

use spanmq_api::{
    Reason,
    internal::v1::{Lane, Link, Packet, PacketKind, Plan, Target},
    v1::{
        BridgeState, CommitRequest, ConsumeRequest, GapReason, Message, Options, ProduceRequest,
        Pull, Settle, Subscribe, TokenRange,
    },
};
use spanmq_engine::{BrokerId, Effect, Input, Question, Reply, relay::Call};

use super::{plan, producer::Producer, subscriber::Subscriber, world::World};

const HUB_AND_SPOKE: [(BrokerId, BrokerId); 3] = [(1, 2), (3, 2), (4, 2)];

fn hub_and_spoke() -> World {
    World::new(1, &Plan { default_home: 2, ..plan(1, &HUB_AND_SPOKE) })
}

fn run(world: &mut World, ms: u64, producer: &mut Producer, subscribers: &mut [&mut Subscriber]) {
    world.pass(ms, |world| {
        producer.poll(world);
        for subscriber in subscribers.iter_mut() {
            subscriber.poll(world);
        }
    });
}

fn ask(world: &mut World, broker: BrokerId, question: Question) -> Reply {
    let client = world.connect(broker, |client| Input::Ask { client, question }).unwrap();
    let mut answer = None;
    world.until("the answer came", |world| {
        answer = world.receive(client).pop();
        answer.is_some()
    });
    let Some(Effect::Answered { reply, .. }) = answer else { panic!("{answer:?}") };
    reply
}

#[test]
fn a_message_goes_only_toward_its_home_or_a_subscriber() {
    for (transient, expected) in
        [(true, vec![(3, 2), (2, 4)]), (false, vec![(3, 2), (2, 1), (1, 2), (2, 4)])]
    {
        let mut world = World::new(1, &plan(1, &[(1, 2), (3, 2), (4, 2), (5, 4)]));
        let mut wanting = Subscriber::live(&mut world, 4, "topic:a.*");
        let mut other = Subscriber::live(&mut world, 5, "topic:b");
        let mut producer = Producer::new(0, "topic:a.b", transient).at(&mut world, 3);
        producer.publish(&mut world, 1, 16);
        run(&mut world, 500, &mut producer, &mut [&mut wanting, &mut other]);
        let crossed: BTreeSet<_> =
            world.crossings.keys().map(|(_, _, from, to)| (*from, *to)).collect();
        assert_eq!(crossed, expected.into_iter().collect());
        assert_eq!(wanting.numbers_from(0), [1]);
    }
}

#[test]
fn small_messages_of_one_turn_share_a_packet_and_each_counts_on_its_way() {
    let mut world = hub_and_spoke();
    let topics = Vec::from_iter((0..50).map(|n| format!("topic:t.{n}")));
    let mut subscriber = Subscriber::live(&mut world, 3, "topic:t.*");
    let new = |(id, topic): (usize, &String)| Producer::new(id, topic, true).at(&mut world, 1);
    let mut producers = Vec::from_iter(topics.iter().enumerate().map(new));
    // The last is too large for a bundle, and must not pass the others of its producer.
    let mut round = |world: &mut World, last_bytes| {
        let before = world.work(1).packets;
        producers.iter_mut().for_each(|producer| producer.publish(world, 1, 16));
        producers[0].publish(world, 1, last_bytes);
        world.pass(200, |world| {
            producers.iter_mut().for_each(|producer| _ = producer.poll(world));
            subscriber.poll(world);
        });
        world.work(1).packets - before
    };
    round(&mut world, 16);
    let packets = round(&mut world, 10_000);
    assert!(packets < 20, "{packets} packets for 51 messages");
    assert_eq!(subscriber.numbers_from(0), [1, 2, 3, 4]);
    assert!((1..50).all(|id| subscriber.numbers_from(id) == [1, 2]));
    assert_eq!([1, 2].map(|broker| world.counters(broker).forward), [102; 2]);
}

#[test]
fn a_broker_that_has_not_said_that_it_reads_bundles_is_sent_none() {
    let mut world = hub_and_spoke();
    world.hides_bundles = true;
    world.crash(3);
    world.start(3);
    let mut subscriber = Subscriber::live(&mut world, 3, "topic:a");
    let mut producer = Producer::new(0, "topic:a", true).at(&mut world, 1);
    run(&mut world, 2_000, &mut producer, &mut [&mut subscriber]);
    let before = world.bundles;
    producer.publish(&mut world, 3, 16);
    run(&mut world, 200, &mut producer, &mut [&mut subscriber]);
    assert_eq!((subscriber.numbers_from(0), world.bundles), (vec![1, 2, 3], before));
}

#[test]
fn what_no_selector_wants_crosses_no_bridge_toward_it() {
    let mut world = hub_and_spoke();
    let [mut c, mut d] = [(3, "n = 0"), (4, "n = 1")].map(|(broker, selector)| {
        let (destination, selector) = ("topic:a".into(), selector.into());
        Subscriber::with(
            &mut world,
            broker,
            Subscribe { destination, selector, ..Subscribe::default() },
        )
    });
    let mut producer = Producer::new(0, "topic:a", true).at(&mut world, 1);
    run(&mut world, 200, &mut producer, &mut [&mut c, &mut d]);
    producer.publish(&mut world, 6, 16);
    run(&mut world, 200, &mut producer, &mut [&mut c, &mut d]);
    assert_eq!([c.numbers_from(0), d.numbers_from(0)], [[3, 6], [1, 4]]);
    assert_eq!([1, 2, 3, 4].map(|broker| world.counters(broker).enqueue), [6, 4, 2, 2]);
}

#[test]
fn a_live_subscriber_that_confirms_or_pulls_gets_no_more_than_its_credit() {
    let mut world = hub_and_spoke();
    let [mut confirms, mut pulls] = [(2, true), (0, false)].map(|(prefetch, confirm)| {
        let (destination, prefetch) = ("topic:a".into(), Some(prefetch));
        Subscriber::with(
            &mut world,
            3,
            Subscribe { destination, prefetch, confirm, ..Subscribe::default() },
        )
    });
    let mut producer = Producer::new(0, "topic:a", true).at(&mut world, 1);
    run(&mut world, 200, &mut producer, &mut [&mut confirms, &mut pulls]);
    producer.publish(&mut world, 5, 16);
    run(&mut world, 200, &mut producer, &mut [&mut confirms, &mut pulls]);
    assert_eq!((confirms.numbers_from(0), pulls.numbers_from(0)), (vec![1, 2], vec![]));
    assert_eq!((world.counters(3).inflight, world.counters(3).dequeue), (2, 0));

    let settle = Some(Settle { ranges: confirms.tokens.clone(), ..Settle::default() });
    confirms.request(&mut world, ConsumeRequest { settle, ..ConsumeRequest::default() });
    let pull = Some(Pull { count: 1, ..Pull::default() });
    pulls.request(&mut world, ConsumeRequest { pull, ..ConsumeRequest::default() });
    run(&mut world, 200, &mut producer, &mut [&mut confirms, &mut pulls]);
    assert_eq!((confirms.numbers_from(0), pulls.numbers_from(0)), (vec![1, 2, 3, 4], vec![1]));
    assert_eq!((world.counters(3).inflight, world.counters(3).dequeue), (2, 3));

    confirms.disconnect(&mut world);
    assert_eq!(world.counters(3).inflight, 0);
}

#[test]
fn a_delayed_message_is_not_taken_for_a_late_one() {
    let mut world = hub_and_spoke();
    let mut subscriber = Subscriber::live(&mut world, 3, "topic:a");
    let mut producer = Producer::new(0, "topic:a", false).at(&mut world, 1);
    let delay = Some(prost_types::Duration { seconds: 1, nanos: 0 });
    for options in [Some(Options { delay, ..Options::default() }), None] {
        producer.options = Box::new(move |_| options.clone());
        producer.publish(&mut world, 1, 16);
    }
    run(&mut world, 1_500, &mut producer, &mut [&mut subscriber]);
    assert_eq!((subscriber.numbers_from(0), subscriber.gaps()), (vec![2, 1], vec![]));
}

#[test]
fn a_message_larger_than_a_window_still_crosses_each_bridge_once() {
    let mut world = hub_and_spoke();
    let [mut c, mut d] = [3, 4].map(|broker| Subscriber::live(&mut world, broker, "topic:a"));
    let mut producer = Producer::new(0, "topic:a", true).at(&mut world, 1);
    producer.publish(&mut world, 4, 3 << 20);
    run(&mut world, 1_500, &mut producer, &mut [&mut c, &mut d]);
    assert_eq!([c.numbers_from(0), d.numbers_from(0)], [[1, 2, 3, 4]; 2]);
    assert_eq!([1, 2].map(|broker| world.counters(broker).forward), [4, 8]);
}

#[test]
fn a_rewire_under_load_loses_nothing() {
    let mut world = hub_and_spoke();
    let mut subscriber = Subscriber::live(&mut world, 3, "topic:a");
    let mut producer = Producer::new(0, "topic:a", true).at(&mut world, 1);
    let chain = plan(2, &[(1, 4), (4, 3), (3, 2)]);
    for broker in [1, 3, 2, 4] {
        for _ in 0..50 {
            producer.publish(&mut world, 1, 16);
            run(&mut world, 2, &mut producer, &mut [&mut subscriber]);
        }
        world.give_plan(broker, &chain);
    }
    run(&mut world, 1_500, &mut producer, &mut [&mut subscriber]);
    assert_eq!((subscriber.numbers_from(0), subscriber.gaps()), ((1..=200).collect(), vec![]));
}

#[test]
fn an_avoided_link_is_dialled_and_carries_no_message() {
    let avoided = vec![Link { from: 3, to: 1 }];
    let plan = Plan { standby: avoided.clone(), avoided, ..plan(1, &[(1, 2), (3, 2)]) };
    let mut world = World::new(1, &plan);
    let state = |world: &mut World| {
        let Reply::Topology(topology) = ask(world, 2, Question::Topology(None)) else { panic!() };
        topology.bridges[2].state()
    };
    let mut subscriber = Subscriber::live(&mut world, 3, "topic:t");
    let mut producer = Producer::new(0, "topic:t", false).at(&mut world, 1);
    producer.publish(&mut world, 1, 16);
    run(&mut world, 500, &mut producer, &mut [&mut subscriber]);
    let crossed: Vec<_> = world.crossings.keys().map(|(_, _, from, to)| (*from, *to)).collect();
    assert_eq!((crossed, state(&mut world)), (vec![(1, 2), (2, 3)], BridgeState::Standby));
    world.cut(3, 1);
    assert_eq!(state(&mut world), BridgeState::Down);
}

#[test]
fn a_broker_that_was_missed_causes_a_gap_only_if_it_fanned_out() {
    for publishes in [false, true] {
        let mut world = hub_and_spoke();
        let mut producer = Producer::new(0, "topic:b", true).at(&mut world, 1);
        world.cut(1, 2);
        // Two versions, which the missed broker will take one straight after the other.
        let mut first = Subscriber::live(&mut world, 3, "topic:a");
        let mut second = Subscriber::live(&mut world, 3, "topic:b");
        world.step();
        if publishes {
            producer.publish(&mut world, 1, 16);
        }
        world.step();
        world.mend();
        run(&mut world, 2_500, &mut producer, &mut [&mut first, &mut second]);
        assert_eq!(second.gaps().first(), publishes.then_some(&GapReason::Network));
    }
}

#[test]
fn a_new_broker_waits_to_learn_what_the_others_want() {
    let mut world = hub_and_spoke();
    let mut subscriber = Subscriber::live(&mut world, 3, "topic:a");
    let grown = plan(2, &[(1, 2), (3, 2), (4, 2), (5, 1)]);
    (1..=5).for_each(|broker| world.give_plan(broker, &grown));
    let mut producer = Producer::new(0, "topic:a", true).at(&mut world, 5);
    producer.publish(&mut world, 1, 16);
    run(&mut world, 1_500, &mut producer, &mut [&mut subscriber]);
    assert_eq!((subscriber.numbers_from(0), subscriber.gaps()), (vec![1], vec![]));
}

#[test]
fn a_producer_that_moves_causes_gaps_and_never_a_reordering() {
    let mut world = hub_and_spoke();
    let mut subscriber = Subscriber::live(&mut world, 3, "topic:a");
    let mut producer = Producer::new(0, "topic:a", true).at(&mut world, 1);
    let mut publish = |world: &mut World, producer: &mut Producer| {
        producer.publish(world, 1, 16);
        run(world, 300, producer, &mut [&mut subscriber]);
        (subscriber.numbers_from(0), subscriber.gaps())
    };
    publish(&mut world, &mut producer);
    world.cut(1, 2);
    publish(&mut world, &mut producer);
    producer.connect(&mut world, 4);
    assert_eq!(publish(&mut world, &mut producer), (vec![1, 3], vec![GapReason::Network]));
    world.mend();
    let late = (vec![1, 3, 4], vec![GapReason::Network, GapReason::Late]);
    assert_eq!(publish(&mut world, &mut producer), late);
}

#[test]
fn a_slow_subscriber_pauses_its_topic_alone_and_then_is_shed() {
    let mut world = hub_and_spoke();
    let [mut slow, mut quick] =
        [3, 4].map(|broker| Subscriber::live(&mut world, broker, "topic:a"));
    let mut bystander = Subscriber::live(&mut world, 3, "topic:b");
    let mut flood = Producer::new(0, "topic:a", true).at(&mut world, 1);
    let mut other = Producer::new(1, "topic:b", true).at(&mut world, 1);
    slow.is_reading = false;
    flood.publish(&mut world, 200, 60_000);
    run(&mut world, 1_000, &mut flood, &mut [&mut quick]);
    other.publish(&mut world, 1, 16);
    run(&mut world, 100, &mut other, &mut [&mut bystander]);
    assert!(flood.unanswered() > 100, "the flood is held back");
    assert_eq!(bystander.numbers_from(1), [1]);

    run(&mut world, 1_500, &mut flood, &mut [&mut quick]);
    assert_eq!((quick.numbers_from(0).len(), quick.gaps()), (200, vec![]));
    flood.publish(&mut world, 200, 60_000);
    run(&mut world, 600, &mut flood, &mut [&mut quick]);
    assert_eq!(flood.unanswered(), 0, "a shed subscriber slows nobody");

    slow.is_reading = true;
    run(&mut world, 2_500, &mut flood, &mut [&mut slow, &mut quick]);
    assert_eq!(slow.gaps(), [GapReason::Slow]);
    world.history.check(&[]);

    slow.is_reading = false;
    flood.publish(&mut world, 200, 60_000);
    run(&mut world, 1_000, &mut flood, &mut [&mut quick]);
    assert!(flood.unanswered() > 100, "once it has caught up, it is waited for again");
}

#[test]
fn a_broker_out_of_reach_is_waited_for_and_then_left_out_with_a_gap() {
    let mut world = hub_and_spoke();
    let [mut cut_off, mut near] =
        [3, 4].map(|broker| Subscriber::live(&mut world, broker, "topic:a"));
    let mut producer = Producer::new(0, "topic:a", true).at(&mut world, 1);
    world.cut(3, 2);
    producer.publish(&mut world, 100, 60_000);
    run(&mut world, 1_500, &mut producer, &mut [&mut near]);
    assert!(producer.unanswered() > 0);
    run(&mut world, 1_500, &mut producer, &mut [&mut near]);
    assert_eq!(near.numbers_from(0).len(), 100);

    world.mend();
    run(&mut world, 2_500, &mut producer, &mut [&mut cut_off]);
    assert_eq!(cut_off.gaps(), [GapReason::Network]);
    world.history.check(&[]);
}

#[test]
fn a_broker_stops_resending_for_a_stub_after_an_hour() {
    let mut world = hub_and_spoke();
    world.crash(2);
    let client = world
        .connect(1, |client| Input::ProducerConnected { client, address: String::new() })
        .unwrap();
    let messages = vec![Message { destination: "queue:a".into(), ..Message::default() }];
    let request = Box::new(ProduceRequest { messages, ..ProduceRequest::default() });
    world.send(client, Input::Produce { client, request });
    let mut after = |minutes: u64| {
        world.now += minutes * 60_000;
        world.pass(100, |_| {});
        world.receive(client)
    };
    assert!(after(59).is_empty());
    let [Effect::Produced { response, .. }] = &after(1)[..] else { panic!("no outcome") };
    assert_eq!(response.outcomes[0].refusal.as_ref().unwrap().reason, "OUTCOME_UNKNOWN");
}

#[test]
fn a_settle_of_endless_ranges_is_refused() {
    let mut world = hub_and_spoke();
    for destination in ["topic:a", "queue:a"] {
        let mut consumer = Subscriber::live(&mut world, 1, destination);
        let ranges = vec![TokenRange { count: 65_536, ..TokenRange::default() }; 17];
        let settle = Some(Settle { ranges, ..Settle::default() });
        consumer.request(&mut world, ConsumeRequest { settle, ..ConsumeRequest::default() });
        assert!(!consumer.poll(&mut world).is_connected(), "{destination}");
    }
}

#[test]
fn a_commit_that_no_channel_could_carry_is_refused() {
    let mut world = hub_and_spoke();
    let body = bytes::Bytes::from(vec![0; 6_710]);
    let message = |n| Message {
        destination: format!("queue:{n:0250}"),
        body: body.clone(),
        ..Message::default()
    };
    let commit =
        CommitRequest { messages: (0..10_000).map(message).collect(), ..CommitRequest::default() };
    let call = Box::new(Call::Commit(commit));
    let client =
        world.connect(1, |client| Input::Call { client, call, deadline: u64::MAX }).unwrap();
    let [Effect::Close { error: Some(error), .. }] = &world.receive(client)[..] else {
        panic!("it was sent")
    };
    assert_eq!(error.reason(), Reason::TransactionTooLarge);
}

#[test]
fn stats_name_the_brokers_that_do_not_answer() {
    let mut world = hub_and_spoke();
    let _subscriber = Subscriber::live(&mut world, 4, "topic:a.*");
    world.crash(3);
    for (filter, consumers) in [("topic:a.b", [1, 1, 1]), ("topic:z", [0, 0, 0])] {
        let question = Question::Stats(Some(filter.parse().unwrap()));
        let Reply::Stats(stats) = ask(&mut world, 1, question) else { panic!() };
        assert_eq!(stats.unreachable, ["b3"]);
        assert_eq!(stats.brokers.values().map(|c| c.consumers).collect::<Vec<_>>(), consumers);
    }
}

#[test]
fn nonsense_from_a_peer_fails_no_actor() {
    let mut world = hub_and_spoke();
    let mut subscriber = Subscriber::live(&mut world, 1, "topic:a");
    let sessions = [2, 1].map(|broker| world.engine(broker).unwrap().incarnation() << 20);
    for _ in 0..2_000 {
        let rng = &mut world.rng;
        let target = Target {
            takes_bundles: rng.bool(),
            broker: rng.u32(..6),
            source_session: sessions[0],
            target_session: sessions[1],
            sequence: rng.choice([0, 1, 2, u64::MAX]).unwrap(),
            round: rng.u32(..2),
            stamp_ms: rng.u32(..),
            echo_ms: rng.u32(..),
            credit_bytes: rng.u32(..),
            wants_answer: rng.bool(),
        };
        let packet = Packet {
            further: vec![spanmq_api::internal::v1::Summary::default(); rng.usize(..3)],
            source: rng.u32(..6),
            targets: vec![target; rng.usize(..3)],
            hops_left: rng.u32(..3),
            kind: rng.i32(-1..=PacketKind::Hole as i32 + 1),
            lane: rng.i32(-1..=Lane::Live as i32 + 1),
            payload: (0..rng.usize(..12)).map(|_| rng.u8(..24)).collect(),
            more: rng.bool(),
            ids: vec![
                spanmq_api::internal::v1::Ids {
                    series: 1,
                    first: rng.u64(..),
                    count: rng.u32(..),
                    members: rng.u32(..)
                };
                rng.usize(..3)
            ],
            destination: rng.choice(["", "topic:a", "\0"]).unwrap().into(),
        };
        let now = world.now;
        world
            .engine(1)
            .unwrap()
            .handle(Input::Packets { bridge: 2, packets: vec![packet] }, now)
            .unwrap();
        world.step();
    }
    assert!(world.restarts.is_empty() && subscriber.poll(&mut world).is_connected());
}
