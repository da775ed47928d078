//! One copy for each subscriber, and at most one on each bridge, whatever the shape.

use std::cell::Cell;

use futures::{StreamExt, stream};
use spanmq_client::{Consumer, Message, Producer, Subscription};

use crate::harness::{Network, Shape, eventually, message, take, text};

fn crossed(bridges: &[(&str, u64, u64)]) -> Vec<(String, u64, u64)> {
    bridges.iter().map(|&(name, sent, received)| (name.to_owned(), sent, received)).collect()
}

async fn assert_no_duplicates_dropped(network: &Network) {
    let duplicates = network.counter("duplicates").await;
    assert_eq!(duplicates, vec![0; network.brokers().len()], "one copy came from a filter");
}

/// Publishes a marker, and checks that it is the next thing that each consumer gets.
async fn assert_nothing_more(producer: &Producer, marker: Message<'_>, all: &mut [Consumer]) {
    let id = producer.publish(marker).await.unwrap();
    for consumer in all {
        assert_eq!(message(consumer).await.id(), id);
    }
}

#[tokio::test]
async fn a_hub_sends_one_copy_to_each_spoke() {
    for transient in [false, true] {
        for (publisher, subscribers, crossings) in [
            ("a", ["c", "d"], [("a-b", 1, 0), ("c-b", 0, 1), ("d-b", 0, 1)]),
            ("b", ["c", "d"], [("a-b", 0, 0), ("c-b", 0, 1), ("d-b", 0, 1)]),
            ("a", ["b", "b"], [("a-b", 1, 0), ("c-b", 0, 0), ("d-b", 0, 0)]),
        ] {
            let network = Shape::hub_and_spoke().start().await;
            let mut consumers = Vec::new();
            for broker in subscribers {
                consumers.push(network.subscribe(broker, "topic:t").await);
            }
            let producer = network.producer(publisher).await;
            let once = Message::new("topic:t", "once").transient(transient);
            assert_nothing_more(&producer, once.clone(), &mut consumers).await;
            assert_eq!(network.crossings().await, crossed(&crossings));
            assert_nothing_more(&producer, once, &mut consumers).await;
            assert_no_duplicates_dropped(&network).await;
        }
    }
}

#[tokio::test]
async fn loops_among_the_links_make_no_copies() {
    let triangle = "a-b b-c c-a";
    let ring = "a-b b-c c-d d-e e-a";
    let mesh = "a-b a-c a-d a-e a-f b-c b-d b-e b-f c-d c-e c-f d-e d-f e-f";
    for links in [triangle, ring, mesh] {
        let network = Shape::linked(links).start().await;
        let brokers = network.brokers();
        assert_eq!(network.crossings().await.len(), brokers.len() - 1);
        let (mut producers, mut consumers) = (Vec::new(), Vec::new());
        for broker in &brokers {
            producers.push(network.producer(broker).await);
            consumers.push(network.subscribe(broker, "topic:all").await);
        }
        for transient in [true, false] {
            let mut published = Vec::new();
            for (producer, name) in producers.iter().zip(&brokers) {
                let sent = producer.send(Message::new("topic:all", name).transient(transient));
                published.push(sent.await.unwrap());
            }
            futures::future::try_join_all(published).await.unwrap();
            for consumer in &mut consumers {
                let mut bodies = Vec::new();
                for _ in &brokers {
                    bodies.push(text(message(consumer).await));
                }
                bodies.sort();
                assert_eq!(bodies, brokers, "{links}");
            }
            if transient {
                for (bridge, sent, received) in network.crossings().await {
                    assert_eq!(sent + received, brokers.len() as u64, "{bridge} of {links}");
                }
            }
        }
        assert_nothing_more(&producers[0], Message::new("topic:all", ""), &mut consumers).await;
        assert_no_duplicates_dropped(&network).await;
    }
}

#[tokio::test]
async fn a_message_crosses_a_chain_of_eight() {
    let network = Shape::linked("a-b b-c c-d d-e e-f f-g g-h").start().await;
    let mut far = [network.subscribe("h", "topic:far").await];
    let producer = network.producer("a").await;
    for transient in [false, true] {
        let message = Message::new("topic:far", "x").transient(transient);
        assert_nothing_more(&producer, message, &mut far).await;
    }
    let counts: Vec<_> = network.crossings().await.into_iter().map(|(_, s, r)| (s, r)).collect();
    assert_eq!(counts, [(2, 0); 7]);
}

#[tokio::test]
async fn overlapping_patterns_share_one_copy() {
    let network = Shape::linked("a-b b-c").start().await;
    let mut consumers = Vec::new();
    for pattern in ["topic:a.*", "topic:a.>", "topic:a.b"] {
        consumers.push(network.subscribe("c", pattern).await);
    }
    let producer = network.producer("a").await;
    for (transient, total) in [(false, 1), (true, 2), (false, 3), (true, 4)] {
        let message = Message::new("topic:a.b", "x").transient(transient);
        assert_nothing_more(&producer, message, &mut consumers).await;
        assert_eq!(network.crossings().await, crossed(&[("a-b", total, 0), ("b-c", total, 0)]));
    }

    let deeper = Message::new("topic:a.b.c", "only for the tail wildcard");
    assert_nothing_more(&producer, deeper, &mut consumers[1..2]).await;
    assert_nothing_more(&producer, Message::new("topic:a.b", ""), &mut consumers).await;
}

