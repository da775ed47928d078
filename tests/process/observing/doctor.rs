//! `spanmq doctor`. A full disk is provoked in the home's own tests, and on a cluster.

use std::fs;

use serde_json::{Value, json};
use spanmq_client::{Message, Subscription};

use crate::harness::{Cabled, Network, Shape, Sidecar, eventually, message, spanmq, take};

/// Waits until the doctor names just these causes, and gives what it then says to people.
async fn expect_at(servers: &str, asked: &str, causes: &[&str]) -> String {
    let command = format!("doctor {asked}").trim().to_owned();
    eventually(json!(causes), async || {
        let exit = spanmq(servers, &format!("{command} -o json")).exit().await;
        let found: Value = serde_json::from_str(&exit.stdout).unwrap_or_default();
        let findings = found["findings"].as_array();
        findings
            .map_or(exit.stderr.into(), |all| all.iter().map(|it| it["cause"].clone()).collect())
    })
    .await;
    spanmq(servers, &command).exit().await.text()
}

async fn expect(network: &Network, asked: &str, causes: &[&str], saying: &str) {
    let said = expect_at(&network.address("a"), asked, causes).await;
    assert!(said.contains(saying), "{said}");
    assert_eq!(said.matches("\n  fix: ").count(), causes.len(), "{said}");
}

#[tokio::test]
async fn no_consumer_until_one_comes() {
    let network = Shape::chain().start().await;
    expect(&network, "", &[], "nothing is wrong with the network").await;
    expect(&network, "topic:t", &["NO_CONSUMER"], "topic:t has no consumer").await;
    network.fill("a", "queue:q", 0..2).await;
    for asked in ["", "queue:q", "queue:*"] {
        expect(&network, asked, &["NO_CONSUMER"], "queue:q has 2 messages waiting, and no").await;
    }
    let _subscriber = network.subscribe("c", "topic:*").await;
    expect(&network, "topic:t", &[], "nothing is wrong with topic:t").await;
    let mut worker = network.subscribe("c", "queue:q").await;
    take(&mut worker, 2).await;
    expect(&network, "queue:q", &[], "nothing is wrong").await;
}

#[tokio::test]
async fn no_credit() {
    let network = Shape::chain().start().await;
    let _worker = network.subscribe("c", Subscription::new("queue:q").prefetch(0)).await;
    let _subscriber = network.subscribe("c", Subscription::new("topic:t").prefetch(0)).await;
    network.fill("a", "queue:q", 0..1).await;
    expect(&network, "queue:q", &["NO_CREDIT"], "no consumer has credit").await;
    expect(&network, "topic:t", &["NO_CREDIT"], "it is not pulling").await;
}

#[tokio::test]
async fn a_selector_that_matches_nothing() {
    let network = Shape::chain().start().await;
    let picky = |name| Subscription::new(name).selector("total > 100");
    let _worker = network.subscribe("c", picky("queue:q")).await;
    let _durable = network.subscribe("c", picky("topic:kept").durable("d")).await;
    let mut subscriber = network.subscribe("c", picky("topic:live")).await;
    expect(&network, "", &[], "nothing is wrong").await;
    for name in ["queue:q", "topic:kept", "topic:live"] {
        network.json(&format!("pub {name} x -H total=500")).await;
        expect(&network, name, &["SELECTOR_MATCHES_NOTHING"], "\"total > 100\"").await;
    }
    network.json("pub topic:live x -H total:=500 --transient").await;
    message(&mut subscriber).await;
    expect(&network, "topic:live", &[], "nothing is wrong").await;
}

#[tokio::test]
async fn deliveries_held_unacknowledged() {
    let network = Shape::chain().start().await;
    let mut worker = network.subscribe("c", Subscription::new("queue:q").prefetch(2)).await;
    let _subscriber = network.spanmq("c", "sub topic:t --prefetch 1 --no-ack").ready().await;
    network.fill("a", "queue:q", 0..5).await;
    let _held = message(&mut worker).await;
    expect(&network, "", &["UNACKNOWLEDGED"], "queue:q has 2 messages held unacknowledged").await;
    network.fill("a", "topic:t", 0..1).await;
    expect(&network, "topic:t", &["UNACKNOWLEDGED"], "holds its whole prefetch of 1").await;
}

