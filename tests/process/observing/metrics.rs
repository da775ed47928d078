//! What brokers and sidecars give Prometheus, and what they log.

use serde_json::{Value, json};
use spanmq_client::Message;

use crate::harness::{Network, Shape, Sidecar, closed_port, eventually, http, message, take};

async fn with_metrics(shape: Shape) -> Network {
    shape.start_as(|dev| _ = dev.env("SPANMQ_METRICS_LISTEN", "127.0.0.1:0")).await
}

fn address_in(log: &str, prefix: &str) -> String {
    let line = log.lines().find(|it| it.starts_with(prefix) && it.contains("serving metrics"));
    line.unwrap().rsplit_once("listen=").unwrap().1.into()
}

async fn scrape(address: &str) -> String {
    let (status, text) = http(address, &["GET /metrics", "host: a"], "").await;
    assert!(status == 200 && text.ends_with("# EOF\n"), "{text}");
    text
}

async fn scrape_replica(network: &Network, label: &str) -> String {
    scrape(&address_in(&network.log(), &format!("{label} | "))).await
}

/// Of the samples of this name whose labels have `labels` in them.
fn values(text: &str, name: &str, labels: &str) -> Vec<f64> {
    let samples = text.lines().filter_map(|line| line.strip_prefix(&format!("spanmq_{name}{{")));
    let samples = samples.filter(|sample| sample.contains(labels));
    samples.map(|sample| sample.rsplit_once(' ').unwrap().1.parse().unwrap()).collect()
}

#[tokio::test]
async fn the_leader_has_the_traffic_and_the_queues_and_a_follower_has_none() {
    let rules = json!([{"match": "queue:>", "maxBytes": "1Ki"}]);
    let network = with_metrics(Shape::chain().replicas("b", 3).rules(rules)).await;
    network.fill("a", r#"queue:a"b\c"#, 0..5).await;
    network.fill("a", "queue:q", 0..3).await;
    let mut worker = network.subscribe("c", "queue:q").await;
    take(&mut worker, 2).await;
    let _held = message(&mut worker).await;
    network.client("a").await.queue("queue:q").pause().await.unwrap();

    let label = |replica| ["b", "b.1", "b.2"][replica];
    let home = scrape_replica(&network, label(network.leader("b").await)).await;
    for (name, labels, value) in [
        ("leading", r#"network="default/test",broker="b""#, 1.0),
        ("replicas_in_step", "", 3.0),
        ("operator_attached", "", 1.0),
        ("queue_depth", r#"queue="queue:a\"b\\c""#, 5.0),
        ("queue_inflight", r#"queue="queue:q""#, 1.0),
        ("queue_consumers", r#"queue="queue:q""#, 1.0),
        ("queue_paused", r#"queue="queue:q""#, 1.0),
        ("home_paused_queues", "", 1.0),
        ("messages_total", r#"event="removed""#, 0.0),
        ("queue_max_bytes", r#"queue="queue:q""#, 1024.0),
        ("messages_total", r#"event="stored""#, 8.0),
        ("messages_total", r#"event="acknowledged""#, 2.0),
        ("messages_total", r#"event="dead-lettered""#, 0.0),
        ("bridge_up", r#"peer="a""#, 1.0),
        ("bridge_received_messages_total", r#"peer="a""#, 8.0),
        ("bridge_sent_messages_total", r#"peer="c""#, 3.0),
    ] {
        assert_eq!(values(&home, name, labels), [value], "{name} {labels} in {home}");
    }
    assert!(values(&home, "log_commits_total", "")[0] >= 2.0);
    assert!(values(&home, "log_records_total", "")[0] > values(&home, "log_commits_total", "")[0]);
    assert!(values(&home, "bridge_packets_total", "")[0] >= 2.0);
    let follower = scrape_replica(&network, label(network.followers("b").await[0])).await;
    assert_eq!(values(&follower, "leading", ""), [0.0]);
    assert!(!follower.contains("spanmq_queue_depth"), "{follower}");
}

#[tokio::test]
async fn of_many_queues_only_the_fullest_get_labels() {
    let network = with_metrics(Shape::single()).await;
    let producer = network.producer("a").await;
    for number in (0..700).chain([699]) {
        producer.send(Message::new(&format!("queue:q{number}"), "x")).await.unwrap();
    }
    producer.close().await.unwrap();
    let text = scrape_replica(&network, "a").await;
    assert_eq!(values(&text, "queue_depth", "").len(), 500);
    assert_eq!(values(&text, "queue_depth", "queue:q699"), [2.0]);
    assert_eq!(["home_queues", "home_depth"].map(|it| values(&text, it, "")[0]), [700.0, 701.0]);
}

#[tokio::test]
async fn a_sidecar_counts_its_streams_and_says_when_it_is_cut_off() {
    let mut network = Shape::single().start().await;
    let flags = format!("-s {} --metrics-listen 127.0.0.1:0", network.address("a"));
    let mut sidecar = Sidecar::start(&flags).await;
    let address = address_in(&sidecar.process.logs("serving metrics").await, "");
    let _worker = sidecar.client().await.subscribe("queue:q").await.unwrap();
    let look = async || {
        let text = scrape(&address).await;
        ["sidecar_streams", "sidecar_cut_off"].map(|name| values(&text, name, "")[0])
    };
    assert_eq!(look().await, [1.0, 0.0]);
    network.stop().await;
    eventually([1.0, 1.0], look).await;
}

#[tokio::test]
async fn a_sidecar_serves_though_its_metrics_port_is_taken() {
    let (network, (_taken, address)) = (Shape::single().start().await, closed_port());
    let flags = format!("-s {} --metrics-listen {address}", network.address("a"));
    let mut sidecar = Sidecar::start(&flags).await;
    sidecar.process.logs("choose another --metrics-listen").await;
    sidecar.spanmq("pub queue:q x").exit().await.text();
}

#[tokio::test]
async fn logs_are_json_and_say_nothing_of_healthy_traffic() {
    let network = Shape::chain().start_as(|dev| _ = dev.env("SPANMQ_LOG_FORMAT", "json")).await;
    let mut worker = network.subscribe("c", "queue:q").await;
    network.fill("a", "queue:q", 0..1_000).await;
    take(&mut worker, 1_000).await;
    network.json("doctor").await;
    let log = network.log();
    let of_b = log.lines().filter_map(|line| line.strip_prefix("b | "));
    let lines: Vec<Value> = of_b.map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!((&lines[0]["message"], &lines[0]["name"]), (&json!("broker started"), &json!("b")));
    assert!(lines.len() < 12 && lines.iter().all(|line| line["level"] == "INFO"), "{log}");
}
