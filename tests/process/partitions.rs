//! Partitioned queues, as their users see them.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use serde_json::{Value, json};
use spanmq_api::v1::{PublishRequest, broker_client::BrokerClient};
use spanmq_client::{Client, Consumer, Message, Reason};
use tempfile::TempDir;

use crate::harness::{
    Network, Shape, Sidecar, eventually, http, message, numbers, raw, take, text,
};

const Q: &str = "queue:clicks";
const KEYS: u32 = 20;

fn shape(count: u32, homes: &[&str]) -> Shape {
    Shape::chain().rules(json!([
        {"match": Q, "partitions": count, "homes": homes, "maxBytes": "60Mi"},
        {"match": "queue:dlq.>", "partitions": 2, "homes": ["a", "b"]},
    ]))
}

/// Each has its number modulo `KEYS` as its key. Returns their IDs, by body.
async fn publish(client: &Client, numbers: Range<u32>) -> BTreeMap<String, String> {
    let (producer, mut receipts) = (client.producer().await.unwrap(), Vec::new());
    for number in numbers {
        let body = number.to_string();
        let message = Message::new(Q, &body).key((number % KEYS).to_string());
        receipts.push((producer.send(message).await.unwrap(), body));
    }
    let mut ids = BTreeMap::new();
    for (receipt, body) in receipts {
        ids.insert(body, receipt.await.unwrap().to_string());
    }
    ids
}

/// Takes these messages, each once and in the order of its key. Returns their IDs, by body.
async fn expect(consumer: &mut Consumer, numbers: Range<u32>) -> BTreeMap<String, String> {
    let (mut taken, mut ids) = (Vec::new(), BTreeMap::new());
    for _ in numbers.clone() {
        let delivery = message(consumer).await;
        assert_eq!(delivery.destination(), Q);
        delivery.ack();
        let (id, body) = (delivery.id().to_string(), text(delivery));
        taken.push(body.parse::<u32>().unwrap());
        ids.insert(body, id);
    }
    consumer.flush().await.unwrap();
    let mut expected = Vec::from_iter(numbers);
    [&mut taken, &mut expected].into_iter().for_each(|all| all.sort_by_key(|number| number % KEYS));
    assert_eq!(taken, expected);
    ids
}

async fn listed(network: &Network) -> Value {
    let mut queues = network.json(&format!("queue ls {Q}")).await["queues"].take();
    assert_eq!(queues.as_array().unwrap().len(), 1, "{queues}");
    queues[0].take()
}

async fn each_partition(network: &Network, field: &str) -> Vec<Value> {
    let queue = listed(network).await;
    queue["partitions"].as_array().into_iter().flatten().map(|it| it[field].clone()).collect()
}

async fn run(network: &Network, arguments: &str) -> String {
    network.spanmq("b", arguments).exit().await.text()
}

#[tokio::test]
async fn keys_keep_their_order_and_ids_through_a_sidecar_while_partitions_move() {
    let network = shape(6, &["a", "b", "c"]).start().await;
    let sidecar = Sidecar::of(&network, "a").await;
    let (direct, sheltered) = (network.client("c").await, sidecar.client().await);
    let mut ids = publish(&direct, 0..300).await;
    assert_eq!(each_partition(&network, "home").await, ["a", "b", "c", "a", "b", "c"]);
    assert!(each_partition(&network, "depth").await.iter().all(|depth| depth.as_u64() < Some(150)));

    let mut consumer = sheltered.subscribe(Q).await.unwrap();
    let (later, taken, ()) = tokio::join!(
        publish(&sheltered, 300..1_500),
        expect(&mut consumer, 0..1_500),
        network.reshape(shape(6, &["c", "a"])),
    );
    ids.extend(later);
    assert_eq!(taken, ids);
    assert_eq!(each_partition(&network, "home").await, ["c", "a", "c", "a", "c", "a"]);
    publish(&direct, 0..100).await;
    network.reshape(shape(6, &["b"])).await;
    expect(&mut consumer, 0..100).await;
    eventually((0, 0), async || network.size(Q).await).await;
}

#[tokio::test]
async fn messages_with_no_key_are_spread_by_producer_and_keep_its_order() {
    let network = shape(8, &["a", "b", "c"]).start().await;
    let (sidecar, mut consumer) =
        (Sidecar::of(&network, "a").await, network.subscribe("b", Q).await);
    for mut stub in [BrokerClient::new(raw::channel(&network, "c").await), sidecar.stub().await] {
        consumer.close().await.unwrap();
        let call = |body: String| PublishRequest { message: Some(raw::message(Q, body)) };
        // Calls at once use several series, and must still all go to one partition.
        let at_once =
            (0..10).map(|_| async { stub.clone().publish(call("x".into())).await.unwrap() });
        futures::future::join_all(at_once).await;
        for body in numbers(0..10) {
            stub.publish(call(body)).await.unwrap();
        }
        assert!(each_partition(&network, "depth").await.contains(&20.into()));
        consumer = network.subscribe("b", Q).await;
        assert_eq!(take(&mut consumer, 20).await[10..], numbers(0..10));
    }
    consumer.close().await.unwrap();
    for _ in 0..16 {
        network.fill("a", Q, 0..7).await;
    }
    let depths =
        Vec::from_iter(each_partition(&network, "depth").await.iter().flat_map(Value::as_u64));
    assert!(depths.iter().all(|depth| depth % 7 == 0 && *depth < 16 * 7), "{depths:?}");
    for _ in 0..3 {
        run(&network, &format!("pub {Q} once --idempotency-key same")).await;
    }
    assert_eq!(network.size(Q).await, (16 * 7 + 1, 0));
}

