//! Consumers of queues and durable subscriptions: shares, pulls, settling and reconnects.

use std::time::Duration;

use futures::{FutureExt, future::try_join_all};
use serde_json::json;
use spanmq_client::{Client, Delivery, Event, GapReason, Message, Reason, Subscription};
use tokio::task::yield_now;

use crate::harness::{PATIENCE, Proxy, Shape, eventually, gap, message, numbers, take, text};

fn marks(delivery: &Delivery) -> (bool, u32) {
    (delivery.is_redelivered(), delivery.delivery_count())
}

#[tokio::test]
async fn shares_are_fair_wherever_consumers_are() {
    let network = Shape::chain().start().await;
    let mut consumers = Vec::new();
    for broker in ["a", "c", "c"] {
        consumers.push(network.subscribe(broker, "queue:q").await);
    }
    network.fill("a", "queue:q", 0..30).await;
    for consumer in &mut consumers {
        take(consumer, 10).await;
    }
    assert_eq!(network.size("queue:q").await, (0, 0));
}

#[tokio::test]
async fn a_consumer_gets_the_rest_on_another_broker() {
    let network = Shape::hub_and_spoke().start().await;
    for (name, durable) in [("queue:q", ""), ("topic:t", "mine")] {
        let subscription = || Subscription::new(name).durable(durable);
        let mut first = network.subscribe("c", subscription()).await;
        network.fill("a", name, 0..200).await;
        assert_eq!(take(&mut first, 100).await, numbers(0..100));
        first.close().await.unwrap();
        network.crash("b").await;

        let mut second = network.subscribe("d", subscription()).await;
        assert_eq!(take(&mut second, 100).await, numbers(100..200));
        assert_eq!(network.size(name).await, (0, 0));
    }
    assert_eq!(network.counter("duplicates").await, [0; 4]);
}

#[tokio::test]
async fn a_clean_close_costs_its_prefetched_messages_nothing() {
    let rule = json!([{"match": "queue:q", "maxDeliveries": 2}]);
    let network = Shape::chain().rules(rule).start().await;
    network.fill("a", "queue:q", 0..150).await;
    let subscribe = || network.subscribe("c", Subscription::new("queue:q").prefetch(100));
    for round in 0..10 {
        let mut consumer = subscribe().await;
        let first = message(&mut consumer).await;
        assert_eq!((marks(&first), text(first.clone())), ((false, 1), round.to_string()));
        first.ack();
        consumer.close().await.unwrap();
        assert_eq!(network.size("queue:>").await, (149 - round, 0));
    }

    let mut consumer = subscribe().await;
    let seen = message(&mut consumer).await;
    consumer.close().await.unwrap();
    assert_eq!(seen.ack().await.unwrap_err().reason(), Reason::Quit);
    let mut consumer = subscribe().await;
    for number in 10..150 {
        let delivery = message(&mut consumer).await;
        delivery.ack();
        assert_eq!((marks(&delivery), text(delivery)), ((number == 10, 1), number.to_string()));
    }
}

#[tokio::test]
async fn a_full_queue_and_a_deaf_consumer_hold_up_nothing_else() {
    let rule = json!([{"match": "queue:full", "maxBytes": "64Ki"}]);
    let network = Shape::chain().rules(rule).start().await;
    let (near, far) = (network.client("a").await, network.client("c").await);
    let _deaf = far.subscribe(Subscription::new("queue:deaf").prefetch(1000)).await.unwrap();
    let mut steady = far.subscribe("queue:steady").await.unwrap();
    let producer = near.producer().await.unwrap();
    for _ in 0..200 {
        producer.send(Message::new("queue:full", &[0; 1000])).await.unwrap();
        producer.send(Message::new("queue:deaf", &vec![0; 128 << 10])).await.unwrap();
    }
    for number in numbers(0..100) {
        producer.publish(Message::new("queue:steady", &number)).await.unwrap();
        assert_eq!(take(&mut steady, 1).await, [number]);
    }
    let full = near.queues("queue:full").await.unwrap().queues.remove(0);
    assert!((1..=64 << 10).contains(&full.bytes), "{full:?}");

    take(&mut far.subscribe("queue:full").await.unwrap(), 200).await;
    producer.close().await.unwrap();
}

