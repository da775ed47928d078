//! Decides where each client connection goes: to this replica's services, or to the leader's.

use std::{convert::Infallible, time::Duration};

use futures::{FutureExt, Stream};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use spanmq_api::{Error, Reason};
use spanmq_tls::{Keyring, Lobby};
use tokio::{
    io::{AsyncWriteExt, BufReader, copy_buf, split},
    net::{TcpListener, TcpStream},
    sync::{mpsc, watch},
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;

use super::{connection::Connection, quota::Quota, stall::STALL};
use crate::shell::handle::unavailable;

/// For the last answers of a leader that has resigned to reach its clients.
const LINGER: Duration = Duration::from_millis(100);
const CONNECT_WITHIN: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(100);
/// How often a leader that this replica follows is dialled for one client.
const DIALS: u32 = 30;
const RELAY_BUFFER_BYTES: usize = 32 << 10;
/// One that is relayed counts twice, as it has two sockets.
const MAX_CONNECTIONS: usize = 32_768;
/// Descriptors that clients never get: a log that cannot open a file stops the broker.
const RESERVED_DESCRIPTORS: usize = 2_048;
/// How long a connection that has no room stays open, to be told so.
const REFUSE_FOR: Duration = Duration::from_secs(5);
const MAX_HANDSHAKES: usize = 2_048;

/// The way to this replica's own services.
#[derive(Clone)]
struct Admitted {
    connections: mpsc::Sender<Result<Connection, Infallible>>,
    keyring: Option<Keyring>,
    handshakes: Lobby,
}

impl Admitted {
    /// Hands a connection over, after its TLS handshake if the port has TLS.
    async fn send(&self, connection: Connection) {
        if let Some(connection) = self.secure(connection).await {
            let _ = self.connections.send(Ok(connection)).await;
        }
    }

    async fn secure(&self, mut connection: Connection) -> Option<Connection> {
        let Some(keyring) = &self.keyring else { return Some(connection) };
        let speaks_tls = timeout(STALL, connection.speaks_tls()).await.ok()?.ok()?;
        let credentials = keyring.borrow().clone();
        if !speaks_tls {
            let why = needs_tls(&credentials.identity().network);
            return Some(connection.refusing(why).until(sleep(REFUSE_FOR)));
        }
        tokio::select! {
            biased;
            secured = connection.secured(credentials.for_clients()) => secured.ok(),
            () = self.handshakes.enter() => None,
        }
    }
}

fn needs_tls(network: &str) -> Error {
    let (namespace, name) = network.split_once('/').unwrap_or_default();
    let message = format!(
        "this port needs TLS, and the connection is plaintext: trust the network's CA, which is \
         ca.crt in ConfigMap {name}-spanmq-ca of namespace {namespace}"
    );
    Error::new(Reason::Unauthenticated, message)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Door {
    /// This replica is the broker.
    Open,
    /// The leader's address. Bytes are passed on unread, so all its limits and checks apply.
    Relay(String),
    /// Connections are held, since there will soon be a leader.
    Waiting,
    /// Calls are refused, for this reason.
    Closed(String),
}

impl Door {
    fn is_local(&self) -> bool {
        matches!(self, Self::Open | Self::Closed(_))
    }
}

/// How many connections may be served, and how many more may be open to hear that they are not.
fn room() -> (usize, usize) {
    let descriptors = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |it| it as usize);
    let reserved = RESERVED_DESCRIPTORS.min(descriptors / 2);
    (MAX_CONNECTIONS.min(descriptors - reserved), reserved / 8)
}

/// Gives the connections that are to be served here.
pub fn admit(
    listener: TcpListener,
    door: watch::Receiver<Door>,
    keyring: Option<Keyring>,
) -> impl Stream<Item = Result<Connection, Infallible>> {
    // The soft limit is often 1,024, for the sake of programs that call `select`.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let (connections, admitted) = mpsc::channel(1);
    let local = Admitted { connections, keyring, handshakes: Lobby::new(MAX_HANDSHAKES) };
    let (served, refused) = (Quota::default(), Quota::default());
    tokio::spawn(async move {
        loop {
            let accepted = tokio::select! {
                () = local.connections.closed() => return,
                accepted = listener.accept() => accepted,
            };
            let Ok((socket, _)) = accepted else {
                // Out of descriptors, or a client that left at once.
                sleep(RETRY).await;
                continue;
            };
            let (most_served, most_refused) = room();
            if let Some(share) = served.take(1, most_served) {
                let connection = Connection::new(socket, share);
                tokio::spawn(lead_in(connection, door.clone(), served.clone(), local.clone()));
            } else if let Some(share) = refused.take(1, most_refused) {
                tokio::spawn(turn_away(Connection::new(socket, share), local.clone()));
            }
        }
    });
    ReceiverStream::new(admitted)
}

async fn turn_away(connection: Connection, local: Admitted) {
    let why = format!(
        "the broker has its limit of {} connections, where a relayed one counts twice",
        room().0
    );
    let connection = connection.refusing(unavailable(&why)).until(sleep(REFUSE_FOR));
    let _ = timeout(REFUSE_FOR, local.send(connection)).await;
}

async fn lead_in(
    connection: Connection,
    mut door: watch::Receiver<Door>,
    served: Quota,
    local: Admitted,
) {
    for _ in 0..DIALS {
        let Ok(way) = door.wait_for(|door| *door != Door::Waiting).await.map(|it| it.clone())
        else {
            return;
        };
        let Door::Relay(leader) = &way else {
            // The client then connects again, and is held or relayed.
            let cut = async move {
                let _ = door.wait_for(|door| !door.is_local()).await;
                sleep(LINGER).await;
            };
            return local.send(connection.until(cut)).await;
        };
        let Some(_second_socket) = served.take(1, room().0) else {
            return turn_away(connection, local).await;
        };
        let mut moved = std::pin::pin!(door.wait_for(|door| *door != way).map(drop));
        let dial = async {
            let dialled = timeout(CONNECT_WITHIN, TcpStream::connect(leader)).await;
            if !matches!(dialled, Ok(Ok(_))) {
                sleep(RETRY).await;
            }
            dialled.ok()?.ok()
        };
        let upstream = tokio::select! {
            () = &mut moved => None,
            upstream = dial => upstream,
        };
        if let Some(upstream) = upstream {
            return tokio::select! {
                biased;
                _ = relay(connection, upstream) => {}
                () = moved => {}
            };
        }
    }
}

/// Ends when the leader does, so that a client that it has dropped is not kept here.
async fn relay(client: Connection, mut leader: TcpStream) -> std::io::Result<u64> {
    let _ = leader.set_nodelay(true);
    let ((from_client, mut to_client), (from_leader, mut to_leader)) =
        (split(client), leader.split());
    let mut requests = BufReader::with_capacity(RELAY_BUFFER_BYTES, from_client);
    let mut responses = BufReader::with_capacity(RELAY_BUFFER_BYTES, from_leader);
    let upward = async {
        copy_buf(&mut requests, &mut to_leader).await?;
        to_leader.shutdown().await?;
        std::future::pending().await
    };
    tokio::select! {
        biased;
        ended = copy_buf(&mut responses, &mut to_client) => ended,
        failed = upward => failed,
    }
}
