//! `spanmq broker`: what a broker's pod runs.

use std::{path::PathBuf, sync::Arc};

use futures::FutureExt;
use spanmq_api::budget::Budget;
use spanmq_broker::{Config, DEFAULT_TRACE_STEPS, Meter};

use crate::{
    failure::Failure,
    huge_pages, memory,
    metrics::{self, MetricsFlag},
    signals::StopSignals,
};

#[derive(clap::Args)]
pub struct Args {
    /// This broker's name in the manifest
    #[arg(long)]
    name: String,
    /// Which of its replicas this is: a number, or a pod's name that ends in one
    #[arg(long, value_name = "N", default_value = "0", value_parser = replica_number)]
    replica: u32,
    /// The network that it belongs to
    #[arg(long, value_name = "NAMESPACE/NAME")]
    network: String,
    /// The operator's control server
    #[arg(long, value_name = "HOST:PORT")]
    control: String,
    /// Where clients connect
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7400")]
    listen: String,
    /// Where other brokers and replicas connect
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7401")]
    peer_listen: String,
    /// The folder for this broker's files
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// Use TLS, with tls.crt, tls.key and ca.crt from this folder; they are read again when they change
    #[arg(long, value_name = "DIR")]
    tls: Option<PathBuf>,
    /// How many steps it remembers for `spanmq trace`, at 48 bytes each
    #[arg(long, env = "SPANMQ_TRACE_STEPS", value_name = "N", default_value_t = DEFAULT_TRACE_STEPS)]
    trace_steps: usize,
    #[command(flatten)]
    metrics: MetricsFlag,
    /// Stop when stdin closes, so as to end with the parent process
    #[arg(long, hide = true)]
    exit_with_stdin: bool,
    /// For `spanmq join`: a second address, for clients and other sites
    #[arg(long, value_name = "HOST:PORT", hide = true)]
    expose: Option<String>,
    /// For `spanmq join`: ask clients on loopback for no TLS and no password
    #[arg(long, hide = true)]
    trust_loopback: bool,
}

fn replica_number(text: &str) -> Result<u32, String> {
    let number = text.rsplit_once('-').filter(|(pod, _)| !pod.is_empty()).map_or(text, |it| it.1);
    number.parse().map_err(|_| "it must be a number from 0, or end in a dash and one".into())
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let Args {
        name, replica, network, control, listen, peer_listen, data, tls, trace_steps, ..
    } = args;
    let mut stop = StopSignals::listen()?;
    let (mut stdin, mut sink) = (tokio::io::stdin(), tokio::io::sink());
    let shutdown = async {
        tokio::select! {
            () = stop.requested() => {}
            _ = tokio::io::copy(&mut stdin, &mut sink), if args.exit_with_stdin => {}
        }
    };
    let (meter, budget, memory_limit) =
        (Meter::default(), Budget::default(), memory::cgroup_limit());
    let _watching = memory::watch(budget.clone(), huge_pages::allow);
    let source = (meter.clone(), network.clone(), name.clone(), budget.clone());
    let read = move |is_authorized| {
        let (meter, network, name, budget) = source.clone();
        async move {
            let mut set = metrics::broker::collect(network, name, meter.read().await?);
            metrics::memory::add(&mut set, &budget.usage());
            Some(set.shown_to(is_authorized))
        }
        .boxed()
    };
    let authorizer = meter.clone();
    let authorize = move |headers| {
        let authorizer = authorizer.clone();
        async move { authorizer.may_see_queues(&headers).await }.boxed()
    };
    let _metrics = args.metrics.serve_guarded(Arc::new(authorize), Arc::new(read)).await?;
    let config = Config {
        name,
        replica,
        network,
        control,
        listen,
        expose: args.expose,
        trusts_loopback: args.trust_loopback,
        peer_listen,
        data,
        tls,
        trace_steps,
        budget,
        memory_limit,
    };
    spanmq_broker::run(config, meter, Box::pin(shutdown)).await.map_err(Failure::failed)
}