#[tokio::test]
async fn other_queues_are_served_while_selectors_scan_a_backlog() {
    let network = Shape::single().start().await;
    let (client, mut steady) =
        (network.client("a").await, network.subscribe("a", "queue:steady").await);
    network.fill("a", "queue:long", 0..100_000).await;
    let producer = client.producer().await.unwrap();
    producer.publish(Message::new("queue:long", "last").header("colour", "red")).await.unwrap();
    // The home serves them in this order, so the last one's delivery ends the scans.
    let scan =
        |it| client.subscribe(Subscription::new("queue:long").selector(format!("colour = '{it}'")));
    let mut scanning =
        try_join_all(["a", "b", "c", "d", "e", "f", "g", "h"].map(scan)).await.unwrap();
    scanning.push(scan("red").await.unwrap());

    producer.publish(Message::new("queue:steady", "through")).await.unwrap();
    assert_eq!(take(&mut steady, 1).await, ["through"]);
    assert_eq!(network.size("queue:long").await, (100_001, 0), "the scans had ended");
    assert_eq!(take(&mut scanning[8], 1).await, ["last"]);
}

#[tokio::test]
async fn a_pull_takes_one_message_and_a_withdrawn_one_takes_none() {
    let network = Shape::chain().start().await;
    let mut puller = network.subscribe("c", Subscription::new("queue:q").prefetch(0)).await;
    assert!(puller.try_receive().await.unwrap().is_none());
    assert!(puller.receive_within(Duration::from_millis(50)).await.unwrap().is_none());
    network.fill("a", "queue:q", 0..300).await;
    eventually((300, 0), async || network.size("queue:q").await).await;

    for number in 0..10 {
        // It is given up before its pull is written, while the message is on its way, or after.
        let mut receive = Box::pin(puller.receive());
        assert!((&mut receive).now_or_never().is_none());
        for _ in 0..number {
            yield_now().await;
        }
        std::thread::sleep(Duration::from_millis(50));
        drop(receive);
        eventually((300 - number, 0), async || network.size("queue:q").await).await;
        let Some(Event::Message(delivery)) = puller.try_receive().await.unwrap() else {
            panic!("a message is waiting");
        };
        delivery.ack().await.unwrap();
        assert_eq!((marks(&delivery), text(delivery)), ((false, 1), number.to_string()));
    }
}

#[tokio::test]
async fn each_way_to_settle_does_what_it_says() {
    let rule = json!([{"match": "queue:q", "ackTimeout": "3s", "redelivery": {"delay": "10ms"}}]);
    let network = Shape::chain().rules(rule).start().await;
    network.fill("a", "queue:q", 0..1).await;
    let mut consumer = network.subscribe("c", "queue:q").await;

    message(&mut consumer).await.release().await.unwrap();
    let released = message(&mut consumer).await;
    released.nack().await.unwrap();
    let nacked = message(&mut consumer).await;
    let timed_out = message(&mut consumer).await;
    assert_eq!([&released, &nacked, &timed_out].map(marks), [(false, 1), (true, 2), (true, 3)]);
    assert_eq!(nacked.ack().await.unwrap_err().reason(), Reason::StaleToken);
    assert_eq!(consumer.flush().await.unwrap_err().reason(), Reason::StaleToken);

    for _ in 0..8 {
        timed_out.extend().await.unwrap();
        assert!(consumer.receive_within(Duration::from_millis(500)).await.unwrap().is_none());
    }
    timed_out.ack().await.unwrap();
    assert_eq!(timed_out.nack().await.unwrap_err().reason(), Reason::StaleToken);
    assert_eq!(network.size("queue:q").await, (0, 0));
}

