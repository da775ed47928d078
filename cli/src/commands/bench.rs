//! `spanmq bench`.

use std::{
    collections::VecDeque,
    num::{NonZeroU32, NonZeroUsize},
};

use clap::value_parser;
use futures::future::{select_all, try_join_all};
use serde_json::json;
use spanmq_api::{Destination, Kind, limits::MAX_PREFETCH};
use spanmq_client::{Client, Consumer, Error, Event, Message, Producer, Receipt, Subscription};
use spanmq_load::{Load, Route, Share, Sink, Source};

use crate::{
    admin,
    connect::{Connection, DEFAULT_TIMEOUT},
    failure::Failure,
    output::progress::with_spinner,
    signals::StopSignals,
};

#[derive(clap::Args)]
pub struct Args {
    /// Where to publish, such as topic:bench or queue:bench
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
    /// The most messages that a producer may have unconfirmed for a destination [default: as many as the broker allows]
    #[arg(long, value_name = "N")]
    inflight: Option<NonZeroUsize>,
    /// The most messages that each consumer of a queue may have unacknowledged
    #[arg(long, value_name = "N", default_value = "1024", value_parser = value_parser!(u32).range(1..=MAX_PREFETCH.into()))]
    prefetch: u32,
    /// Give the messages this many keys, in turn [default: none]
    #[arg(long, value_name = "N")]
    keys: Option<NonZeroU32>,
    /// Publish transient messages
    #[arg(long)]
    transient: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let is_queue = Destination::for_publishing(&args.destination)?.kind() == Kind::Queue;
    let connect = async |address: Option<&String>, flag| match address {
        Some(address) => args.connection.client_at(address, flag, "bench", DEFAULT_TIMEOUT).await,
        None => args.connection.client("bench", DEFAULT_TIMEOUT).await,
    };
    let (shares, mut producers) = (args.load.shares(&args.destination), Vec::new());
    for index in 0..args.load.producers {
        let client = connect(args.publisher.as_ref(), "--pub").await?;
        for share in shares.iter().filter(|_| is_queue && index == 0) {
            check_unused(&client, &share.destination).await?;
        }
        producers.push(client.producer().await?);
    }
    let mut subscribers = Vec::new();
    for _ in 0..args.load.consumers() {
        let each = (0..args.subscribers.len().max(1)).map(|at| args.subscribers.get(at));
        subscribers.push(try_join_all(each.map(|address| connect(address, "--sub"))).await?);
    }
    let mut routes = Vec::new();
    for Share { destination, producers: own, consumer } in &shares {
        let subscription = Subscription::new(destination).prefetch(args.prefetch);
        let each = subscribers[*consumer].iter().map(|it| it.subscribe(subscription.clone()));
        let consumers = try_join_all(each).await?;
        let sources = match is_queue {
            true => vec![Group(consumers)],
            false => consumers.into_iter().map(|consumer| Group(vec![consumer])).collect(),
        };
        let publisher = |at: &usize| Publisher {
            args: &args,
            destination,
            producer: &producers[*at],
            unconfirmed: VecDeque::new(),
            last_key: 0,
        };
        routes.push(Route { sinks: own.iter().map(publisher).collect(), sources });
    }
    // The first signal lets the queues drain, since the next run would refuse what is left.
    let mut stop = StopSignals::listen()?;
    let stopping = async {
        stop.requested().await;
        args.load.stop();
        stop.requested().await;
    };
    let report = tokio::select! {
        report = with_spinner("measuring", spanmq_load::run(&args.load, routes)) => report?,
        () = stopping => return Err(Failure::failed("stopped before all was consumed")),
    };
    try_join_all(producers.into_iter().map(Producer::close)).await?;
    let text = report.to_string();
    admin::print(args.connection.output, &json!(report), |out| out.line(text.as_bytes())).await
}

/// The consumers acknowledge whatever comes, which would be the end of real messages.
async fn check_unused(client: &Client, name: &str) -> Result<(), Failure> {
    let queues = client.queues(name).await?.queues;
    if queues.iter().any(|queue| queue.depth + queue.inflight + queue.consumers > 0) {
        return Err(Failure::failed(format!(
            "{name} has messages or consumers, and bench would take its messages; name another, or \
             empty it with `spanmq queue purge`"
        )));
    }
    Ok(())
}

struct Publisher<'a> {
    args: &'a Args,
    destination: &'a str,
    producer: &'a Producer,
    /// Kept only with `--inflight`.
    unconfirmed: VecDeque<Receipt>,
    last_key: u32,
}

impl Sink for Publisher<'_> {
    type Error = Error;

    async fn publish(&mut self, body: &[u8]) -> Result<(), Error> {
        let mut message = Message::new(self.destination, body).transient(self.args.transient);
        if let Some(keys) = self.args.keys {
            self.last_key = (self.last_key + 1) % keys;
            message = message.key(self.last_key.to_string());
        }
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
        self.producer.flush().await
    }
}

/// Consumers that get each message once between them.
struct Group(Vec<Consumer>);

impl Source for Group {
    type Error = Error;

    async fn wait(&mut self, take: impl FnOnce(&[u8]) + Send) -> Result<(), Error> {
        let event = match &mut self.0[..] {
            [only] => only.receive().await,
            all => select_all(all.iter_mut().map(|one| Box::pin(one.receive()))).await.0,
        };
        finish_with(event?, take);
        // Each comes first in its turn.
        self.0.rotate_left(1);
        Ok(())
    }

    fn poll(&mut self, take: impl FnOnce(&[u8])) -> bool {
        self.0.iter_mut().find_map(Consumer::buffered).map(|it| finish_with(it, take)).is_some()
    }

    async fn finish(self) -> Result<(), Error> {
        try_join_all(self.0.into_iter().map(Consumer::close)).await.map(drop)
    }
}

/// What a gap stands for is counted as lost, from the numbers that never come.
fn finish_with(event: Event, take: impl FnOnce(&[u8])) {
    if let Event::Message(delivery) = event {
        take(delivery.body());
        delivery.ack();
    }
}
