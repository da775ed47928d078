//! Failovers behind a sidecar, as generated stubs with no retry code see them: not at all.

use std::{pin::pin, time::Duration};

use futures::{StreamExt, future::try_join_all, stream};
use spanmq_api::v1::{
    AckRequest, CommitRequest, ConsumeRequest, ConsumeResponse, Delivery, GapReason,
    ProduceRequest, PublishRequest, Pull, Quit, ReceiveRequest, Settle, Subscribe,
    broker_client::BrokerClient,
};
use spanmq_client::Message;
use tokio::time::Instant;
use tonic::transport::Channel;

use crate::harness::{
    Network, PATIENCE, Proxy, Shape, Sidecar, eventually, in_time, message, numbers, raw, take,
    text,
};

type Consumer = raw::Call<ConsumeRequest, ConsumeResponse>;

fn body(delivery: &Delivery) -> String {
    String::from_utf8(delivery.body.to_vec()).unwrap()
}

fn receive(queue: &str, wait: Option<Duration>) -> ReceiveRequest {
    let wait = wait.map(|wait| wait.try_into().unwrap());
    ReceiveRequest { destination: queue.into(), wait, ..Default::default() }
}

/// A consumer with prefetch 0 that has asked for one message.
async fn pull(channel: &Channel, queue: &str) -> Consumer {
    let subscribe =
        Subscribe { destination: queue.into(), prefetch: Some(0), ..Default::default() };
    let consumer = raw::subscribe(channel, subscribe).await.unwrap();
    consumer.send(ConsumeRequest {
        pull: Some(Pull { count: 1, ..Default::default() }),
        ..Default::default()
    });
    consumer
}

async fn deliveries(consumer: &mut Consumer, count: usize) -> Vec<Delivery> {
    let mut all = Vec::new();
    while all.len() < count {
        all.extend(consumer.next().await.deliveries);
    }
    all
}

fn ack(id: u64, deliveries: &[Delivery]) -> ConsumeRequest {
    let tokens = deliveries.iter().map(|delivery| delivery.token.clone()).collect();
    ConsumeRequest {
        settle: Some(Settle { id, tokens, ..Default::default() }),
        ..Default::default()
    }
}

/// A sidecar on `a` by way of a proxy, with `c` to fall back on.
async fn proxied(network: &Network) -> (Proxy, Sidecar) {
    let proxy = Proxy::to(network.address("a")).await;
    let sidecar = Sidecar::start(&format!("-s {},{}", proxy.address, network.address("c"))).await;
    (proxy, sidecar)
}

/// AMQ-7337, where the sidecar does all that the client library did.
async fn waits_through_a_failover(
    network: &Network,
    others_stay_open: bool,
    fail_over: impl AsyncFnOnce(),
) {
    const QUEUES: u32 = 50;
    const OTHERS: u32 = 5000;
    let sidecar = Sidecar::of(network, "a").await;
    let channel = sidecar.channel().await;
    let stub = || BrokerClient::new(channel.clone());
    let commit = async |delivery: &Delivery| {
        let tokens = vec![delivery.token.clone()];
        stub().commit(CommitRequest { tokens, ..Default::default() }).await.unwrap();
    };
    let mut waiting = pull(&channel, "queue:waiting").await;
    let calls = [None, Some(10 * PATIENCE)].map(|wait| {
        let mut stub = stub();
        tokio::spawn(async move { stub.receive(receive("queue:waiting", wait)).await })
    });

    let name = |number| format!("queue:other.{}", number % QUEUES);
    for queue in 0..QUEUES {
        network.fill("a", &name(queue), 0..OTHERS / QUEUES).await;
    }
    let work = async |number| {
        let mut consumer = pull(&channel, &name(number)).await;
        commit(&consumer.next().await.deliveries[0]).await;
        if others_stay_open {
            return Some(consumer);
        }
        consumer.send(ConsumeRequest { quit: Some(Quit::default()), ..Default::default() });
        consumer.rest().await.1.unwrap();
        None
    };
    let others: Vec<_> = stream::iter(0..OTHERS).map(work).buffer_unordered(200).collect().await;

    fail_over().await;
    network.fill("a", "queue:waiting", 0..3).await;
    let mut got = waiting.next().await.deliveries;
    for call in calls {
        got.extend(in_time("a receive", call).await.unwrap().unwrap().into_inner().deliveries);
    }
    for delivery in &got {
        commit(delivery).await;
    }
    let mut bodies: Vec<_> = got.iter().map(body).collect();
    bodies.sort();
    assert_eq!(bodies, numbers(0..3));

    let client = network.client("a").await;
    let consumers = async || {
        let queues = client.queues("queue:other.>").await.unwrap().queues;
        queues.iter().map(|queue| queue.consumers as usize).sum()
    };
    eventually(others.iter().flatten().count(), consumers).await;
    assert_eq!(network.size("queue:>").await, (0, 0));
    let log = network.log();
    assert!(!log.contains("consumer"), "{log}");
}

