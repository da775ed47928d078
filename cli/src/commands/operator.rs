//! `spanmq operator`: what the chart's pod runs.

use std::{future::ready, net::SocketAddr};

use anyhow::{Context, anyhow};
use k8s_openapi::api::core::v1::ResourceRequirements;
use spanmq_operator::{
    kubernetes::{self, Config, Meter},
    webhook,
};
use tokio::net::TcpListener;

use crate::{
    connect::kube_client,
    failure::Failure,
    metrics::{self, MetricsFlag},
    signals::Stop,
};

#[derive(clap::Args)]
pub struct Args {
    /// The image for networks that name none
    #[arg(long, value_name = "IMAGE")]
    broker_image: String,

    /// Where brokers reach this operator's control server
    #[arg(long, value_name = "HOST:PORT")]
    control_address: String,

    /// Where the control server and gRPC health listen
    #[arg(long, value_name = "IP:PORT", default_value = "0.0.0.0:7402")]
    listen: SocketAddr,

    /// Serve only this namespace [default: all]
    #[arg(long, value_name = "NAMESPACE")]
    watch_namespace: Option<String>,

    /// The Lease, in the operator's own namespace, that elects the leader
    #[arg(long, value_name = "NAME", default_value = "spanmq-operator")]
    lease: String,

    #[command(flatten)]
    webhook: WebhookArgs,

    #[command(flatten)]
    metrics: MetricsFlag,
}

#[derive(clap::Args)]
struct WebhookArgs {
    /// Inject sidecars, behind this Service in the operator's own namespace
    #[arg(long, value_name = "NAME")]
    webhook_service: Option<String>,

    /// Where the webhook listens
    #[arg(long, value_name = "IP:PORT", default_value = "0.0.0.0:7443")]
    webhook_listen: SocketAddr,

    /// The requests and limits of each sidecar
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = resources)]
    sidecar_resources: ResourceRequirements,
}

fn resources(json: &str) -> serde_json::Result<ResourceRequirements> {
    serde_json::from_str(json)
}

impl WebhookArgs {
    /// Ends only if it cannot start.
    async fn serve(
        self,
        client: kube::Client,
        image: String,
        only: Option<String>,
    ) -> anyhow::Error {
        let Self { webhook_service, webhook_listen: listen, sidecar_resources: resources } = self;
        let Some(service) = webhook_service else { return std::future::pending().await };
        let config =
            webhook::Config { service, default_image: image, resources, watch_namespace: only };
        match TcpListener::bind(listen).await {
            Ok(listener) => match webhook::run(client, config, listener).await {},
            Err(cause) => {
                anyhow!("cannot listen on {listen}, so choose another --webhook-listen: {cause}")
            }
        }
    }
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let Args { broker_image, control_address, listen, watch_namespace, lease, webhook, .. } = args;
    let mut stop = Stop::listen()?;
    let client = kube_client().await?;
    let listener = (TcpListener::bind(listen).await)
        .with_context(|| format!("cannot listen on {listen}, so choose another --listen"))?;
    let webhook = webhook.serve(client.clone(), broker_image.clone(), watch_namespace.clone());
    let (meter, name) = (Meter::default(), lease.clone());
    let config =
        Config { broker_image, control_address, watch_namespace, lease, meter: meter.clone() };
    let read = move || ready(Some(metrics::operator::sheet(name.clone(), meter.read())));
    let _metrics = args.metrics.serve(read).await?;
    tokio::select! {
        result = kubernetes::run(client, config, listener, stop.requested()) => {
            Ok(result.context("the operator stopped")?)
        }
        error = webhook => Err(error.into()),
    }
}
