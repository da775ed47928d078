//! Certificates and the CA change while a network runs.

use std::{cell::Cell, fs, time::Duration};

use serde_json::Value;
use spanmq_client::{Client, Message, Reason};
use tokio::time::interval;

use crate::harness::{Network, Shape, eventually, message, numbers, take, text};

fn file(network: &Network, name: &str) -> String {
    fs::read_to_string(network.data().join("tls").join(name)).unwrap()
}

fn put(network: &Network, name: &str, text: &str) {
    fs::write(network.data().join("tls").join(name), text).unwrap();
}

fn step(network: &Network) -> Option<String> {
    let files: Value = serde_json::from_str(&file(network, "authority.json")).unwrap();
    let state: Value = serde_json::from_str(files["state.json"].as_str().unwrap()).unwrap();
    state["step"].as_str().map(String::from)
}

fn reloads(network: &Network) -> usize {
    network.log().matches("loaded new certificates").count()
}

async fn await_end_of_rotation(network: &Network, old_ca: &str) {
    let look = async || (file(network, "ca.crt").contains(old_ca), step(network));
    eventually((false, None), look).await;
}

#[tokio::test]
async fn certificates_and_the_ca_rotate_under_load_with_no_restart_and_no_gap() {
    let network = Shape::chain().replicas("b", 3).start_with_tls().await;
    let pids = || ["a", "b", "c"].map(|broker| network.pids(broker));
    let (first_pids, first_ca) = (pids(), file(&network, "ca.crt"));
    let follower = network.client_at("b", network.followers("b").await[0]).await;
    let mut live = network.subscribe("c", "topic:t").await;
    let mut stored = follower.subscribe("queue:q").await.unwrap();

    let (producer, is_done) = (network.producer("a").await, Cell::new(false));
    let load = async {
        let (mut sent, mut pace) = (0, interval(Duration::from_millis(5)));
        while !is_done.get() {
            pace.tick().await;
            let body = sent.to_string();
            producer.send(Message::new("topic:t", &body).transient(true)).await.unwrap();
            producer.send(Message::new("queue:q", &body)).await.unwrap();
            assert_eq!(text(message(&mut live).await), body);
            sent += 1;
        }
        sent
    };
    let rotate = async {
        put(&network, "brokers/b/tls.crt", "");
        eventually(3, async || reloads(&network)).await;
        assert_eq!(file(&network, "ca.crt"), first_ca);

        put(&network, "rotate-ca", "1");
        // New connections work at every moment, to any replica.
        eventually((false, None), async || {
            for address in network.addresses("b") {
                network.builder(&address).connect().await.unwrap();
            }
            (file(&network, "ca.crt").contains(&first_ca), step(&network))
        })
        .await;
        is_done.set(true);
    };
    let (sent, ()) = tokio::join!(load, rotate);
    producer.close().await.unwrap();
    assert_eq!(take(&mut stored, sent as usize).await, numbers(0..sent));
    assert_eq!(pids(), first_pids);
    assert!(!network.log().contains("bridge down"));
    let outdated = Client::builder(network.address("a")).ca_pem(first_ca).connect().await;
    assert_eq!(outdated.unwrap_err().reason(), Reason::Untrusted);

    // Bridges, Raft, the control stream and a client all connect anew, under the new CA.
    network.crash("b").await;
    network.fill("c", "queue:q", 0..10).await;
    assert_eq!(take(&mut stored, 10).await, numbers(0..10));
}

#[tokio::test]
async fn a_rotation_waits_for_a_replica_that_is_away() {
    let network = Shape::single().replicas("a", 3).start_with_tls().await;
    let (old_ca, old) = (file(&network, "ca.crt"), file(&network, "brokers/a/tls.crt"));
    let frozen = network.freeze_replica("a", network.followers("a").await[0]);
    put(&network, "rotate-ca", "1");
    eventually(2, async || reloads(&network)).await;
    // The operator heals this in a later look than the one that the others' reports brought.
    fs::remove_file(network.data().join("tls/ca.crt")).unwrap();
    eventually(true, async || network.data().join("tls/ca.crt").exists()).await;
    assert_eq!(step(&network).as_deref(), Some("Trusting"));
    assert_eq!(file(&network, "brokers/a/tls.crt"), old);

    frozen.kill();
    await_end_of_rotation(&network, &old_ca).await;
    network.fill("a", "queue:q", 0..10).await;
}

#[tokio::test]
async fn a_lost_ca_is_replaced() {
    let network = Shape::linked("a-b").start_with_tls().await;
    let (old_ca, pids) = (file(&network, "ca.crt"), network.pids("a"));
    network.fill("a", "queue:q", 0..10).await;
    fs::remove_file(network.data().join("tls/authority.json")).unwrap();
    eventually(true, async || file(&network, "ca.crt") != old_ca).await;
    await_end_of_rotation(&network, &old_ca).await;
    network.fill("b", "queue:q", 10..20).await;
    assert_eq!((network.size("queue:q").await, network.pids("a")), ((20, 0), pids));
}
