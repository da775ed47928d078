//! `spanmq operator`: what the chart's pod runs.

use std::net::SocketAddr;

use anyhow::Context;
use spanmq_operator::kubernetes::{self, Config};
use tokio::net::TcpListener;

use crate::{failure::Failure, network::kube_client, stop::Stop};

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
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let Args { broker_image, control_address, listen, watch_namespace, lease } = args;
    let mut stop = Stop::listen()?;
    let client = kube_client().await?;
    let listener = (TcpListener::bind(listen).await)
        .with_context(|| format!("cannot listen on {listen}, so choose another --listen"))?;
    let config = Config { broker_image, control_address, watch_namespace, lease };
    let result = kubernetes::run(client, config, listener, stop.requested()).await;
    Ok(result.context("the operator stopped")?)
}
