//! Starts the operator: leader election, the control server, the controller and the webhook.

use std::{future::pending, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures::future::BoxFuture;
use kube_lease_manager::LeaseManagerBuilder;
use spanmq_control::server::ControlServer;
use tokio::{net::TcpListener, time::timeout};
use tracing::info;

use crate::{
    Config, api, controller, metrics::SharedMetrics, metrics_token, reconcile::Reconciler,
    token_issuer, webhook,
};

const LEASE_SECONDS: u64 = 15;
/// The lease is renewed when this much of it is left.
const LEASE_GRACE_SECONDS: u64 = 10;
const STOPPED: &str = "the operator stopped";

/// Stands by until it is elected, and then runs the networks until `stop`.
pub fn run(
    config: Config,
    metrics: SharedMetrics,
    stop: BoxFuture<'_, ()>,
) -> BoxFuture<'_, Result<()>> {
    Box::pin(operate(config, metrics, stop))
}

async fn operate(config: Config, metrics: SharedMetrics, stop: BoxFuture<'_, ()>) -> Result<()> {
    let client = api::default_client().await?;
    let listener = bind(config.listen, "--listen").await?;
    let webhook = match &config.webhook_service {
        Some(service) => {
            let listener = bind(config.webhook_listen, "--webhook-listen").await?;
            webhook::run(&client, &config, service, listener)
        }
        None => Box::pin(pending()),
    };
    let server = ControlServer::with_tls().with_reviewer(token_issuer::reviewer(client.clone()));
    let reconciler =
        Arc::new(Reconciler::new(client.clone(), config.clone(), server.clone(), metrics.clone()));

    let election = LeaseManagerBuilder::new(client.clone(), &config.lease)
        .with_namespace(client.default_namespace())
        .with_duration(LEASE_SECONDS)
        .with_grace(LEASE_GRACE_SECONDS);
    let election = election.build().await.context("leader election failed").context(STOPPED)?;
    let (mut is_leader, election) = election.watch().await;
    let lead = async {
        info!("waiting for the lease {}", config.lease);
        if is_leader.wait_for(|is_leader| *is_leader).await.is_ok() {
            info!("leading");
            metrics.lock().is_leading = true;
            tokio::select! {
                () = webhook::ca_copies::keep(client.clone()), if config.watch_namespace.is_none() => {}
                () = controller::run(reconciler.clone()) => {}
                _ = is_leader.wait_for(|is_leader| !is_leader) => {}
            }
        }
    };
    let metrics_token =
        metrics_token::keep_current(&client, &config.lease, &reconciler.metrics_digest);
    let result = tokio::select! {
        () = lead => Err(anyhow!("another operator has taken the lease")),
        result = server.serve(listener) => result.context("the control server failed"),
        never = webhook => match never {},
        never = token_issuer::keep_keys_current(&client, &reconciler.token_keys) => match never {},
        never = metrics_token => match never {},
        () = stop => Ok(()),
    };
    // This releases the lease, so that a successor need not wait for it to expire.
    drop(is_leader);
    let _ = timeout(Duration::from_secs(5), election).await;
    result.context(STOPPED)
}

async fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let bound = TcpListener::bind(address).await;
    bound.with_context(|| format!("cannot listen on {address}, so choose another {flag}"))
}
