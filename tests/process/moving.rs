//! Edits that move homes and remove brokers, while clients go on.

use serde_json::{Value, json};
use spanmq_client::{Client, Message, Subscription};

use crate::harness::{Frozen, Network, Project, Shape, eventually, message, numbers, take, text};

/// `more` is the rest of the spec.
fn manifest(brokers: &str, more: &str) -> String {
    format!(
        "{{apiVersion: spanmq.io/v1alpha1, kind: BrokerNetwork, metadata: {{name: test}},
          spec: {{brokers: [{brokers}], {more}}}}}"
    )
}

const AB: &str = "{name: a}, {name: b}";

async fn homes(project: &Project) -> Value {
    let listed = project.spanmq("a", "queue ls -o json").exit().await.json();
    let full = listed["queues"].as_array().unwrap().iter().filter(|queue| queue["depth"] != 0);
    full.map(|queue| (queue["name"].as_str().unwrap(), queue["home"].clone())).collect()
}

/// Publishes and consumes until `edit` is over, behind a backlog of 1,000. Each message must come
/// once, in order, and not as a redelivery.
pub async fn flows_through(from: &Client, to: &Client, edit: impl Future<Output = ()>) {
    let (producer, mut sent) = (from.producer().await.unwrap(), 0_u32);
    let mut consumer = to.subscribe(Subscription::new("queue:flow").prefetch(64)).await.unwrap();
    let mut round = async |backlog: u32| {
        let first = sent.saturating_sub(1_000);
        for _ in 0..if sent == 0 { 1_020 } else { 20 } {
            producer.send(Message::new("queue:flow", &sent.to_string())).await.unwrap();
            sent += 1;
        }
        for number in first..sent - backlog {
            let delivery = message(&mut consumer).await;
            delivery.ack();
            assert!(!delivery.is_redelivered(), "{delivery:?}");
            assert_eq!(text(delivery), number.to_string());
        }
    };
    let is_over = std::cell::Cell::new(false);
    round(1_000).await;
    let flow = async {
        while !is_over.get() {
            round(1_000).await;
        }
        round(0).await;
    };
    tokio::join!(flow, async {
        edit.await;
        is_over.set(true);
    });
    producer.close().await.unwrap();
    consumer.close().await.unwrap();
    let left = to.queues("queue:flow").await.unwrap();
    assert_eq!(left.queues.iter().map(|it| it.depth + it.inflight).collect::<Vec<_>>(), [0]);
}

async fn client_of(network: &Network, brokers: &[&str]) -> Client {
    let addresses: Vec<_> = brokers.iter().flat_map(|broker| network.addresses(broker)).collect();
    network.builder(&addresses.join(",")).connect().await.unwrap()
}

#[tokio::test]
async fn a_busy_queue_moves_back_and_forth_between_a_lone_and_a_replicated_broker() {
    let shape = |home: &str| Shape::chain().replicas("c", 3).with("defaultHome", home.into());
    let network = shape("b").start().await;
    let moves = async {
        for home in ["c", "a", "b"] {
            network.reshape(shape(home)).await;
            assert_eq!(network.json("queue ls").await["queues"][0]["home"], home);
        }
    };
    flows_through(&network.client("a").await, &network.client("b").await, moves).await;
}

#[tokio::test]
async fn a_hub_is_renamed_under_load_and_its_clients_go_elsewhere() {
    let network = Shape::chain().start().await;
    let durable = || Subscription::new("topic:t.>").durable("audit");
    network.subscribe("a", durable()).await.close().await.unwrap();
    network.fill("a", "topic:t.x", 0..500).await;
    let (from, to) =
        (client_of(&network, &["b", "a"]).await, client_of(&network, &["b", "c"]).await);
    let renamed = Shape::linked("a-x x-c").with("defaultHome", "x".into());
    flows_through(&from, &to, network.reshape(renamed)).await;
    assert_eq!(network.brokers(), ["a", "c", "x"]);
    assert_eq!(take(&mut network.subscribe("c", durable()).await, 500).await, numbers(0..500));
}

