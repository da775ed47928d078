//! The JMS fields, wherever a selector is applied.

use std::time::{Duration, SystemTime};

use spanmq_client::{Message, Reason, Subscription};

use crate::harness::{Shape, Sidecar, message, take, text};

#[tokio::test]
async fn the_fields_of_a_publication_select_on_every_kind_of_subscription() {
    let network = Shape::linked("a-b b-c").start().await;
    let sidecar = Sidecar::of(&network, "c").await;
    let now_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis();
    let selector = format!(
        "JMSMessageID LIKE '%-3' AND JMSTimestamp BETWEEN {now_ms} - 1000 AND {now_ms} + 600000 \
         AND JMSExpiration - JMSTimestamp = 3600000 AND JMSDeliveryMode = 'PERSISTENT' \
         AND JMSDestination IN ('queue:x', 'topic:x') AND JMSType = 'car'"
    );
    let (mut consumers, clients) =
        (Vec::new(), [network.client("c").await, sidecar.client().await]);
    for (client, durable) in clients.iter().zip(["direct", "beside"]) {
        for to in [Subscription::new("topic:*"), Subscription::new("topic:x").durable(durable)] {
            consumers.push(client.subscribe(to.selector(&selector)).await.unwrap());
        }
    }
    consumers
        .push(clients[1].subscribe(Subscription::new("queue:x").selector(selector)).await.unwrap());
    let producer = network.producer("a").await;
    for destination in ["topic:other", "topic:x", "queue:x"] {
        // Sent together, so that a batch has several.
        for number in 1..=4 {
            let body = format!("{} {number}", &destination[6..]);
            let message = Message::new(destination, &body).header("JMSType", "car");
            drop(producer.send(message.ttl(Duration::from_hours(1))).await.unwrap());
        }
        producer.flush().await.unwrap();
    }
    for consumer in &mut consumers {
        assert_eq!(text(message(consumer).await), "x 3");
    }
}

#[tokio::test]
async fn one_message_is_chosen_by_its_id_and_redeliveries_by_their_count() {
    let network = Shape::linked("a-b").start().await;
    let (client, producer) = (network.client("b").await, network.producer("a").await);
    let mut ids = Vec::new();
    for body in ["first", "second", "third"] {
        ids.push(producer.publish(Message::new("queue:q", body)).await.unwrap());
    }
    let selecting = |text: &str| Subscription::new("queue:q").selector(text);
    let again = "JMSRedelivered AND JMSXDeliveryCount = 2";
    let mut retries = client.subscribe(selecting(again)).await.unwrap();
    let once = format!("JMSMessageID = '{}' AND NOT JMSRedelivered", ids[1]);
    let mut chosen = client.subscribe(selecting(&once)).await.unwrap();
    message(&mut chosen).await.nack();
    assert_eq!(take(&mut retries, 1).await, ["second"]);

    let browse = format!("queue browse queue:q --selector JMSMessageID='ID:{}'", ids[2]);
    assert_eq!(network.json(&browse).await["body"], "third");

    let durable = Subscription::new("topic:t").durable("d").selector(again);
    let error = client.subscribe(durable).await.err().unwrap();
    assert_eq!(error.reason(), Reason::InvalidSelector);
    assert!(error.message().contains("cannot select on JMSXDeliveryCount"), "{error}");
}

#[tokio::test]
async fn a_backup_with_selectors_of_version_0_is_restored_whole() {
    let network = Shape::single().start().await;
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/samples/backup-selectors-0");
    network.spanmq("a", &format!("restore {sample}")).exit().await.text();
    let durable = Subscription::new("topic:t").durable("decimal").selector("n = 010 OR n = 09");
    assert_eq!(take(&mut network.subscribe("a", durable).await, 2).await, ["9", "10"]);
    let drained = network.spanmq("a", "sub queue:a,queue:b --count 1").exit().await;
    assert_eq!(drained.text(), "composite\n");
}
