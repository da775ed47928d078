//! Key windows, rejects, holds and duplicates, through the Rust client, the sidecar and the command.

use std::time::Duration;

use serde_json::json;
use spanmq_api::v1::{
    self, ConsumeRequest, ExtendRequest, NackRequest, ProduceRequest, PublishRequest,
    ReceiveRequest, Settle,
};
use spanmq_client::{Message, Subscription};

use crate::harness::{
    Network, Shape, Sidecar, eventually, in_time, message, numbers, raw, take, text,
};

async fn fill_one_key(network: &Network, count: u32) {
    let producer = network.producer("a").await;
    for body in numbers(0..count) {
        producer.send(Message::new("queue:q", &body).key("k")).await.unwrap();
    }
    producer.close().await.unwrap();
}

#[tokio::test]
async fn the_rust_client_says_which_messages_were_duplicates() {
    let network = Shape::single().start().await;
    let sidecar = Sidecar::of(&network, "a").await;
    for (queue, client) in
        [("queue:direct", network.client("a").await), ("queue:beside", sidecar.client().await)]
    {
        let keyed = |key| Message::new(queue, "x").idempotency_key(key);
        let (producer, mut receipts) = (client.producer().await.unwrap(), Vec::new());
        for key in ["a", "a", "b", "a"] {
            receipts.push(producer.send(keyed(key)).await.unwrap());
        }
        let mut outcomes = Vec::new();
        for receipt in receipts {
            outcomes.push(receipt.outcome().await.unwrap());
        }
        let mut transaction = client.transaction();
        ["c", "b"].into_iter().for_each(|key| transaction.publish(keyed(key)).unwrap());
        outcomes.extend(transaction.commit_with_outcomes().await.unwrap());
        let duplicates: Vec<_> = outcomes.iter().map(|it| it.is_duplicate).collect();
        assert_eq!(duplicates, [false, true, false, true, false, true]);
        let mut consumer = client.subscribe(queue).await.unwrap();
        for stored in outcomes.iter().filter(|it| !it.is_duplicate) {
            assert_eq!(message(&mut consumer).await.id(), stored.id);
        }
    }
}

#[tokio::test]
async fn a_sidecar_tells_a_stub_of_duplicates() {
    let network = Shape::single().start().await;
    let sidecar = Sidecar::of(&network, "a").await;
    let keyed = |key: &str| v1::Message {
        options: Some(v1::Options { idempotency_key: key.into(), ..Default::default() }),
        ..raw::message("queue:q", "x")
    };
    for is_duplicate in [false, true] {
        let answer =
            sidecar.stub().await.publish(PublishRequest { message: Some(keyed("a")) }).await;
        assert_eq!(answer.unwrap().into_inner().duplicate, is_duplicate);
    }
    let (messages, quit) = (["b", "a", "c"].map(keyed).into(), Some(Default::default()));
    let request = ProduceRequest { messages, quit, ..Default::default() };
    let (responses, _) =
        raw::produce(&sidecar.channel().await, request).await.unwrap().rest().await;
    let outcomes = responses.iter().flat_map(|it| &it.outcomes);
    assert_eq!(outcomes.map(|it| it.duplicate).collect::<Vec<_>>(), [false, true, false]);
}

#[tokio::test]
async fn a_key_window_and_a_reject_pass_through_a_sidecar() {
    let network = Shape::single().start().await;
    fill_one_key(&network, 5).await;
    let sidecar = Sidecar::of(&network, "a").await;
    let subscription = Subscription::new("queue:q").key_window(2);
    let mut worker = sidecar.client().await.subscribe(subscription).await.unwrap();
    let (first, second) = (message(&mut worker).await, message(&mut worker).await);
    assert_eq!(network.size("queue:q").await, (3, 2));
    first.reject();
    second.ack();
    assert_eq!(take(&mut worker, 3).await, numbers(2..5));
    assert_eq!(text(message(&mut network.subscribe("a", "queue:dlq.q").await).await), "0");
}

#[tokio::test]
async fn a_receive_through_a_sidecar_has_its_window_and_its_hold() {
    let network = Shape::single().start().await;
    fill_one_key(&network, 3).await;
    let sidecar = Sidecar::of(&network, "a").await;
    let mut stub = sidecar.stub().await;
    let request =
        ReceiveRequest { destination: "queue:q".into(), max_messages: 3, ..Default::default() };
    let receive = async |request| {
        let answer = in_time("a delivery", sidecar.stub().await.receive(request)).await;
        let deliveries = answer.unwrap().into_inner().deliveries;
        deliveries.into_iter().map(|it| (it.token, it.delivery_count)).unzip()
    };
    let hold = Duration::from_millis(50).try_into().ok();

    let (_, counts): (Vec<_>, Vec<_>) = receive(ReceiveRequest { hold, ..request.clone() }).await;
    assert_eq!(counts, [1]);
    let (tokens, counts) = receive(request.clone()).await;
    assert_eq!(counts, [2]);
    stub.extend(ExtendRequest { tokens, hold }).await.unwrap();
    let (tokens, counts) = receive(ReceiveRequest { key_window: 2, ..request }).await;
    assert_eq!(counts, [3, 1]);
    stub.nack(NackRequest { tokens, reject: true, ..Default::default() }).await.unwrap();
    eventually((2, 0), async || network.size("queue:dlq.q").await).await;
}

