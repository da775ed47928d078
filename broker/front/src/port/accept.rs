//! Accepts client connections, and sends each to this process's protocols or to the leader's port.

use std::{convert::Infallible, time::Duration};

use futures::{FutureExt, Stream};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use spanmq_api::{Error, Reason, unavailable};
use spanmq_tls::{Keyring, PendingConnections, next_socket};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{mpsc, watch},
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;

use super::{connection::Connection, proxy::proxy, quota::Quota, stall::STALL};

/// For the last answers of a leader that has stepped down to reach its clients.
const LINGER: Duration = Duration::from_millis(100);
const CONNECT_WITHIN: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(100);
/// How often a leader that this replica follows is dialled for one client.
const DIALS: u32 = 30;
/// One that is proxied counts twice, as it has two sockets.
const MAX_CONNECTIONS: usize = 32_768;
/// Descriptors that clients never get: a log that cannot open a file stops the broker.
const RESERVED_DESCRIPTORS: usize = 2_048;
/// How long a connection that is over the limit stays open, to be told so.
const REFUSE_FOR: Duration = Duration::from_secs(5);
const MAX_HANDSHAKES: usize = 2_048;

/// Takes the connections that this process serves itself.
#[derive(Clone)]
struct LocalPort {
    connections: mpsc::Sender<Result<Connection, Infallible>>,
    keyring: Option<Keyring>,
    handshakes: PendingConnections,
}

impl LocalPort {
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
            () = self.handshakes.add() => None,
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

/// Where client connections go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    /// This process serves them.
    Local,
    /// The leader's address. Bytes are passed on unread, so all its limits and checks apply.
    Proxy(String),
    /// Connections are held, since there will soon be a leader.
    Hold,
    /// They come here, to have their calls refused for this reason. The port reports bad health.
    Refuse(String),
}

impl Route {
    fn is_local(&self) -> bool {
        matches!(self, Self::Local | Self::Refuse(_))
    }
}

/// How many connections may be served, and how many more may be open to hear that they are not.
fn limits() -> (usize, usize) {
    let descriptors = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |it| it as usize);
    let reserved = RESERVED_DESCRIPTORS.min(descriptors / 2);
    (MAX_CONNECTIONS.min(descriptors - reserved), reserved / 8)
}

/// Gives the connections that are to be served here. At `stop` it closes the port.
pub fn accept(
    listener: TcpListener,
    route: watch::Receiver<Route>,
    keyring: Option<Keyring>,
    stop: CancellationToken,
) -> impl Stream<Item = Result<Connection, Infallible>> {
    // The soft limit is often 1,024, for the sake of programs that call `select`.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let (connections, accepted) = mpsc::channel(1);
    let local =
        LocalPort { connections, keyring, handshakes: PendingConnections::new(MAX_HANDSHAKES) };
    let (served, refused) = (Quota::default(), Quota::default());
    tokio::spawn(async move {
        loop {
            let socket = tokio::select! {
                () = local.connections.closed() => return,
                () = stop.cancelled() => return,
                socket = next_socket(&listener) => socket,
            };
            let (most_served, most_refused) = limits();
            if let Some(share) = served.take(1, most_served) {
                let connection = Connection::new(socket, share);
                tokio::spawn(follow_route(
                    connection,
                    route.clone(),
                    served.clone(),
                    local.clone(),
                ));
            } else if let Some(share) = refused.take(1, most_refused) {
                tokio::spawn(refuse(Connection::new(socket, share), local.clone()));
            }
        }
    });
    ReceiverStream::new(accepted)
}

async fn refuse(connection: Connection, local: LocalPort) {
    let why = format!(
        "the broker has its limit of {} connections, where a relayed one counts twice",
        limits().0
    );
    let connection = connection.refusing(unavailable(why)).until(sleep(REFUSE_FOR));
    let _ = timeout(REFUSE_FOR, local.send(connection)).await;
}

async fn follow_route(
    connection: Connection,
    mut route: watch::Receiver<Route>,
    served: Quota,
    local: LocalPort,
) {
    for _ in 0..DIALS {
        let Ok(chosen) = route.wait_for(|route| *route != Route::Hold).await.map(|it| it.clone())
        else {
            return;
        };
        let Route::Proxy(leader) = &chosen else {
            // The client then connects again, and is held or proxied.
            let hang_up = connection.info.hang_up.clone();
            let cutoff = async move {
                tokio::select! {
                    _ = route.wait_for(|route| !route.is_local()) => {}
                    () = hang_up.notified() => {}
                }
                sleep(LINGER).await;
            };
            return local.send(connection.until(cutoff)).await;
        };
        let Some(_second_socket) = served.take(1, limits().0) else {
            return refuse(connection, local).await;
        };
        let mut moved = std::pin::pin!(route.wait_for(|route| *route != chosen).map(drop));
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
                _ = proxy(connection, upstream) => {}
                () = moved => {}
            };
        }
    }
}
