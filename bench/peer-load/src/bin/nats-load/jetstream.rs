//! A work-queue stream on disk, with confirmed publishes and an acknowledging consumer for each subject.

use std::{collections::VecDeque, time::Duration};

use anyhow::{Context as _, Error, Result, anyhow};
use async_nats::{
    Client, Subject,
    jetstream::{
        self, Context, Message,
        consumer::{AckPolicy, pull},
        context::PublishAckFuture,
        stream::{self, RetentionPolicy, StorageType},
    },
};
use bytes::Bytes;
use futures::{FutureExt, StreamExt};
use spanmq_load::{Report, Route, Sink, Source};
use tokio::time::{Instant, sleep};

use crate::{Args, SUBJECT};

const DOMAIN: &str = "hub";
const STREAM: &str = "BENCH";
const PATIENCE: Duration = Duration::from_secs(60);

pub async fn run(args: Args) -> Result<Report> {
    let (mut producers, mut consumers, mut routes) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..args.load.producers {
        producers.push(connect(&args.publisher).await?.1);
    }
    for _ in 0..args.load.consumers() {
        consumers.push(connect(args.subscribers.first().context("no --sub")?).await?);
    }
    let config = stream::Config {
        name: STREAM.into(),
        subjects: vec![SUBJECT.to_string(), format!("{SUBJECT}.>")],
        retention: RetentionPolicy::WorkQueue,
        storage: StorageType::File,
        num_replicas: args.replicas,
        ..Default::default()
    };
    producers[0].create_stream(config).await?;

    for (at, share) in args.load.shares(&SUBJECT).into_iter().enumerate() {
        let (client, consuming) = consumers[share.consumer].clone();
        let config = pull::Config {
            durable_name: Some(format!("worker-{at}")),
            filter_subject: if args.load.is_single() { "" } else { &share.destination }.into(),
            ack_policy: AckPolicy::Explicit,
            max_ack_pending: args.prefetch.into(),
            ..Default::default()
        };
        let consumer = consuming.create_consumer_on_stream(config, STREAM).await?;
        let batch = consumer.stream().max_messages_per_batch(args.prefetch.into());
        let worker = Worker { client, messages: batch.messages().await?, to_ack: Vec::new() };
        let publisher = |at: &usize| Publisher {
            context: producers[*at].clone(),
            subject: share.destination.as_str().into(),
            inflight: args.inflight,
            unconfirmed: VecDeque::new(),
        };
        let sinks = share.producers.iter().map(publisher).collect();
        routes.push(Route { sinks, sources: vec![worker] });
    }
    let report = spanmq_load::run(&args.load, routes).await?;
    // Acknowledgements that it is still working off must not slow the next round.
    producers[0].delete_stream(STREAM).await?;
    Ok(report)
}

/// Returns once the hub answers through this leaf node.
async fn connect(address: &str) -> Result<(Client, Context)> {
    let client = async_nats::connect(address).await?;
    let mut context = jetstream::with_domain(client.clone(), DOMAIN);
    context.set_timeout(PATIENCE);
    let deadline = Instant::now() + PATIENCE;
    while let Err(error) = context.query_account().await {
        if Instant::now() > deadline {
            return Err(error.into());
        }
        sleep(Duration::from_millis(50)).await;
    }
    Ok((client, context))
}

struct Publisher {
    context: Context,
    subject: Subject,
    inflight: usize,
    unconfirmed: VecDeque<PublishAckFuture>,
}

impl Sink for Publisher {
    type Error = Error;

    async fn publish(&mut self, body: &[u8]) -> Result<()> {
        let confirmation =
            self.context.publish(self.subject.clone(), Bytes::copy_from_slice(body)).await?;
        self.unconfirmed.push_back(confirmation);
        if self.unconfirmed.len() >= self.inflight
            && let Some(oldest) = self.unconfirmed.pop_front()
        {
            oldest.await?;
        }
        Ok(())
    }

    async fn finish(self) -> Result<()> {
        for confirmation in self.unconfirmed {
            confirmation.await?;
        }
        Ok(())
    }
}

struct Worker {
    client: Client,
    messages: pull::Stream,
    /// Sending an acknowledgement can wait, which `poll` cannot.
    to_ack: Vec<Subject>,
}

impl Worker {
    fn take(&mut self, message: Message, take: impl FnOnce(&[u8])) {
        take(&message.payload);
        self.to_ack.extend(message.message.reply);
    }

    /// As `Message::ack`, which does not wait for an answer either.
    async fn ack(&mut self) -> Result<()> {
        while let Some(subject) = self.to_ack.last() {
            self.client.publish(subject.clone(), Bytes::new()).await?;
            self.to_ack.pop();
        }
        Ok(())
    }
}

impl Source for Worker {
    type Error = Error;

    async fn wait(&mut self, take: impl FnOnce(&[u8]) + Send) -> Result<()> {
        self.ack().await?;
        let message = self.messages.next().await.ok_or_else(|| anyhow!("the consumer ended"))??;
        self.take(message, take);
        Ok(())
    }

    fn poll(&mut self, take: impl FnOnce(&[u8])) -> bool {
        let message = self.messages.next().now_or_never().flatten().and_then(Result::ok);
        message.map(|message| self.take(message, take)).is_some()
    }

    async fn finish(mut self) -> Result<()> {
        self.ack().await?;
        Ok(self.client.flush().await?)
    }
}
