//! A sidecar's bounds, and how it stops.

use std::time::Duration;

use serde_json::json;
use spanmq_api::{
    Error,
    v1::{self, ConsumeRequest, GapReason, ProduceRequest, PublishRequest, Settle},
};
use spanmq_client::{Consumer, Message, Reason, Subscription};
use tokio::time::sleep;

use crate::harness::{Frozen, Network, Shape, Sidecar, eventually, in_time, message, raw};

const BODY_BYTES: usize = 32 << 10;
/// 64 MiB, which is more than all the buffers on the way hold.
const FLOOD: u32 = 2048;

fn slow_after(time: &str) -> Shape {
    Shape::single().rules(json!([{"match": "topic:>", "slowAfter": time}]))
}

async fn flood(network: &Network) {
    let producer = network.producer("a").await;
    for number in 0..FLOOD {
        let mut body = vec![0; BODY_BYTES];
        body[..4].copy_from_slice(&number.to_be_bytes());
        producer.send(Message::new("topic:flood", &body).transient(true)).await.unwrap();
    }
    producer.close().await.unwrap();
}

async fn read_flood(consumer: &mut Consumer) {
    for number in 0..FLOOD {
        assert_eq!(message(consumer).await.body()[..4], number.to_be_bytes());
    }
}

/// Waits until the broker takes in no more, and says how many it took.
async fn stalled(network: &Network) -> u64 {
    let mut before = 0;
    loop {
        sleep(Duration::from_millis(500)).await;
        let taken = network.counter("enqueue").await[0];
        if taken > 0 && taken == before {
            return taken;
        }
        before = taken;
    }
}

#[tokio::test]
async fn a_stub_that_never_reads_is_shed_and_its_neighbour_loses_nothing() {
    let network = slow_after("3s").start().await;
    let sidecar = Sidecar::of(&network, "a").await;
    let mut deaf = raw::consume(&sidecar.channel().await, "topic:flood").await.unwrap();
    let mut neighbour = sidecar.client().await.subscribe("topic:*").await.unwrap();
    tokio::join!(flood(&network), read_flood(&mut neighbour));

    let mut next = 0_u32;
    let gap = loop {
        let response = deaf.next().await;
        for delivery in response.deliveries {
            assert_eq!(delivery.body[..4], next.to_be_bytes());
            next += 1;
        }
        if let Some(gap) = response.gap {
            break gap;
        }
    };
    assert_eq!(gap.reason(), GapReason::Slow);
    assert!(next < FLOOD / 4, "{next} messages were kept for it");
}

#[tokio::test]
async fn a_subscriber_that_is_behind_holds_back_its_own_topic_alone() {
    let network = slow_after("10m").start().await;
    let sidecar = Sidecar::of(&network, "a").await;
    let client = sidecar.client().await;
    let mut behind = client.subscribe("topic:flood").await.unwrap();
    let mut other = client.subscribe("topic:other").await.unwrap();
    let catch_up = async {
        assert!(stalled(&network).await < FLOOD.into());
        network.fill("a", "topic:other", 0..1).await;
        message(&mut other).await;
        read_flood(&mut behind).await;
    };
    tokio::join!(flood(&network), catch_up);
}

#[tokio::test]
async fn a_sidecar_that_stalls_while_it_holds_a_topic_back_lets_go() {
    let network = slow_after("2s").start().await;
    let sidecar = Sidecar::of(&network, "a").await;
    let _behind = sidecar.client().await.subscribe("topic:flood").await.unwrap();
    let stall = async {
        stalled(&network).await;
        Frozen::new(sidecar.process.pid())
    };
    let ((), _frozen) = tokio::join!(flood(&network), stall);
    assert_eq!(network.counter("consumers").await, [1], "it took the loss of the connection");
}

#[tokio::test]
async fn a_full_queue_holds_its_stub_back_and_no_other() {
    let network =
        Shape::single().rules(json!([{"match": "queue:full", "maxBytes": "1Mi"}])).start().await;
    let sidecar = Sidecar::of(&network, "a").await;
    let channel = sidecar.channel().await;
    let mut producer = raw::produce(&channel, ProduceRequest::default()).await.unwrap();
    for _ in 0..FLOOD {
        let messages = vec![raw::message("queue:full", vec![0; BODY_BYTES])];
        producer.send(ProduceRequest { messages, ..Default::default() });
    }
    assert!(stalled(&network).await < u64::from(FLOOD / 4));
    let message = Some(raw::message("queue:other", "x"));
    v1::broker_client::BrokerClient::new(channel)
        .publish(PublishRequest { message })
        .await
        .unwrap();

    let mut consumer = network.subscribe("a", "queue:full").await;
    for _ in 0..FLOOD {
        crate::harness::message(&mut consumer).await.ack();
    }
    let mut outcomes = Vec::new();
    while outcomes.len() < FLOOD as usize {
        outcomes.extend(producer.next().await.outcomes);
    }
    assert!(outcomes.iter().all(|outcome| outcome.refusal.is_none()));
}

