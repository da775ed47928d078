//! How many disks have a confirmed message, while a group is formed or grows.

use std::fs;

use crate::harness::{Cabled, Shape, eventually, spanmq, take};

pub fn three() -> Shape {
    Shape::single().replicas("a", 3)
}

pub async fn publish(network: &Cabled, replica: u32, body: &str) {
    let arguments = format!("pub queue:q {body} --timeout 60s");
    spanmq(network.server("a", replica), &arguments).exit().await.text();
}

/// Takes a replica and its disk away, and gives the first messages that the others have.
pub async fn left_without(network: &mut Cabled, replica: u32, count: usize) -> Vec<String> {
    network.kill("a", replica).await;
    fs::remove_dir_all(network.folder_of("a", replica)).unwrap();
    take(&mut network.client("a").await.subscribe("queue:q").await.unwrap(), count).await
}

#[tokio::test]
async fn a_new_group_confirms_nothing_from_one_disk() {
    // The first replica sees that the others are empty, and they cannot reach it to join.
    let mut network = Cabled::launch(three(), None, "a.0").await;
    eventually(true, async || network.folder_of("a", 0).join("log/raft").exists()).await;
    eventually(true, async || {
        let exit = spanmq(network.server("a", 0), "pub queue:other x --timeout 1s").exit().await;
        assert_ne!(exit.code, Some(0), "one replica of three has confirmed");
        exit.stderr.contains("does not reach a quorum")
    })
    .await;

    network.mend();
    publish(&network, 0, "first").await;
    assert_eq!(left_without(&mut network, 0, 1).await, ["first"]);
}

#[tokio::test]
async fn a_broker_that_grows_keeps_its_old_quorum_and_says_so_until_the_others_have_caught_up() {
    let mut network = Cabled::launch(three(), Some(Shape::single()), "a.0").await;
    let quorum = async || {
        let observed = network.observe();
        observed.quorum_while_growing(&observed.sent.as_ref().unwrap().brokers[0])
    };
    network.settled().await;
    publish(&network, 0, "before").await;
    assert_eq!(quorum().await, None);

    network.edit(three());
    eventually(true, async || network.folder_of("a", 0).join("log/raft").exists()).await;
    publish(&network, 0, "during").await;
    eventually(Some(1), quorum).await;

    network.mend();
    network.settled().await;
    assert_eq!(quorum().await, None);
    assert_eq!(left_without(&mut network, 0, 2).await, ["before", "during"]);
}
