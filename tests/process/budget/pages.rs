//! Lists that are too long for one answer.

use std::collections::BTreeSet;

use serde_json::json;
use spanmq_api::v1::{ListClientsRequest, ListQueuesRequest, Subscribe, admin_client::AdminClient};
use spanmq_client::Message;

use crate::harness::{Shape, raw};

#[tokio::test]
async fn every_queue_of_two_homes_is_listed_once_and_in_order() {
    let rules = json!([{"match": "queue:*.odd", "home": "b"}]);
    let network = Shape::linked("a-b").with("defaultHome", "a".into()).rules(rules).start().await;
    let names =
        Vec::from_iter((0..12_000).map(|n| format!("queue:{n:0200}.{}", ["even", "odd"][n % 2])));
    let producer = network.producer("a").await;
    for name in &names {
        producer.send(Message::new(name, "m")).await.unwrap();
    }
    producer.close().await.unwrap();

    let mut stub = AdminClient::new(raw::channel(&network, "b").await);
    let first = stub.list_queues(ListQueuesRequest::default()).await.unwrap().into_inner();
    assert!(first.omitted > 0 && first.queues.len() as u64 + first.omitted == 12_000);
    let listed = network.json("queue ls").await;
    assert!(listed["queues"].as_array().unwrap().iter().map(|it| &it["name"]).eq(&names));
    assert_eq!(listed.get("omitted"), None);
}

#[tokio::test]
async fn every_client_of_two_brokers_is_listed_once() {
    let (network, mut streams) = (Shape::linked("a-b").start().await, Vec::new());
    let to = Subscribe {
        destination: "topic:t".into(),
        name: "n".repeat(250),
        pod: "p".repeat(250),
        ..Default::default()
    };
    for broker in ["a", "b"].repeat(15) {
        let channel = raw::channel(&network, broker).await;
        let some = (0..100).map(|_| raw::subscribe(&channel, to.clone()));
        streams.extend(futures::future::try_join_all(some).await.unwrap());
    }
    let mut stub = AdminClient::new(raw::channel(&network, "b").await);
    assert!(
        stub.list_clients(ListClientsRequest::default()).await.unwrap().into_inner().omitted > 0
    );
    let listed = network.json("clients").await;
    let ids =
        Vec::from_iter(listed["consumers"].as_array().unwrap().iter().map(|it| it["id"].as_str()));
    assert_eq!((ids.len(), BTreeSet::from_iter(ids).len()), (3_000, 3_000));
}
