//! What the Rust client does when brokers and connections fail.

use std::time::{Duration, Instant};

use futures::future::try_join_all;
use spanmq_client::{Client, Consumer, GapReason, Message, Producer, Reason, Receipt};

use crate::harness::{
    Network, PATIENCE, Proxy, Shape, gap, in_time, message, message_after_restart, text,
};

async fn client(servers: String, timeout: Duration) -> Client {
    Client::builder(servers).timeout(timeout).connect().await.unwrap()
}

/// A client on `a` by way of a proxy, with `c` to fall back on.
async fn proxied(network: &Network) -> (Proxy, Client) {
    let proxy = Proxy::to(network.address("a")).await;
    let client = client(format!("{},{}", proxy.address, network.address("c")), PATIENCE).await;
    (proxy, client)
}

async fn send_numbers(producer: &Producer, numbers: std::ops::Range<u32>) -> Vec<Receipt> {
    let mut receipts = Vec::new();
    for n in numbers {
        receipts.push(producer.send(Message::new("topic:t", &n.to_string())).await.unwrap());
    }
    receipts
}

#[tokio::test]
async fn clients_come_back_by_themselves_after_a_crash_or_a_restart() {
    let network = Shape::linked("a-b").start().await;
    let client = network.client("b").await;
    let mut consumer = client.subscribe("topic:t.*").await.unwrap();
    let (near, far) = (client.producer().await.unwrap(), network.producer("a").await);
    for crash in [true, false, true] {
        if crash {
            network.crash("b").await
        } else {
            network.restart("b").await
        }
        // A broker that is stopping may first see its neighbour go.
        while gap(&mut consumer).await != GapReason::Reconnected {}
        for producer in [&near, &far] {
            let id = producer.publish(Message::new("topic:t.x", "again")).await.unwrap();
            assert_eq!(message_after_restart(&mut consumer).await.id(), id);
        }
    }
}

#[tokio::test]
async fn a_subscriber_hears_that_a_broker_on_its_path_restarted() {
    let network = Shape::linked("a-b").start().await;
    let mut consumer = network.subscribe("b", "topic:t").await;
    network.fill("b", "topic:t", 0..1).await;
    message(&mut consumer).await;
    network.crash("a").await;
    assert_eq!(gap(&mut consumer).await, GapReason::Network);

    let transient = Message::new("topic:t", "x").transient(true);
    let id = network.producer("a").await.publish(transient).await.unwrap();
    assert_eq!(message_after_restart(&mut consumer).await.id(), id);
}

#[tokio::test]
async fn what_was_published_but_not_confirmed_is_resent_elsewhere_and_published_once() {
    let network = Shape::hub_and_spoke().start().await;
    let mut consumer = network.subscribe("d", "topic:t").await;
    let (proxy, client) = proxied(&network).await;
    let producer = client.producer().await.unwrap();

    proxy.mute();
    let mut receipts = send_numbers(&producer, 0..100).await;
    let mut delivered = Vec::new();
    for _ in 0..100 {
        delivered.push(message(&mut consumer).await);
    }
    drop(proxy);
    receipts.extend(send_numbers(&producer, 100..200).await);
    for _ in 100..200 {
        delivered.push(message(&mut consumer).await);
    }

    let ids: Vec<_> = delivered.iter().map(|delivery| delivery.id()).collect();
    assert_eq!(try_join_all(receipts).await.unwrap(), ids);
    assert!(delivered.into_iter().map(text).eq((0..200).map(|n| n.to_string())));
    assert!(network.counter("duplicates").await.iter().sum::<u64>() >= 100, "nothing was resent");
}

#[tokio::test]
async fn persistent_messages_outlive_their_producers_brokers() {
    const ROUND: u32 = 10_000;
    let network = Shape::hub_and_spoke().start().await;
    let mut consumer = network.subscribe("d", "topic:t").await;
    let servers = format!("{},{}", network.address("a"), network.address("c"));
    let producer = client(servers, PATIENCE).await.producer().await.unwrap();

    let produce = async {
        for (round, broker) in (0..).zip(["a", "c", "a"]) {
            let mut receipts = send_numbers(&producer, round * ROUND..(round + 1) * ROUND).await;
            // The first batch is through, and the rest are on their way.
            receipts.swap_remove(0).await.unwrap();
            network.crash(broker).await;
        }
        producer.flush().await.unwrap();
    };
    let consume = async {
        for n in 0..3 * ROUND {
            assert_eq!(text(message_after_restart(&mut consumer).await), n.to_string());
        }
    };
    tokio::join!(produce, consume);
    let last = producer.publish(Message::new("topic:t", "last")).await.unwrap();
    assert_eq!(message_after_restart(&mut consumer).await.id(), last);
}

