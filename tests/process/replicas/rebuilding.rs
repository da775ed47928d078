//! A replica whose disk is empty, older, damaged or far behind.

use std::{
    fs,
    path::{Path, PathBuf},
};

use spanmq_client::{Message, Subscription};

use crate::harness::{Network, Shape, copy_folder, eventually, message, numbers, take};

pub async fn three_with(count: u32) -> Network {
    let network = Shape::single().replicas("a", 3).start().await;
    network.fill("a", "queue:q", 0..count).await;
    network
}

/// Kills these replicas, and changes their folders before they come back.
fn restart_with(network: &Network, replicas: &[usize], change: impl Fn(&Path)) {
    let frozen: Vec<_> = replicas.iter().map(|it| network.freeze_replica("a", *it)).collect();
    replicas.iter().for_each(|replica| change(&network.folder_of("a", *replica)));
    frozen.into_iter().for_each(|frozen| frozen.kill());
}

async fn tamper(network: &Network, replica: usize, change: impl Fn(&Path)) {
    restart_with(network, &[replica], change);
    network.ready().await;
}

fn wipe(folder: &Path) {
    fs::remove_dir_all(folder).unwrap();
}

fn restore(backup: &Path, folder: &Path) {
    wipe(folder);
    fs::rename(backup, folder).unwrap();
}

/// Shows that a replica votes, by leaving it the only one that can lead, and then runs `check`.
async fn led_by(network: &Network, replica: usize, check: impl AsyncFnOnce()) {
    let leader = network.leader("a").await;
    if leader == replica {
        return check().await;
    }
    let third = network.freeze_replica("a", 3 - leader - replica);
    // Larger than the sockets hold, so the third cannot have it when it wakes.
    let producer = network.client_at("a", replica).await.producer().await.unwrap();
    for _ in 0..10 {
        producer.publish(Message::new("queue:lead", &vec![0; 2 << 20])).await.unwrap();
    }
    let _leader = network.freeze_replica("a", leader);
    drop(third);
    eventually(replica, async || network.leader("a").await).await;
    check().await;
}

pub async fn assert_whole(network: &Network, replica: usize, count: u32) {
    led_by(network, replica, async || {
        let client = network.client_at("a", replica).await;
        let mut consumer = client.subscribe("queue:q").await.unwrap();
        assert_eq!(take(&mut consumer, count as usize).await, numbers(0..count));
    })
    .await;
}

fn segments(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder.join("log")).unwrap().map(|it| it.unwrap().path());
    let mut paths: Vec<_> = paths.filter(|it| it.to_string_lossy().contains("/segment-")).collect();
    paths.sort();
    paths
}

pub fn has_stored(folder: &Path, text: &str) -> bool {
    let mut files = segments(folder).into_iter().filter_map(|path| fs::read(path).ok());
    files.any(|bytes| String::from_utf8_lossy(&bytes).contains(text))
}

/// The segment that has the first message, and where.
pub fn first_message(folder: &Path) -> (PathBuf, usize) {
    let find = |path: &Path| fs::read(path).ok()?.windows(6).position(|it| it == b"needle");
    segments(folder).into_iter().find_map(|path| find(&path).map(|at| (path, at))).unwrap()
}

pub fn flip_a_bit(folder: &Path) {
    let (segment, at) = first_message(folder);
    let file = fs::File::options().write(true).open(segment).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, b"o", at as u64).unwrap();
}

pub async fn three_with_a_needle() -> Network {
    let network = three_with(0).await;
    // A small message would be delivered from memory.
    let publish = format!("pub queue:hay needle -H padding={}", "x".repeat(5_000));
    network.spanmq("a", &publish).exit().await.text();
    network.fill("a", "queue:q", 0..100).await;
    let has_all = |replica| has_stored(&network.folder_of("a", replica), "queue:q");
    eventually(true, async || (0..3).all(has_all)).await;
    network
}

#[tokio::test]
async fn each_replica_in_turn_comes_back_empty_and_is_rebuilt() {
    let network = three_with(100).await;
    for replica in 0..3 {
        tamper(&network, replica, wipe).await;
    }
    assert_whole(&network, 2, 100).await;
    assert!(!network.log().contains("came back with"));
}