#[tokio::test]
async fn commands_show_one_queue_and_its_partitions_on_request() {
    let with_metrics =
        |dev: &mut tokio::process::Command| _ = dev.env("SPANMQ_METRICS_LISTEN", "127.0.0.1:0");
    let network = shape(6, &["a", "c"]).start_as(with_metrics).await;
    publish(&network.client("b").await, 0..200).await;
    let queue = listed(&network).await;
    assert_eq!(
        [&queue["depth"], &queue["home"], &queue["maxBytes"]],
        [&json!(200), &json!("a,c"), &json!(60 << 20)]
    );
    assert_eq!(run(&network, "queue ls").await.lines().count(), 2);
    assert_eq!(run(&network, "queue ls --partitions").await.lines().count(), 8);
    assert_eq!(network.json(&format!("stats {Q}")).await["brokers"]["b"]["enqueue"], 200);
    let findings = network.json("doctor").await["findings"].take();
    assert_eq!(
        (findings.as_array().unwrap().len(), &findings[0]["destination"]),
        (1, &json!(Q)),
        "{findings}"
    );
    assert_eq!(run(&network, &format!("queue browse {Q}")).await.lines().count(), 200);

    let log = network.log();
    let line =
        log.lines().find(|it| it.starts_with("a | ") && it.contains("serving metrics")).unwrap();
    let (_, metrics) =
        http(line.rsplit_once("listen=").unwrap().1, &["GET /metrics", "host: a"], "").await;
    let samples =
        Vec::from_iter(metrics.lines().filter(|it| it.starts_with("spanmq_queue_depth{")));
    let depths =
        Vec::from_iter(each_partition(&network, "depth").await.iter().flat_map(Value::as_u64));
    let at_a: u64 = depths.iter().step_by(2).sum();
    assert!(
        matches!(samples[..], [one] if one.contains(&format!("\"{Q}\"")) && one.ends_with(&format!(" {at_a}.0"))),
        "{samples:?}"
    );

    let first = format!("{Q}?partition=0/6");
    assert_eq!(network.json(&format!("queue purge {first}")).await["purged"], depths[0]);
    network
        .spanmq("b", &format!("queue purge {Q}?partition=0/5"))
        .exit()
        .await
        .assert_failed(1, "has 6 partitions");
    network
        .spanmq("b", &format!("sub {first}"))
        .exit()
        .await
        .assert_failed(2, "reads all partitions");
    network.spanmq("b", &format!("pub {first} x")).exit().await.assert_failed(2, "bad destination");

    let frozen = network.freeze("c");
    let known = Vec::from_iter(each_partition(&network, "depth").await.iter().map(Value::is_u64));
    assert_eq!(known, [true, false].repeat(3));
    drop(frozen);
    assert_eq!(network.json(&format!("queue delete {Q}")).await["purged"], 200 - depths[0]);
    network
        .spanmq("b", &format!("queue browse {Q}"))
        .exit()
        .await
        .assert_failed(1, "there is no queue:clicks");
}

#[tokio::test]
async fn commands_on_single_messages_and_pauses_reach_every_partition() {
    let network = shape(6, &["a", "c"]).start().await;
    let client = network.client("b").await;
    let first = publish(&client, 0..1).await;
    run(&network, &format!("queue pause {Q}")).await;
    let mut consumer = client.subscribe(Q).await.unwrap();
    publish(&client, 1..60).await;
    assert_eq!(listed(&network).await["paused"], true);
    assert_eq!(network.size(Q).await, (60, 0));

    let remove = format!("queue remove {Q} --id {}", first["0"]);
    assert_eq!(network.json(&remove).await["removed"], 1);
    network.spanmq("b", &remove).exit().await.assert_failed(1, "queue:clicks has no message with");
    run(&network, &format!("queue resume {Q}")).await;
    // One of each key is out.
    eventually((39, 20), async || network.size(Q).await).await;
    run(&network, &format!("queue pause {Q}")).await;
    assert_eq!(network.json(&format!("queue release {Q}")).await["released"], 20);
    assert_eq!(network.size(Q).await, (59, 0));
    drop(consumer);

    for (from, to) in [(Q, "queue:aside"), ("queue:aside", Q)] {
        let moved = network.json(&format!("queue move {from} --to {to} --selector TRUE")).await;
        assert_eq!(moved["moved"], 59);
        eventually((59, 0), async || network.size(to).await).await;
    }
    run(&network, &format!("queue resume {Q}")).await;
    consumer = client.subscribe(Q).await.unwrap();
    expect(&mut consumer, 1..60).await;
    consumer.close().await.unwrap();

    publish(&client, 60..90).await;
    let bound = listed(&network).await["purgeBound"].take();
    publish(&client, 90..100).await;
    assert_eq!(client.queue(Q).purge_listed(bound.as_str().unwrap()).await.unwrap(), 30);
}

