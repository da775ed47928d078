//! `spanmq bench --inflight 1 -o json` on RabbitMQ's quorum queues, with publisher confirms and an
//! acknowledgement for each message.

use std::net::SocketAddr;

use amqprs::{
    Ack, BasicProperties, Cancel, CloseChannel, FieldTable, Nack, Return,
    callbacks::ChannelCallback,
    channel::{
        BasicAckArguments, BasicConsumeArguments, BasicPublishArguments, BasicQosArguments,
        Channel, ConfirmSelectArguments, ConsumerMessage, QueueDeclareArguments,
    },
    connection::{Connection, OpenConnectionArguments},
    error::Error as AmqpError,
};
use anyhow::{Context, Error, Result, ensure};
use async_trait::async_trait;
use clap::Parser;
use spanmq_load::{Load, Report, Route, Share, Sink, Source};
use tokio::{
    runtime::Builder,
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
struct Args {
    /// The node to publish on, which leads the queues
    #[arg(long = "pub", value_name = "ADDR")]
    publisher: SocketAddr,
    #[arg(long = "sub", value_name = "ADDR")]
    subscriber: SocketAddr,
    #[command(flatten)]
    load: Load,
    /// Use every core, not one thread as `spanmq bench` does
    #[arg(long)]
    threads: bool,
    /// Each publish waits for its confirm
    #[arg(long, value_parser = ["1"])]
    inflight: Option<String>,
    #[arg(long, value_name = "N", default_value_t = 1024)]
    prefetch: u16,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut runtime =
        if args.threads { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    let report = runtime.enable_all().build()?.block_on(run(args))?;
    println!("{}", serde_json::to_string(&report)?);
    Ok(())
}

async fn connect(address: SocketAddr, count: usize) -> Result<Vec<Connection>> {
    let (host, mut connections) = (address.ip().to_string(), Vec::new());
    let to = OpenConnectionArguments::new(&host, address.port(), "guest", "guest");
    for _ in 0..count {
        connections.push(Connection::open(&to).await?);
    }
    Ok(connections)
}

async fn run(args: Args) -> Result<Report> {
    let producers = connect(args.publisher, args.load.producers).await?;
    let consumers = connect(args.subscriber, args.load.consumers()).await?;
    let mut routes = Vec::new();
    for Share { destination, producers: own, consumer } in args.load.shares("service") {
        let mut sinks = Vec::new();
        for at in own {
            sinks.push(Publisher::open(&producers[at], &destination).await?);
        }
        let channel = consumers[consumer].open_channel(None).await?;
        channel.basic_qos(BasicQosArguments::new(0, args.prefetch, false)).await?;
        let (_, messages) =
            channel.basic_consume_rx(BasicConsumeArguments::new(&destination, "")).await?;
        routes
            .push(Route { sinks, sources: vec![Worker { channel, messages, to_ack: Vec::new() }] });
    }
    spanmq_load::run(&args.load, routes).await
}

struct Publisher {
    channel: Channel,
    queue: String,
    confirms: UnboundedReceiver<bool>,
}

impl Publisher {
    async fn open(connection: &Connection, queue: &str) -> Result<Self> {
        let (channel, (sender, confirms)) =
            (connection.open_channel(None).await?, unbounded_channel());
        channel.register_callback(Confirms(sender)).await?;
        channel.confirm_select(ConfirmSelectArguments::default()).await?;
        let mut kind = FieldTable::new();
        kind.insert("x-queue-type".try_into()?, "quorum".into());
        let declared = QueueDeclareArguments::durable_client_named(queue).arguments(kind).finish();
        channel.queue_declare(declared).await?;
        Ok(Self { channel, queue: queue.into(), confirms })
    }
}

impl Sink for Publisher {
    type Error = Error;

    async fn publish(&mut self, body: &[u8]) -> Result<()> {
        let properties = BasicProperties::default().with_persistence(true).finish();
        let to = BasicPublishArguments::new("", &self.queue);
        self.channel.basic_publish(properties, body.into(), to).await?;
        ensure!(self.confirms.recv().await == Some(true), "a message was not confirmed");
        Ok(())
    }

    async fn finish(self) -> Result<()> {
        Ok(self.channel.close().await?)
    }
}

struct Confirms(UnboundedSender<bool>);

#[async_trait]
impl ChannelCallback for Confirms {
    async fn close(&mut self, _: &Channel, _: CloseChannel) -> Result<(), AmqpError> {
        let _ = self.0.send(false);
        Ok(())
    }

    async fn cancel(&mut self, _: &Channel, _: Cancel) -> Result<(), AmqpError> {
        Ok(())
    }

    async fn flow(&mut self, _: &Channel, _: bool) -> Result<bool, AmqpError> {
        Ok(true)
    }

    async fn publish_ack(&mut self, _: &Channel, _: Ack) {
        let _ = self.0.send(true);
    }

    async fn publish_nack(&mut self, _: &Channel, _: Nack) {
        let _ = self.0.send(false);
    }

    async fn publish_return(&mut self, _: &Channel, _: Return, _: BasicProperties, _: Vec<u8>) {}
}

struct Worker {
    channel: Channel,
    messages: UnboundedReceiver<ConsumerMessage>,
    /// Sending an acknowledgement can wait, which `poll` cannot.
    to_ack: Vec<u64>,
}

impl Worker {
    fn take(&mut self, message: ConsumerMessage, take: impl FnOnce(&[u8])) {
        take(&message.content.unwrap_or_default());
        self.to_ack.extend(message.deliver.map(|it| it.delivery_tag()));
    }

    async fn ack(&mut self) -> Result<()> {
        while let Some(tag) = self.to_ack.last() {
            self.channel.basic_ack(BasicAckArguments::new(*tag, false)).await?;
            self.to_ack.pop();
        }
        Ok(())
    }
}

impl Source for Worker {
    type Error = Error;

    async fn wait(&mut self, take: impl FnOnce(&[u8]) + Send) -> Result<()> {
        self.ack().await?;
        let message = self.messages.recv().await.context("the consumer ended")?;
        self.take(message, take);
        Ok(())
    }

    fn poll(&mut self, take: impl FnOnce(&[u8])) -> bool {
        self.messages.try_recv().map(|message| self.take(message, take)).is_ok()
    }

    async fn finish(mut self) -> Result<()> {
        self.ack().await?;
        Ok(self.channel.close().await?)
    }
}
