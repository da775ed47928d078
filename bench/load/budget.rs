//! The client of `bench/budget.py`. Each step prints its figures on one line.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use futures::future::try_join_all;
use spanmq_client::{Client, Message, Subscription};

use crate::backlog::{connect, next};

const LONG: &str = "queue:long";
const BODY: [u8; 128] = [b'x'; 128];
const QUIET: Duration = Duration::from_secs(3);
const BEAT: Duration = Duration::from_millis(2);
const SELECTING: u64 = 10;
/// A job is done again until another queue has made this many round trips beside it.
const ENOUGH_TRIPS: usize = 500;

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
            let queue = |round| format!("{LONG}.{round}");
            let fill = async |round| {
                let queue = queue(round);
                let reply = |n| Message::new(&queue, &BODY).correlation_id(format!("ID:{n}"));
                publish(&client, (0..count).map(reply)).await
            };
            let select = async |round, n| {
                let selector = format!("JMSCorrelationID = 'ID:{n}'");
                let to = Subscription::new(queue(round)).selector(selector);
                next(&mut client.subscribe(to).await?).await.map(|it| it.ack())
            };
            let all = async |round| {
                try_join_all((count - SELECTING..count).map(|n| select(round, n))).await.map(drop)
            };
            beside_another_queue(&server, fill, all).await?;
        }
        Step::Redrive => {
            publish(&client, (0..count).map(|_| Message::new(LONG, &BODY))).await?;
            let reject = async |_| {
                let mut worker = client.subscribe(Subscription::new(LONG).prefetch(4096)).await?;
                for _ in 0..count {
                    next(&mut worker).await?.reject();
                }
                Ok(worker.close().await.map(drop)?)
            };
            let redrive = async |_| {
                ensure!(client.queue("queue:dlq.long").redrive("", None).await? == count);
                Ok(())
            };
            beside_another_queue(&server, reject, redrive).await?;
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

/// Prints how long the job takes, and of another queue's round trips in milliseconds: the p99 before
/// the job, and the p99 and the longest during it. `prepare` and `job` are given the round's number.
async fn beside_another_queue(
    server: &str,
    prepare: impl AsyncFn(u32) -> Result<()>,
    job: impl AsyncFn(u32) -> Result<()>,
) -> Result<()> {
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
        anyhow::Ok(trips)
    };
    let (mut quiet, mut busy, mut rounds, mut seconds) = (Vec::new(), Vec::new(), 0, 0.0);
    while busy.len() < ENOUGH_TRIPS {
        prepare(rounds).await?;
        // That has set off work, which comes to an end first.
        tokio::time::sleep(QUIET).await;
        let began = Instant::now();
        quiet.extend(trips_until(&|| began.elapsed() > QUIET).await?);
        let (began, took) = (Instant::now(), std::cell::OnceCell::new());
        let timed = async { job(rounds).await.map(|()| took.get_or_init(|| began.elapsed())) };
        let is_over = || took.get().is_some();
        let (took, trips) = tokio::try_join!(timed, trips_until(&is_over))?;
        busy.extend(trips);
        (rounds, seconds) = (rounds + 1, seconds + took.as_secs_f64());
    }
    let [(quiet, _), (busy, longest)] = [quiet, busy].map(|mut trips| {
        trips.sort_by(f64::total_cmp);
        (trips[trips.len() * 99 / 100], trips[trips.len() - 1])
    });
    println!("{} {quiet} {busy} {longest}", seconds / f64::from(rounds));
    Ok(())
}
