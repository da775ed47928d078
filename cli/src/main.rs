//! The `spanmq` command. Each subcommand is a module with `Args` and `run`.

mod admin;
mod backup;
mod bench;
mod broker;
mod clients;
mod compose;
mod connect;
mod credentials;
mod delivery;
mod dev;
mod failure;
mod forget;
mod manifest_file;
mod network;
mod operator;
mod output;
mod plan;
mod probe;
mod publish;
mod queue;
mod request;
mod sidecar;
mod stats;
mod stop;
mod subscribe;
mod topology;

use std::{
    io::{self, IsTerminal, Write},
    process::ExitCode,
    thread,
};

use clap::{Parser, Subcommand};
use tokio::runtime::Builder;
use tracing_subscriber::EnvFilter;

use crate::failure::Failure;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A network of message brokers that behaves like one broker.
#[derive(Parser)]
#[command(name = "spanmq", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a manifest as local processes, with no cluster
    Dev(dev::Args),
    /// Check a manifest and show its wiring
    Plan(plan::Args),
    /// Run the Kubernetes operator
    Operator(operator::Args),
    /// Publish a message, or each line of stdin
    Pub(publish::Args),
    /// Subscribe and print what arrives
    Sub(subscribe::Args),
    /// Publish a message and print the reply
    Request(request::Args),
    /// List, browse, purge, redrive or delete queues and durable subscriptions
    Queue(queue::Args),
    /// Show every broker's counters
    Stats(stats::Args),
    /// Show the live tree of bridges
    Topology(topology::Args),
    /// List the producers and consumers, or disconnect one
    Clients(clients::Args),
    /// Copy a running network's queues and durable subscriptions to a file
    Backup(backup::save::Args),
    /// Add the messages of a backup to a running network
    Restore(backup::restore::Args),
    /// Accept the loss of a broker's data, so that it serves again or can be removed
    Forget(forget::Args),
    /// Generate load, and measure rate, latency and loss
    Bench(bench::Args),
    /// Run one broker, as its pod does
    Broker(broker::Args),
    /// Serve the API on loopback for one pod, over one connection to a broker
    Sidecar(sidecar::Args),
    /// Succeed if something listens on a port
    #[command(hide = true)]
    Probe(probe::Args),
}

/// Commands that run until they are stopped. They log more, and may use every core.
const SERVERS: [&str; 3] = ["broker", "dev", "operator"];

async fn run(command: Command) -> Result<(), Failure> {
    match command {
        Command::Dev(args) => dev::run(args).await,
        Command::Plan(args) => plan::run(args),
        Command::Operator(args) => operator::run(args).await,
        Command::Pub(args) => publish::run(args).await,
        Command::Sub(args) => subscribe::run(args).await,
        Command::Request(args) => request::run(args).await,
        Command::Queue(args) => queue::run(args).await,
        Command::Stats(args) => stats::run(args).await,
        Command::Topology(args) => topology::run(args).await,
        Command::Clients(args) => clients::run(args).await,
        Command::Backup(args) => backup::save::run(args).await,
        Command::Restore(args) => backup::restore::run(args).await,
        Command::Forget(args) => forget::run(args).await,
        Command::Bench(args) => bench::run(args).await,
        Command::Broker(args) => broker::run(args).await,
        Command::Sidecar(args) => sidecar::run(args).await,
        Command::Probe(args) => probe::run(args),
    }
}

fn main() -> ExitCode {
    let is_server =
        std::env::args_os().nth(1).is_some_and(|name| SERVERS.iter().any(|s| name == *s));
    // A sidecar logs as a server does, and keeps to one thread so as to stay small.
    start_logging(is_server || std::env::args_os().nth(1).is_some_and(|name| name == "sidecar"));
    let Err(failure) = block_on(is_server, async { run(Cli::parse().command).await }) else {
        return ExitCode::SUCCESS;
    };
    let (message, code) = failure.into_parts();
    if let Some(message) = message {
        let _ = writeln!(io::stderr(), "spanmq: {message}");
    }
    code
}

fn start_logging(is_server: bool) {
    // openraft logs each missed heartbeat; the broker says what comes of them.
    let default = if is_server { "info,openraft=off" } else { "warn" };
    let filter = EnvFilter::try_from_env("SPANMQ_LOG").unwrap_or_else(|_| EnvFilter::new(default));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false)
        .init();
}

fn block_on(
    is_server: bool,
    command: impl Future<Output = Result<(), Failure>>,
) -> Result<(), Failure> {
    // With few cores, handing work between threads costs more than it gains.
    let many_cores = thread::available_parallelism().is_ok_and(|cores| cores.get() > 2)
        || std::env::var_os("TOKIO_WORKER_THREADS").is_some();
    let mut builder = if is_server && many_cores {
        Builder::new_multi_thread()
    } else {
        Builder::new_current_thread()
    };
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(command);
    // A read of stdin cannot be cancelled, and must not keep the process alive.
    runtime.shutdown_background();
    result
}
