//! Runs the core on tokio: sockets, files, the clock and the gRPC services.

mod bridge;
mod clock;
mod control;
mod credentials;
mod data_dir;
mod dial;
mod driver;
mod handle;
mod keeper;
mod meter;
mod outlets;
mod port;
mod process;
mod replica;
mod server;
mod services;
mod tenure;
mod volume;

use std::{io, path::PathBuf, sync::Arc};

use spanmq_engine::{PlanError, Wiring};
use spanmq_store::Folder;
use spanmq_tls::Identity;
use tokio::{net::TcpListener, sync::mpsc, task::JoinSet};
use tokio_util::sync::CancellationToken;

pub use self::meter::{Meter, Readings};
use self::{
    clock::Clock, credentials::Reloader, data_dir::DataDir, handle::Handle, process::Process,
};
pub(crate) use self::{
    port::{
        door::{Door, admit},
        guard::Guard,
    },
    server::{CLIENT_SERVICES, client_port},
    services::{
        broker::unreadable,
        consume::first_request,
        home_call::time_to_answer,
        unpack::{Format, Unpacker},
    },
};

/// Who a broker is, and where it listens and keeps its files.
#[derive(Clone, Debug)]
pub struct Config {
    pub name: String,
    /// Which of the broker's replicas this is, from 0.
    pub replica: u32,
    /// `NAMESPACE/NAME`.
    pub network: String,
    /// `HOST:PORT` of the operator.
    pub control: String,
    /// `HOST:PORT` for clients.
    pub listen: String,
    /// `HOST:PORT` for bridges and the other replicas.
    pub peer_listen: String,
    pub data: PathBuf,
    /// The folder with its certificate, its key and the CAs. Without one there is no TLS.
    pub tls: Option<PathBuf>,
    /// How many steps it remembers for `spanmq trace`.
    pub trace_steps: usize,
}

impl Config {
    fn identity(&self) -> Identity {
        Identity::broker(&self.network, &self.name)
    }
}

/// Why a broker could not start, or stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RunError {
    #[error(
        "cannot listen on {address}: {cause}; stop what uses it, or choose another with {flag}"
    )]
    Listen { address: String, flag: &'static str, cause: io::Error },
    #[error("{}: {problem}", path.display())]
    Data { path: PathBuf, problem: String },
    #[error("the operator's address {0:?} is not HOST:PORT")]
    ControlAddress(String),
    #[error("{0}")]
    Stopped(String),
}

/// Runs a broker until `shutdown` ends or the broker fails.
pub async fn run(
    config: Config,
    meter: Meter,
    shutdown: impl Future<Output = ()>,
) -> Result<(), RunError> {
    let operator = dial::endpoint(&config.control)
        .map_err(|_| RunError::ControlAddress(config.control.clone()))?;
    let reloader = config.tls.as_deref().map(|it| Reloader::open(it, &config)).transpose()?;
    let data = DataDir::open(&config.data)?;
    let wiring = stored_wiring(&data, &config)?;
    let disk = Folder::open(&config.data.join("log"))
        .map_err(|error| RunError::Stopped(error.to_string()))?;
    let clients = listen(&config.listen, "--listen").await?;
    let peers = listen(&config.peer_listen, "--peer-listen").await?;

    let clock = Clock::start();
    let last_incarnation = data.load_incarnation()?;
    // The clock orders incarnations even when the disk has been lost.
    let incarnation = clock.now().max(last_incarnation.unwrap_or(0) + 1);
    data.save_incarnation(incarnation);
    tracing::info!(name = config.name, network = config.network, config.listen, "broker started");

    let keyring = reloader.as_ref().map(Reloader::keyring);
    let (handle, inbox) = Handle::new(clock, incarnation, wiring, keyring);
    let (tenures, next_tenures) = mpsc::channel(1);
    let first_life = last_incarnation.is_none();
    let process = Arc::new(Process::new(config, handle, data, disk, tenures, first_life));
    meter.connect(process.clone());
    let mut tasks = JoinSet::new();
    if let Some(reloader) = reloader {
        tasks.spawn(reloader.follow(process.handle.clone()));
    }
    tasks.spawn(server::serve_clients(clients, process.handle.clone()));
    tasks.spawn(server::serve_peers(peers, process.clone()));
    tasks.spawn(control::attach_for_ever(operator, process.clone()));
    tasks.spawn(volume::watch_for_ever(process.clone()));
    // A task of its own, so that it takes turns with the connections that feed it.
    tasks.spawn(tenure::host(process.clone(), inbox, next_tenures));
    let stop = CancellationToken::new();
    let mut keeper = tokio::spawn(keeper::keep(process, stop.clone()));
    let ended = tokio::select! {
        ended = &mut keeper => ended,
        Some(ended) = tasks.join_next() => Ok(Err(ended.unwrap_or_else(|panic| panic.to_string()))),
        () = shutdown => {
            stop.cancel();
            keeper.await
        }
    };
    ended.unwrap_or_else(|panic| Err(panic.to_string())).map_err(RunError::Stopped)
}

fn stored_wiring(data: &DataDir, config: &Config) -> Result<Option<Wiring>, RunError> {
    let Some(plan) = data.load_plan()? else { return Ok(None) };
    let refuse = |problem| Err(RunError::Data { path: config.data.clone(), problem });
    if plan.network != config.network {
        return refuse(format!(
            "it belongs to network {:?}; choose another with --data",
            plan.network
        ));
    }
    match Wiring::new(plan, &config.name) {
        Ok(wiring) => Ok(Some(wiring)),
        Err(PlanError::NotPlanned(_)) => {
            refuse("it belongs to another broker; choose another with --data".into())
        }
        Err(error) => refuse(error.to_string()),
    }
}

async fn listen(address: &str, flag: &'static str) -> Result<TcpListener, RunError> {
    let refuse = |cause| RunError::Listen { address: address.to_owned(), flag, cause };
    TcpListener::bind(address).await.map_err(refuse)
}
