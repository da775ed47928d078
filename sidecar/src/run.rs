//! Starts a sidecar, and stops it.

use std::{collections::BTreeSet, io, net::SocketAddr, sync::Arc, time::Duration};

use spanmq_api::{budget::Budget, limits::MAX_NAME_BYTES};
use spanmq_client::internal::{Connection, Credentials, RESEND_FOR};
use spanmq_front::{Port, Route};
use tokio::{
    net::{TcpListener, lookup_host},
    sync::watch,
};

use crate::{
    backend::{Meter, SidecarBackend},
    shutdown::stopping,
    upstream::Upstream,
};

/// How long clients get to read their last responses.
const LINGER: Duration = Duration::from_secs(1);

/// Where a sidecar listens, and whom it stands for.
#[derive(Clone, Debug)]
pub struct Config {
    /// `HOST:PORT[,HOST:PORT…]` of brokers.
    pub upstream: String,
    /// `HOST:PORT` to use only while the first of those is away.
    pub fallback: Option<String>,
    /// The pod's own, for upstream.
    pub credentials: Credentials,
    /// `HOST:PORT` on loopback.
    pub listen: String,
    /// More ports, at the same host.
    pub ports: Vec<u16>,
    /// Of the web pages that may open a WebSocket, as browsers write them.
    pub origins: Vec<String>,
    /// `NAMESPACE/NAME`, for the list of clients.
    pub pod: String,
    /// How long a stop waits for upstream.
    pub drain_timeout: Duration,
    pub budget: Budget,
}

/// Why a sidecar could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SidecarError {
    /// The configuration cannot work.
    #[error("{0}")]
    Config(String),
    #[error(
        "cannot listen on {address}: {cause}; stop what uses it, or choose another with --listen or --ports"
    )]
    Listen { address: String, cause: io::Error },
}

/// A sidecar that listens, and does not serve yet.
pub struct Sidecar {
    drain_timeout: Duration,
    upstream: Upstream,
    has_fallback: bool,
    origins: Vec<String>,
    listeners: Vec<TcpListener>,
    address: SocketAddr,
}

impl Sidecar {
    /// It needs no broker to be up.
    pub async fn bind(config: Config) -> Result<Self, SidecarError> {
        let has_fallback = config.fallback.is_some();
        let servers = [Some(config.upstream), config.fallback].into_iter().flatten();
        let servers = servers.collect::<Vec<_>>().join(",");
        let connection =
            Connection::lazy(&servers, config.credentials, RESEND_FOR, Some(config.budget.clone()))
                .map_err(|error| SidecarError::Config(error.to_string()))?;
        let listen = &config.listen;
        let bad = |why: &str| SidecarError::Config(format!("cannot listen on {listen:?}: {why}"));
        let wanted: Vec<_> =
            lookup_host(listen).await.map_err(|it| bad(&it.to_string()))?.collect();
        if !wanted.iter().all(|address| address.ip().is_loopback()) {
            return Err(bad("a sidecar checks no credentials, so it serves loopback only"));
        }
        let is_own = |server: &str| {
            let named = |it: &SocketAddr| [it.to_string(), format!("localhost:{}", it.port())];
            wanted.iter().flat_map(named).any(|name| name == server.trim())
        };
        if servers.split(',').any(is_own) {
            return Err(bad("that is its upstream too"));
        }
        let refuse = |cause| SidecarError::Listen { address: listen.clone(), cause };
        let listener = TcpListener::bind(&wanted[..]).await.map_err(refuse)?;
        let address = listener.local_addr().map_err(refuse)?;
        let mut listeners = vec![listener];
        for port in BTreeSet::from_iter(config.ports).into_iter().filter(|it| *it != address.port())
        {
            let other = SocketAddr::new(address.ip(), port);
            let refuse = |cause| SidecarError::Listen { address: other.to_string(), cause };
            listeners.push(TcpListener::bind(other).await.map_err(refuse)?);
        }
        // Kubernetes allows longer names than the list of clients does.
        let pod = config.pod[..config.pod.floor_char_boundary(MAX_NAME_BYTES)].into();
        let upstream = Upstream { connection: Arc::new(connection), pod, budget: config.budget };
        let Config { drain_timeout, origins, .. } = config;
        Ok(Self { drain_timeout, origins, upstream, has_fallback, listeners, address })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until `shutdown` ends, and then finishes what is in flight.
    pub async fn run(self, meter: Meter, shutdown: impl Future<Output = ()>) {
        let Upstream { connection, budget, .. } = self.upstream.clone();
        connection.keep_seeking(self.has_fallback);
        let backend = SidecarBackend::start(self.upstream, self.origins, &meter);
        let (route, routed) = watch::channel(Route::Local);
        let abandoned = backend.shutdown.abandoned.clone();
        // Its container has nowhere to write, so it has no spool.
        let port = Port {
            gateway: None,
            backend: backend.clone(),
            route: routed,
            keyring: None,
            trusts_loopback: false,
            budget,
            spool: None,
            stop: abandoned,
        };
        let serve = spanmq_protocols::serve(self.listeners, port);
        let stop = async {
            shutdown.await;
            route.send_replace(Route::Refuse(stopping().to_string()));
            backend.shutdown.drain(self.drain_timeout).await;
            tokio::time::sleep(LINGER).await;
        };
        tokio::select! {
            () = serve => {}
            () = stop => {}
            never = backend.pool.close_idle() => match never {},
        }
    }
}
