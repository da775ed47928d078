//! `pub`, `sub`, `request`, `queue` and `bench`, on queues.

use serde_json::{Value, json};

use crate::harness::{Network, Shape, eventually, spanmq};

async fn run(network: &Network, arguments: &str) -> String {
    network.spanmq("c", arguments).exit().await.text()
}

#[tokio::test]
async fn sub_acknowledges_what_it_prints_and_hands_back_the_rest() {
    let rule = json!([{"match": "queue:q", "redelivery": {"delay": "10ms"}}]);
    let network = Shape::chain().rules(rule).start().await;
    network.fill("a", "queue:q", 0..100).await;
    let first = async |flags: &str| {
        let line = network.json(&format!("sub queue:q --count 1{flags}")).await;
        json!([line["body"], line["redelivered"], line["deliveryCount"]])
    };
    assert_eq!(run(&network, "sub queue:q --count 2").await, "0\n1\n");
    assert_eq!(first(" --prefetch 0 --timeout 0s").await, json!(["2", false, 1]));
    assert_eq!(first(" --no-ack").await, json!(["3", false, 1]));
    assert_eq!(first(" --nack").await, json!(["3", true, 1]));
    assert_eq!(run(&network, "sub queue:q --count 97 --no-ack").await.lines().count(), 97);
    assert_eq!(first("").await, json!(["3", true, 2]));

    let mut unread = network.spanmq("a", "sub queue:q --prefetch 0");
    unread.close_stdout();
    let (exit, left) = (unread.exit().await, network.size("queue:q").await);
    assert_eq!(exit.code, Some(0), "{exit:?}");
    assert_eq!(left, (96, 0));

    let mut stopped = network.spanmq("a", "sub queue:q").ready().await;
    while stopped.line().await != "99" {}
    stopped.terminate();
    stopped.exit().await.text();
    assert_eq!(network.size("queue:q").await, (0, 0));
}

#[tokio::test]
async fn pub_sets_options_and_browse_shows_them() {
    let network = Shape::chain().start().await;
    for flags in ["a -H n:=1", "b -H n:=2 --key k --priority 9 --ttl 1h", "c --delay 1h"] {
        run(&network, &format!("pub queue:q {flags}")).await;
    }
    for _ in 0..2 {
        network.spanmq("a", "pub queue:q --idempotency-key run").given("d\ne\n").await.text();
    }
    assert_eq!(run(&network, "queue browse queue:q").await, "a\nb\nc\nd\ne\n");
    assert_eq!(run(&network, "queue browse queue:q --count 1").await, "a\n");
    let mut shown = network.json("queue browse queue:q --selector n>1").await;
    for key in ["id", "publishedAt", "expiresAt"] {
        assert!(shown[key].take().is_string());
    }
    let expected = json!({
        "id": null, "destination": "queue:q", "body": "b", "headers": {"n": 2},
        "redelivered": false, "deliveryCount": 1, "key": "k", "priority": 9,
        "publishedAt": null, "expiresAt": null,
    });
    assert_eq!(shown, expected);
    assert_eq!(run(&network, "sub queue:q --selector n<2 --count 1").await, "a\n");
    assert_eq!(run(&network, "sub queue:q --exclusive --count 3").await, "b\nd\ne\n");

    network.fill("a", "queue:long", 0..2500).await;
    assert_eq!(run(&network, "queue browse queue:long").await.lines().count(), 2500);
}

#[tokio::test]
async fn queue_lists_redrives_purges_and_deletes() {
    let rule = json!([{"match": "topic:>", "maxDeliveries": 1, "deadLetter": "queue:dead"}]);
    let network = Shape::chain().rules(rule).start().await;
    let failing = network.spanmq("c", "sub topic:t --durable d --nack --count 3").ready().await;
    let in_use = network.spanmq("a", "queue delete topic:t --durable d").exit().await;
    in_use.assert_failed(1, "QUEUE_IN_USE");
    network.fill("a", "topic:t", 0..3).await;
    failing.exit().await.text();
    eventually((3, 0), async || network.size("queue:dead").await).await;

    assert_eq!(network.json("queue redrive queue:dead --count 2").await, json!({"redriven": 2}));
    eventually((2, 0), async || network.size("topic:t").await).await;
    let listed = network.json("queue ls").await;
    let keys = ["name", "durable", "home", "depth", "inflight", "consumers"];
    let row = |queue: &Value| keys.iter().map(|key| queue[key].clone()).collect::<Value>();
    let rows: Value = listed["queues"].as_array().unwrap().iter().map(row).collect();
    assert_eq!(rows, json!([["queue:dead", null, "b", 1, 0, 0], ["topic:t", "d", "b", 2, 0, 0]]));
    assert!(run(&network, "queue ls topic:>").await.contains("\ntopic:t  d        b     2 "));

    assert_eq!(run(&network, "queue purge queue:dead").await, "purged 1 message from queue:dead\n");
    assert_eq!(network.json("queue delete topic:t --durable d").await, json!({"purged": 2}));
    network.crash("b").await;
    assert_eq!(network.size("").await, (0, 0));
    let gone = network.spanmq("a", "queue purge topic:t --durable d").exit().await;
    gone.assert_failed(1, "NOT_FOUND");
}

