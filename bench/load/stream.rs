//! The two ends of one stream of messages, for `bench/sites.py`. They are two processes, since each
//! is in a network namespace of its own.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use spanmq_client::{Client, Event, Message, Subscription};

const PATIENCE: Duration = Duration::from_secs(600);
const REPORT_EVERY: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    end: End,
    server: String,
    destination: String,
    #[arg(long)]
    ca: Option<PathBuf>,
    #[arg(long, default_value_t = 16 << 10)]
    size: usize,
    /// How many messages [default: until it is stopped]
    #[arg(long, default_value_t = u64::MAX, hide_default_value = true)]
    count: u64,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum End {
    /// Publishes as fast as it may: transient messages to a topic, and persistent ones to a queue
    Send,
    /// Fails on a message that is out of order. Ten times a second it prints the seconds, the
    /// messages and the gaps so far
    Take,
}

pub async fn run(args: Args) -> Result<()> {
    let mut builder = Client::builder(&args.server).timeout(PATIENCE);
    if let Some(ca) = &args.ca {
        builder = builder.ca_file(ca);
    }
    let client = builder.connect().await?;
    match args.end {
        End::Send => send(&client, &args).await,
        End::Take => take(&client, &args).await,
    }
}

async fn send(client: &Client, Args { destination, size, count, .. }: &Args) -> Result<()> {
    let (producer, mut body) = (client.producer().await?, vec![b'x'; (*size).max(8)]);
    for number in 0..*count {
        body[..8].copy_from_slice(&number.to_le_bytes());
        let message = Message::new(destination, &body).transient(destination.starts_with("topic:"));
        producer.send(message).await?;
    }
    Ok(producer.close().await?)
}

async fn take(client: &Client, Args { destination, count, .. }: &Args) -> Result<()> {
    let mut consumer = client.subscribe(Subscription::new(destination).prefetch(16_384)).await?;
    let (started, mut due, mut taken, mut gaps) = (Instant::now(), Duration::ZERO, 0, 0);
    let mut next = Some(0);
    loop {
        if started.elapsed() >= due || taken == *count {
            println!("{} {taken} {gaps}", started.elapsed().as_secs_f64());
            due = started.elapsed() + REPORT_EVERY;
        }
        if taken == *count {
            return Ok(consumer.close().await?);
        }
        let event = match consumer.buffered() {
            Some(event) => event,
            None => consumer.receive_within(PATIENCE).await?.context("a message is missing")?,
        };
        let Event::Message(message) = event else {
            (next, gaps) = (None, gaps + 1);
            continue;
        };
        let number = u64::from_le_bytes(*message.body().first_chunk().context("it is too short")?);
        ensure!(next.is_none_or(|next| next == number), "{number} came in place of {next:?}");
        message.ack();
        (next, taken) = (Some(number + 1), taken + 1);
    }
}
