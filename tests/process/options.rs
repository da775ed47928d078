//! What messages and destinations can ask for, each across a `kill -9` of the home.

use std::time::{Duration, SystemTime};

use futures::future::join_all;
use serde_json::json;
use spanmq_client::{Client, HeaderValue, Message, Reason, Subscription};

use crate::harness::{PATIENCE, Shape, eventually, message, numbers, take, text};

#[tokio::test]
async fn selectors_choose_from_queues_and_for_durable_subscriptions() {
    let network = Shape::chain().start().await;
    let client = network.client("c").await;
    let durable = |selector| Subscription::new("topic:t.*").durable("d").selector(selector);
    client.subscribe(durable("n >= 4")).await.unwrap().close().await.unwrap();
    let producer = network.producer("a").await;
    for n in 0..6 {
        for name in ["queue:q", "topic:t.x"] {
            producer.publish(Message::new(name, &n.to_string()).header("n", n)).await.unwrap();
        }
    }
    network.crash("b").await;

    let some = Subscription::new("queue:q").selector("n IN (1, 4) OR missing = 1");
    assert_eq!(take(&mut client.subscribe(some).await.unwrap(), 2).await, ["1", "4"]);
    assert_eq!(network.size("queue:q").await, (4, 0));
    let conflict = client.subscribe(durable("n < 4")).await.unwrap_err();
    assert_eq!(conflict.reason(), Reason::SubscriptionConflict);
    assert_eq!(network.size("topic:>").await, (2, 0));
    assert_eq!(take(&mut client.subscribe(durable("n >= 4")).await.unwrap(), 2).await, ["4", "5"]);
}

#[tokio::test]
async fn priority_ttl_delay_and_idempotency_keys_hold() {
    let network = Shape::chain().start().await;
    let producer = network.producer("a").await;
    let new = |body| Message::new("queue:q", body);
    let (delay, started) = (Duration::from_secs(4), SystemTime::now());
    for message in [
        new("low").priority(0),
        new("expired").priority(9).ttl(Duration::from_millis(1)),
        new("once").idempotency_key("k").ttl(Duration::MAX),
        new("transient").transient(true),
        new("high").priority(9),
        Message::new("queue:later", "delayed").delay(delay),
    ] {
        producer.publish(message).await.unwrap();
    }
    network.crash("b").await;
    network.producer("c").await.publish(new("twice").idempotency_key("k")).await.unwrap();

    let mut consumer = network.subscribe("c", "queue:q").await;
    assert_eq!(take(&mut consumer, 4).await, ["high", "once", "transient", "low"]);
    assert_eq!(take(&mut network.subscribe("c", "queue:later").await, 1).await, ["delayed"]);
    assert!(started.elapsed().unwrap() + Duration::from_millis(10) >= delay);
    assert_eq!(network.size("queue:*").await, (0, 0));
    assert_eq!(take(&mut network.subscribe("c", "queue:dlq.q").await, 1).await, ["expired"]);
}

#[tokio::test]
async fn a_key_is_with_one_consumer_at_a_time() {
    let network = Shape::chain().start().await;
    let producer = network.producer("a").await;
    for body in ["x1", "x2", "y1"] {
        producer.publish(Message::new("queue:q", body).key(&body[..1])).await.unwrap();
    }
    let pull = || Subscription::new("queue:q").prefetch(0);
    let (mut one, mut other) =
        (network.subscribe("a", pull()).await, network.subscribe("c", pull()).await);
    let held = message(&mut one).await;
    assert_eq!((held.key().as_deref(), held.body()), (Some("x"), &b"x1"[..]));
    network.crash("b").await;

    assert_eq!(take(&mut other, 1).await, ["y1"]);
    assert!(other.try_receive().await.unwrap().is_none());
    held.ack().await.unwrap();
    assert_eq!(take(&mut other, 1).await, ["x2"]);
}