#[tokio::test]
async fn sub_keeps_to_its_timeout_while_the_home_is_stopped() {
    let network = Shape::hub_and_spoke().start().await;
    let _stopped = network.freeze("b");
    let exit = network.spanmq("a", "sub queue:q --count 1 --timeout 500ms").exit().await;
    exit.assert_failed(
        3,
        "not subscribed to queue:q in 2s: the server or its home does not answer",
    );
}

#[tokio::test]
async fn request_prints_the_reply_or_times_out() {
    let network = Shape::chain().start().await;
    let asker = network.spanmq("c", "request queue:q ping");
    let request = network.json("sub queue:q --count 1").await;
    let [to, id] = ["replyTo", "correlationId"].map(|key| request[key].as_str().unwrap());
    for (body, id) in [("stray", "other"), ("pong", id)] {
        let reply = format!("pub {to} {body} --transient --correlation-id {id}");
        network.spanmq("a", &reply).exit().await.text();
    }
    assert_eq!(asker.exit().await.text(), "pong\n");

    let asker = network.spanmq("c", "request queue:q ping");
    let request = network.json("sub queue:q --count 1").await;
    let uncorrelated = format!("pub {} plain", request["replyTo"].as_str().unwrap());
    network.spanmq("a", &uncorrelated).exit().await.text();
    assert_eq!(asker.exit().await.text(), "plain\n");

    let unanswered = network.spanmq("c", "request queue:q ping --timeout 1s").exit().await;
    unanswered.assert_failed(3, "no reply from queue:q in 1s");
}

#[tokio::test]
async fn bench_shares_a_queue_and_leaves_real_messages_alone() {
    let network = Shape::chain().start().await;
    let (a, c) = (network.address("a"), network.address("c"));
    let bench = format!("bench queue:q --duration 500ms --inflight 64 --sub {a} --sub {c}");
    let report = network.json(&bench).await;
    assert!(report["published"].as_u64() > Some(0), "{report}");
    assert_eq!((&report["lost"], &report["duplicates"]), (&json!(0), &json!(0)));
    assert_eq!(network.size("queue:q").await, (0, 0));

    network.fill("a", "queue:q", 0..1).await;
    network.spanmq("a", &bench).exit().await.assert_failed(1, "queue:q has messages");
    assert_eq!(network.size("queue:q").await, (1, 0));
}

#[tokio::test]
async fn bench_spreads_its_load_over_connections_and_numbered_queues() {
    let network = Shape::chain().start().await;
    let bench = "bench queue:q --duration 500ms --inflight 1 --producers 5 --destinations 3";
    let report = network.json(bench).await;
    assert_eq!((&report["lost"], &report["duplicates"]), (&json!(0), &json!(0)));
    let listed = network.json("queue ls").await;
    let names = listed["queues"].as_array().unwrap().iter().map(|it| it["name"].clone());
    assert_eq!(Value::from_iter(names), json!(["queue:q.0", "queue:q.1", "queue:q.2"]));

    network.fill("a", "queue:q.2", 0..1).await;
    network.spanmq("a", bench).exit().await.assert_failed(1, "queue:q.2 has messages");
    let none = network.spanmq("a", "bench queue:q --producers 0");
    none.exit().await.assert_failed(2, "1..=10000");
}

#[tokio::test]
async fn bench_that_is_stopped_reports_and_leaves_its_queues_empty() {
    let network = Shape::chain().start().await;
    let bench = network.spanmq("a", "bench queue:q --duration 1h --destinations 2 --prefetch 64");
    eventually(true, async || network.counter("enqueue").await[0] > 0).await;
    bench.terminate();
    assert!(bench.exit().await.text().contains(" 0 lost"));
    assert_eq!([network.size("queue:q.0").await, network.size("queue:q.1").await], [(0, 0); 2]);
}

#[tokio::test]
async fn bad_usage_is_exit_code_2_with_its_cause() {
    for (arguments, cause) in [
        ("sub queue:q --selector a=1)", "position 4"),
        ("sub queue:q --durable d", "--durable is for topics"),
        ("sub topic:t --exclusive", "needs a queue or --durable"),
        ("sub queue:q --nack --no-ack", "cannot be used with"),
        ("pub queue:q x --priority 10", "0..=9"),
        ("pub queue:q x -H n:=five", "a number, true or false"),
        ("queue purge topic:t", "--durable"),
    ] {
        // No connection is made, so the address need not be one.
        spanmq("unused", arguments).exit().await.assert_failed(2, cause);
    }
}
