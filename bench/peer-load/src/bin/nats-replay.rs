//! `load retention fill` and `replay`, for a JetStream stream on disk and its ordered consumers.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use async_nats::jetstream::{
    self, Context, Message,
    consumer::{pull, push},
    stream::{Config, StorageType},
};
use clap::{Parser, ValueEnum};
use futures::{Stream, StreamExt};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const NAME: &str = "replay";
const BODY_BYTES: usize = 128;
const INFLIGHT: usize = 2_048;

#[derive(Parser)]
struct Args {
    server: String,
    step: Step,
    count: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Step {
    Fill,
    /// Reads all of it with the ordered consumer that pushes
    Push,
    /// The same with the one that pulls
    Pull,
}

#[tokio::main]
async fn main() -> Result<()> {
    let Args { server, step, count } = Args::parse();
    let client = async_nats::connect(server).await?;
    let mut context = jetstream::new(client.clone());
    context.set_timeout(Duration::from_secs(120));
    let started = Instant::now();
    match step {
        Step::Fill => fill(&context, count).await?,
        Step::Push => {
            let config =
                push::OrderedConfig { deliver_subject: client.new_inbox(), ..Default::default() };
            replay(context.create_consumer_on_stream(config, NAME).await?.messages().await?, count)
                .await?;
        }
        Step::Pull => {
            let config = pull::OrderedConfig::default();
            replay(context.create_consumer_on_stream(config, NAME).await?.messages().await?, count)
                .await?;
        }
    }
    println!("{}", serde_json::json!({"seconds": started.elapsed().as_secs_f64()}));
    Ok(())
}

async fn fill(context: &Context, count: u64) -> Result<()> {
    let (name, subjects) = (NAME.into(), vec![NAME.into()]);
    context
        .create_stream(Config { name, subjects, storage: StorageType::File, ..Default::default() })
        .await?;
    let (mut unconfirmed, mut body) = (VecDeque::new(), [b'x'; BODY_BYTES]);
    for number in 0..count {
        body[..8].copy_from_slice(&number.to_le_bytes());
        unconfirmed.push_back(context.publish(NAME, body.to_vec().into()).await?);
        while unconfirmed.len() > if number + 1 < count { INFLIGHT } else { 0 } {
            unconfirmed.pop_front().context("one is unconfirmed")?.await?;
        }
    }
    Ok(())
}

async fn replay<E>(messages: impl Stream<Item = Result<Message, E>>, count: u64) -> Result<()>
where
    anyhow::Error: From<E>,
{
    let mut messages = std::pin::pin!(messages);
    for number in 0..count {
        let message = messages.next().await.context("the consumer ended")??;
        ensure!(message.payload.starts_with(&number.to_le_bytes()), "{number} is not next");
    }
    Ok(())
}