#[tokio::test]
async fn a_publication_right_after_subscribe_arrives() {
    // With the home at the far end, persistent messages too are fanned out three hops away.
    let network = Shape::linked("a-b b-c c-d").with("defaultHome", "a".into()).start().await;
    let (producer, client) = (network.producer("a").await, network.client("d").await);
    for round in 0..1000 {
        let topic = format!("topic:round.{round}");
        let mut consumer = [client.subscribe(&topic).await.unwrap()];
        let message = Message::new(&topic, "now").transient(round % 2 == 0);
        assert_nothing_more(&producer, message, &mut consumer).await;
    }
}

#[tokio::test]
async fn churn_over_a_flapping_bridge_leaves_no_interest() {
    const PAIRS: usize = 10_000;
    const FLAPS: usize = 4;
    let chain = |links| Shape::linked(links).with("defaultHome", "a".into());
    let network = chain("a-b b-c").start().await;
    let client = network.client("c").await;
    let (pairs, flaps) = (Cell::new(0), Cell::new(0));
    let topic = |n: usize| format!("topic:churn.{}", n % 500);

    // Each goes on until both have done enough, so they overlap however fast the machine is.
    let going = || pairs.get() < PAIRS || flaps.get() < FLAPS;
    let churn = stream::iter((0..).take_while(|_| going())).for_each_concurrent(50, async |n| {
        let consumer = client.subscribe(topic(n)).await.unwrap();
        if n % 2 == 0 {
            consumer.close().await.unwrap();
        }
        pairs.set(pairs.get() + 1);
    });
    let flap = async {
        while going() {
            network.reshape(chain("a-b a-c")).await;
            network.reshape(chain("a-b b-c")).await;
            network.crash("b").await;
            flaps.set(flaps.get() + 2);
        }
    };
    tokio::join!(churn, flap);

    eventually(vec![0; 3], async || network.counter("consumers").await).await;
    let before = network.counter("forward").await;
    for broker in ["a", "b"] {
        let producer = network.producer(broker).await;
        for n in 0..500 {
            producer.send(Message::new(&topic(n), "unwanted").transient(true)).await.unwrap();
        }
        producer.close().await.unwrap();
    }
    assert_eq!(network.counter("forward").await, before);

    let mut wanted = [client.subscribe(topic(0)).await.unwrap()];
    let producer = network.producer("a").await;
    assert_nothing_more(&producer, Message::new(&topic(0), "").transient(true), &mut wanted).await;
}

#[tokio::test]
async fn rewiring_under_load_loses_and_reorders_nothing() {
    let network = Shape::hub_and_spoke().start().await;
    let mut consumer = network.subscribe("d", "topic:t").await;
    let producer = network.producer("a").await;
    let rewired = Cell::new(false);
    let rewire = async {
        for links in ["a-b c-b d-c", "a-c c-b d-a", "a-b c-b d-b"] {
            network.reshape(Shape::linked(links)).await;
        }
        rewired.set(true);
    };
    let traffic = async {
        while !rewired.get() {
            let mut receipts = Vec::new();
            for n in 0..50 {
                receipts.push(producer.send(Message::new("topic:t", &[n])).await.unwrap());
                tokio::task::yield_now().await;
            }
            for receipt in receipts {
                assert_eq!(message(&mut consumer).await.id(), receipt.await.unwrap());
            }
        }
    };
    tokio::join!(rewire, traffic);
}

#[tokio::test]
async fn what_no_selector_wants_crosses_no_bridge_toward_it() {
    let network = Shape::hub_and_spoke().with("defaultHome", "a".into()).start().await;
    let region = |name| Subscription::new("topic:t").selector(format!("region = '{name}'"));
    let mut europe = network.subscribe("c", region("eu")).await;
    let mut america = network.subscribe("d", region("us")).await;
    let producer = network.producer("a").await;
    for transient in [false, true] {
        for name in ["asia", "eu", "us", "asia", "eu"] {
            let message = Message::new("topic:t", name).header("region", name);
            producer.send(message.transient(transient)).await.unwrap();
        }
        producer.flush().await.unwrap();
        assert_eq!(take(&mut europe, 2).await, ["eu", "eu"]);
        assert_eq!(take(&mut america, 1).await, ["us"]);
    }
    let expected = [("a-b", 6, 0), ("c-b", 0, 4), ("d-b", 0, 2)];
    let expected = expected.map(|(name, sent, received)| (name.to_owned(), sent, received));
    assert_eq!(network.crossings().await, expected);
}
