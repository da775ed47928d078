//! `spanmq bench --transient -o json` with the generated stub: one message in each request, and
//! deliveries that are not packed.

use std::vec;

use anyhow::{Context, Error, Result, bail, ensure};
use bytes::Bytes;
use futures::{FutureExt, StreamExt, stream};
use spanmq_api::v1::{
    ConsumeRequest, ConsumeResponse, Delivery, Message, ProduceRequest, ProduceResponse, Subscribe,
    broker_client::BrokerClient,
};
use spanmq_load::{Load, Route, Sink, Source};
use tokio::{sync::mpsc, task::JoinHandle};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Streaming, transport::Channel};

const TOPIC: &str = "topic:stub";
const WAITING_REQUESTS: usize = 1024;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long = "pub", value_name = "ADDR")]
    publisher: String,
    #[arg(long = "sub", value_name = "ADDR", required = true)]
    subscribers: Vec<String>,
    #[command(flatten)]
    load: Load,
}

pub async fn run(args: Args) -> Result<()> {
    ensure!(args.load.is_single(), "this load has one producer and one topic");
    let mut subscribers = Vec::new();
    for address in &args.subscribers {
        subscribers.push(Subscriber::open(address).await?);
    }
    let publisher = Publisher::open(&args.publisher).await?;
    let report =
        spanmq_load::run(&args.load, vec![Route { sinks: vec![publisher], sources: subscribers }])
            .await?;
    println!("{}", serde_json::to_string(&report)?);
    Ok(())
}

pub async fn connect(address: &str) -> Result<BrokerClient<Channel>> {
    Ok(BrokerClient::new(Channel::from_shared(format!("http://{address}"))?.connect().await?))
}

struct Publisher {
    requests: mpsc::Sender<ProduceRequest>,
    outcomes: JoinHandle<Result<()>>,
}

impl Publisher {
    async fn open(address: &str) -> Result<Self> {
        let (requests, waiting) = mpsc::channel(WAITING_REQUESTS);
        let responses = connect(address).await?.produce(ReceiverStream::new(waiting)).await?;
        Ok(Self { requests, outcomes: tokio::spawn(check_outcomes(responses.into_inner())) })
    }
}

async fn check_outcomes(mut responses: Streaming<ProduceResponse>) -> Result<()> {
    while let Some(response) = responses.message().await? {
        if let Some(refusal) = response.outcomes.iter().find_map(|it| it.refusal.as_ref()) {
            bail!("a message was refused: {}", refusal.message);
        }
    }
    Ok(())
}

impl Sink for Publisher {
    type Error = Error;

    async fn publish(&mut self, body: &[u8]) -> Result<()> {
        let (destination, body) = (TOPIC.to_owned(), Bytes::copy_from_slice(body));
        let messages = vec![Message { destination, body, transient: true, ..Message::default() }];
        let request = ProduceRequest { messages, ..ProduceRequest::default() };
        self.requests.send(request).await.context("the broker ended the stream")
    }

    async fn finish(self) -> Result<()> {
        drop(self.requests);
        self.outcomes.await?
    }
}

struct Subscriber {
    responses: Streaming<ConsumeResponse>,
    arrived: vec::IntoIter<Delivery>,
}

impl Subscriber {
    async fn open(address: &str) -> Result<Self> {
        let subscribe = Some(Subscribe { destination: TOPIC.into(), ..Subscribe::default() });
        let first = ConsumeRequest { subscribe, ..ConsumeRequest::default() };
        let requests = stream::iter([first]).chain(stream::pending());
        let mut responses = connect(address).await?.consume(requests).await?.into_inner();
        responses.message().await?.and_then(|it| it.subscribed).context("it did not subscribe")?;
        Ok(Self { responses, arrived: vec::IntoIter::default() })
    }
}

impl Source for Subscriber {
    type Error = Error;

    async fn wait(&mut self, take: impl FnOnce(&[u8]) + Send) -> Result<()> {
        loop {
            if let Some(delivery) = self.arrived.next() {
                take(&delivery.body);
                return Ok(());
            }
            let response = self.responses.message().await?.context("the subscription ended")?;
            self.arrived = response.deliveries.into_iter();
        }
    }

    fn poll(&mut self, take: impl FnOnce(&[u8])) -> bool {
        if self.arrived.len() == 0
            && let Some(Ok(Some(response))) = self.responses.message().now_or_never()
        {
            self.arrived = response.deliveries.into_iter();
        }
        self.arrived.next().map(|delivery| take(&delivery.body)).is_some()
    }

    async fn finish(self) -> Result<()> {
        Ok(())
    }
}