#[tokio::test]
async fn a_full_queue() {
    let network =
        Shape::chain().rules(json!([{"match": "queue:*", "maxBytes": "100"}])).start().await;
    let producer = network.producer("a").await;
    producer.publish(Message::new("queue:q", "small")).await.unwrap();
    expect(&network, "queue:q", &["NO_CONSUMER"], "1 message waiting").await;
    let _waits = producer.send(Message::new("queue:q", &[0; 95])).await.unwrap();
    expect(&network, "queue:q", &["QUEUE_FULL", "NO_CONSUMER"], "so its producers wait").await;
}

#[tokio::test]
async fn a_delay_and_dead_letters() {
    let network =
        Shape::chain().rules(json!([{"match": "queue:q", "maxDeliveries": 1}])).start().await;
    let mut worker = network.subscribe("c", "queue:q").await;
    network.json("pub queue:q later --delay 1h").await;
    expect(&network, "queue:q", &["DELAYED"], "wait: the first is due in 3").await;
    network.json("pub queue:q poison").await;
    message(&mut worker).await.nack();
    expect(&network, "queue:q", &["DELAYED", "DEAD_LETTERS"], "queue:dlq.q holds 1 dead letter")
        .await;
    expect(&network, "queue:dlq.q", &["DEAD_LETTERS"], "spanmq queue redrive queue:dlq.q").await;
}

#[tokio::test]
async fn a_slow_subscriber_on_a_broker_or_behind_a_sidecar() {
    let rules = json!([{"match": "topic:*", "slowAfter": "10m"}]);
    let network = Shape::single().rules(rules).start().await;
    let sidecar = Sidecar::of(&network, "a").await;
    let _idle = network.subscribe("a", "topic:near").await;
    let _idle_in_pod = sidecar.client().await.subscribe("topic:pod").await.unwrap();
    for name in ["topic:near", "topic:pod"] {
        let (producer, body) = (network.producer("a").await, vec![0; 64 << 10]);
        let flood = async {
            while producer.send(Message::new(name, &body).transient(true)).await.is_ok() {}
        };
        tokio::select! {
            () = flood => panic!("the producer has ended"),
            () = expect(&network, name, &["SLOW_SUBSCRIBER"], "is slower than its producers") => {}
        }
    }
}

#[tokio::test]
async fn a_selector_that_matches_nothing_beside_a_consumer_at_work() {
    let network = Shape::single().start().await;
    let _picky = network.subscribe("a", Subscription::new("queue:q").selector("total > 1")).await;
    let mut worker = network.subscribe("a", Subscription::new("queue:q").prefetch(1)).await;
    network.fill("a", "queue:q", 0..2).await;
    let work = async {
        for number in 2.. {
            network.fill("a", "queue:q", number..number + 1).await;
            take(&mut worker, 1).await;
        }
    };
    tokio::select! {
        () = work => {}
        () = expect(&network, "queue:q", &["SELECTOR_MATCHES_NOTHING"], "total > 1") => {}
    }
}

#[tokio::test]
async fn a_full_durable_subscription_to_a_wildcard_is_told_among_many_lesser_findings() {
    let rules = json!([{"match": "topic:t.small", "maxBytes": "10", "whenFull": "Refuse"}]);
    let network = Shape::single().rules(rules).start().await;
    for number in 0..60 {
        network.fill("a", &format!("queue:q{number}"), 0..1).await;
    }
    drop(network.subscribe("a", Subscription::new("topic:t.*").durable("d").prefetch(0)).await);
    network.json("pub topic:t.small 123456").await;
    let first = async |asked| network.json(asked).await["findings"][0]["cause"].take();
    assert_eq!(first("doctor topic:t.small").await, "QUEUE_FULL");

    network.edit(Shape::single().rules(json!([{"match": "topic:>", "maxBytes": "10"}])));
    eventually(json!("QUEUE_FULL"), async || first("doctor").await).await;
    assert_eq!(network.json("doctor").await["omitted"], 12);
}

