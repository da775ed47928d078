//! The folders of replicas that have left their group.

use serde_json::json;

use super::rebuilding::{assert_whole, flip_a_bit, three_with_a_needle};
use crate::harness::{Shape, numbers, take};

#[tokio::test]
async fn replicas_that_leave_keep_their_folders_and_come_back_on_them_with_nothing_stale() {
    let network = three_with_a_needle().await;
    let kept = || [1, 2].map(|replica| network.folder_of("a", replica).join("log/raft").exists());
    network.reshape(Shape::single()).await;
    assert_eq!(kept(), [true; 2]);

    // The kept folders have messages that are gone and lack others, and one of them rots.
    assert_eq!(take(&mut network.subscribe("a", "queue:q").await, 100).await, numbers(0..100));
    network.fill("a", "queue:q", 0..30).await;
    flip_a_bit(&network.folder_of("a", 2));
    network.reshape(Shape::single().replicas("a", 3)).await;
    assert_eq!(network.size("queue:q").await, (30, 0));
    assert_whole(&network, 1, 30).await;
    assert_eq!(network.size("queue:q").await, (0, 0));
    assert!(!network.log().contains("came back with"));
}

#[tokio::test]
async fn replicas_that_leave_lose_their_folders_if_the_manifest_says_so() {
    let shape = || Shape::single().with("template", json!({"storage": {"whenDeleted": "Delete"}}));
    let network = shape().replicas("a", 3).start().await;
    network.reshape(shape()).await;
    assert_eq!([0, 1, 2].map(|it| network.folder_of("a", it).exists()), [true, false, false]);
}
