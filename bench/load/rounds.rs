//! Publishes in rounds, each only when the last has been delivered, so that batches are the same
//! whatever the number of destinations or clients, and whatever the machine's speed.
//!
//! It prints `ready` once all is subscribed and warm, and the number of deliveries since then at
//! the end. After each it waits for a line on stdin, so that its brokers can be measured.

use std::{num::NonZeroU64, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use spanmq_client::{Client, Consumer, Event, Message, Producer, Subscription};
use tokio::{
    io::{AsyncBufReadExt, BufReader, stdin},
    sync::Semaphore,
    task::JoinSet,
    time::timeout,
};

const BODY_BYTES: usize = 128;
const SUBSCRIBING_AT_ONCE: usize = 500;
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    #[arg(long = "pub", value_name = "ADDR")]
    publisher: String,
    #[arg(long = "sub", value_name = "ADDR")]
    subscriber: String,
    #[arg(long)]
    rounds: u64,
    /// Messages in each round, each to the next destination
    #[arg(long, default_value_t = 100)]
    round: u64,
    #[arg(long, default_value = "100")]
    destinations: NonZeroU64,
    /// For each topic
    #[arg(long, default_value_t = 1, conflicts_with = "queues")]
    subscribers: u64,
    /// Subscriptions to other topics, which get nothing
    #[arg(long, default_value_t = 0)]
    unrelated: u64,
    /// Subscriptions on each connection
    #[arg(long, default_value = "5000")]
    streams: NonZeroU64,
    /// Persistent messages to queues, not transient ones to topics
    #[arg(long)]
    queues: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let kind = if args.queues { "queue" } else { "topic" };
    let names: Vec<_> = (0..args.destinations.get()).map(|n| format!("{kind}:busy.{n}")).collect();
    let unrelated = (0..args.unrelated).map(|n| format!("topic:unrelated.{n}"));
    let busy = names.iter().flat_map(|name| (0..args.subscribers).map(|_| name.clone()));
    let _unrelated = subscribe(&args, unrelated.collect()).await?;
    let delivered = Arc::new(Semaphore::new(0));
    let consumers = subscribe(&args, busy.collect()).await?.into_iter();
    let mut consumers: JoinSet<_> = consumers.map(|it| consume(it, delivered.clone())).collect();

    let producer = connect(&args.publisher).await?.producer().await?;
    let mut load = Load { args: &args, names, producer, delivered, published: 0 };
    let measure = async {
        let mut lines = BufReader::new(stdin()).lines();
        load.run(args.destinations.get().div_ceil(args.round)).await?;
        println!("ready");
        lines.next_line().await?;
        load.run(args.rounds).await?;
        println!("{}", args.rounds * args.round * args.subscribers);
        lines.next_line().await?;
        Ok(())
    };
    tokio::select! {
        measured = measure => measured,
        Some(failed) = consumers.join_next() => failed?,
    }
}

async fn connect(address: &str) -> Result<Client> {
    Ok(Client::builder(address).timeout(PATIENCE).connect().await?)
}

async fn subscribe(args: &Args, names: Vec<String>) -> Result<Vec<Consumer>> {
    let mut wanted = Vec::new();
    for names in names.chunks(args.streams.get() as usize) {
        let client = connect(&args.subscriber).await?;
        wanted.extend(names.iter().map(|name| (client.clone(), Subscription::new(name))));
    }
    let subscribing = stream::iter(wanted).map(async |(client, to)| client.subscribe(to).await);
    Ok(subscribing.buffer_unordered(SUBSCRIBING_AT_ONCE).try_collect().await?)
}

/// Each destination's messages are numbered from 0.
async fn consume(mut consumer: Consumer, delivered: Arc<Semaphore>) -> Result<()> {
    for number in 0u64.. {
        let Event::Message(message) = consumer.receive().await? else { bail!("there was a gap") };
        ensure!(message.body().starts_with(&number.to_le_bytes()), "{number} is not next");
        message.ack();
        delivered.add_permits(1);
    }
    Ok(())
}

struct Load<'a> {
    args: &'a Args,
    names: Vec<String>,
    producer: Producer,
    delivered: Arc<Semaphore>,
    published: u64,
}

impl Load<'_> {
    async fn run(&mut self, rounds: u64) -> Result<()> {
        let Args { round, destinations, subscribers, queues, .. } = *self.args;
        let mut body = [b'x'; BODY_BYTES];
        for _ in 0..rounds {
            for _ in 0..round {
                let name = &self.names[(self.published % destinations) as usize];
                body[..8].copy_from_slice(&(self.published / destinations).to_le_bytes());
                self.producer.send(Message::new(name, &body).transient(!queues)).await?;
                self.published += 1;
            }
            let all = self.delivered.acquire_many((round * subscribers).try_into()?);
            timeout(PATIENCE, all).await.context("a message is missing")??.forget();
        }
        Ok(self.producer.flush().await?)
    }
}
