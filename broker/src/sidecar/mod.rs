//! The sidecar: the client API on loopback, over one connection to a broker.
//!
//! Each local stream is a task that keeps what its client wants as a value, and declares that again
//! on a new upstream stream after a failover. Live subscriptions share one merged stream. Nothing
//! is stored, and every confirmation comes from upstream.

mod admin;
mod broker;
mod calls;
mod holdings;
mod identity;
mod link;
mod live;
mod merge;
mod meter;
mod produce;
mod publish;
mod receive;
mod replies;
mod stored;

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use spanmq_api::{
    Error, Reason,
    limits::{MAX_BODY_BYTES, MAX_NAME_BYTES, MAX_STREAMS},
};
use spanmq_client::internal::{Credentials, Upstream};
use tokio::{
    net::{TcpListener, lookup_host},
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::{Instant, timeout},
};
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker, task_tracker::TaskTrackerToken},
};
use tonic_health::ServingStatus;

pub use self::meter::{Meter, Readings};
use self::{broker::Front, holdings::Holdings, merge::Merge, publish::Pool};
use crate::{
    lock::lock,
    shell::{CLIENT_SERVICES, Door, Guard, admit, client_port},
};

/// How long clients get to read their last responses.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Where a sidecar listens, and whom it stands for.
#[derive(Clone, Debug)]
pub struct Config {
    /// `HOST:PORT[,HOST:PORT…]` of brokers.
    pub upstream: String,
    /// The pod's own, for upstream.
    pub credentials: Credentials,
    /// `HOST:PORT` on loopback.
    pub listen: String,
    /// `NAMESPACE/NAME`, for the list of clients.
    pub pod: String,
    /// How long a stop waits for upstream.
    pub drain_timeout: Duration,
}

/// Why a sidecar could not start, or stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SidecarError {
    /// The configuration cannot work.
    #[error("{0}")]
    Config(String),
    #[error(
        "cannot listen on {address}: {cause}; stop what uses it, or choose another with --listen"
    )]
    Listen { address: String, cause: io::Error },
    #[error("the sidecar's port closed: {0}")]
    Stopped(String),
}

/// A sidecar that listens, and does not serve yet.
pub struct Sidecar {
    config: Config,
    upstream: Upstream,
    listener: TcpListener,
    address: SocketAddr,
}

/// What every call and stream uses.
struct Shared {
    upstream: Upstream,
    pod: String,
    merge: Merge,
    pool: Pool,
    holdings: Holdings,
    /// Bytes that all Produce streams hold.
    unconfirmed: AtomicUsize,
    seats: Arc<Semaphore>,
    calls: TaskTracker,
    streams: TaskTracker,
    /// The steps of a stop. First nothing new is taken.
    stopping: CancellationToken,
    /// Then consumers hand back what they hold.
    parting: CancellationToken,
    /// What still has no answer then is given up.
    abandoned: CancellationToken,
}

/// Counts a call or a stream against the limit. A stop waits until its `work` is dropped.
struct Seat {
    _permit: OwnedSemaphorePermit,
    work: Option<TaskTrackerToken>,
}

impl Shared {
    fn seat(&self, among: &TaskTracker) -> Result<Seat, Error> {
        if self.stopping.is_cancelled() {
            return Err(stopping());
        }
        let permit = self.seats.clone().try_acquire_owned().map_err(|_| {
            let message = format!("this sidecar has its limit of {MAX_STREAMS} streams");
            Error::new(Reason::LimitReached, message)
        })?;
        Ok(Seat { _permit: permit, work: Some(among.token()) })
    }

    async fn drain(&self, limit: Duration) {
        self.stopping.cancel();
        self.calls.close();
        self.streams.close();
        let all = async {
            // A commit or an acknowledgement would fail if its deliveries were handed back first.
            let _ = timeout(limit / 2, self.calls.wait()).await;
            self.parting.cancel();
            tokio::join!(self.calls.wait(), self.streams.wait())
        };
        if timeout(limit, all).await.is_err() {
            let (calls, streams) = (self.calls.len(), self.streams.len());
            tracing::warn!(calls, streams, "stopping with no answer from upstream after {limit:?}");
        }
        self.abandoned.cancel();
    }
}

impl Sidecar {
    /// It needs no broker to be up.
    pub async fn bind(config: Config) -> Result<Self, SidecarError> {
        let upstream = Upstream::new(&config.upstream, config.credentials.clone())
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
        if config.upstream.split(',').any(is_own) {
            return Err(bad("that is its upstream too"));
        }
        let refuse = |cause| SidecarError::Listen { address: listen.clone(), cause };
        let listener = TcpListener::bind(&wanted[..]).await.map_err(refuse)?;
        let address = listener.local_addr().map_err(refuse)?;
        Ok(Self { config, upstream, listener, address })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until `shutdown` ends, and then finishes what is in flight.
    pub async fn run(
        self,
        meter: Meter,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), SidecarError> {
        let Self { config: Config { mut pod, drain_timeout, .. }, upstream, listener, .. } = self;
        // Kubernetes allows longer names than the list of clients does.
        pod.truncate(pod.floor_char_boundary(MAX_NAME_BYTES));
        let (merge, merging) = Merge::new(upstream.clone());
        let shared = Arc::new(Shared {
            upstream,
            pod,
            merge,
            pool: Pool::default(),
            holdings: Holdings::default(),
            unconfirmed: AtomicUsize::new(0),
            seats: Arc::new(Semaphore::new(MAX_STREAMS as usize)),
            calls: TaskTracker::new(),
            streams: TaskTracker::new(),
            stopping: CancellationToken::new(),
            parting: CancellationToken::new(),
            abandoned: CancellationToken::new(),
        });
        meter.connect(shared.clone());
        let _merging = AbortOnDropHandle::new(tokio::spawn(merging));
        let stopped = |cause: &dyn ToString| SidecarError::Stopped(cause.to_string());
        // Upstream knows the network's limit for a body, and names it in its refusal.
        let guard = Guard::new(|| MAX_BODY_BYTES);
        let (router, health) = client_port(guard, Front(shared.clone()), Front(shared.clone()))
            .map_err(|error| stopped(&error))?;
        let set_health = async |status| {
            for service in CLIENT_SERVICES {
                health.set_service_status(service, status).await;
            }
        };
        set_health(ServingStatus::Serving).await;
        let door = watch::Sender::new(Door::Open);
        let incoming = admit(listener, door.subscribe(), None);
        let serve = router.serve_with_incoming_shutdown(incoming, shared.abandoned.cancelled());
        let stop = async {
            shutdown.await;
            set_health(ServingStatus::NotServing).await;
            shared.drain(drain_timeout).await;
            tokio::time::sleep(LAST_WORDS).await;
        };
        tokio::select! {
            served = serve => served.map_err(|error| stopped(&error)),
            () = stop => Ok(()),
            never = shared.pool.close_idle() => match never {},
        }
    }
}

fn stopping() -> Error {
    Error::new(Reason::Unavailable, "the sidecar is stopping")
}

/// Never ends where there is nothing to wait for.
async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => std::future::pending().await,
    }
}

async fn sleep_until(time: Option<Instant>) {
    or_never(time.map(tokio::time::sleep_until)).await;
}
