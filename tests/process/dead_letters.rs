//! Nothing that was confirmed vanishes: it is a dead letter, or its drop is counted and traced.

use std::time::Duration;

use serde_json::{Value, json};
use spanmq_client::{Message, Subscription};

use crate::harness::{Network, Shape, eventually, message, take};

/// The dead letters have another home than what they come from.
async fn start() -> Network {
    let rules = json!([
        {"match": "queue:dlq.>", "home": "a"},
        {"match": "queue:dropping", "whenExpired": "Drop"},
        {"match": "topic:>", "maxDeliveries": 1},
    ]);
    Shape::chain().rules(rules).start().await
}

async fn publish(network: &Network, message: Message<'_>) -> String {
    network.producer("a").await.publish(message).await.unwrap().to_string()
}

/// What happened to a message at its home.
async fn events(network: &Network, id: &str) -> Vec<Value> {
    let trace = network.json(&format!("trace {id}")).await;
    let at_home = trace["hops"].as_array().unwrap().iter().filter(|hop| hop["broker"] == "b");
    at_home.map(|hop| hop["event"].clone()).collect()
}

#[tokio::test]
async fn an_expired_message_is_a_dead_letter_unless_its_rule_drops_it() {
    let network = start().await;
    let brief = |to| Message::new(to, "late").ttl(Duration::from_millis(50));
    let dropped = publish(&network, brief("queue:dropping")).await;
    let kept = publish(&network, brief("queue:q")).await;
    eventually((1, 0), async || network.size("queue:dlq.q").await).await;
    eventually((0, 0), async || network.size("queue:dropping").await).await;

    let letters = network.spanmq("c", "queue browse queue:dlq.q -o json").exit().await.text();
    assert!(letters.contains(r#""spanmq-dead-reason":"expired""#), "{letters}");
    assert_eq!(
        events(&network, &kept).await[..4],
        ["received", "stored", "expired", "dead-lettered"]
    );
    assert_eq!(events(&network, &dropped).await, ["received", "stored", "expired"]);
}

#[tokio::test]
async fn a_purge_shows_in_the_trace() {
    let network = start().await;
    let id = publish(&network, Message::new("queue:q", "m")).await;
    network.spanmq("c", "queue purge queue:q").exit().await.text();
    assert_eq!(events(&network, &id).await, ["received", "stored", "purged"]);
}

#[tokio::test]
async fn a_redrive_reaches_the_subscription_that_failed_or_keeps_its_letter() {
    let network = start().await;
    let audit = |pattern: &str| Subscription::new(pattern).durable("audit");
    let mut failing = network.subscribe("c", audit("topic:t.*")).await;
    let mut other = network.subscribe("c", audit("topic:t.>")).await;
    publish(&network, Message::new("topic:t.a", "first")).await;
    assert_eq!(take(&mut other, 1).await, ["first"]);
    message(&mut failing).await.nack();
    failing.close().await.unwrap();
    eventually((1, 0), async || network.size("queue:dlq.t.a").await).await;

    network.spanmq("c", "queue delete topic:t.* --durable audit").exit().await.text();
    let refused = network.spanmq("c", "queue redrive queue:dlq.t.a").exit().await;
    let said = refused.stdout + &refused.stderr;
    assert!(said.contains(r#"there is no durable subscription "audit" to topic:t.*"#), "{said}");
    assert_eq!(network.size("queue:dlq.t.a").await, (1, 0));

    let mut failing = network.subscribe("c", audit("topic:t.*")).await;
    assert_eq!(network.json("queue redrive queue:dlq.t.a").await["redriven"], 1);
    assert_eq!(take(&mut failing, 1).await, ["first"]);
    publish(&network, Message::new("topic:t.a", "second")).await;
    assert_eq!(take(&mut other, 1).await, ["second"]);
}