#[tokio::test]
async fn a_transient_message_is_never_resent() {
    let network = Shape::hub_and_spoke().start().await;
    let mut consumer = network.subscribe("d", "topic:t").await;
    let (proxy, client) = proxied(&network).await;
    let producer = client.producer().await.unwrap();
    let transient = |body| Message::new("topic:t", body).transient(true);

    proxy.mute();
    let receipt = producer.send(transient("first")).await.unwrap();
    assert_eq!(text(message(&mut consumer).await), "first");
    drop(proxy);
    assert_eq!(receipt.await.unwrap_err().reason(), Reason::OutcomeUnknown);
    assert_eq!(producer.flush().await.unwrap_err().reason(), Reason::OutcomeUnknown);

    producer.publish(transient("second")).await.unwrap();
    assert_eq!(text(message(&mut consumer).await), "second");
}

#[tokio::test]
async fn a_connection_that_falls_silent_is_given_up() {
    let network = Shape::linked("a-c").start().await;
    let (proxy, client) = proxied(&network).await;
    let mut consumer = client.subscribe("topic:t").await.unwrap();
    proxy.mute();
    assert_eq!(gap(&mut consumer).await, GapReason::Reconnected);

    let id = client.producer().await.unwrap().publish(Message::new("topic:t", "x")).await.unwrap();
    assert_eq!(message(&mut consumer).await.id(), id);
}

#[tokio::test]
async fn every_call_ends_by_its_deadline_when_the_broker_hangs() {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let network = Shape::single().start().await;
    let client = client(network.address("a"), TIMEOUT).await;
    let (producer, flooder) = (client.producer().await.unwrap(), client.producer().await.unwrap());
    let mut consumer = client.subscribe("topic:quiet").await.unwrap();
    let leaving = client.subscribe("topic:quiet").await.unwrap();

    let frozen = network.freeze("a");
    let start = Instant::now();
    let flood = async {
        for _ in 0..100 {
            flooder.send(Message::new("topic:flood", &vec![0; 1 << 20])).await?;
            if start.elapsed() > TIMEOUT {
                break;
            }
        }
        flooder.close().await
    };
    let all = async {
        tokio::join!(
            producer.publish(Message::new("topic:t", "x")),
            client.subscribe("topic:t"),
            client.producer(),
            consumer.receive_within(TIMEOUT),
            leaving.close(),
            flood,
        )
    };
    let (published, subscribed, opened, received, closed, flooded) = in_time("all", all).await;
    assert!(start.elapsed() >= TIMEOUT);
    assert_eq!(published.unwrap_err().reason(), Reason::OutcomeUnknown);
    assert_eq!(subscribed.unwrap_err().reason(), Reason::TimedOut);
    assert_eq!(opened.unwrap_err().reason(), Reason::TimedOut);
    assert!(received.unwrap().is_none());
    assert_eq!(closed.unwrap_err().reason(), Reason::TimedOut);
    assert!(flooded.is_err());

    drop(frozen);
    in_time("the producer to work again", async {
        while producer.publish(Message::new("topic:t", "x")).await.is_err() {}
    })
    .await;
}

#[tokio::test]
async fn after_a_crash_every_open_consumer_is_declared_again_and_no_closed_one() {
    const OPEN: usize = 1000;
    let network = Shape::single().start().await;
    let client = network.client("a").await;
    let subscribe_all = || try_join_all((0..OPEN).map(|_| client.subscribe("topic:t")));
    let mut open = subscribe_all().await.unwrap();
    try_join_all(subscribe_all().await.unwrap().into_iter().map(Consumer::close)).await.unwrap();

    network.crash("a").await;
    for consumer in &mut open {
        assert_eq!(gap(consumer).await, GapReason::Reconnected);
    }
    assert_eq!(network.counter("consumers").await, [OPEN as u64]);
    let id = client.producer().await.unwrap().publish(Message::new("topic:t", "x")).await.unwrap();
    for consumer in &mut open {
        assert_eq!(message(consumer).await.id(), id);
    }
}
