//! A replicated broker, while its leader is killed, stopped, cut off or resized.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use rustix::process::Signal;
use spanmq_client::{Client, Message, Subscription};

use crate::harness::{
    Network, PATIENCE, Shape, eventually, in_time, message, numbers, signal, spanmq, take, text,
};

/// `a - b - c`, with `b` the home of everything.
fn chain(replicas: u32) -> Shape {
    Shape::chain().replicas("b", replicas)
}

/// Numbers flow from one client through a queue to another while `disturb` runs. That is given
/// something to wait on until more have got through.
async fn under_load(from: Client, to: Client, disturb: impl AsyncFnOnce(&Flow)) {
    let (flow, producer) = (Flow::default(), from.producer().await.unwrap());
    let mut consumer = to.subscribe(Subscription::new("queue:q").prefetch(200)).await.unwrap();
    let produce = async {
        let mut sent = 0;
        while !flow.is_over.load(Relaxed) {
            for number in sent..sent + 50 {
                producer.send(Message::new("queue:q", &number.to_string())).await.unwrap();
            }
            sent += 50;
            eventually(true, async || flow.taken.load(Relaxed) + 500 > sent).await;
        }
        producer.publish(Message::new("queue:q", "end")).await.unwrap();
        producer.close().await.unwrap();
        sent
    };
    let consume = async {
        loop {
            let delivery = message(&mut consumer).await;
            delivery.ack();
            let (is_marked, next) = (delivery.is_redelivered(), flow.taken.load(Relaxed));
            match text(delivery).parse::<u32>() {
                Err(_) => return consumer.close().await.unwrap(),
                Ok(number) if number == next => flow.taken.store(next + 1, Relaxed),
                Ok(number) => {
                    assert!(number < next && is_marked, "{number} came in place of {next}")
                }
            }
        }
    };
    let disturb = async {
        flow.moves().await;
        disturb(&flow).await;
        flow.moves().await;
        flow.is_over.store(true, Relaxed);
    };
    let (sent, (), ()) = tokio::join!(produce, consume, disturb);
    assert_eq!(flow.taken.load(Relaxed), sent);
}

#[derive(Default)]
struct Flow {
    taken: AtomicU32,
    is_over: AtomicBool,
}

impl Flow {
    /// Waits for more than can have been on their way.
    async fn moves(&self) {
        let goal = self.taken.load(Relaxed) + 1000;
        eventually(true, async || self.taken.load(Relaxed) > goal).await;
    }
}

#[tokio::test]
async fn a_leader_that_is_killed_stopped_or_frozen_loses_doubles_and_reorders_nothing() {
    let network = chain(3).start().await;
    under_load(network.client("a").await, network.client("c").await, async |flow| {
        for _ in 0..2 {
            network.crash("b").await;
            flow.moves().await;
            network.restart("b").await;
            flow.moves().await;
            let (leader, frozen) = (network.leader("b").await, network.freeze("b"));
            flow.moves().await;
            eventually(true, async || network.leader("b").await != leader).await;
            drop(frozen);
        }
    })
    .await;
    assert_eq!(network.size("queue:q").await, (0, 0));
    assert!(network.log().contains("has handed over"));
}

#[tokio::test]
async fn a_follower_relays_its_clients_to_whichever_replica_leads() {
    let network = Shape::single().replicas("a", 3).start().await;
    let followers = network.followers("a").await;
    let [from, to] = [0, 1].map(|at| network.client_at("a", followers[at]));
    under_load(from.await, to.await, async |_| network.kill("a")).await;
}

#[tokio::test]
async fn a_failover_needs_no_operator() {
    let network = chain(3).start().await;
    under_load(network.client("a").await, network.client("b").await, async |flow| {
        let _operator = network.freeze_operator();
        network.kill("b");
        flow.moves().await;
    })
    .await;
}

#[tokio::test]
async fn a_leader_without_a_quorum_confirms_nothing_and_says_why() {
    let network = Shape::single().replicas("a", 3).start().await;
    network.fill("a", "queue:q", 0..3).await;
    let (leader, followers) = (network.leader("a").await, network.followers("a").await);
    let producer = network.client_at("a", leader).await.producer().await.unwrap();
    let frozen = [0, 1].map(|at| network.freeze_replica("a", followers[at]));

    let mut receipt = producer.send(Message::new("queue:q", "3")).await.unwrap();
    let address = &network.addresses("a")[leader];
    let refusal = async || spanmq(address, "pub queue:other x --timeout 1s").exit().await.stderr;
    tokio::select! {
        outcome = &mut receipt => panic!("one replica of three answered {outcome:?}"),
        () = eventually(true, async || refusal().await.contains("does not reach a quorum")) => {}
    }
    drop(frozen);
    in_time("the confirmation", receipt).await.unwrap();
    assert_eq!(take(&mut network.subscribe("a", "queue:q").await, 4).await, numbers(0..4));
    assert_eq!(network.size("queue:q").await, (0, 0));
}

#[tokio::test]
async fn all_replicas_can_be_killed_at_once() {
    let network = chain(5).start().await;
    under_load(network.client("a").await, network.client("c").await, async |_| {
        network.pids("b").into_iter().flatten().for_each(|pid| signal(pid, Signal::KILL));
    })
    .await;
}

#[tokio::test]
async fn the_number_of_replicas_changes_under_load_and_the_data_stays() {
    let network = chain(1).start().await;
    network.fill("a", "queue:kept", 0..100).await;
    let direct = Client::builder(network.address("b")).timeout(PATIENCE).connect().await.unwrap();
    under_load(network.client("a").await, direct, async |flow| {
        for replicas in [3, 5, 3, 1, 3] {
            network.reshape(chain(replicas)).await;
            assert_eq!(network.pids("b").len(), replicas as usize);
            flow.moves().await;
            // So that the leader is sometimes one of those that leave.
            if replicas > 1 {
                unseat_the_first(&network).await;
            }
        }
    })
    .await;
    assert_eq!(take(&mut network.subscribe("c", "queue:kept").await, 100).await, numbers(0..100));
}

async fn unseat_the_first(network: &Network) {
    if network.leader("b").await == 0 {
        network.restart("b").await;
    }
}
