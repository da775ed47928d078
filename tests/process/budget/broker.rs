//! Large messages, consumers that stop reading, and many subscribers, on brokers with 256 MiB.

use futures::future::join_all;
use serde_json::json;

use super::{KIB, MIB, assert_inside_budget, loads, resident_mib, small};
use crate::harness::{Network, Shape, eventually, in_time};

/// Clients are at `a`, and their home is `b`.
async fn bridged() -> Network {
    small(Shape::linked("a-b")).with("defaultHome", "b".into()).start().await
}

async fn publish_at_once(network: Network, producers: usize) -> u64 {
    let confirmed =
        loads::publish_at_once(&network.address("a"), producers, |it| format!("queue:q{}", it % 2))
            .await;
    println!("{confirmed} of {producers} confirmed");
    assert_eq!(network.size("queue:q0").await.0 + network.size("queue:q1").await.0, confirmed);
    assert_inside_budget(&network);
    // The memory goes back when the load has gone.
    let mib = |field| resident_mib(network.pid_of("a", 0), field);
    let most = (mib("VmHWM") * 2 / 3).max(80);
    eventually(most, async || mib("VmRSS").max(most)).await;
    confirmed
}

#[tokio::test]
async fn two_hundred_large_messages_at_once_are_all_confirmed() {
    assert_eq!(publish_at_once(bridged().await, 200).await, 200);
}

#[tokio::test]
async fn two_hundred_large_messages_at_once_are_all_replicated() {
    assert_eq!(
        publish_at_once(small(Shape::single().replicas("a", 3)).start().await, 200).await,
        200
    );
}

#[tokio::test]
#[ignore = "make budget"]
async fn two_thousand_large_messages_at_once_are_confirmed_or_refused_by_name() {
    assert!(publish_at_once(bridged().await, 2_000).await >= 200);
    assert!(
        publish_at_once(small(Shape::single().replicas("a", 3)).start().await, 2_000).await >= 200
    );
}

/// Gives how many of the consumers were let in.
async fn stop_reading(network: Network, count: usize, bytes: usize) -> usize {
    let (address, body) = (network.address("a"), loads::body(bytes));
    let mut other = loads::consumers(&address, 1, |_| "queue:other".into()).await;
    let publisher = loads::channel(&address);
    loads::publish(&publisher, "queue:other", body.clone()).await.unwrap();
    let messages = count.min(2_000) * (MIB / bytes).min(6);
    loads::fill(&address, "queue:q", messages, &body).await;
    let mut stalled = loads::consumers(&address, count, |_| "queue:q".into()).await;
    println!("{} of {count} let in", stalled.len());
    // Far more than the budget is with consumers that do not read, and another is served.
    eventually(0, async || network.size("queue:q").await.0).await;
    in_time("the other consumer", loads::read(&mut other, 1, &body)).await;
    assert_inside_budget(&network);

    loads::read(&mut stalled, messages, &body).await;
    eventually((0, 0), async || network.size("queue:q").await).await;
    assert_inside_budget(&network);
    stalled.len()
}

#[tokio::test]
async fn five_hundred_consumers_may_stop_reading_large_messages() {
    assert_eq!(stop_reading(bridged().await, 500, MIB).await, 500);
}

#[tokio::test]
async fn five_hundred_consumers_may_stop_reading_at_their_home() {
    assert_eq!(stop_reading(small(Shape::single()).start().await, 500, 128 * KIB).await, 500);
}

#[tokio::test]
#[ignore = "make budget"]
async fn five_thousand_consumers_stop_reading_or_are_refused_by_name() {
    assert!(stop_reading(bridged().await, 5_000, 512 * KIB).await >= 2_000);
    assert!(stop_reading(small(Shape::single()).start().await, 5_000, 128 * KIB).await >= 2_000);
}

async fn fan_out(count: usize) -> usize {
    let network = small(Shape::single())
        .rules(json!([{"match": "topic:t", "slowAfter": "1m"}]))
        .start()
        .await;
    let (address, body) = (network.address("a"), loads::body(64 * KIB));
    let mut producer =
        crate::harness::raw::produce(&loads::channel(&address), Default::default()).await.unwrap();
    let mut subscribers = loads::consumers(&address, count, |_| "topic:t".into()).await;
    println!("{} of {count} let in", subscribers.len());
    let messages = vec![crate::harness::raw::message("topic:t", body.to_vec()); 10];
    producer.send(spanmq_api::v1::ProduceRequest { messages, ..Default::default() });
    producer.next().await;
    join_all(subscribers.chunks_mut(1).map(|one| loads::read(one, 10, &body))).await;
    assert_inside_budget(&network);
    subscribers.len()
}

#[tokio::test]
async fn two_thousand_subscribers_get_every_message() {
    assert_eq!(fan_out(2_000).await, 2_000);
}

#[tokio::test]
#[ignore = "make budget"]
async fn twenty_thousand_subscribers_get_every_message_or_are_refused_by_name() {
    assert!(fan_out(20_000).await >= 2_000);
}

#[tokio::test]
async fn producers_that_wait_at_a_full_queue_hold_back_no_other_and_the_doctor_says_so() {
    let rules = json!([{"match": "queue:full", "maxBytes": "4Mi", "whenFull": "Block"}]);
    let network = small(Shape::single()).rules(rules).start().await;
    let address = network.address("a");
    let others = async {
        let finding = async || network.spanmq("a", "doctor").exit().await.stdout;
        eventually(true, async || {
            finding().await.contains("waiting for room; of its budget of 256 MiB")
        })
        .await;
        loads::fill(&address, "queue:other", 50, &loads::body(3 * MIB)).await;
    };
    tokio::select! {
        _ = loads::publish_at_once(&address, 200, |_| "queue:full".into()) => panic!("it is full"),
        () = in_time("the others", others) => assert_inside_budget(&network),
    }
}

#[tokio::test]
async fn subscribers_that_stop_reading_are_shed_and_hold_back_no_queue() {
    let network = small(Shape::single())
        .rules(json!([{"match": "topic:>", "slowAfter": "1h"}]))
        .start()
        .await;
    let (address, body) = (network.address("a"), loads::body(MIB));
    let _stalled = loads::consumers(&address, 100, |it| format!("topic:t{it}")).await;
    let (mut worker, publisher) =
        (loads::consumers(&address, 1, |_| "queue:q".into()).await, loads::channel(&address));
    let flood = async |topic| {
        for _ in 0..4 {
            loads::publish(&publisher, &format!("topic:t{topic}"), body.clone()).await.unwrap();
        }
    };
    tokio::select! {
        _ = join_all((0..100).map(flood)) => {}
        // Those that are not shed hold their producers back, for `slowAfter`.
        () = eventually(300, async || network.counter("enqueue").await[0].min(300)) => {}
    }
    loads::fill(&address, "queue:q", 5, &body).await;
    loads::read(&mut worker, 5, &body).await;
    assert_inside_budget(&network);
}
