//! The client of `bench/retention.py`. Each step prints one JSON object.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde_json::{Value, json};
use spanmq_client::{Client, Delivery, Message, Start, Subscription};

use crate::backlog::{connect, next};

const TOPIC: &str = "topic:replay";
const BODY_BYTES: usize = 128;
/// How many places a reader is started at. They are spread evenly.
const STARTS: u64 = 101;
/// Between two starts, so that neither is timed with what was read ahead for the one before.
const PAUSE: Duration = Duration::from_millis(30);
/// A producer keeps a count for each topic, so each takes only so many.
const TOPICS_EACH: u64 = 2_000;

#[derive(clap::Args)]
pub struct Args {
    server: String,
    step: Step,
    count: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Step {
    /// Publishes to one retained topic
    Fill,
    /// Reads all of it, and checks its order
    Replay,
    /// Starts readers at times and after IDs, and gives the median time to the first message
    Start,
    /// Publishes one message to each of so many topics
    FillValues,
    /// Reads those as last values
    ReadValues,
}

pub async fn run(Args { server, step, count }: Args) -> Result<()> {
    let (client, started) = (connect(&server).await?, Instant::now());
    match step {
        Step::Fill => publish(&client, 0..count, |_| TOPIC.into()).await?,
        Step::Replay => replay(&client, count, drop).await?,
        Step::Start => return start(&client, count).await.map(|figures| println!("{figures}")),
        Step::FillValues => {
            for first in (0..count).step_by(TOPICS_EACH as usize) {
                let numbers = first..count.min(first + TOPICS_EACH);
                publish(&client, numbers, |number| format!("topic:values.{number}")).await?;
            }
        }
        Step::ReadValues => read_values(&client, count).await?,
    }
    println!("{}", json!({"seconds": started.elapsed().as_secs_f64()}));
    Ok(())
}

async fn publish(
    client: &Client,
    numbers: std::ops::Range<u64>,
    topic: impl Fn(u64) -> String,
) -> Result<()> {
    let (producer, mut body) = (client.producer().await?, [b'x'; BODY_BYTES]);
    for number in numbers {
        body[..8].copy_from_slice(&number.to_le_bytes());
        producer.send(Message::new(&topic(number), &body)).await?;
    }
    Ok(producer.close().await?)
}

fn number_of(message: &Delivery) -> Result<u64> {
    Ok(u64::from_le_bytes(*message.body().first_chunk().context("a body is short")?))
}

async fn replay(client: &Client, count: u64, mut take: impl FnMut(Delivery)) -> Result<()> {
    let mut reader = client.subscribe(Subscription::new(TOPIC).start(Start::Beginning)).await?;
    for number in 0..count {
        let message = next(&mut reader).await?;
        ensure!(number_of(&message)? == number, "{number} is not next");
        take(message);
    }
    Ok(())
}

async fn start(client: &Client, count: u64) -> Result<Value> {
    let (mut places, mut number) = (Vec::<(u64, String, SystemTime)>::new(), 0);
    let note = |message: Delivery| {
        if number % (count / STARTS).max(1) == 0 && number + 1 < count {
            places.push((number, message.id().to_string(), message.published_at()));
        }
        number += 1;
    };
    replay(client, count, note).await?;
    let mut medians = Vec::new();
    for is_by_id in [false, true] {
        let mut times = Vec::new();
        for (number, id, time) in &places {
            let start = if is_by_id { Start::After(id.clone()) } else { Start::At(*time) };
            let started = Instant::now();
            let mut reader = client.subscribe(Subscription::new(TOPIC).start(start)).await?;
            let first = next(&mut reader).await?;
            times.push(started.elapsed());
            let is_right = if is_by_id {
                number_of(&first)? == number + 1
            } else {
                first.published_at() == *time
            };
            ensure!(is_right, "the reader did not start at message {number}");
            reader.close().await?;
            tokio::time::sleep(PAUSE).await;
        }
        times.sort();
        medians.push(times.get(times.len() / 2).map(Duration::as_secs_f64));
    }
    Ok(json!({"time": medians[0], "id": medians[1]}))
}

async fn read_values(client: &Client, count: u64) -> Result<()> {
    let mut reader =
        client.subscribe(Subscription::new("topic:values.*").start(Start::Last)).await?;
    let mut seen = vec![false; count as usize];
    for _ in 0..count {
        let number = number_of(&next(&mut reader).await?)?;
        let was_seen = seen.get_mut(number as usize).context("a value was never published")?;
        ensure!(!std::mem::replace(was_seen, true), "{number} came twice");
    }
    Ok(())
}
