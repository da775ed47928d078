//! Edits that would put stored messages out of reach are held.

use serde_json::{Value, json};

use crate::harness::{Frozen, Project};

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

#[tokio::test]
async fn a_home_changes_only_once_its_queue_is_drained() {
    let project = Project::new(&manifest(AB, ""));
    let mut dev = project.ready().await;
    project.run("b", "pub queue:orders 1").await;
    project.edit(&manifest(AB, "destinations: [{match: 'queue:other', home: b}]"));
    assert_eq!(dev.line().await, "ready");

    project.edit(&manifest(AB, "destinations: [{match: 'queue:*', home: b}]"));
    dev.logs("the edit would strand queue:orders on broker a").await;
    project.run("b", "pub queue:orders 2").await;
    assert_eq!(homes(&project).await, json!({"queue:orders": "a"}));

    assert_eq!(project.run("b", "sub queue:orders --count 2").await, "1\n2\n");
    assert_eq!(dev.line().await, "ready");
    project.run("a", "pub queue:orders 3").await;
    assert_eq!(homes(&project).await, json!({"queue:orders": "b"}));
}

#[tokio::test]
async fn an_empty_durable_subscription_keeps_its_home_until_it_is_deleted() {
    let project = Project::new(&manifest(AB, ""));
    let mut dev = project.ready().await;
    project.run("b", "sub topic:prices.> --durable audit --timeout 100ms").await;
    project.edit(&manifest(AB, "destinations: [{match: 'topic:prices.gold', home: b}]"));
    dev.logs("strand the durable subscription \"audit\" to topic:prices.> on broker a").await;
    project.run("b", "queue delete topic:prices.> --durable audit").await;
    assert_eq!(dev.line().await, "ready");
}

#[tokio::test]
async fn a_broker_with_messages_is_removed_only_if_it_is_abandoned() {
    let project = Project::new(&manifest(AB, "defaultHome: b"));
    let dev = project.ready().await;
    project.run("a", "pub queue:orders 1").await;
    dev.terminate();
    dev.exit().await.text();

    // Also when the edit is made between two runs.
    let without_b = manifest("{name: a}", "");
    project.edit(&without_b);
    let mut dev = project.ready().await;
    dev.logs("the edit would strand queue:orders on broker b").await;
    assert_eq!(homes(&project).await, json!({"queue:orders": "b"}));

    project.edit(&without_b.replace("test", "test, annotations: {spanmq.io/abandon: b}"));
    assert_eq!(dev.line().await, "ready");
    assert_eq!((project.pid("b"), homes(&project).await), (None, json!({})));
}

#[tokio::test]
async fn an_outbox_is_disabled_only_once_it_is_empty() {
    let forwarding = "{name: a}, {name: b, storeAndForward: {enabled: true}}";
    let project = Project::new(&manifest(forwarding, ""));
    let mut dev = project.ready().await;
    let home = Frozen::new(project.pid("a").unwrap());
    project.run("b", "pub queue:orders 1").await;
    project.edit(&manifest(AB, ""));
    dev.logs("the edit would strand the outbox for queue:orders on broker b").await;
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
