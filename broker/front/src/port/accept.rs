//! Accepts client connections, and sends each to this process's protocols or to the leader's port.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, OptionFuture, select, select_all},
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use spanmq_api::{Error, Reason};
use spanmq_tls::{Asked, next_socket};
use tokio::{
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_util::task::TaskTracker;

use super::{
    admission::Admission,
    connection::Connection,
    proxy::{BUFFER_BYTES, proxy},
    setup::{Port, Route},
    stall::STALL,
};
use crate::OnWake;

/// For the last answers of a leader that has stepped down to reach its clients.
const LINGER: Duration = Duration::from_millis(100);
const CONNECT_WITHIN: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(100);
/// How often a leader that this replica follows is dialled for one client.
const DIALS: u32 = 30;
/// How long a connection that cannot be served stays open, to be told so.
const REFUSE_FOR: Duration = Duration::from_secs(5);

/// Speaks to a client until its connection ends.
pub type Protocol = Arc<dyn Fn(Connection) -> BoxFuture<'static, ()> + Send + Sync>;

fn needs_tls(network: &str) -> Error {
    let (namespace, name) = network.split_once('/').unwrap_or_default();
    let message = format!(
        "this port needs TLS, and the connection is plaintext: trust the network's CA, which is \
         ca.crt in ConfigMap {name}-spanmq-ca of namespace {namespace}"
    );
    Error::new(Reason::Unauthenticated, message)
}

/// Serves connections until the port is stopped, and then waits for those that are served here.
pub async fn accept(listeners: Vec<TcpListener>, port: Arc<Port>, protocol: Protocol) {
    // The soft limit is often 1,024, for the sake of programs that call `select`.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let (admission, served) =
        (Admission::new(port.budget.clone(), port.keyring.is_some()), TaskTracker::new());
    let accept_all = async {
        for number in 0.. {
            let next = select_all(listeners.iter().map(|it| next_socket(it).boxed()));
            let (socket, listener, _) = next.await;
            let is_loopback =
                || socket.peer_addr().is_ok_and(|it| it.ip().to_canonical().is_loopback());
            let may_be_local = port.trusts_loopback && listener == 0 && is_loopback();
            let connection = Connection::new(socket, admission.seat(number).await);
            let (evicted, port) = (connection.info.seat.evicted.clone(), port.clone());
            let (protocol, served) = (protocol.clone(), served.clone());
            // Boxed, so that a connection does not keep the room for what is over.
            let local = Box::pin(async move {
                let connection = admit(connection, &port, may_be_local).await?;
                Some(served.track_future(protocol(connection)))
            });
            tokio::spawn(async move {
                let evicted = OnWake::new(evicted.cancelled_owned());
                select(evicted, pin!(local.then(OptionFuture::from))).await;
            });
        }
    };
    port.stop.run_until_cancelled(accept_all).await;
    drop(listeners);
    served.close();
    served.wait().await;
}

/// Gives the connection back if it is to be served here, with TLS begun if it needs that.
async fn admit(mut connection: Connection, port: &Port, may_be_local: bool) -> Option<Connection> {
    if port.trusts_loopback && !timeout(STALL, connection.speaks_tls()).await.ok()?.ok()? {
        if may_be_local {
            connection.info.is_local.store(true, Relaxed);
            return follow_route(connection, port).await;
        }
        // It is refused here. Passed on, it would come to the leader from loopback.
        return secure(connection, port).await;
    }
    secure(sort(connection, port).await?, port).await
}

/// Gives the connection back if it is a client's, and is to be served here.
async fn sort(connection: Connection, port: &Port) -> Option<Connection> {
    let Some(gateway) = &port.gateway else { return follow_route(connection, port).await };
    let socket = connection.plain()?;
    match gateway.asked_by(socket).await {
        None => return follow_route(connection, port).await,
        // Any replica can, so a site reaches the operator while this broker has no leader.
        Some(Asked::Registrar { .. }) => gateway.pass_to_operator(connection).await,
        Some(Asked::Party(_)) => {
            let socket = follow_route(connection, port).await?.into_plain()?;
            gateway.bridges.send(socket).await.ok()?;
        }
    }
    None
}

/// Makes the TLS handshake, if the port has TLS.
async fn secure(mut connection: Connection, port: &Port) -> Option<Connection> {
    let Some(keyring) = &port.keyring else { return Some(connection) };
    let speaks_tls = timeout(STALL, connection.speaks_tls()).await.ok()?.ok()?;
    let credentials = keyring.borrow().clone();
    if !speaks_tls {
        let why = needs_tls(&credentials.identity().network);
        return Some(connection.refusing(why).until(sleep(REFUSE_FOR)));
    }
    timeout(STALL, connection.secured(credentials.for_clients())).await.ok()?.ok()
}

/// Gives the connection back if it is to be served here. Otherwise it ends with the connection.
async fn follow_route(connection: Connection, port: &Port) -> Option<Connection> {
    let mut route = port.route.clone();
    for _ in 0..DIALS {
        let chosen = route.wait_for(|route| *route != Route::Hold).await.ok()?.clone();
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
            return Some(connection.until(cutoff));
        };
        // Only the leader can tell a stranger, and it keeps fewer than there is room for here.
        if let Err(why) = connection.info.seat.admit(2, BUFFER_BYTES) {
            return Some(connection.refusing(why).until(sleep(REFUSE_FOR)));
        }
        let mut moved = pin!(route.wait_for(|route| *route != chosen).map(drop));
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
            tokio::select! {
                biased;
                () = proxy(connection.patient(&port.budget), upstream, BUFFER_BYTES) => {}
                () = moved => {}
            }
            break;
        }
    }
    None
}
