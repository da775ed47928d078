//! Damage on the disk of a follower that is running, where nothing else would read it.

use std::{fs, os::unix::fs::FileExt};

use spanmq_api::internal::v1::Role;

use super::{
    quorum::{left_without, publish, three},
    rebuilding::{first_message, flip_a_bit, has_stored, three_with_a_needle},
};
use crate::harness::{Cabled, eventually, take};

#[tokio::test]
async fn followers_repair_their_old_segments_in_place_before_a_failover_needs_them() {
    let network = three_with_a_needle().await;
    // The next leader begins another segment.
    let restarted = network.leader("a").await;
    network.restart("a").await;
    network.spanmq("a", "pub queue:hay later").exit().await.text();
    let (mut followers, pids) = (network.followers("a").await, network.pids("a"));
    // That one replays its log after its start, and is rebuilt if it meets damage then. So its turn
    // comes once the other has been scrubbed.
    followers.sort_by_key(|replica| *replica == restarted);
    let folders = [0, 1].map(|at| network.folder_of("a", followers[at]));
    eventually(true, async || folders.iter().all(|it| has_stored(it, "later"))).await;

    let repaired = async |damage: &str| {
        let line = format!("{damage}; this replica has repaired it");
        eventually(true, async || network.log().contains(&line)).await;
    };
    flip_a_bit(&folders[0]);
    repaired("the checksum does not match").await;
    fs::remove_file(first_message(&folders[1]).0).unwrap();
    repaired("is missing").await;
    eventually(true, async || folders.iter().all(|it| has_stored(it, "needle"))).await;
    assert_eq!(network.pids("a"), pids);

    let _leader = network.freeze("a");
    eventually(true, async || followers.contains(&network.leader("a").await)).await;
    let client = network.client_at("a", network.leader("a").await).await;
    assert_eq!(
        take(&mut client.subscribe("queue:hay").await.unwrap(), 2).await,
        ["needle", "later"]
    );
    assert!(!network.log().contains("waits to be rebuilt"));
}

#[tokio::test(flavor = "multi_thread")]
async fn damage_that_no_replica_can_repair_is_reported_until_one_can() {
    let mut network = Cabled::start(three()).await;
    let leader = network.observe().leader("a").unwrap();
    let folders = [0, 1, 2].map(|replica| network.folder_of("a", (leader + replica) % 3));
    // A follower replays each entry soon after its commit, and would be rebuilt if it met the damage
    // then. So the needle is left behind a few rounds of reports.
    for body in ["needle", "later", "third", "fourth"] {
        let progress = || network.observe().progress.get("a").map(|store| store.committed);
        let before = progress();
        publish(&network, leader, body).await;
        eventually(true, async || progress() > before).await;
        eventually(true, async || folders.iter().all(|it| has_stored(it, body))).await;
    }
    let (segment, at) = first_message(&folders[0]);
    folders.iter().for_each(|folder| flip_a_bit(folder));
    let followers = async || {
        [1, 2].map(|replica| {
            let state = network.observe().replica("a", (leader + replica) % 3)?.state.clone();
            Some((state.role(), state.damage.contains("checksum"), state.repairs))
        })
    };
    eventually([Some((Role::Following, true, 0)); 2], followers).await;

    fs::File::options().write(true).open(segment).unwrap().write_all_at(b"n", at as u64).unwrap();
    eventually([Some((Role::Following, false, 1)); 2], followers).await;
    assert_eq!(left_without(&mut network, leader, 2).await, ["needle", "later"]);
}
