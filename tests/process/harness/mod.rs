//! What the tests share. Every wait is for a condition, and fails after `PATIENCE`.

mod cables;
mod http;
mod network;
mod process;
mod project;
mod proxy;
pub mod raw;
mod sidecar;
pub mod sites;
pub mod tokens;

use std::{fmt::Debug, fs, ops::Range, path::Path, time::Duration};

use spanmq_client::{Consumer, Delivery, Event, GapReason};
use tokio::{
    net::TcpSocket,
    time::{Instant, sleep, timeout},
};

pub use self::{
    cables::Cabled,
    http::http,
    network::{Frozen, Network, Shape},
    process::{Exit, Process, command, signal, spanmq},
    project::Project,
    proxy::Proxy,
    sidecar::Sidecar,
};

pub const PATIENCE: Duration = Duration::from_secs(60);

pub async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Looks again and again until it sees `expected`.
pub async fn eventually<T: PartialEq + Debug>(expected: T, mut look: impl AsyncFnMut() -> T) {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let seen = look().await;
        if seen == expected || Instant::now() > deadline {
            return assert_eq!(seen, expected);
        }
        sleep(Duration::from_millis(25)).await;
    }
}

/// An address that refuses connections for as long as the socket is kept.
pub fn closed_port() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    (socket, address)
}

pub fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let to = to.join(entry.file_name());
        match entry.path().is_dir() {
            true => copy_folder(&entry.path(), &to),
            false => _ = fs::copy(entry.path(), to).unwrap(),
        }
    }
}

pub async fn event(consumer: &mut Consumer) -> Event {
    in_time("an event", consumer.receive()).await.unwrap()
}

/// The next event, which must be a message.
pub async fn message(consumer: &mut Consumer) -> Delivery {
    match event(consumer).await {
        Event::Message(delivery) => delivery,
        other => panic!("expected a message, not {other:?}"),
    }
}

/// The next message, where another broker's restart may have left gaps before it.
pub async fn message_after_restart(consumer: &mut Consumer) -> Delivery {
    loop {
        match event(consumer).await {
            Event::Message(delivery) => return delivery,
            Event::Gap(gap) if gap.reason == GapReason::Network => {}
            other => panic!("expected a message, not {other:?}"),
        }
    }
}

/// The next event, which must be a gap.
pub async fn gap(consumer: &mut Consumer) -> GapReason {
    match event(consumer).await {
        Event::Gap(gap) => gap.reason,
        other => panic!("expected a gap, not {other:?}"),
    }
}

/// The next bodies, each acknowledged for good.
pub async fn take(consumer: &mut Consumer, count: usize) -> Vec<String> {
    let mut bodies = Vec::new();
    for _ in 0..count {
        let delivery = message(consumer).await;
        delivery.ack();
        bodies.push(text(delivery));
    }
    consumer.flush().await.unwrap();
    bodies
}

/// The bodies that `Network::fill` publishes.
pub fn numbers(range: Range<u32>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

pub fn text(delivery: Delivery) -> String {
    String::from_utf8(delivery.body().to_vec()).unwrap()
}
