//! `spanmq sidecar`: what runs beside an application in its pod.

use std::{
    io::{self, Write},
    time::Duration,
};

use spanmq_api::{
    budget::{Budget, DEFAULT_BUDGET_BYTES, Kind},
    byte_size,
    limits::DEFAULT_MAX_BODY_BYTES,
};
use spanmq_control::manifest::Quantity;
use spanmq_sidecar::{Config, Meter, Sidecar, SidecarError};

use crate::{
    connect::CredentialFlags,
    failure::Failure,
    flags::duration,
    memory,
    metrics::{self, MetricsFlag},
    signals::StopSignals,
};

#[derive(clap::Args)]
pub struct Args {
    /// The brokers upstream; one is used at a time
    #[arg(short, long, value_name = "HOST:PORT[,HOST:PORT…]")]
    server: String,
    /// Used only while the first of those is away
    #[arg(long, env = "SPANMQ_FALLBACK", value_name = "HOST:PORT")]
    fallback: Option<String>,
    #[command(flatten)]
    credentials: CredentialFlags,
    /// Where applications connect; it must be on loopback
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7400")]
    listen: String,
    /// More ports to listen on, such as 61616 for a JMS program's default URL
    #[arg(long, env = "SPANMQ_PORTS", value_name = "PORT[,PORT…]", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..))]
    ports: Vec<u16>,
    /// The web pages that may open a WebSocket to it, such as http://localhost:3000
    #[arg(long, env = "SPANMQ_ORIGINS", value_name = "ORIGIN[,ORIGIN…]", value_delimiter = ',', value_parser = spanmq_api::parse_origin)]
    origins: Vec<String>,
    /// The pod that `spanmq clients` shows for this sidecar's clients
    #[arg(long, env = "SPANMQ_POD", value_name = "NAMESPACE/NAME")]
    pod: Option<String>,
    /// How long a stop waits for upstream to confirm what is in flight
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = duration)]
    drain_timeout: Duration,
    /// Its memory budget, if that is below its cgroup's limit. With neither it is 1Gi
    #[arg(long, env = "SPANMQ_MEMORY", value_name = "SIZE", value_parser = size)]
    memory: Option<usize>,
    #[command(flatten)]
    metrics: MetricsFlag,
}

fn size(text: &str) -> Result<usize, String> {
    let bytes = Quantity::parse(text).ok_or("it must be a size such as 64Mi")?.bytes();
    let least = Kind::Sidecar.least_budget(DEFAULT_MAX_BODY_BYTES) as u64;
    if bytes < least {
        Err(format!("a sidecar needs at least {}", byte_size(least)))
    } else {
        Ok(bytes as usize)
    }
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let Args { server, fallback, credentials, listen, pod, drain_timeout, .. } = args;
    let mut stop = StopSignals::listen()?;
    let limit = memory::cgroup_limit().into_iter().chain(args.memory).min();
    let budget = Budget::new(Kind::Sidecar, limit.unwrap_or(DEFAULT_BUDGET_BYTES));
    let _watching = memory::watch(budget.clone(), || ());
    let config = Config {
        upstream: server.clone(),
        fallback,
        credentials: credentials.credentials(),
        listen,
        ports: args.ports,
        origins: args.origins,
        pod: pod.unwrap_or_default(),
        drain_timeout,
        budget: budget.clone(),
    };
    let sidecar = Sidecar::bind(config).await.map_err(failure)?;
    tracing::info!(upstream = server, listen = %sidecar.address(), "sidecar started");
    let meter = Meter::default();
    let source = meter.clone();
    let read = move || {
        let mut set = metrics::sidecar::collect(server.clone(), source.read()?);
        metrics::memory::add(&mut set, &budget.usage());
        Some(set)
    };
    // The application's messages matter more than these.
    let _metrics = args.metrics.serve(read).await.inspect_err(|it| tracing::warn!("{it:#}"));
    // The sidecar serves whether or not anybody reads this line.
    let _ = writeln!(io::stdout(), "listening on {}", sidecar.address());
    sidecar.run(meter, stop.requested()).await;
    Ok(())
}

fn failure(error: SidecarError) -> Failure {
    match error {
        SidecarError::Config(_) => Failure::usage(error),
        _ => Failure::failed(error),
    }
}