#[tokio::test]
async fn an_application_that_vanishes_behind_a_sidecar_is_charged_only_for_a_lone_message() {
    let rules = json!([{"match": "queue:q", "maxDeliveries": 1}]);
    let network = Shape::single().rules(rules).start().await;
    network.fill("a", "queue:q", 0..3).await;
    let sidecar = Sidecar::of(&network, "a").await;
    // Each life ends at the message "1".
    for expected in [&["0 1 2"][..], &["0", "1"]] {
        let mut life = raw::consume(&sidecar.channel().await, "queue:q").await.unwrap();
        for expected in expected {
            let mut deliveries = Vec::new();
            while deliveries.len() < expected.split(' ').count() {
                deliveries.extend(life.next().await.deliveries);
            }
            let bodies = deliveries.iter().map(|it| String::from_utf8_lossy(&it.body));
            assert_eq!(bodies.collect::<Vec<_>>().join(" "), *expected);
            if *expected == "0" {
                let tokens = vec![deliveries[0].token.clone()];
                let settle = Some(Settle { tokens, ..Default::default() });
                life.send(ConsumeRequest { settle, ..Default::default() });
            }
        }
    }
    eventually((1, 0), async || network.size("queue:dlq.q").await).await;
    assert_eq!(take(&mut network.subscribe("a", "queue:dlq.q").await, 1).await, ["1"]);
    assert_eq!(take(&mut network.subscribe("a", "queue:q").await, 1).await, ["2"]);
}

#[tokio::test]
async fn sub_gets_through_one_key_in_each_of_its_modes() {
    let network = Shape::single().start().await;
    fill_one_key(&network, 12).await;
    let sub = async |flags: &str| {
        let printed = network.spanmq("a", &format!("sub queue:q {flags}")).exit().await.text();
        printed.lines().map(String::from).collect::<Vec<_>>()
    };
    assert_eq!(sub("--no-ack --count 12").await, numbers(0..12));
    assert_eq!(sub("--no-ack --prefetch 0 --timeout 0s").await, numbers(0..12));
    assert_eq!(sub("--no-ack --key-window 2 --timeout 2s").await, numbers(0..2));
    assert_eq!(sub("--count 3").await, numbers(0..3));
    assert_eq!(sub("--reject --count 2").await, numbers(3..5));
    assert_eq!(sub("--key-window 4 --count 2").await, numbers(5..7));
    assert_eq!(sub("--prefetch 0 --timeout 0s").await, numbers(7..12));
    eventually((2, 0), async || network.size("queue:dlq.q").await).await;
    for flag in ["--key-window 2", "--reject"] {
        let live = network.spanmq("a", &format!("sub topic:t {flag}")).exit().await;
        live.assert_failed(2, "needs a queue or --durable");
    }
}

#[tokio::test]
async fn redrive_says_what_it_kept_and_why() {
    let network = Shape::single().start().await;
    let rejecting = network.spanmq("a", "sub topic:t --durable d --reject --count 2").ready().await;
    network.fill("a", "topic:t", 0..2).await;
    rejecting.exit().await.text();
    eventually((2, 0), async || network.size("queue:dlq.t").await).await;
    network.json("queue delete topic:t --durable d").await;

    let printed = network.spanmq("a", "queue redrive queue:dlq.t").exit().await;
    printed.assert_failed(1, "2 messages could not be sent back");
    let kept = printed.stdout.lines().nth(1).unwrap();
    assert!(kept.starts_with("kept 2 messages: ") && kept.ends_with("(NOT_FOUND)"), "{kept}");
    let printed = network.spanmq("a", "queue redrive queue:dlq.t -o json").exit().await;
    let json: serde_json::Value = serde_json::from_str(&printed.stdout).unwrap();
    let (redriven, kept) = (&json["redriven"], &json["kept"][0]);
    assert_eq!(json!([redriven, kept["count"], kept["reason"]]), json!([0, 2, "NOT_FOUND"]));
}

#[tokio::test]
async fn a_sidecars_clean_stop_charges_nothing_and_makes_no_suspects() {
    let rules = json!([{"match": "queue:>", "maxDeliveries": 1}]);
    let network = Shape::single().rules(rules).start().await;
    let sidecar = Sidecar::of(&network, "a").await;
    let (queues, mut holders) = ([("queue:one", 1), ("queue:several", 3)], Vec::new());
    for (queue, count) in queues {
        network.fill("a", queue, 0..count).await;
        holders.push(raw::consume(&sidecar.channel().await, queue).await.unwrap());
        eventually((0, count.into()), async || network.size(queue).await).await;
    }
    sidecar.process.terminate();
    sidecar.process.exit().await.text();
    for (queue, count) in queues {
        // All are held at once, which suspects would not be.
        let mut worker = network.subscribe("a", queue).await;
        for _ in 0..count {
            assert_eq!(message(&mut worker).await.delivery_count(), 1);
        }
    }
}
