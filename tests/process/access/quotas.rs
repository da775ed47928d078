//! An account's `limits`, and connections that have shown no token.

use std::time::Instant;

use serde_json::{Value, json};
use spanmq_api::{Reason, v1::PublishRequest};
use spanmq_client::Message;
use tokio::{io::AsyncWriteExt, net::TcpStream};

use crate::harness::{
    Shape, eventually, message, raw,
    tokens::{ADMIN, Guarded, assert_refused},
};

const SHOP: &str = "shop/app";
const BANK: &str = "bank/app";

/// Only the shop has limits. Its clients are at `a`, and their home is `b`.
async fn limited(limits: Value) -> Guarded {
    let rules = json!([
        {"serviceAccount": "shop/*", "publish": ["queue:>"], "limits": limits},
        {"serviceAccount": BANK, "publish": ["queue:>"]},
    ]);
    let memory = json!({"resources": {"limits": {"memory": "128Mi"}}});
    let shape = Shape::linked("a-b").with("defaultHome", "b".into()).with("template", memory);
    Guarded::start(shape.with("access", json!({"rules": rules}))).await
}

fn request(bytes: usize) -> PublishRequest {
    PublishRequest { message: Some(raw::message("queue:q", vec![0; bytes])) }
}

#[tokio::test]
async fn one_connection_too_many_is_refused_until_another_closes() {
    let network = limited(json!({"connections": 2})).await;
    let [mut first, mut second, mut third] = [SHOP; 3].map(|it| network.stub("a", it));
    first.publish(request(1)).await.unwrap();
    second.publish(request(1)).await.unwrap();
    let refused = third.publish(request(1)).await.map_err(spanmq_api::Error::from);
    assert_refused(refused, Reason::LimitReached, "limits.connections is 2");
    for account in [BANK, BANK, BANK, "shop/other"] {
        network.stub("a", account).publish(request(1)).await.unwrap();
    }
    drop(first);
    eventually(true, async || third.publish(request(1)).await.is_ok()).await;
}

#[tokio::test]
async fn stored_bytes_are_counted_across_a_restart_and_come_back_with_the_messages_gone() {
    let network = limited(json!({"storedBytes": "1Mi"})).await;
    let mut shop = network.stub("a", SHOP);
    for _ in 0..3 {
        shop.publish(request(300 << 10)).await.unwrap();
    }
    network.crash("b").await;
    let refused = shop.publish(request(300 << 10)).await.map_err(spanmq_api::Error::from);
    assert_refused(refused, Reason::LimitReached, "limits.storedBytes is 1 MiB");
    network.stub("a", BANK).publish(request(2 << 20)).await.unwrap();
    assert!(network.json("doctor").await.to_string().contains("QUOTA_REACHED"));

    let admin = network.client("a", ADMIN).await;
    let mut worker = admin.subscribe("queue:q").await.unwrap();
    message(&mut worker).await.ack();
    worker.flush().await.unwrap();
    shop.publish(request(300 << 10)).await.unwrap();
    assert_eq!(network.queues().await, ["queue:q 4"]);
}

#[tokio::test]
async fn a_producer_past_its_rate_is_slowed_and_loses_nothing() {
    let network = limited(json!({"messagesPerSecond": 500})).await;
    let producer = network.client("a", SHOP).await.producer().await.unwrap();
    let started = Instant::now();
    for _ in 0..1_500 {
        producer.send(Message::new("queue:q", "m")).await.unwrap();
    }
    producer.close().await.unwrap();
    // A second's worth goes at once. No slow machine can fail this.
    assert!(started.elapsed().as_millis() >= 1_950, "{:?}", started.elapsed());
    assert_eq!(network.queues().await, ["queue:q 1500"]);
    let doctor = network.json("doctor").await.to_string();
    assert!(doctor.contains("shop/app back, at its quota of 500 messages a second"), "{doctor}");
}

#[tokio::test]
async fn strangers_take_no_room_from_clients_with_a_token() {
    let network = limited(json!({})).await;
    let mut earlier = network.stub("a", SHOP);
    earlier.publish(request(1)).await.unwrap();
    // Over twice as many as have room.
    let mut strangers = Vec::new();
    for _ in 0..800 {
        let mut stranger = TcpStream::connect(network.address("a")).await.unwrap();
        stranger.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await.unwrap();
        strangers.push(stranger);
    }
    earlier.publish(request(1)).await.unwrap();
    network.stub("a", SHOP).publish(request(1)).await.unwrap();
    let is_open = |it: &&TcpStream| loop {
        match it.try_read(&mut [0; 256]) {
            Ok(1..) => {}
            end => break end.is_err_and(|it| it.kind() == std::io::ErrorKind::WouldBlock),
        }
    };
    // The new client was let in after all of them, so the oldest have given way by now.
    let open = strangers.iter().filter(is_open).count();
    assert!(open < 500, "{open}");
}