#[tokio::test]
async fn a_stubs_pull_outlives_its_broker_after_5000_consumers_have_closed() {
    let network = Shape::single().start().await;
    waits_through_a_failover(&network, false, async || network.crash("a").await).await;
}

#[tokio::test]
async fn a_stubs_pull_outlives_its_broker_with_5000_consumers_open() {
    let network = Shape::single().start().await;
    waits_through_a_failover(&network, true, async || network.crash("a").await).await;
}

#[tokio::test]
async fn a_stubs_pull_outlives_the_leader_of_a_replicated_broker() {
    let network = Shape::single().replicas("a", 3).start().await;
    waits_through_a_failover(&network, false, async || network.crash("a").await).await;
}

#[tokio::test]
async fn a_timed_receive_ends_on_time_and_gives_back_what_comes_too_late() {
    let network = Shape::single().start().await;
    let sidecar = Sidecar::of(&network, "a").await;
    let mut stub = sidecar.stub().await;
    let message = Some(raw::message("queue:q", "late"));
    stub.publish(PublishRequest { message }).await.unwrap();

    let (frozen, started) = (network.freeze("a"), Instant::now());
    let answer = stub.receive(receive("queue:q", Some(Duration::from_millis(300)))).await;
    assert_eq!(answer.unwrap().into_inner().deliveries, []);
    assert!(started.elapsed() < Duration::from_secs(5), "it waited for the connection to fail");
    drop(frozen);

    let again = in_time("the message", stub.receive(receive("queue:q", None))).await;
    assert_eq!(again.unwrap().into_inner().deliveries[0].delivery_count, 1);
}

/// Each round begins while the broker is up, and ends after `fail_over`.
async fn produce_through(network: &Network, sidecar: &Sidecar, fail_over: impl AsyncFn(u32)) {
    const ROUND: u32 = 3000;
    let mut plain =
        raw::produce(&sidecar.channel().await, ProduceRequest::default()).await.unwrap();
    let numbering = sidecar.client().await.producer().await.unwrap();
    let (mut outcomes, mut receipts, mut unary) = (Vec::new(), Vec::new(), Vec::new());
    for round in 0..3 {
        for number in numbers(round * ROUND..(round + 1) * ROUND) {
            receipts.push(numbering.send(Message::new("queue:numbering", &number)).await.unwrap());
            let messages = vec![raw::message("queue:plain", number)];
            plain.send(ProduceRequest { messages, ..Default::default() });
        }
        while outcomes.len() <= (round * ROUND) as usize {
            outcomes.extend(plain.next().await.outcomes);
        }
        let one_by_one = async {
            let mut stub = sidecar.stub().await;
            for number in numbers(round * 50..(round + 1) * 50) {
                let message = Some(raw::message("queue:unary", number));
                unary.push(stub.publish(PublishRequest { message }).await.unwrap().into_inner().id);
            }
        };
        tokio::join!(one_by_one, fail_over(round));
    }
    while outcomes.len() < 3 * ROUND as usize {
        outcomes.extend(plain.next().await.outcomes);
    }
    assert!(outcomes.iter().map(|it| it.index).eq(0..u64::from(3 * ROUND)));
    let plain = outcomes.into_iter().map(|outcome| outcome.id).collect();
    let numbering = try_join_all(receipts).await.unwrap().iter().map(|id| id.to_string()).collect();
    for (queue, ids) in
        [("queue:plain", plain), ("queue:numbering", numbering), ("queue:unary", unary)]
    {
        assert_eq!(network.size(queue).await, (ids.len() as u64, 0), "{queue}");
        let mut stored = network.client("a").await.queue(queue).browse("");
        for (number, id) in ids.into_iter().enumerate() {
            let delivery = stored.next().await.unwrap().unwrap();
            assert_eq!((delivery.id().to_string(), text(delivery)), (id, number.to_string()));
        }
    }
}

