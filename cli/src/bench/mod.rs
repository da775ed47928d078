//! `spanmq bench`.

mod measure;

use std::{collections::VecDeque, num::NonZeroUsize};

use spanmq_api::Destination;
use spanmq_client::{Consumer, Error, Event, Message, Producer, Receipt};

use self::measure::{Load, Sink, Source};
use crate::{
    connect::{Connection, DEFAULT_TIMEOUT, dial},
    failure::Failure,
    output::{Format, Stdout},
};

#[derive(clap::Args)]
pub struct Args {
    /// Where to publish, such as topic:bench
    #[arg(value_name = "DEST")]
    destination: String,
    /// The broker to publish on [default: as -s]
    #[arg(long = "pub", value_name = "ADDR")]
    publisher: Option<String>,
    /// A broker to run a consumer on; may be repeated [default: one, as -s]
    #[arg(long = "sub", value_name = "ADDR", num_args = 1..)]
    subscribers: Vec<String>,
    #[command(flatten)]
    load: Load,
    /// The most messages that may be unconfirmed [default: as many as the broker allows]
    #[arg(long, value_name = "N")]
    inflight: Option<NonZeroUsize>,
    /// Publish transient messages
    #[arg(long)]
    transient: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    args.destination.parse::<Destination>()?;
    let connect = async |address: Option<&String>, flag| match address {
        Some(address) => dial(address, flag, "bench", DEFAULT_TIMEOUT).await,
        None => args.connection.client("bench", DEFAULT_TIMEOUT).await,
    };
    let mut consumers = Vec::new();
    for index in 0..args.subscribers.len().max(1) {
        let client = connect(args.subscribers.get(index), "--sub").await?;
        consumers.push(client.subscribe(&args.destination).await?);
    }
    let producer = connect(args.publisher.as_ref(), "--pub").await?.producer().await?;
    let publisher = Publisher { args: &args, producer, unconfirmed: VecDeque::new() };
    let report = measure::run(&args.load, publisher, consumers).await?;

    let mut stdout = Stdout::new();
    match args.connection.output {
        Format::Text => stdout.line(report.to_string().as_bytes()),
        Format::Json => stdout.json(&report)?,
    }
    Ok(stdout.flush().await?)
}

struct Publisher<'a> {
    args: &'a Args,
    producer: Producer,
    /// Kept only with `--inflight`.
    unconfirmed: VecDeque<Receipt>,
}

impl Sink for Publisher<'_> {
    type Error = Error;

    async fn publish(&mut self, body: &[u8]) -> Result<(), Error> {
        let message = Message::new(&self.args.destination, body).transient(self.args.transient);
        let receipt = self.producer.send(message).await?;
        if let Some(limit) = self.args.inflight {
            self.unconfirmed.push_back(receipt);
            if self.unconfirmed.len() >= limit.get()
                && let Some(oldest) = self.unconfirmed.pop_front()
            {
                oldest.await?;
            }
        }
        Ok(())
    }

    async fn finish(self) -> Result<(), Error> {
        self.producer.close().await
    }
}

impl Source for Consumer {
    type Error = Error;

    async fn wait(&mut self, take: impl FnOnce(&[u8]) + Send) -> Result<(), Error> {
        // What a gap stands for is counted as lost, from the numbers that never come.
        if let Event::Message(delivery) = self.receive().await? {
            take(delivery.body());
        }
        Ok(())
    }

    fn poll(&mut self, take: impl FnOnce(&[u8])) -> bool {
        let Some(Event::Message(delivery)) = self.buffered() else { return false };
        take(delivery.body());
        true
    }
}
