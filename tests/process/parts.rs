//! Consumers of several queues: a durable subscription that has several homes, and a wildcard.

use serde_json::json;
use spanmq_client::{Consumer, Subscription};
use tempfile::TempDir;

use crate::harness::{Network, Shape, Sidecar, eventually, message, numbers, take, text};

fn shape(home_of_gold: &str) -> Shape {
    let rule = |kind: &str| json!({"match": format!("{kind}:p.gold"), "home": home_of_gold});
    Shape::chain().with("defaultHome", "a".into()).rules(json!([rule("topic"), rule("queue")]))
}

fn audit() -> Subscription {
    Subscription::new("topic:p.>").durable("audit")
}

/// Takes `count` messages, and gives the bodies of each destination in the order that they came in.
async fn take_by_destination(consumer: &mut Consumer, count: usize) -> Vec<String> {
    let mut taken = Vec::new();
    for _ in 0..count {
        let delivery = message(consumer).await;
        delivery.ack();
        taken.push((delivery.destination().to_owned(), text(delivery)));
    }
    consumer.flush().await.unwrap();
    taken.sort_by(|a, b| a.0.cmp(&b.0));
    taken.into_iter().map(|(_, body)| body).collect()
}

async fn run(network: &Network, arguments: &str) -> String {
    network.spanmq("b", arguments).exit().await.text()
}

#[tokio::test]
async fn a_subscription_is_split_read_backed_up_and_joined_again() {
    let network = shape("a").start().await;
    network.subscribe("b", audit()).await.close().await.unwrap();
    network.fill("b", "topic:p.gold", 0..100).await;
    network.fill("b", "topic:p.tin", 200..300).await;
    network.reshape(shape("c")).await;
    network.fill("b", "topic:p.gold", 100..200).await;
    let listed = network.client("b").await.queues("topic:p.>").await.unwrap().queues;
    let mut parts = Vec::from_iter(listed.iter().map(|it| (it.home.as_str(), it.depth)));
    parts.sort_unstable();
    assert_eq!(parts, [("a", 100), ("c", 200)]);
    let findings = run(&network, "doctor topic:p.>").await;
    assert!(findings.contains("at broker c, durable subscription"), "{findings}");
    let browsed = run(&network, "queue browse topic:p.> --durable audit -o json").await;
    assert_eq!(browsed.lines().count(), 300);
    let folder = TempDir::new().unwrap();
    let backup = folder.path().join("backup").display().to_string();
    run(&network, &format!("backup {backup}")).await;

    let sidecar = Sidecar::of(&network, "b").await;
    let mut consumer = sidecar.client().await.subscribe(audit()).await.unwrap();
    assert_eq!(take_by_destination(&mut consumer, 300).await, numbers(0..300));
    consumer.close().await.unwrap();

    run(&network, "queue delete topic:p.> --durable audit").await;
    run(&network, &format!("restore {backup}")).await;
    network.reshape(shape("a")).await;
    let mut consumer = network.subscribe("c", audit()).await;
    assert_eq!(take_by_destination(&mut consumer, 300).await, numbers(0..300));
    eventually((0, 0), async || network.size("topic:p.>").await).await;
}

#[tokio::test]
async fn a_frozen_home_stops_no_other_home_of_a_subscription_or_of_a_wildcard() {
    let network = shape("c").start().await;
    let durable = network.subscribe("b", audit().prefetch(1)).await;
    let wildcard = network.subscribe("b", Subscription::new("queue:p.*").prefetch(1)).await;
    let mut consumers = [("topic", durable), ("queue", wildcard)];
    let frozen = network.freeze("c");
    for (kind, consumer) in &mut consumers {
        network.fill("b", &format!("{kind}:p.tin"), 0..20).await;
        assert_eq!(take(consumer, 20).await, numbers(0..20));
    }
    drop(frozen);
    for (kind, consumer) in &mut consumers {
        network.fill("b", &format!("{kind}:p.gold"), 20..40).await;
        assert_eq!(take(consumer, 20).await, numbers(20..40));
    }
}
