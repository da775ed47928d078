//! Commits, rollbacks, and the pull that must outlive its broker.

use std::time::Duration;

use futures::{StreamExt, stream};
use serde_json::json;
use spanmq_client::{Client, Message, Reason, Subscription};
use tokio::time::Instant;

use crate::harness::{PATIENCE, Proxy, Shape, eventually, in_time, message, take, text};

/// AMQ-7337: other consumers on its connection must not make a broker forget a waiting pull.
async fn waits_through_a_failover(replicas: u32, others_stay_open: bool) {
    const QUEUES: u32 = 50;
    const OTHERS: u32 = 5000;
    let network = Shape::single().replicas("a", replicas).start().await;
    let client = network.client("a").await;
    let mut waiters = Vec::new();
    for wait in [None, Some(10 * PATIENCE)] {
        let mut consumer = client.transacted("queue:waiting").await.unwrap();
        waiters.push(tokio::spawn(async move {
            let delivery = match wait {
                None => consumer.receive().await.unwrap(),
                Some(wait) => consumer.receive_within(wait).await.unwrap().unwrap(),
            };
            consumer.commit().await.unwrap();
            text(delivery)
        }));
    }

    let name = |number| format!("queue:other.{}", number % QUEUES);
    for queue in 0..QUEUES {
        network.fill("a", &name(queue), 0..OTHERS / QUEUES).await;
    }
    let work = async |number| {
        let mut consumer = client.transacted(name(number)).await.unwrap();
        consumer.receive().await.unwrap();
        consumer.commit().await.unwrap();
        if others_stay_open {
            return Some(consumer);
        }
        consumer.close().await.unwrap();
        None
    };
    let others: Vec<_> = stream::iter(0..OTHERS).map(work).buffer_unordered(200).collect().await;

    let mut timed = client.transacted("queue:silent").await.unwrap();
    let frozen = network.freeze("a");
    let started = Instant::now();
    assert!(timed.receive_within(Duration::from_millis(300)).await.unwrap().is_none());
    assert!(started.elapsed() < Duration::from_secs(3), "it waited for the connection to fail");
    drop(frozen);

    network.crash("a").await;
    network.fill("a", "queue:waiting", 0..2).await;
    let mut bodies = Vec::new();
    for waiter in waiters {
        bodies.push(in_time("the waiting consumer", waiter).await.unwrap());
    }
    bodies.sort();
    assert_eq!(bodies, ["0", "1"]);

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
async fn a_waiting_pull_outlives_its_broker_after_5000_consumers_have_closed() {
    waits_through_a_failover(1, false).await;
}

#[tokio::test]
async fn a_waiting_pull_outlives_its_broker_among_5000_open_consumers() {
    waits_through_a_failover(1, true).await;
}

#[tokio::test]
async fn a_waiting_pull_outlives_the_leader_after_5000_consumers_have_closed() {
    waits_through_a_failover(3, false).await;
}

#[tokio::test]
async fn a_waiting_pull_outlives_the_leader_among_5000_open_consumers() {
    waits_through_a_failover(3, true).await;
}

#[tokio::test]
async fn a_commit_whose_answer_is_lost_happens_once() {
    let network = Shape::chain().start().await;
    network.fill("a", "queue:in", 0..1).await;
    let proxy = Proxy::to(network.address("a")).await;
    let servers = format!("{},{}", proxy.address, network.address("c"));
    let client = Client::builder(servers).timeout(PATIENCE).connect().await.unwrap();
    let mut worker = client.transacted("queue:in").await.unwrap();
    in_time("the job", worker.receive()).await.unwrap();
    worker.publish(Message::new("queue:out", "result")).unwrap();

    proxy.mute();
    let (ids, ()) = tokio::join!(worker.commit(), async {
        eventually((1, 0), async || network.size("queue:out").await).await;
        network.crash("b").await;
        drop(proxy);
    });
    assert_eq!(network.size("queue:>").await, (1, 0));
    let result = message(&mut network.subscribe("a", "queue:out").await).await;
    assert_eq!(ids.unwrap(), [result.id()]);
}

#[tokio::test]
async fn a_commit_that_times_out_can_be_asked_for_again() {
    let network = Shape::single().start().await;
    let builder = Client::builder(network.address("a")).timeout(Duration::from_secs(1));
    let mut transaction = builder.connect().await.unwrap().transaction();
    transaction.publish(Message::new("queue:q", "once")).unwrap();
    let frozen = network.freeze("a");
    assert_eq!(transaction.commit().await.unwrap_err().reason(), Reason::OutcomeUnknown);
    let more = transaction.publish(Message::new("queue:q", "more"));
    assert_eq!(more.unwrap_err().reason(), Reason::InvalidRequest);
    drop(frozen);
    eventually(Ok(1), async || transaction.commit().await.map(|ids| ids.len())).await;
    assert_eq!(network.size("queue:q").await, (1, 0));
}

#[tokio::test]
async fn a_rollback_publishes_nothing_and_a_commit_reaches_other_homes() {
    let rules = json!([{"match": "queue:out", "home": "c"}]);
    let network = Shape::chain().rules(rules).start().await;
    network.fill("a", "queue:in", 0..1).await;
    let client = network.client("a").await;
    let mut worker = client.transacted(Subscription::new("queue:in").prefetch(1)).await.unwrap();
    in_time("the job", worker.receive()).await.unwrap();
    assert_eq!(worker.receive().await.unwrap_err().reason(), Reason::LimitReached);
    worker.publish(Message::new("queue:out", "dropped")).unwrap();
    worker.rollback();

    assert_eq!(in_time("the job again", worker.receive()).await.unwrap().delivery_count(), 2);
    worker.publish(Message::new("queue:out", "kept")).unwrap();
    let frozen = network.freeze("c");
    worker.commit().await.unwrap();
    network.kill("b");
    drop(frozen);
    network.ready().await;
    assert_eq!(take(&mut network.subscribe("a", "queue:out").await, 1).await, ["kept"]);
    assert_eq!(network.size("queue:>").await, (0, 0));
}

#[tokio::test]
async fn a_commit_that_is_refused_does_nothing() {
    let network = Shape::chain()
        .rules(json!([
            {"match": "queue:far", "home": "c"},
            {"match": "queue:small", "maxBytes": "1Ki"},
            {"match": "queue:>", "redelivery": {"delay": "10ms"}},
        ]))
        .start()
        .await;
    network.fill("a", "queue:near", 0..1).await;
    network.fill("a", "queue:far", 0..1).await;
    let client = network.client("a").await;
    let mut near = client.subscribe("queue:near").await.unwrap();
    let mut far = client.subscribe("queue:far").await.unwrap();

    let mut transaction = client.transaction();
    for reason in [Reason::DestinationFull, Reason::StaleToken] {
        let delivery = message(&mut near).await;
        transaction.ack(&delivery).unwrap();
        transaction.ack(&message(&mut far).await).unwrap();
        transaction.publish(Message::new("queue:out", "x")).unwrap();
        match reason {
            Reason::DestinationFull => transaction.publish(Message::new("queue:small", &[0; 2000])),
            _ => delivery.release().await,
        }
        .unwrap();
        assert_eq!(transaction.commit().await.unwrap_err().reason(), reason);
    }
    assert_eq!([take(&mut near, 1).await, take(&mut far, 1).await], [["0"]; 2]);
    assert_eq!(network.size("queue:>").await, (0, 0));
    assert_eq!(client.transacted("topic:t").await.unwrap_err().reason(), Reason::InvalidRequest);
}

#[tokio::test]
async fn commits_across_homes_are_whole_through_kills_of_either_home() {
    const PAIRS: u32 = 60;
    let network = Shape::chain().rules(json!([{"match": "queue:far", "home": "c"}])).start().await;
    network.fill("a", "queue:near", 0..PAIRS).await;
    network.fill("a", "queue:far", 0..PAIRS).await;
    let client = network.client("a").await;
    let mut near = client.subscribe("queue:near").await.unwrap();
    let mut far = client.subscribe("queue:far").await.unwrap();
    let (mut transaction, mut done) = (client.transaction(), 0);
    for round in 0.. {
        let (first, second) = (message(&mut near).await, message(&mut far).await);
        transaction.ack(&first).unwrap();
        transaction.ack(&second).unwrap();
        for delivery in [first, second] {
            transaction.publish(Message::new("queue:out", &text(delivery))).unwrap();
        }
        let kill = async {
            if round % 15 == 7 && done < PAIRS - 1 {
                network.crash(if round % 2 == 0 { "b" } else { "c" }).await;
            }
        };
        match tokio::join!(transaction.commit(), kill).0 {
            Ok(_) => done += 1,
            Err(error) => assert_eq!(error.reason(), Reason::StaleToken, "{error}"),
        }
        if done == PAIRS {
            break;
        }
    }
    let mut out = client.subscribe("queue:out").await.unwrap();
    let mut numbers: Vec<u32> = Vec::from_iter(
        take(&mut out, 2 * PAIRS as usize).await.iter().map(|it| it.parse().unwrap()),
    );
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::<u32>::from_iter((0..PAIRS).flat_map(|it| [it, it])));
    eventually((0, 0), async || network.size("queue:>").await).await;
}