#[tokio::test]
async fn a_dead_letter_says_why_and_can_be_redriven() {
    let network = Shape::chain()
        .rules(json!([
            {"match": "queue:q", "maxDeliveries": 2, "redelivery": {"delay": "10ms"}},
            {"match": "queue:dlq.>", "home": "c"},
        ]))
        .start()
        .await;
    network.fill("a", "queue:q", 0..1).await;
    let client = network.client("a").await;
    let mut consumer = client.subscribe(Subscription::new("queue:q").prefetch(0)).await.unwrap();
    let mut id = None;
    for count in 1..=2 {
        let delivery = message(&mut consumer).await;
        assert_eq!(delivery.delivery_count(), count);
        delivery.nack().await.unwrap();
        id = Some(delivery.id());
        network.crash("b").await;
    }
    eventually((1, 0), async || network.size("queue:dlq.q").await).await;
    let letters = client.queue("queue:dlq.q");
    let letter = letters.browse("").next().await.unwrap().unwrap();
    assert_eq!(Some(letter.id()), id);
    assert_eq!(letter.headers()["spanmq-dead-reason"], HeaderValue::from("nacked"));

    assert_eq!(letters.redrive("", None).await, Ok(1));
    network.crash("c").await;
    let again = message(&mut consumer).await;
    assert_eq!((again.body(), again.headers().len()), (&b"0"[..], 0));
    again.ack().await.unwrap();
    assert_eq!(network.size("queue:>").await, (0, 0));
}

#[tokio::test]
async fn a_full_queue_refuses_and_its_producer_goes_on_in_order() {
    let rule = json!([{"match": "queue:q", "maxBytes": "10Ki", "whenFull": "Refuse"}]);
    let network = Shape::chain().rules(rule).start().await;
    let (producer, mut stored) = (network.producer("a").await, Vec::new());
    let body = |number| format!("{number:01000}");
    let mut receipts = Vec::new();
    for number in 0..500 {
        receipts.push(producer.send(Message::new("queue:q", &body(number))).await.unwrap());
    }
    for (number, outcome) in join_all(receipts).await.into_iter().enumerate() {
        match outcome {
            Ok(_) => stored.push(body(number)),
            Err(error) => assert_eq!(error.reason(), Reason::DestinationFull),
        }
    }
    assert!(stored.len() <= 10);
    let mut consumer = network.subscribe("c", "queue:q").await;
    assert_eq!(take(&mut consumer, stored.len()).await, stored);
    producer.publish(Message::new("queue:q", "next")).await.unwrap();
    assert_eq!(take(&mut consumer, 1).await, ["next"]);
}

#[tokio::test]
async fn a_producer_goes_back_to_the_broker_that_stores_and_forwards_for_it() {
    let outbox = json!({"name": "a", "storeAndForward": {"enabled": true}});
    let brokers = json!([outbox, {"name": "b"}, {"name": "c"}]);
    let network = Shape::chain().with("brokers", brokers).start().await;
    let servers = format!("{},{}", network.address("a"), network.address("c"));
    let client = Client::builder(servers).timeout(PATIENCE).connect().await.unwrap();
    let producer = client.producer().await.unwrap();

    // Only `a` can confirm while the home is stopped.
    let frozen = network.freeze("b");
    for (index, body) in numbers(0..200).iter().enumerate() {
        if index == 100 {
            network.kill("a");
        }
        producer.publish(Message::new("queue:q", body)).await.unwrap();
    }
    let listed = network.json("queue ls").await;
    assert_eq!(listed["outboxes"][0]["depth"], 200, "{listed}");
    drop(frozen);
    network.ready().await;
    assert_eq!(take(&mut network.subscribe("c", "queue:q").await, 200).await, numbers(0..200));
    assert_eq!(network.size("queue:q").await, (0, 0));
}

#[tokio::test]
async fn each_request_gets_its_own_reply() {
    let network = Shape::chain().start().await;
    let (asker, server) = (network.client("a").await, network.client("c").await);
    let bodies = numbers(0..20);
    let ask = async |body| text(asker.request(Message::new("queue:q", body)).await.unwrap());
    let serve = async {
        eventually((20, 0), async || network.size("queue:q").await).await;
        network.crash("b").await;
        let mut consumer = server.subscribe("queue:q").await.unwrap();
        let mut requests = Vec::new();
        for _ in &bodies {
            requests.push(message(&mut consumer).await);
        }
        let mut transaction = server.transaction();
        for request in requests.iter().rev() {
            transaction.publish(request.reply(request.body()).unwrap()).unwrap();
            transaction.ack(request).unwrap();
        }
        transaction.commit().await.unwrap();
    };
    let (replies, ()) = tokio::join!(join_all(bodies.iter().map(ask)), serve);
    assert_eq!(replies, bodies);
}
