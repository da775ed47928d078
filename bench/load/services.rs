//! Ordinary services on the generated stub. Each calls the unary `Publish` and waits, and its worker
//! acknowledges every message by itself.

use std::vec;

use anyhow::{Context, Error, Result};
use bytes::Bytes;
use spanmq_api::v1::{
    ConsumeRequest, ConsumeResponse, Delivery, Message, PublishRequest, Settle, Subscribe,
    broker_client::BrokerClient,
};
use spanmq_load::{Load, Route, Share, Sink, Source};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Streaming, transport::Channel};

use crate::stub::connect;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long = "pub", value_name = "ADDR")]
    publisher: String,
    #[arg(long = "sub", value_name = "ADDR")]
    subscriber: String,
    #[command(flatten)]
    load: Load,
    /// A unary call is alone in flight
    #[arg(long, value_parser = ["1"])]
    inflight: Option<String>,
    #[arg(long, value_name = "N")]
    prefetch: Option<u32>,
}

pub async fn run(args: Args) -> Result<()> {
    let (mut producers, mut consumers, mut routes) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..args.load.producers {
        producers.push(connect(&args.publisher).await?);
    }
    for _ in 0..args.load.consumers() {
        consumers.push(connect(&args.subscriber).await?);
    }
    for Share { destination, producers: own, consumer } in args.load.shares("queue:service") {
        let service =
            |at: usize| Service { stub: producers[at].clone(), queue: destination.clone() };
        let sinks = own.into_iter().map(service).collect();
        let subscribe = Subscribe { destination, prefetch: args.prefetch, ..Subscribe::default() };
        let sources = vec![Worker::open(&mut consumers[consumer], subscribe).await?];
        routes.push(Route { sinks, sources });
    }
    println!("{}", serde_json::to_string(&spanmq_load::run(&args.load, routes).await?)?);
    Ok(())
}

struct Service {
    stub: BrokerClient<Channel>,
    queue: String,
}

impl Sink for Service {
    type Error = Error;

    async fn publish(&mut self, body: &[u8]) -> Result<()> {
        let (destination, body) = (self.queue.clone(), Bytes::copy_from_slice(body));
        let message = Some(Message { destination, body, ..Message::default() });
        self.stub.publish(PublishRequest { message }).await?;
        Ok(())
    }

    async fn finish(self) -> Result<()> {
        Ok(())
    }
}

struct Worker {
    requests: mpsc::UnboundedSender<ConsumeRequest>,
    responses: Streaming<ConsumeResponse>,
    arrived: vec::IntoIter<Delivery>,
}

impl Worker {
    async fn open(stub: &mut BrokerClient<Channel>, subscribe: Subscribe) -> Result<Self> {
        let (requests, waiting) = mpsc::unbounded_channel();
        requests.send(ConsumeRequest { subscribe: Some(subscribe), ..Default::default() })?;
        let mut responses = stub.consume(UnboundedReceiverStream::new(waiting)).await?.into_inner();
        responses.message().await?.and_then(|it| it.subscribed).context("it did not subscribe")?;
        Ok(Self { requests, responses, arrived: vec::IntoIter::default() })
    }
}

impl Source for Worker {
    type Error = Error;

    async fn wait(&mut self, take: impl FnOnce(&[u8]) + Send) -> Result<()> {
        while self.arrived.len() == 0 {
            let response = self.responses.message().await?.context("the subscription ended")?;
            self.arrived = response.deliveries.into_iter();
        }
        self.poll(take);
        Ok(())
    }

    fn poll(&mut self, take: impl FnOnce(&[u8])) -> bool {
        let Some(Delivery { body, token, .. }) = self.arrived.next() else { return false };
        take(&body);
        let settle = Some(Settle { tokens: vec![token], ..Settle::default() });
        // If the stream has ended, the next wait says why.
        let _ = self.requests.send(ConsumeRequest { settle, ..ConsumeRequest::default() });
        true
    }

    /// The broker ends the stream once it has taken every acknowledgement.
    async fn finish(mut self) -> Result<()> {
        self.requests
            .send(ConsumeRequest { quit: Some(Default::default()), ..Default::default() })?;
        while self.responses.message().await?.is_some() {}
        Ok(())
    }
}
