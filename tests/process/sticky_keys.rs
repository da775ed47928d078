//! Keys that stay with their consumer, in the Rust client and the command.

use spanmq_client::{Message, Reason, Subscription};

use crate::harness::{Shape, Sidecar, eventually, message, text};

#[tokio::test]
async fn a_key_stays_with_a_consumer_behind_a_sidecar_and_the_doctor_says_who_waits() {
    let network = Shape::chain().start().await;
    let (sidecar, producer) = (Sidecar::of(&network, "c").await, network.producer("a").await);
    let (client, sticky) = (sidecar.client().await, |to| Subscription::new(to).sticky_keys(true));
    let mut owner = client.subscribe(sticky("queue:q").prefetch(0)).await.unwrap();
    producer.publish(Message::new("queue:q", "1").key("k")).await.unwrap();
    let first = message(&mut owner).await;
    assert!(first.is_first_of_key());
    first.ack().await.unwrap();

    let mut other = network.subscribe("a", sticky("queue:q")).await;
    network.json("pub queue:q 2 --key k --last-of-key").await;
    for (body, key) in [("3", "k"), ("unrelated", "l")] {
        producer.publish(Message::new("queue:q", body).key(key)).await.unwrap();
    }
    let unrelated = message(&mut other).await;
    unrelated.ack().await.unwrap();
    assert_eq!(text(unrelated), "unrelated");
    let is_explained =
        async || network.json("doctor").await.to_string().contains("sticks to a consumer");
    eventually(true, is_explained).await;

    let last = message(&mut owner).await;
    last.ack();
    let next = message(&mut other).await;
    let marks = [last, next].map(|it| (it.is_first_of_key(), it.is_last_of_key(), text(it)));
    assert_eq!(marks, [(false, true, "2".into()), (true, false, "3".into())]);

    let live = client.subscribe(sticky("topic:t")).await.unwrap_err();
    let keyless =
        producer.publish(Message::new("queue:q", "x").last_of_key(true)).await.unwrap_err();
    assert_eq!([live.reason(), keyless.reason()], [Reason::InvalidRequest; 2]);
}
