//! The client of `bench/budget.py`. Each step prints its figures on one line.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use futures::future::try_join_all;
use spanmq_client::{Client, Message, Subscription};

use crate::backlog::{connect, next};

const LONG: &str = "queue:long";
const BODY: [u8; 128] = [b'x'; 128];
const QUIET: Duration = Duration::from_secs(4);
const BEAT: Duration = Duration::from_millis(2);
const SELECTING: u64 = 10;

#[derive(clap::Args)]
pub struct Args {
    server: String,
    step: Step,
    count: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Step {
    /// Ten consumers select the last messages of a backlog by correlation ID
    Select,
    /// Dead letters are sent back
    Redrive,
    /// Publishes with idempotency keys, and prints how many a second
    Keys,
    /// Repeats one key in a hundred, and fails if any is stored
    Repeat,
    /// Leaves one message in each of so many queues
    Queues,
    /// The same with messages that expire at once, so that the queues are left empty
    EmptyQueues,
}

pub async fn run(Args { server, step, count }: Args) -> Result<()> {
    let client = connect(&server).await?;
    let keyed = |n: u64| Message::new(LONG, &BODY[..16]).idempotency_key(n.to_string());
    match step {
        Step::Select => {
            let reply = |n| Message::new(LONG, &BODY).correlation_id(format!("ID:{n}"));
            publish(&client, (0..count).map(reply)).await?;
            let select = async |n| {
                let to = Subscription::new(LONG).selector(format!("JMSCorrelationID = 'ID:{n}'"));
                next(&mut client.subscribe(to).await?).await.map(|it| it.ack())
            };
            let all =
                async { try_join_all((count - SELECTING..count).map(select)).await.map(drop) };
            beside_another_queue(&server, all).await?;
        }
        Step::Redrive => {
            publish(&client, (0..count).map(|_| Message::new(LONG, &BODY))).await?;
            let mut worker = client.subscribe(Subscription::new(LONG).prefetch(4096)).await?;
            for _ in 0..count {
                next(&mut worker).await?.reject();
            }
            worker.close().await?;
            let redrive = async {
                ensure!(client.queue("queue:dlq.long").redrive("", None).await? == count);
                Ok(())
            };
            beside_another_queue(&server, redrive).await?;
        }
        Step::Keys => {
            let started = Instant::now();
            publish(&client, (0..count).map(keyed)).await?;
            println!("{}", count as f64 / started.elapsed().as_secs_f64());
        }
        Step::Repeat => {
            publish(&client, (0..count).step_by(100).map(keyed)).await?;
            let depth = client.queues(LONG).await?.queues[0].depth;
            ensure!(depth == count, "{depth} are stored, of {count} keys");
        }
        Step::Queues | Step::EmptyQueues => {
            let names = Vec::from_iter((0..count).map(|n| format!("queue:tenant.{count}.{n}")));
            let message = |name| match (Message::new(name, &BODY), step) {
                (message, Step::Queues) => message,
                (message, _) => message.ttl(Duration::from_millis(1)),
            };
            publish(&client, names.iter().map(|name| message(name))).await?;
        }
    }
    Ok(())
}

async fn publish(client: &Client, messages: impl Iterator<Item = Message<'_>>) -> Result<()> {
    let producer = client.producer().await?;
    for message in messages {
        producer.send(message).await?;
    }
    Ok(producer.close().await?)
}

/// Prints how long the job took, and of another queue's round trips in milliseconds: the p99 before
/// the job, and the p99 and the longest during it.
async fn beside_another_queue(server: &str, job: impl Future<Output = Result<()>>) -> Result<()> {
    let client = connect(server).await?;
    let (producer, mut consumer) =
        (client.producer().await?, client.subscribe("queue:other").await?);
    let mut trips_until = async |is_over: &dyn Fn() -> bool| {
        let mut trips = Vec::new();
        while trips.is_empty() || !is_over() {
            let began = Instant::now();
            producer.publish(Message::new("queue:other", &BODY)).await?;
            next(&mut consumer).await?.ack();
            trips.push(began.elapsed().as_secs_f64() * 1e3);
            tokio::time::sleep(BEAT).await;
        }
        trips.sort_by(f64::total_cmp);
        anyhow::Ok((trips[trips.len() * 99 / 100], trips[trips.len() - 1]))
    };
    // The first stretch lets what the filling has set off come to an end.
    let mut quiet = 0.0;
    for _ in 0..2 {
        let began = Instant::now();
        (quiet, _) = trips_until(&|| began.elapsed() > QUIET).await?;
    }
    let (began, took) = (Instant::now(), std::cell::OnceCell::new());
    let timed = async { job.await.map(|()| took.get_or_init(|| began.elapsed())) };
    let is_over = || took.get().is_some();
    let (took, (busy, longest)) = tokio::try_join!(timed, trips_until(&is_over))?;
    println!("{} {quiet} {busy} {longest}", took.as_secs_f64());
    Ok(())
}