#[tokio::test]
async fn what_is_published_under_kills_arrives_once_and_in_order() {
    let network = Shape::chain().start().await;
    let sidecar =
        Sidecar::start(&format!("-s {},{}", network.address("a"), network.address("b"))).await;
    let kill = async |round| network.crash(["a", "b", "a"][round as usize]).await;
    produce_through(&network, &sidecar, kill).await;
}

#[tokio::test]
async fn what_is_published_while_leaders_die_or_hand_over_arrives_once_and_in_order() {
    let network = Shape::single().replicas("a", 3).start().await;
    let sidecar = Sidecar::of(&network, "a").await;
    let end_leader = async |round| match round {
        1 => network.restart("a").await,
        _ => network.crash("a").await,
    };
    produce_through(&network, &sidecar, end_leader).await;
}

#[tokio::test]
async fn calls_whose_answers_are_lost_succeed_and_happen_once() {
    let network = Shape::chain().start().await;
    network.fill("c", "queue:in", 0..3).await;
    let (proxy, sidecar) = proxied(&network).await;
    let (channel, stub) = (sidecar.channel().await, sidecar.stub().await);
    let mut consumer = raw::consume(&channel, "queue:in").await.unwrap();
    let held = deliveries(&mut consumer, 3).await;
    let publish = async |body: &str| {
        let message = Some(raw::message("queue:out", body));
        stub.clone().publish(PublishRequest { message }).await.unwrap();
    };
    let one = |body: &str| ProduceRequest {
        messages: vec![raw::message("queue:out", body)],
        ..Default::default()
    };
    let mut plain = raw::produce(&channel, one("opens")).await.unwrap();
    plain.next().await;
    publish("opens").await;
    let numbering = sidecar.client().await.producer().await.unwrap();

    proxy.mute();
    consumer.send(ack(7, &held[..1]));
    plain.send(one("plain"));
    let (mut acker, mut committer) = (stub.clone(), stub.clone());
    let messages = vec![raw::message("queue:out", "commit")];
    let mut calls = pin!(async {
        tokio::join!(
            publish("unary"),
            numbering.publish(Message::new("queue:out", "numbered")),
            acker.ack(AckRequest { tokens: vec![held[1].token.clone()], ..Default::default() }),
            committer.commit(CommitRequest {
                tokens: vec![held[2].token.clone()],
                messages,
                ..Default::default()
            }),
        )
    });
    let sizes = async || [network.size("queue:in").await, network.size("queue:out").await];
    tokio::select! {
        _ = &mut calls => panic!("the sidecar confirmed what upstream had not"),
        () = eventually([(0, 0), (6, 0)], sizes) => drop(proxy),
    }

    let ((), numbered, acked, committed) = in_time("the calls", calls).await;
    assert!(
        numbered.is_ok() && acked.is_ok() && committed.is_ok(),
        "{numbered:?} {acked:?} {committed:?}"
    );
    assert_eq!(plain.next().await.outcomes[0].refusal, None);
    let settled = consumer.next().await.settled.unwrap();
    assert_eq!((settled.id, settled.stale), (7, 0));
    assert_eq!(sizes().await, [(0, 0), (6, 0)]);
    assert_eq!(network.counter("duplicates").await.iter().sum::<u64>(), 3);
}

