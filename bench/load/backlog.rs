//! The client of `bench/backlog.py` and `bench/move.py`. Each step ends with one number of seconds.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use spanmq_client::{Client, Consumer, Delivery, Event, Message, Reason, Subscription};

const QUEUE: &str = "queue:backlog";
const BODY_BYTES: usize = 128;
const KEYS: u64 = 1000;
const PREFETCH: u32 = 4096;
/// A flow publishes and consumes this many at a time, with this pause between.
const ROUND: (u64, Duration) = (100, Duration::from_millis(10));
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    server: String,
    step: Step,
    mode: Mode,
    count: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Step {
    /// Publishes the backlog, and prints how long that took
    Fill,
    /// Waits for the broker, takes one message and releases it; prints the Unix time it came at
    Peek,
    /// Acknowledges the backlog, checks its order, and prints how long that took
    Drain,
    /// Publishes and consumes behind the backlog until stdin ends, and then drains it. Prints
    /// `flowing`, then the messages a second, and then the longest round
    Flow,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mode {
    Plain,
    /// Drained in two passes: the odd messages, and then the even ones that those lay between
    Selector,
    /// Neighbours have different keys
    Keys,
}

pub async fn run(args: Args) -> Result<()> {
    let client = connect(&args.server).await?;
    let started = Instant::now();
    let seconds = match args.step {
        Step::Fill => fill(&client, &args).await.map(|()| started.elapsed()),
        Step::Peek => peek(&client).await,
        Step::Flow => flow(&client, args.count).await,
        Step::Drain => drain(&client, &args).await.map(|()| started.elapsed()),
    };
    println!("{}", seconds?.as_secs_f64());
    Ok(())
}

pub async fn connect(server: &str) -> Result<Client> {
    let started = Instant::now();
    loop {
        match Client::builder(server).timeout(PATIENCE).connect().await {
            Err(error) if error.reason() == Reason::Unavailable && started.elapsed() < PATIENCE => {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            result => return Ok(result?),
        }
    }
}

async fn fill(client: &Client, args: &Args) -> Result<()> {
    let producer = client.producer().await?;
    let mut body = [b'x'; BODY_BYTES];
    for number in 0..args.count {
        body[..8].copy_from_slice(&number.to_le_bytes());
        let plain = Message::new(QUEUE, &body);
        let message = match args.mode {
            Mode::Plain => plain,
            Mode::Selector => plain.header("odd", number % 2 == 1),
            Mode::Keys => plain.key((number % KEYS).to_string()),
        };
        producer.send(message).await?;
    }
    Ok(producer.close().await?)
}

async fn peek(client: &Client) -> Result<Duration> {
    let mut consumer = client.subscribe(Subscription::new(QUEUE).prefetch(0)).await?;
    let first = next(&mut consumer).await?;
    let came_at = SystemTime::UNIX_EPOCH.elapsed()?;
    first.release().await?;
    consumer.close().await?;
    Ok(came_at)
}

async fn drain(client: &Client, args: &Args) -> Result<()> {
    let passes: &[_] = match args.mode {
        Mode::Selector => &[("odd = TRUE", 1), ("odd = FALSE", 0)],
        Mode::Plain | Mode::Keys => &[("", 0)],
    };
    for &(selector, first) in passes {
        let subscription = Subscription::new(QUEUE).selector(selector).prefetch(PREFETCH);
        let mut consumer = client.subscribe(subscription).await?;
        for number in (first..args.count).step_by(passes.len()) {
            let message = next(&mut consumer).await?;
            ensure!(message.body().starts_with(&number.to_le_bytes()), "{number} is not next");
            message.ack();
        }
        consumer.close().await?;
    }
    Ok(())
}

async fn flow(client: &Client, backlog: u64) -> Result<Duration> {
    let producer = client.producer().await?;
    let mut consumer = client.subscribe(Subscription::new(QUEUE).prefetch(ROUND.0 as u32)).await?;
    let stdin = std::thread::spawn(|| std::io::copy(&mut std::io::stdin(), &mut std::io::sink()));
    let (started, mut taken, mut longest) = (Instant::now(), 0, Duration::ZERO);
    let mut take = async |consumer: &mut Consumer, count| {
        for _ in 0..count {
            let message = next(consumer).await?;
            ensure!(message.body().starts_with(&u64::to_le_bytes(taken)), "{taken} is not next");
            ensure!(!message.is_redelivered(), "{taken} is marked as redelivered");
            message.ack();
            taken += 1;
        }
        Ok(consumer.flush().await?)
    };
    let (mut sent, mut body) = (backlog, [b'x'; BODY_BYTES]);
    println!("flowing");
    while !stdin.is_finished() {
        let began = Instant::now();
        for _ in 0..ROUND.0 {
            body[..8].copy_from_slice(&sent.to_le_bytes());
            producer.send(Message::new(QUEUE, &body)).await?;
            sent += 1;
        }
        take(&mut consumer, ROUND.0).await?;
        producer.flush().await?;
        longest = longest.max(began.elapsed());
        tokio::time::sleep_until((began + ROUND.1).into()).await;
    }
    println!("{}", (sent - backlog) as f64 / started.elapsed().as_secs_f64());
    consumer.close().await?;
    let mut consumer = client.subscribe(Subscription::new(QUEUE).prefetch(PREFETCH)).await?;
    take(&mut consumer, backlog).await?;
    let left = client.queues(QUEUE).await?.queues;
    ensure!(left.iter().all(|queue| queue.depth + queue.inflight == 0), "more is left: {left:?}");
    Ok(longest)
}

pub async fn next(consumer: &mut Consumer) -> Result<Delivery> {
    let event = match consumer.buffered() {
        Some(event) => event,
        None => consumer.receive_within(PATIENCE).await?.context("a message is missing")?,
    };
    let Event::Message(message) = event else { bail!("a queue has no gaps") };
    Ok(message)
}
