//! `spanmq bench --transient -o json`, for core NATS, and `spanmq bench` on a queue, for
//! JetStream.

mod jetstream;

use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use async_nats::{Client, Subject, Subscriber};
use bytes::Bytes;
use clap::Parser;
use futures::{FutureExt, StreamExt};
use spanmq_load::{Load, Report, Route, Sink, Source};
use tokio::{runtime::Builder, time::timeout};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const SUBJECT: Subject = Subject::from_static("bench");
/// More than the publisher's lead at any size, so that the client never drops a message.
const SUBSCRIPTION_CAPACITY: usize = 1 << 20;

#[derive(Parser)]
struct Args {
    /// The server to publish on
    #[arg(long = "pub", value_name = "ADDR")]
    publisher: String,
    /// A server to run a subscriber on; may be repeated
    #[arg(long = "sub", value_name = "ADDR", required = true)]
    subscribers: Vec<String>,
    #[command(flatten)]
    load: Load,
    /// Use every core, not one thread as `spanmq bench` does
    #[arg(long)]
    threads: bool,
    /// Use a work-queue stream on the server in the JetStream domain "hub"
    #[arg(long)]
    jetstream: bool,
    /// With --jetstream, how many servers keep the stream
    #[arg(long, value_name = "N", default_value_t = 1)]
    replicas: usize,
    /// With --jetstream, the most messages that may be unconfirmed
    #[arg(long, value_name = "N", default_value_t = 256)]
    inflight: usize,
    /// With --jetstream, the most messages that may be unacknowledged
    #[arg(long, value_name = "N", default_value_t = 1024)]
    prefetch: u16,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut runtime =
        if args.threads { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    let report = runtime.enable_all().build()?.block_on(async {
        if args.jetstream { jetstream::run(args).await } else { run(args).await }
    })?;
    println!("{}", serde_json::to_string(&report)?);
    Ok(())
}

async fn run(args: Args) -> Result<Report> {
    ensure!(args.load.is_single(), "only --jetstream spreads its load");
    let publisher = async_nats::connect(&args.publisher).await?;
    let mut subscribers = Vec::new();
    for address in &args.subscribers {
        let options =
            async_nats::ConnectOptions::new().subscription_capacity(SUBSCRIPTION_CAPACITY);
        let mut subscriber = options.connect(address).await?.subscribe(SUBJECT).await?;
        let reached = timeout(Duration::from_secs(30), reach(&publisher, &mut subscriber)).await;
        reached.with_context(|| format!("no message got through to {address}"))??;
        subscribers.push(Listener(subscriber));
    }
    let route = Route { sinks: vec![Publisher(publisher)], sources: subscribers };
    spanmq_load::run(&args.load, vec![route]).await
}

/// Interest spreads after `subscribe` has returned. The measurement ignores these empty probes.
async fn reach(publisher: &Client, subscriber: &mut Subscriber) -> Result<()> {
    loop {
        publisher.publish(SUBJECT, Bytes::new()).await?;
        if timeout(Duration::from_millis(50), subscriber.next()).await.is_ok() {
            return Ok(());
        }
    }
}

struct Publisher(Client);

impl Sink for Publisher {
    type Error = Error;

    async fn publish(&mut self, body: &[u8]) -> Result<()> {
        Ok(self.0.publish(SUBJECT, Bytes::copy_from_slice(body)).await?)
    }

    async fn finish(self) -> Result<()> {
        Ok(self.0.flush().await?)
    }
}

struct Listener(Subscriber);

impl Source for Listener {
    type Error = Error;

    async fn wait(&mut self, take: impl FnOnce(&[u8]) + Send) -> Result<()> {
        take(&self.0.next().await.context("the subscription ended")?.payload);
        Ok(())
    }

    fn poll(&mut self, take: impl FnOnce(&[u8])) -> bool {
        self.0.next().now_or_never().flatten().map(|message| take(&message.payload)).is_some()
    }

    async fn finish(self) -> Result<()> {
        Ok(())
    }
}
