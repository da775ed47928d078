//! A gap comes only where something of that subscription may be missing, and once.

use spanmq_api::v1::{ConsumeRequest, ConsumeResponse};
use spanmq_client::{Consumer, Event, Message};

use crate::harness::{Network, Shape, Sidecar, event, raw};

enum Subscriber {
    Client(Consumer),
    Stub(Box<raw::Call<ConsumeRequest, ConsumeResponse>>),
}

impl Subscriber {
    /// The Rust client, a stub, and a stub behind the sidecar.
    async fn each(network: &Network, broker: &str, sidecar: &Sidecar, topic: &str) -> [Self; 3] {
        let stub = async |channel| Self::Stub(raw::consume(&channel, topic).await.unwrap().into());
        [
            Self::Client(network.subscribe(broker, topic).await),
            stub(raw::channel(network, broker).await).await,
            stub(sidecar.channel().await).await,
        ]
    }

    /// The reason of the next event, if that is a gap.
    async fn next_gap(&mut self) -> Option<&'static str> {
        match self {
            Self::Client(consumer) => match event(consumer).await {
                Event::Gap(gap) => Some(gap.reason.as_str()),
                _ => None,
            },
            Self::Stub(call) => {
                call.next().await.gap?.reason().as_str_name().strip_prefix("GAP_REASON_")
            }
        }
    }
}

/// Publishes a transient message, and checks which gaps come before it.
async fn check(network: &Network, at: (&str, &str), subscribers: &mut [Subscriber], gaps: &[&str]) {
    let (producer, message) = (network.producer(at.0).await, Message::new(at.1, "x"));
    producer.publish(message.transient(true)).await.unwrap();
    for (number, subscriber) in subscribers.iter_mut().enumerate() {
        for expected in gaps.iter().copied().map(Some).chain([None]) {
            assert_eq!(subscriber.next_gap().await, expected, "subscriber {number} to {}", at.1);
        }
    }
}

#[tokio::test]
async fn a_crash_gives_one_gap_to_the_topics_that_its_broker_had_a_part_in_and_none_to_others() {
    let network = Shape::hub_and_spoke().with("defaultHome", "a".into()).start().await;
    let sidecar = Sidecar::of(&network, "c").await;
    let mut of_a = Subscriber::each(&network, "c", &sidecar, "topic:of.a").await;
    let mut of_b = Subscriber::each(&network, "c", &sidecar, "topic:of.b").await;
    check(&network, ("b", "topic:of.b"), &mut of_b, &[]).await;
    check(&network, ("a", "topic:of.a"), &mut of_a, &[]).await;
    settle(&network, "a").await;
    network.crash("a").await;
    // What comes from `a` comes after any gap for its sake.
    check(&network, ("a", "topic:of.a"), &mut of_a, &["NETWORK"]).await;
    check(&network, ("a", "topic:of.b"), &mut of_b, &[]).await;
}

/// Waits until a broker's log has all that it has heard from the others. It may have given up on
/// one that was slow to answer, and a crash just then concerns every subscriber there.
async fn settle(network: &Network, home: &str) {
    network.spanmq(home, "stats").exit().await.text();
    network.fill(home, "queue:settled", 0..1).await;
}

#[tokio::test]
async fn a_failover_gives_its_own_subscribers_one_gap_and_those_of_other_brokers_none() {
    let network = Shape::chain().replicas("b", 3).start().await;
    let sidecar = Sidecar::of(&network, "b").await;
    let elections = || network.log().matches("this replica leads").count();
    // A busy machine may set off another election, whose gaps are rightly given.
    for _ in 0..10 {
        let before = elections();
        let behind_sidecar = raw::consume(&sidecar.channel().await, "topic:t").await.unwrap();
        let mut subscribers = [
            Subscriber::Client(network.subscribe("b", "topic:t").await),
            Subscriber::Stub(behind_sidecar.into()),
            Subscriber::Client(network.subscribe("c", "topic:t").await),
        ];
        settle(&network, "b").await;
        network.crash("b").await;
        let mut gaps = vec![subscribers[0].next_gap().await, subscribers[1].next_gap().await];
        network.fill("b", "topic:t", 0..1).await;
        for subscriber in &mut subscribers {
            gaps.push(subscriber.next_gap().await);
        }
        if elections() == before + 1 {
            return assert_eq!(gaps, [Some("RECONNECTED"), Some("RECONNECTED"), None, None, None]);
        }
        // The next crash must not concern the topic.
        network.restart("b").await;
    }
    panic!("no failover had just one election");
}

#[tokio::test]
async fn a_broker_that_is_removed_gives_no_gap() {
    let network = Shape::linked("a-b c-b").start().await;
    let mut subscribers = [Subscriber::Client(network.subscribe("a", "topic:t").await)];
    check(&network, ("c", "topic:t"), &mut subscribers, &[]).await;
    network.reshape(Shape::linked("a-b")).await;
    check(&network, ("b", "topic:t"), &mut subscribers, &[]).await;
}
