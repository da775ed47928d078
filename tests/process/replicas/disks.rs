//! Replicas whose disks differ in size.

use std::process::Stdio;

use spanmq_client::{Message, Reason};
use tokio::process::Command;

use crate::harness::{Shape, eventually, take};

/// Runs `dev` in a mount namespace, where the followers' folders are small file systems. Its last
/// argument is the folder for data.
fn with_small_followers(dev: &mut Command) {
    let script = r#"for data; do :; done
        for folder in "$data"/a.1 "$data"/a.2; do mkdir -p "$folder"; mount -t tmpfs -o size=300m tmpfs "$folder"; done
        exec "$@""#;
    *dev = Command::new("unshare");
    dev.args(["--map-root-user", "--mount", "sh", "-ec", script, "sh"]);
    dev.args([env!("CARGO_BIN_EXE_spanmq"), "dev"]).stdout(Stdio::piped()).kill_on_drop(true);
}

#[tokio::test]
async fn a_group_refuses_while_its_followers_have_room_to_drain() {
    let network = Shape::single().replicas("a", 3).start_as(with_small_followers).await;
    let (producer, body) = (network.producer("a").await, "x".repeat(2 << 20));
    assert_eq!(network.leader("a").await, 0);
    let publish = async || producer.publish(Message::new("queue:q", &body)).await;
    let mut stored = 0;
    let refusal = loop {
        match publish().await {
            Ok(_) => stored += 1,
            Err(refusal) => break refusal,
        }
    };
    assert!(refusal.reason() == Reason::DiskFull && stored > 80, "{refusal} after {stored}");
    assert!(!network.log().contains("disk is full"), "{}", network.log());

    let mut consumer = network.subscribe("a", "queue:q").await;
    for _ in 0..stored {
        take(&mut consumer, 1).await;
    }
    eventually(true, async || publish().await.is_ok()).await;
}