#[tokio::test]
async fn a_paused_partition_is_shown_and_doctor_speaks_of_the_queue_that_it_is_asked_about() {
    let shape = |count: u32| {
        Shape::chain()
            .rules(json!([{"match": "queue:*", "partitions": count, "homes": ["a", "b"]}]))
    };
    let network = shape(3).start().await;
    publish(&network.client("b").await, 0..299).await;
    let sum = "(found in partitions 0, 1, 2, which have 299 messages waiting in all)";
    let asked = format!("doctor {Q}");
    let doctor = async || network.spanmq("b", &asked).exit().await.stdout;
    eventually(true, async || doctor().await.contains(sum)).await;

    run(&network, &format!("queue pause {Q}?partition=1/3")).await;
    assert_eq!(each_partition(&network, "paused").await, [false, true, false]);
    let table = run(&network, "queue ls --partitions").await;
    let marks = Vec::from_iter(table.lines().flat_map(|row| row.split_whitespace().last()));
    assert_eq!(marks, ["PAUSED", "true", "false", "true", "false"]);

    // These come before it, in the order in which the operator names queues.
    for number in 0..4 {
        run(&network, &format!("queue pause queue:a{number}")).await;
    }
    network.edit(shape(2));
    let said = ["queue:clicks has 3 partitions, and can get 2 only", "queue:a3 and 1 more"];
    let has_said = |text: String| said.map(|it| text.contains(it));
    eventually([true; 2], async || has_said(doctor().await)).await;
    let named = async || network.spanmq("b", "doctor queue:a3").exit().await.stdout;
    eventually(1, async || named().await.matches("a move is stuck").count()).await;
}

#[tokio::test]
async fn a_purge_with_a_silent_home_changes_no_partition_and_says_so() {
    let network = shape(2, &["a", "c"]).start().await;
    publish(&network.client("a").await, 0..40).await;
    let hasty = network.builder(&network.addresses("a")[0]).timeout(Duration::from_secs(8));
    let (hasty, frozen) = (hasty.connect().await.unwrap(), network.freeze("c"));
    let error = hasty.queue(Q).purge().await.unwrap_err();
    assert_eq!(error.reason(), Reason::Unavailable, "{error}");
    drop(frozen);
    eventually(true, async || {
        let listed = hasty.queues(Q).await;
        listed.is_ok_and(|it| it.queues.iter().any(|queue| queue.depth == 40))
    })
    .await;
}

#[tokio::test]
async fn dead_letters_go_to_one_queue_and_are_redriven_to_their_partitions() {
    let network = shape(3, &["a", "b", "c"]).start().await;
    let client = network.client("c").await;
    let (ids, mut consumer) = (publish(&client, 0..60).await, client.subscribe(Q).await.unwrap());
    for _ in 0..60 {
        message(&mut consumer).await.reject().await.unwrap();
    }
    eventually((60, 0), async || network.size("queue:dlq.clicks").await).await;
    assert_eq!(network.json("queue redrive queue:dlq.clicks").await["redriven"], 60);
    assert_eq!(expect(&mut consumer, 0..60).await, ids);
}

#[tokio::test]
async fn a_count_waits_until_its_queue_is_empty_and_a_backup_fits_any_count() {
    let network = shape(1, &["a", "b", "c"]).start().await;
    let (client, folder) = (network.client("b").await, TempDir::new().unwrap());
    publish(&client, 0..100).await;
    network.edit(shape(4, &["a", "b", "c"]));
    let reason = "queue:clicks keeps its count of partitions until it is empty";
    eventually(true, async || network.spanmq("b", "doctor").exit().await.stdout.contains(reason))
        .await;
    publish(&client, 100..200).await;
    assert_eq!(listed(&network).await["partitions"], Value::Null);
    let mut consumer = client.subscribe(Q).await.unwrap();
    expect(&mut consumer, 0..200).await;
    network.ready().await;
    publish(&client, 0..100).await;
    expect(&mut consumer, 0..100).await;
    assert_eq!(each_partition(&network, "home").await, ["a", "b", "c", "a"]);
    consumer.close().await.unwrap();

    let (ids, backup) =
        (publish(&client, 0..200).await, folder.path().join("backup").display().to_string());
    assert_eq!(
        network.json(&format!("backup {backup}")).await,
        json!({"queues": 1, "messages": 200})
    );
    run(&network, &format!("queue purge {Q}")).await;
    let mut consumer = client.subscribe(Q).await.unwrap();
    for count in [4, 7, 1] {
        if count != 4 {
            network.reshape(shape(count, &["a", "b", "c"])).await;
        }
        assert_eq!(network.json(&format!("restore {backup} --again")).await["messages"], 200);
        assert_eq!(expect(&mut consumer, 0..200).await, ids);
    }
    for restored in [200, 0] {
        assert_eq!(network.json(&format!("restore {backup}")).await["messages"], restored);
    }
}