#[tokio::test]
async fn a_broker_that_stores_and_forwards_is_removed_under_load() {
    let brokers = json!([{"name": "a"}, {"name": "b", "storeAndForward": {"enabled": true}}]);
    let network = Shape::single().with("brokers", brokers).start().await;
    let (from, to) = (client_of(&network, &["b", "a"]).await, network.client("a").await);
    flows_through(&from, &to, network.reshape(Shape::single())).await;
    assert_eq!(network.brokers(), ["a"]);
}

#[tokio::test]
async fn a_move_goes_on_after_either_side_or_the_operator_is_killed() {
    let project = Project::new(&manifest(AB, "defaultHome: a"));
    let mut dev = project.ready().await;
    let lines = numbers(0..20_000).join("\n") + "\n";
    project.spanmq("b", "pub queue:orders").given(&lines).await.text();

    let target = Frozen::new(project.pid("b").unwrap());
    project.edit(&manifest(AB, "defaultHome: b"));
    dev.logs("moving destinations from broker a to b").await;
    Frozen::new(project.pid("a").unwrap()).kill();
    target.kill();
    drop(dev);
    let _dev = project.ready().await;
    assert_eq!(homes(&project).await, json!({"queue:orders": "b"}));
    assert_eq!(project.run("a", "sub queue:orders --count 20000").await, lines);
}

#[tokio::test]
async fn a_broker_that_is_removed_between_two_runs_is_started_to_pass_its_messages_on() {
    let project = Project::new(&manifest(AB, "defaultHome: b"));
    let dev = project.ready().await;
    project.run("a", "pub queue:orders 1").await;
    dev.terminate();
    dev.exit().await.text();

    project.edit(&manifest("{name: a}", ""));
    let _dev = project.ready().await;
    assert_eq!((project.pid("b"), homes(&project).await), (None, json!({"queue:orders": "a"})));
}

#[tokio::test]
async fn a_dead_broker_that_holds_messages_is_removed_only_once_it_is_forgotten() {
    let project = Project::new(&manifest(AB, "defaultHome: b"));
    let mut dev = project.ready().await;
    project.run("a", "pub queue:orders lost").await;
    let pid = project.pid("b").unwrap();
    // `dev` ends it.
    std::mem::forget(Frozen::new(pid));
    project.edit(&manifest("{name: a}", ""));
    dev.logs("accept the loss of what it holds with `spanmq forget b`").await;
    assert_eq!(project.pid("b"), Some(pid));

    project.run("a", "forget b --yes").await;
    assert_eq!(dev.line().await, "ready");
    project.run("a", "pub queue:orders new").await;
    assert_eq!(project.run("a", "sub queue:orders --count 1").await, "new\n");
    eventually(None, async || project.pid("b")).await;
}

#[tokio::test]
async fn an_outbox_is_disabled_only_once_it_is_empty() {
    let forwarding = "{name: a}, {name: b, storeAndForward: {enabled: true}}";
    let project = Project::new(&manifest(forwarding, ""));
    let mut dev = project.ready().await;
    let home = Frozen::new(project.pid("a").unwrap());
    project.run("b", "pub queue:orders 1").await;
    project.edit(&manifest(AB, ""));
    dev.logs("closing the outbox of broker b: waiting for its outbox to drain").await;
    drop(home);
    assert_eq!(dev.line().await, "ready");
    assert_eq!(project.run("a", "sub queue:orders --count 1").await, "1\n");
}

#[tokio::test]
async fn a_default_home_that_was_not_named_stays_put() {
    let project = Project::new(&manifest(AB, ""));
    let mut dev = project.ready().await;
    let chain = "links: [{from: a, to: b}, {from: b, to: c}]";
    project.edit(&manifest(&format!("{AB}, {{name: c}}"), chain));
    assert_eq!(dev.line().await, "ready");
    project.run("c", "pub queue:orders 1").await;
    assert_eq!(homes(&project).await, json!({"queue:orders": "a"}));
}
