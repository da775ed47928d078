//! A worker on the Rust client: what becomes of the deliveries that it has read ahead.

use std::{sync::mpsc, thread, time::Duration};

use serde_json::json;
use spanmq_client::{Client, Message, Subscription};

use crate::harness::{Network, Shape, Sidecar, eventually, in_time, message, numbers, take, text};

async fn fill_one_key(network: &Network, count: u32) {
    let producer = network.producer("a").await;
    for body in numbers(0..count) {
        producer.send(Message::new("queue:q", &body).key("k")).await.unwrap();
    }
    producer.close().await.unwrap();
}

/// A client that is connected directly, or through a sidecar.
async fn connect(network: &Network, has_sidecar: bool) -> (Client, Option<Sidecar>) {
    if !has_sidecar {
        return (network.client("a").await, None);
    }
    let sidecar = Sidecar::of(network, "a").await;
    (sidecar.client().await, Some(sidecar))
}

#[tokio::test]
async fn prefetched_messages_do_not_pass_one_of_their_key_that_is_rolled_back() {
    for has_sidecar in [false, true] {
        let network = Shape::single().start().await;
        fill_one_key(&network, 12).await;
        let (client, _sidecar) = connect(&network, has_sidecar).await;
        let subscription = Subscription::new("queue:q").prefetch(5);
        let mut worker = client.transacted(subscription).await.unwrap();
        let (mut committed, mut has_failed) = (Vec::new(), false);
        while committed.len() < 12 {
            let mut pair = Vec::new();
            for _ in 0..2 {
                pair.push(text(in_time("a message", worker.receive()).await.unwrap()));
            }
            if pair[0] == "2" && !std::mem::replace(&mut has_failed, true) {
                worker.rollback();
            } else {
                worker.commit().await.unwrap();
                committed.extend(pair);
            }
        }
        assert_eq!(committed, numbers(0..12));
    }
}

#[tokio::test]
async fn a_buffered_delivery_that_has_timed_out_is_not_handed_over() {
    for has_sidecar in [false, true] {
        let rules = json!([{"match": "queue:q", "ackTimeout": "1s", "maxDeliveries": 1}]);
        let network = Shape::single().rules(rules).start().await;
        // Two batches: the rest of the one that is being read, and one that is not begun.
        network.fill("a", "queue:q", 0..2).await;
        network.fill("a", "queue:q", 2..4).await;
        let (client, _sidecar) = connect(&network, has_sidecar).await;
        let mut worker = client.subscribe("queue:q").await.unwrap();
        let first = message(&mut worker).await;
        eventually((4, 0), async || network.size("queue:dlq.q").await).await;
        // Its answer follows the revocations.
        first.extend().await.unwrap_err();
        network.fill("a", "queue:q", 4..5).await;
        assert_eq!(text(message(&mut worker).await), "4");
    }
}

#[tokio::test]
async fn a_consumer_that_was_cut_off_does_not_hand_over_what_another_has_done() {
    let network = Shape::linked("a-b").with("defaultHome", "a".into()).start().await;
    network.fill("a", "queue:q", 0..3).await;
    let mut worker = network.subscribe("b", "queue:q").await;
    assert_eq!(take(&mut worker, 1).await, ["0"]);
    let operator = network.freeze_operator();
    network.kill("b");
    let mut other = network.subscribe("a", "queue:q").await;
    assert_eq!(take(&mut other, 2).await, ["1", "2"]);
    other.close().await.unwrap();
    assert!(worker.buffered().is_none());
    drop(operator);
    network.fill("a", "queue:q", 3..4).await;
    assert_eq!(text(message(&mut worker).await), "3");
}

#[tokio::test]
async fn an_acknowledgement_leaves_before_the_next_job_blocks_the_only_thread() {
    let network = Shape::single().start().await;
    network.fill("a", "queue:q", 0..3).await;
    let (address, (_keep, blocked)) = (network.address("a"), mpsc::channel::<()>());
    let work = async move {
        let client = Client::connect(address).await.unwrap();
        let mut worker = client.subscribe("queue:q").await.unwrap();
        let job = message(&mut worker).await;
        // The job, which computes and never yields.
        thread::sleep(Duration::from_millis(5));
        job.ack();
        let _next = message(&mut worker).await;
        let _ = blocked.recv();
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    thread::spawn(move || runtime.block_on(work));
    eventually((0, 2), async || network.size("queue:q").await).await;
}

#[tokio::test]
async fn a_message_that_causes_a_panic_becomes_a_dead_letter() {
    let rules = json!([{"match": "queue:q", "maxDeliveries": 1}]);
    let network = Shape::single().rules(rules).start().await;
    network.fill("a", "queue:q", 0..1).await;
    let mut worker = network.subscribe("a", "queue:q").await;
    let work = async move { assert_ne!(text(message(&mut worker).await), "0", "as planned") };
    assert!(tokio::spawn(work).await.unwrap_err().is_panic());
    eventually((1, 0), async || network.size("queue:dlq.q").await).await;
}