#[tokio::test]
async fn sigterm_finishes_what_is_in_flight_and_hands_back_what_was_prefetched() {
    let network = Shape::chain().start().await;
    network.fill("a", "queue:in", 0..20).await;
    let sidecar = Sidecar::of(&network, "a").await;
    let channel = sidecar.channel().await;
    let live = raw::consume(&channel, "topic:t").await.unwrap();
    let mut consumer = raw::consume(&channel, "queue:in").await.unwrap();
    let tokens = vec![consumer.next().await.deliveries[0].token.clone()];

    // With the home stopped, nothing can be confirmed before the signal.
    let frozen = network.freeze("b");
    let settle = Some(Settle { id: 1, tokens, ..Default::default() });
    consumer.send(ConsumeRequest { settle, ..Default::default() });
    let messages = vec![raw::message("queue:out", "streamed"); 100];
    let producer = raw::produce(&channel, ProduceRequest { messages, ..Default::default() }).await;
    let (mut stub, message) = (sidecar.stub().await, Some(raw::message("queue:out", "unary")));
    let unary = tokio::spawn(async move { stub.publish(PublishRequest { message }).await });
    let taken = async || {
        let stats = network.json("stats queue:out").await;
        stats["brokers"]["a"]["enqueue"].as_u64().unwrap()
    };
    eventually(101, taken).await;
    sidecar.process.terminate();
    let refuses = async || {
        let answer = sidecar.stub().await.publish(PublishRequest::default()).await;
        Error::from(answer.unwrap_err()).reason()
    };
    eventually(Reason::Unavailable, refuses).await;
    drop(frozen);

    in_time("the call", unary).await.unwrap().unwrap();
    let (responses, produced) = producer.unwrap().rest().await;
    let outcomes = responses.iter().flat_map(|response| &response.outcomes);
    assert_eq!(outcomes.filter(|outcome| outcome.refusal.is_none()).count(), 100);
    let (responses, consumed) = consumer.rest().await;
    assert!(responses.iter().any(|it| it.settled == Some(v1::Settled { id: 1, stale: 0 })));
    for end in [produced, consumed, live.rest().await.1] {
        assert_eq!(
            Error::from(end.unwrap_err()),
            Error::new(Reason::Unavailable, "the sidecar is stopping")
        );
    }
    let exit = sidecar.process.exit().await;
    assert!(exit.code == Some(0) && !exit.stderr.contains("WARN"), "{exit:?}");
    assert_eq!(
        [network.size("queue:in").await, network.size("queue:out").await],
        [(19, 0), (101, 0)]
    );
}

#[tokio::test]
async fn what_a_stop_hands_back_costs_no_delivery() {
    let network = Shape::single().start().await;
    let producer = network.producer("a").await;
    for _ in 0..32 {
        producer.publish(Message::new("queue:q", &[0; 256 << 10])).await.unwrap();
    }
    let sidecar = Sidecar::of(&network, "a").await;
    let mut never_reads = raw::consume(&sidecar.channel().await, "queue:q").await.unwrap();
    never_reads.next().await;
    sidecar.process.terminate();
    assert_eq!(sidecar.process.exit().await.code, Some(0));

    assert_eq!(network.size("queue:q").await, (32, 0));
    let mut consumer = network.subscribe("a", Subscription::new("queue:q")).await;
    for _ in 0..32 {
        assert_eq!(message(&mut consumer).await.delivery_count(), 1);
    }
}

#[tokio::test]
async fn a_stop_with_no_answer_ends_in_time_and_says_what_is_unknown() {
    let network =
        Shape::single().rules(json!([{"match": "queue:q", "maxBytes": 10}])).start().await;
    let sidecar =
        Sidecar::start(&format!("-s {} --drain-timeout 500ms", network.address("a"))).await;
    let mut stub = sidecar.stub().await;
    let request = PublishRequest { message: Some(raw::message("queue:q", "1234567")) };
    stub.publish(request.clone()).await.unwrap();
    let held_back = tokio::spawn(async move { stub.publish(request).await });
    eventually(vec![2], async || network.counter("enqueue").await).await;

    sidecar.process.terminate();
    let status = in_time("the call", held_back).await.unwrap().unwrap_err();
    assert_eq!(Error::from(status).reason(), Reason::OutcomeUnknown);
    let exit = sidecar.process.exit().await;
    assert!(exit.code == Some(0) && exit.stderr.contains("no answer from upstream"), "{exit:?}");
}
