//! Large messages, and consumers that stop reading, on a sidecar with 64 MiB.

use super::{KIB, MIB, loads, resident_mib};
use crate::harness::{Network, Shape, Sidecar, eventually};

async fn start() -> (Network, Sidecar) {
    let network = Shape::single().start().await;
    let sidecar = Sidecar::start(&format!("-s {} --memory 64Mi", network.address("a"))).await;
    (network, sidecar)
}

#[track_caller]
fn assert_inside_budget(sidecar: &Sidecar) {
    let peak = resident_mib(sidecar.process.pid(), "VmHWM");
    println!("peak MiB: {peak}");
    assert!(peak < 64, "{peak}");
}

async fn publish_at_once(producers: usize) -> u64 {
    let (network, sidecar) = start().await;
    let confirmed =
        loads::publish_at_once(&sidecar.address, producers, |it| format!("queue:q{it}")).await;
    println!("{confirmed} of {producers} confirmed");
    assert_eq!(network.counter("enqueue").await, [confirmed]);
    assert_inside_budget(&sidecar);
    confirmed
}

/// Gives how many of the consumers were let in.
async fn stop_reading(count: usize, bytes: usize) -> usize {
    let ((network, sidecar), body, messages) =
        (start().await, loads::body(bytes), 150 * MIB / bytes);
    let mut stalled = loads::consumers(&sidecar.address, count, |_| "queue:q".into()).await;
    println!("{} of {count} let in", stalled.len());
    loads::fill(&network.address("a"), "queue:q", messages, &body).await;
    eventually(true, async || network.size("queue:q").await.1 as usize * bytes >= 50 * MIB).await;
    let drained = eventually((0, 0), async || network.size("queue:q").await);
    if stalled.len() == count {
        loads::read(&mut stalled, messages, &body).await;
        drained.await;
    } else {
        tokio::select! {
            () = loads::read_unless_refused(&mut stalled, &body) => panic!("all were sent away"),
            () = drained => {}
        }
    }
    assert_inside_budget(&sidecar);
    stalled.len()
}

#[tokio::test]
async fn fifty_large_messages_at_once_are_all_confirmed() {
    assert_eq!(publish_at_once(50).await, 50);
}

#[tokio::test]
async fn fifty_consumers_may_stop_reading() {
    assert_eq!([stop_reading(50, MIB).await, stop_reading(50, 128 * KIB).await], [50; 2]);
}

#[tokio::test]
#[ignore = "make budget"]
async fn five_hundred_clients_are_served_or_refused_by_name() {
    assert!(publish_at_once(500).await >= 50);
    assert!(stop_reading(500, MIB).await >= 50 && stop_reading(500, 128 * KIB).await >= 50);
}

#[tokio::test]
async fn consumers_that_stop_reading_hold_back_no_other_queue() {
    let ((network, sidecar), body) = (start().await, loads::body(2 * MIB));
    let mut stalled = loads::consumers(&sidecar.address, 20, |_| "queue:q".into()).await;
    loads::fill(&network.address("a"), "queue:q", 40, &body).await;
    eventually(true, async || network.size("queue:q").await.1 >= 20).await;
    let mut other = loads::consumers(&sidecar.address, 1, |_| "queue:other".into()).await;
    loads::fill(&network.address("a"), "queue:other", 3, &body).await;
    loads::read(&mut other, 3, &body).await;
    // None of them has been sent away to make room.
    loads::read(&mut stalled, 40, &body).await;
}