#[tokio::test]
async fn what_a_receive_took_is_not_left_held_when_its_answer_is_lost() {
    let network = Shape::chain().start().await;
    let (proxy, sidecar) = proxied(&network).await;
    let stub = sidecar.stub().await;
    stub.clone().receive(receive("queue:q", Some(Duration::ZERO))).await.unwrap();
    network.fill("c", "queue:q", 0..1).await;
    network.fill("c", "queue:timed", 0..1).await;

    proxy.mute();
    let mut patient = stub.clone();
    let patient = tokio::spawn(async move { patient.receive(receive("queue:q", None)).await });
    let timed =
        stub.clone().receive(receive("queue:timed", Some(Duration::from_millis(100)))).await;
    assert_eq!(timed.unwrap().into_inner().deliveries, []);
    eventually((0, 1), async || network.size("queue:q").await).await;
    drop(proxy);

    let got = in_time("the receive", patient).await.unwrap().unwrap().into_inner().deliveries;
    assert_eq!((body(&got[0]), got[0].delivery_count), ("0".into(), 1));
    eventually((1, 0), async || network.size("queue:timed").await).await;
}

#[tokio::test]
async fn a_transient_message_whose_answer_is_lost_is_not_sent_again() {
    let network = Shape::chain().start().await;
    let mut subscriber = network.subscribe("b", "topic:t").await;
    let (proxy, sidecar) = proxied(&network).await;
    let producer = sidecar.client().await.producer().await.unwrap();
    proxy.mute();
    let receipt = producer.send(Message::new("topic:t", "lost").transient(true)).await.unwrap();
    assert_eq!(text(message(&mut subscriber).await), "lost");
    drop(proxy);
    assert_eq!(receipt.await.unwrap_err().reason(), spanmq_client::Reason::OutcomeUnknown);
    producer.publish(Message::new("topic:t", "next").transient(true)).await.unwrap();
    assert_eq!(text(message(&mut subscriber).await), "next");
}

#[tokio::test]
async fn a_stub_keeps_its_deliveries_and_hears_only_of_a_gap() {
    let network = Shape::chain().start().await;
    network.fill("c", "queue:q", 0..40).await;
    let (proxy, sidecar) = proxied(&network).await;
    let channel = sidecar.channel().await;
    let mut live = raw::consume(&channel, "topic:t").await.unwrap();
    let mut consumer = raw::consume(&channel, "queue:q").await.unwrap();
    let held = deliveries(&mut consumer, 32).await;
    // This one never reads, so its stream is backed up when the connection goes.
    let producer = network.producer("c").await;
    for _ in 0..32 {
        producer.publish(Message::new("queue:unread", &[0; 256 << 10])).await.unwrap();
    }
    let mut unread = raw::consume(&sidecar.channel().await, "queue:unread").await.unwrap();

    drop(proxy);
    assert_eq!(live.next().await.gap.unwrap().reason(), GapReason::Reconnected);
    network.fill("b", "topic:t", 0..1).await;
    assert_eq!(body(&live.next().await.deliveries[0]), "0");
    let on_c = async || network.counter("consumers").await[2];
    eventually(3, on_c).await;

    consumer.send(ack(0, &held));
    let rest = consumer.next().await;
    assert_eq!((rest.subscribed, rest.settled), (None, None));
    assert_eq!((body(&rest.deliveries[0]), rest.deliveries[0].redelivered), ("32".into(), false));
    let ids: std::collections::BTreeSet<_> =
        deliveries(&mut unread, 32).await.into_iter().map(|it| it.id).collect();
    assert_eq!(ids.len(), 32);
}

#[tokio::test]
async fn the_rust_client_outlives_its_sidecar() {
    let network = Shape::single().start().await;
    network.fill("a", "queue:q", 0..2).await;
    let (first, second) = (Sidecar::of(&network, "a").await, Sidecar::of(&network, "a").await);
    let client = spanmq_client::Client::connect(format!("{},{}", first.address, second.address));
    let client = client.await.unwrap();
    let mut consumer =
        client.subscribe(spanmq_client::Subscription::new("queue:q").prefetch(1)).await.unwrap();
    let held = message(&mut consumer).await;
    drop(first);
    held.ack().await.unwrap();
    assert_eq!(take(&mut consumer, 1).await, ["1"]);
}
