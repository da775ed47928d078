//! Starts the operator: leader election, the control server, the controller and the webhook.

use std::{future::pending, net::SocketAddr, process, sync::Arc, time::UNIX_EPOCH};

use anyhow::{Context, Result, anyhow};
use futures::future::BoxFuture;
use spanmq_control::server::ControlServer;
use tokio::net::TcpListener;
use tracing::info;

use crate::{
    Config, api, controller, election::Election, metrics::SharedMetrics, metrics_token, nodes,
    peers, reconcile::Reconciler, token_issuer, webhook,
};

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
    let listener = bind(config.widen(config.listen), "--listen").await?;
    let webhook = match &config.webhook_service {
        Some(service) => {
            let listener = bind(config.widen(config.webhook_listen), "--webhook-listen").await?;
            webhook::run(&client, &config, service, listener)
        }
        None => Box::pin(pending()),
    };
    let server = ControlServer::with_tls().with_reviewer(token_issuer::reviewer(client.clone()));
    let reconciler =
        Arc::new(Reconciler::new(client.clone(), config.clone(), server.clone(), metrics.clone()));

    let made_up = || {
        format!(
            "process-{}-{:x}",
            process::id(),
            UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos()
        )
    };
    let mut election =
        Election::new(&client, &config.lease, config.pod.clone().unwrap_or_else(made_up));
    let is_cluster_wide = config.watch_namespace.is_none();
    let lead = async {
        info!("waiting for the lease {}", config.lease);
        election.win().await;
        info!("leading");
        metrics.lock().is_leading = true;
        tokio::select! {
            biased;
            why = election.keep() => why,
            () = controller::run(reconciler.clone()) => "its controller ended",
            () = webhook::ca_copies::keep(client.clone()), if is_cluster_wide => "its watch of pods ended",
            () = nodes::watch(&client, &reconciler.nodes), if is_cluster_wide => "its watch of nodes ended",
        }
    };
    let metrics_token =
        metrics_token::keep_current(&client, &config.lease, &reconciler.metrics_digest);
    let result = tokio::select! {
        why = lead => return Err(anyhow!("the operator stopped: {why}")),
        never = peers::watch(&client, &config) => match never {},
        result = server.serve(listener) => result.context("the control server failed"),
        never = webhook => match never {},
        never = token_issuer::keep_keys_current(&client, &reconciler.token_keys) => match never {},
        never = metrics_token => match never {},
        () = stop => Ok(()),
    };
    election.resign().await;
    result.context("the operator stopped")
}

async fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let bound = TcpListener::bind(address).await;
    bound.with_context(|| format!("cannot listen on {address}, so choose another {flag}"))
}
