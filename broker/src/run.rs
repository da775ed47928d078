//! Starts the tasks of a broker's process, and gives each the parts that it uses.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use spanmq_api::network_service;
use spanmq_engine::{PlanError, Wiring};
use spanmq_front::{Port, Spool};
use spanmq_store::Folder;
use tokio::{net::TcpListener, sync::mpsc, task::JoinSet, time::timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    auth::Authenticator,
    backend::EngineBackend,
    bridge::Connector,
    config::{Config, RunError},
    control::{self, OperatorClient},
    credentials::Reloader,
    data_dir::DataDir,
    dial,
    driver::EngineRunner,
    inbox::EngineHandle,
    lifecycle::Lifecycle,
    meter::Meter,
    peer_port,
    process::Process,
    replica::{self, Peers},
    sites, volume,
};

/// How long clients get to read their last responses and the `GOAWAY`, once all else has stopped.
const GOODBYE_WITHIN: Duration = Duration::from_millis(100);

/// Runs a broker until `shutdown` ends or the broker fails.
pub fn run(
    config: Config,
    meter: Meter,
    shutdown: BoxFuture<'_, ()>,
) -> BoxFuture<'_, Result<(), RunError>> {
    // Boxed here, so that it is compiled in this crate.
    Box::pin(run_tasks(config, meter, shutdown))
}

async fn run_tasks(
    config: Config,
    meter: Meter,
    shutdown: BoxFuture<'_, ()>,
) -> Result<(), RunError> {
    let endpoint = dial::endpoint(&config.control)
        .map_err(|_| RunError::ControlAddress(config.control.clone()))?;
    let reloader = config.tls.as_deref().map(|it| Reloader::open(it, &config)).transpose()?;
    let data = DataDir::open(&config.data)?;
    let wiring = stored_wiring(&data, &config)?;
    let disk = Folder::open(&config.data.join("log"))
        .map_err(|error| RunError::Stopped(error.to_string()))?;
    let mut clients = vec![listen(&config.listen, "--listen").await?];
    if let Some(address) = &config.expose {
        clients.push(listen(address, "expose.port").await?);
    }
    let peers = listen(&config.peer_listen, "--peer-listen").await?;

    let keyring = reloader.as_ref().map(Reloader::keyring);
    let ((engine, inbox), operator) = (EngineHandle::new(), OperatorClient::default());
    let process = Arc::new(Process::start(config, data, disk, wiring, engine.clone())?);
    let (status, config) = (process.status.clone(), &process.config);
    tracing::info!(name = config.name, network = config.network, config.listen, "broker started");
    let auth = Arc::new(Authenticator::new(status.clone(), operator.clone()));
    let backend = Arc::new(EngineBackend {
        engine: engine.clone(),
        auth: auth.clone(),
        status: status.clone(),
        operator: operator.clone(),
        clock: process.clock,
        network_service: network_service(config.network.rsplit('/').next().unwrap_or_default()),
    });
    let bridges = Connector {
        engine,
        status: status.clone(),
        keyring: keyring.clone(),
        budget: config.budget.clone(),
    };
    let replicas = Peers::new(config.identity(), keyring.clone(), status.clone());
    meter.connect(process.clone(), backend.clone());

    let mut tasks = JoinSet::new();
    if let Some(reloader) = reloader {
        status.send_modify(|it| it.credentials = reloader.keyring().borrow().fingerprint());
        tasks.spawn(reloader.follow(status.clone()));
    }
    let (route, stop, closed) =
        (status.route.subscribe(), CancellationToken::new(), CancellationToken::new());
    let (budget, spool) = (config.budget.clone(), Some(Spool::new(config.data.clone())));
    let (pass_bridge, passed_bridges) = mpsc::channel(1);
    let gateway = keyring.is_some().then(|| sites::gateway(process.clone(), pass_bridge));
    let port = Port {
        backend,
        route,
        keyring: keyring.clone(),
        trusts_loopback: config.trusts_loopback,
        gateway,
        budget,
        spool,
        stop: stop.clone(),
    };
    let client_port = spanmq_protocols::serve(clients, port);
    let close = closed.clone().drop_guard();
    tasks.spawn(async {
        client_port.await;
        drop(close);
        "the client port closed".to_owned()
    });
    tasks.spawn(auth.clone().follow_plans());
    let membership = replica::SharedMembership::default();
    let service = replica::service(process.clone(), membership.clone());
    tasks.spawn(peer_port::serve(
        peers,
        passed_bridges,
        config.identity(),
        bridges.clone(),
        service,
    ));
    tasks.spawn(control::attach_for_ever(endpoint, keyring, process.clone(), operator.clone()));
    tasks.spawn(volume::watch_for_ever(process.disk.clone(), status));
    // A task of its own, so that it takes turns with the connections that feed it.
    let (runner, engines) =
        EngineRunner::new(process.clone(), bridges, auth.refusals.clone(), operator, inbox);
    tasks.spawn(engines);
    let lifecycle = Lifecycle { process, peers: replicas, membership, runner, stop: stop.clone() };
    let mut lifecycle = tokio::spawn(lifecycle.run());
    let ended = tokio::select! {
        ended = &mut lifecycle => ended,
        () = shutdown => {
            stop.cancel();
            let ended = lifecycle.await;
            let _ = timeout(GOODBYE_WITHIN, closed.cancelled()).await;
            ended
        }
        Some(ended) = tasks.join_next() => Ok(Err(ended.unwrap_or_else(|panic| panic.to_string()))),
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