#[tokio::test]
async fn a_home_or_another_broker_out_of_reach() {
    let network = Shape::chain().rules(json!([{"match": "queue:far", "home": "c"}])).start().await;
    let _worker = network.subscribe("a", "queue:near").await;
    let _frozen = network.freeze("c");
    let saying = "broker c, the home of queue:far, is out of reach";
    expect(&network, "queue:far", &["HOME_UNREACHABLE"], saying).await;
    expect(&network, "queue:near", &["BROKER_UNREACHABLE"], "broker c is out of reach").await;
}

#[tokio::test]
async fn a_lost_quorum_from_outside_and_from_the_replica_that_is_left() {
    let network = Shape::linked("a-b").replicas("b", 3).start().await;
    let leader = network.leader("b").await;
    let topology = network.json("topology").await;
    let shown =
        [0, 1].map(|at| ["name", "replicas", "leader"].map(|it| &topology["brokers"][at][it]));
    assert_eq!(json!(shown), json!([["a", 1, 0], ["b", 3, leader]]));
    let _frozen = [1, 2].map(|replica| network.freeze_replica("b", replica));
    expect(&network, "queue:q", &["QUORUM_LOST"], "it needs 2 of its 3 replicas, and has 1").await;
    let _operator = network.freeze_operator();
    let said = expect_at(&network.address("b"), "", &["QUORUM_LOST", "OPERATOR_UNREACHABLE"]).await;
    assert!(said.starts_with("broker b has lost its quorum"), "{said}");
}

#[tokio::test]
async fn a_lagging_epoch() {
    let network = Cabled::start(Shape::chain()).await;
    network.silence_control_of("c");
    network.edit(Shape::chain().rules(json!([{"match": "queue:q", "maxBytes": "1Mi"}])));
    let said = expect_at(&network.servers("a"), "", &["LAGGING_EPOCH"]).await;
    assert!(said.starts_with("broker c lags on epoch"), "{said}");
    network.mend();
    expect_at(&network.servers("c"), "", &[]).await;
}

#[tokio::test]
async fn a_move_that_is_stuck() {
    let network = Shape::chain().start().await;
    let frozen = network.freeze("c");
    network.edit(Shape::chain().rules(json!([{"match": "topic:p.gold", "home": "c"}])));
    let causes = ["BROKER_UNREACHABLE", "MOVE_STUCK"];
    expect(&network, "", &causes, "the edit waits for broker c, which is down").await;
    drop(frozen);
    expect(&network, "", &[], "nothing is wrong").await;
}

#[tokio::test]
async fn a_lost_store() {
    let network = Shape::chain().start().await;
    let frozen = network.freeze("b");
    fs::remove_dir_all(network.folder_of("b", 0).join("log")).unwrap();
    frozen.kill();
    expect(&network, "queue:q", &["STORE_LOST"], "`spanmq forget b`").await;
}

#[tokio::test]
async fn a_dead_follower_is_named_with_the_operator_and_without() {
    let mut network = Cabled::start(Shape::chain().replicas("b", 3)).await;
    let (server, follower) =
        (network.servers("a"), (network.observe().leader("b").unwrap() + 1) % 3);
    network.kill("b", follower).await;
    let named = format!("replica {follower} of broker b does not answer its leader");
    assert!(expect_at(&server, "", &["REPLICA_DOWN"]).await.contains(&named));
    network.lose_operator();
    assert!(
        expect_at(&server, "", &["REPLICA_DOWN", "OPERATOR_UNREACHABLE"]).await.contains(&named)
    );
    assert!(spanmq(&server, "topology").exit().await.text().contains(&named));
}

#[tokio::test]
async fn a_broker_beyond_a_dead_one_is_not_blamed_and_a_restart_shows() {
    let mut network = Cabled::start(Shape::chain()).await;
    let server = network.servers("a");
    let since = async || {
        let topology = spanmq(&server, "topology -o json").exit().await.json();
        [0, 1]
            .map(|broker| topology["brokers"][broker]["leadingSince"].as_str().unwrap().to_owned())
    };
    let before = since().await;
    network.kill("b", 0).await;
    let said = expect_at(&server, "", &["HOME_UNREACHABLE", "BROKER_UNREACHABLE"]).await;
    assert!(said.contains("it lies beyond broker b"), "{said}");
    network.revive("b", 0);
    network.settled().await;
    let after = since().await;
    assert!(after[0] == before[0] && after[1] > before[1], "{before:?} {after:?}");
}
