//! A site that is cut off, and what it finds when it is back.

use std::fs;

use serde_json::{Value, json};
use spanmq_client::Message;

use super::hub_and_shop;
use crate::harness::{
    eventually, message, numbers,
    sites::{FirstCluster, Machine},
    take, text,
    tokens::ADMIN,
};

fn with_own_queues() -> Value {
    let mut spec = hub_and_shop();
    spec["destinations"] = json!([{"match": "queue:shop.>", "home": "till"}]);
    spec
}

async fn rotate(first: &FirstCluster, request: &str) {
    let file = |name| fs::read_to_string(first.data().join("tls").join(name)).unwrap();
    let old = file("ca.crt");
    fs::write(first.data().join("tls/rotate-ca"), request).unwrap();
    let is_over =
        || !file("ca.crt").contains(&old) && file("authority.json").contains(r#"\"step\":null"#);
    eventually(true, async || is_over()).await;
}

#[tokio::test]
async fn a_site_restarts_from_its_disk_serves_what_it_can_and_drains_in_order() {
    let first = FirstCluster::start(with_own_queues()).await;
    let mut shop = first.join("shop").await;
    shop.fill("till", "queue:shop.jobs", 0..5).await;
    first.gateway.cut();
    shop.fill("till", "queue:orders", 0..500).await;
    shop.crash().await;
    shop.start(None);

    shop.fill("till", "queue:orders", 500..1_000).await;
    let client = shop.client("till").await;
    assert_eq!(
        take(&mut client.subscribe("queue:shop.jobs").await.unwrap(), 5).await,
        numbers(0..5)
    );
    let mut live = client.subscribe("topic:prices").await.unwrap();
    client
        .producer()
        .await
        .unwrap()
        .publish(Message::new("topic:prices", "1").transient(true))
        .await
        .unwrap();
    assert_eq!(text(message(&mut live).await), "1");
    assert!(!shop.log().contains("\nready\n"));

    let backup = format!("backup {}", first.files.path().join("backup").display());
    let (whole, rest) = (first.run(&backup), format!("{backup} --without-sites"));
    let (whole, rest) = tokio::join!(whole, first.json(&rest));
    whole.assert_failed(1, "broker till does not answer");
    assert_eq!(rest["messages"], 0);

    first.mend();
    shop.ready().await;
    shop.fill("till", "queue:orders", 1_000..1_001).await;
    let mut worker = first.client("a", ADMIN).await.subscribe("queue:orders").await.unwrap();
    assert_eq!(take(&mut worker, 1_001).await, numbers(0..1_001));
}

#[tokio::test]
async fn the_ca_rotates_with_a_site_there_and_twice_with_it_away() {
    let first = FirstCluster::start(hub_and_shop()).await;
    let mut shop = first.join("shop").await;
    let trusted =
        |shop: &Machine| fs::read_to_string(shop.data().join("tls/brokers/till/ca.crt")).unwrap();
    let current = || fs::read_to_string(first.data().join("tls/ca.crt")).unwrap();
    let pids = shop.listed()["till"]["pids"].take();
    rotate(&first, "1").await;
    assert_eq!((trusted(&shop), shop.listed()["till"]["pids"].take()), (current(), pids));

    first.gateway.cut();
    shop.fill("till", "queue:orders", 0..10).await;
    rotate(&first, "2").await;
    rotate(&first, "3").await;
    assert_ne!(trusted(&shop), current());
    shop.crash().await;
    first.mend();
    shop.start(None);
    let mut worker = first.client("a", ADMIN).await.subscribe("queue:orders").await.unwrap();
    assert_eq!(take(&mut worker, 10).await, numbers(0..10));
    // What the old CAs have signed is kept only while a site goes by it.
    let kept = || {
        fs::read_to_string(first.data().join("tls/sites.json"))
            .unwrap()
            .matches("BEGIN PRIVATE")
            .count()
    };
    eventually(1, async || kept()).await;
}
