//! A follower whose log has gone back, and that Raft would take for the member that it was.

use std::fs;

use spanmq_api::internal::v1::Role;

use super::{
    quorum::{left_without, publish, three},
    rebuilding::has_stored,
};
use crate::harness::{Cabled, copy_folder, eventually};

#[tokio::test(flavor = "multi_thread")]
async fn an_older_copy_that_cannot_ask_its_leader_is_found_out_by_it_and_rebuilt() {
    let mut network = Cabled::start(three()).await;
    let leader = network.observe().leader("a").unwrap();
    let follower = (leader + 1) % 3;
    let (folder, backup) = (network.folder_of("a", follower), network.folder_of("backup", 0));
    network.kill("a", follower).await;
    copy_folder(&folder, &backup);
    network.revive("a", follower);
    network.settled().await;
    // By the time that it has the second, it has answered for the first.
    for body in ["first", "second"] {
        publish(&network, leader, body).await;
        eventually(true, async || has_stored(&folder, body)).await;
    }

    let leader = network.observe().leader("a").unwrap();
    network.silence_links_to(&format!("a.{leader}"));
    network.kill("a", follower).await;
    fs::remove_dir_all(&folder).and_then(|()| fs::rename(&backup, &folder)).unwrap();
    network.revive("a", follower);
    let state = || network.observe().replica("a", follower).map(|it| it.state.clone());
    eventually(Some(Role::Damaged), async || state().map(|it| it.role())).await;
    assert!(state().unwrap().damage.contains("is an older copy"));
    publish(&network, leader, "third").await;

    network.mend();
    network.settled().await;
    assert_eq!(left_without(&mut network, leader, 3).await, ["first", "second", "third"]);
}