#[tokio::test]
async fn an_older_copy_of_a_replica_is_rebuilt_before_it_votes() {
    let network = three_with(50).await;
    let (replica, backup) = (network.followers("a").await[0], network.data().join("backup"));
    tamper(&network, replica, |folder| copy_folder(folder, &backup)).await;
    let other = network.freeze_replica("a", 3 - network.leader("a").await - replica);
    let producer = network.client_at("a", replica).await.producer().await.unwrap();
    for number in 50..100 {
        producer.publish(Message::new("queue:q", &number.to_string())).await.unwrap();
    }
    drop(other);
    tamper(&network, replica, |folder| restore(&backup, folder)).await;
    assert!(network.log().contains("is an older copy"));
    assert_whole(&network, replica, 100).await;
}

#[tokio::test]
async fn a_copy_from_before_the_broker_was_replicated_is_rebuilt_too() {
    let network = Shape::single().start().await;
    let backup = network.data().join("backup");
    tamper(&network, 0, |folder| copy_folder(folder, &backup)).await;
    network.reshape(Shape::single().replicas("a", 3)).await;
    network.fill("a", "queue:q", 0..100).await;
    while network.leader("a").await == 0 {
        network.restart("a").await;
    }
    tamper(&network, 0, |folder| restore(&backup, folder)).await;
    assert_whole(&network, 0, 100).await;
}

#[tokio::test]
async fn the_loss_of_most_disks_closes_the_home_until_it_is_accepted() {
    let network = three_with(100).await;
    restart_with(&network, &network.followers("a").await, wipe);
    let refused = network.spanmq("a", "pub queue:q refused").exit().await;
    refused.assert_failed(1, "`spanmq forget a` accepts the loss");
    network.spanmq("a", "forget a --yes").exit().await.text();
    network.ready().await;
    assert_whole(&network, network.followers("a").await[0], 100).await;
}

#[tokio::test]
async fn a_flipped_bit_or_a_missing_segment_heals_from_the_others() {
    let network = three_with_a_needle().await;
    let replica = network.followers("a").await[0];
    tamper(&network, replica, flip_a_bit).await;
    assert!(
        network.log().contains("the checksum does not match; this replica waits to be rebuilt")
    );
    tamper(&network, replica, |folder| fs::remove_file(first_message(folder).0).unwrap()).await;
    assert!(network.log().contains("is missing; this replica waits to be rebuilt"));
    assert_whole(&network, replica, 100).await;
}

#[tokio::test]
async fn a_leader_that_reads_damage_gives_way_and_the_consumer_gets_the_true_message() {
    let network = three_with_a_needle().await;
    let (leader, pids) = (network.leader("a").await, network.pids("a"));
    // More than the leader keeps of what it has written.
    let producer = network.producer("a").await;
    for _ in 0..5 {
        producer.publish(Message::new("queue:bulk", &vec![0; 2 << 20])).await.unwrap();
    }
    flip_a_bit(&network.folder_of("a", leader));
    assert_eq!(take(&mut network.subscribe("a", "queue:hay").await, 1).await, ["needle"]);
    eventually(true, async || network.log().contains("this replica waits to be rebuilt")).await;
    assert_eq!(network.pids("a"), pids);
}

#[tokio::test]
async fn a_replica_that_is_further_behind_than_the_log_is_kept_gets_a_snapshot() {
    const BACKLOG: usize = 150;
    let network = three_with(0).await;
    let snapshots = || network.log().matches("has been sent a snapshot").count();
    let (replica, before) = (network.followers("a").await[0], snapshots());
    let client = network.client_at("a", network.leader("a").await).await;
    let (producer, frozen) =
        (client.producer().await.unwrap(), network.freeze_replica("a", replica));
    for number in 0..BACKLOG {
        producer.publish(Message::new("queue:q", &vec![number as u8; 2 << 20])).await.unwrap();
    }
    eventually(true, async || network.log().contains("further behind than the log is kept")).await;
    frozen.kill();
    network.ready().await;
    eventually(true, async || snapshots() > before).await;

    led_by(&network, replica, async || {
        let client = network.client_at("a", replica).await;
        let mut consumer =
            client.subscribe(Subscription::new("queue:q").prefetch(4)).await.unwrap();
        for number in 0..BACKLOG {
            let delivery = message(&mut consumer).await;
            assert!(delivery.body() == vec![number as u8; 2 << 20], "message {number} differs");
            delivery.ack();
        }
    })
    .await;
}