#[tokio::test]
async fn an_ack_is_confirmed_however_much_waits_unread() {
    let network = Shape::single().start().await;
    let producer = network.producer("a").await;
    for _ in 0..30 {
        producer.send(Message::new("queue:q", &vec![0; 1 << 20])).await.unwrap();
    }
    producer.close().await.unwrap();
    let mut consumer = network.subscribe("a", "queue:q").await;
    let first = message(&mut consumer).await;
    eventually(true, async || network.size("queue:q").await.1 > 17).await;
    first.ack().await.unwrap();
}

#[tokio::test]
async fn a_quick_reconnect_redelivers_nothing_and_repeats_what_had_no_answer() {
    let network = Shape::chain().start().await;
    network.fill("a", "queue:q", 0..20).await;
    let proxy = Proxy::to(network.address("a")).await;
    let servers = format!("{},{}", proxy.address, network.address("c"));
    let client = Client::builder(servers).timeout(PATIENCE).connect().await.unwrap();
    let mut consumer = client.subscribe("queue:q").await.unwrap();
    let (answered_late, held) = (message(&mut consumer).await, message(&mut consumer).await);
    eventually((0, 20), async || network.size("queue:q").await).await;
    held.extend().await.unwrap();

    proxy.mute();
    let settlement = answered_late.ack();
    eventually((0, 19), async || network.size("queue:q").await).await;
    drop(proxy);
    settlement.await.unwrap();
    held.ack().await.unwrap();
    assert_eq!(take(&mut consumer, 18).await, numbers(2..20));
    assert_eq!(network.size("queue:q").await, (0, 0));
}

#[tokio::test]
async fn the_oldest_exclusive_consumer_gets_everything() {
    let network = Shape::chain().start().await;
    let exclusive = || Subscription::new("queue:q").exclusive(true);
    let mut plain = network.subscribe("a", "queue:q").await;
    let mut active = network.subscribe("c", exclusive()).await;
    let mut standby = network.subscribe("a", exclusive()).await;
    network.fill("a", "queue:q", 0..50).await;
    assert_eq!(take(&mut active, 25).await, numbers(0..25));
    active.close().await.unwrap();
    assert_eq!(take(&mut standby, 25).await, numbers(25..50));

    network.crash("b").await;
    let attached = async || network.json("queue ls").await["queues"][0]["consumers"].take();
    eventually(json!(2), attached).await;
    network.fill("a", "queue:q", 50..100).await;
    assert_eq!(take(&mut standby, 50).await, numbers(50..100));
    assert!(plain.buffered().is_none());
}

#[tokio::test]
async fn a_live_subscriber_can_confirm_and_pull() {
    let network = Shape::single().start().await;
    let topic = || Subscription::new("topic:t");
    let mut confirming = network.subscribe("a", topic().confirm(true).prefetch(1)).await;
    let mut pulling = network.subscribe("a", topic().prefetch(0)).await;
    assert!(pulling.try_receive().await.unwrap().is_none());
    network.fill("a", "topic:t", 0..3).await;
    assert_eq!(take(&mut pulling, 3).await, numbers(0..3));

    let first = message(&mut confirming).await;
    first.extend().await.unwrap();
    assert!(confirming.buffered().is_none());
    first.nack().await.unwrap();
    let second = message(&mut confirming).await;
    assert_eq!(second.body(), b"1");

    network.crash("a").await;
    assert_eq!(gap(&mut confirming).await, GapReason::Reconnected);
    second.ack().await.unwrap();
    network.fill("a", "topic:t", 3..5).await;
    assert_eq!(take(&mut confirming, 2).await, numbers(3..5));
}

#[tokio::test]
async fn a_subscribe_that_is_given_up_leaves_no_consumer() {
    let network = Shape::chain().start().await;
    let builder = Client::builder(network.address("a")).timeout(Duration::from_millis(500));
    let client = builder.connect().await.unwrap();
    let frozen = network.freeze("b");
    assert_eq!(client.subscribe("queue:q").await.unwrap_err().reason(), Reason::TimedOut);
    drop(frozen);
    eventually(json!([]), async || network.json("clients").await["consumers"].take()).await;
    network.fill("a", "queue:q", 0..1).await;
    assert_eq!(network.size("queue:q").await, (1, 0));
}
