//! Applications, on the Rust client and on other people's, that write down all that they do and see.

mod actor;
mod body;
mod consumer;
mod foreign;
pub mod late_reader;
pub mod mix;
mod partitions;
mod producer;
mod protocols;
mod redriver;
pub mod sites;

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, bail};
use fastrand::Rng;
use futures::FutureExt;
use spanmq_client::{Client, HeaderValue};
use spanmq_model::{Event, Phase, Source, live, progress};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use self::{actor::Actor, consumer::Habits, producer::Output};
use crate::{cluster::Cluster, network::Node, secrets::SERVER_NAME, wide_area::HUB};

/// Longer than it takes the most patient client to end a call and then close.
const STOP_WITHIN: Duration = Duration::from_secs(60);
/// A message may slip past a listing as it leaves an outbox, and passes through three if it is
/// rejected and redriven.
const EMPTY_LISTINGS: u32 = 4;

pub struct Part {
    name: &'static str,
    /// One letter each, in the order in which it tries them.
    brokers: &'static str,
    timeout_s: u64,
    role: Role,
}

enum Role {
    Producer(Output),
    Consumer(Habits),
    /// Of this queue's dead letters. It works for as long as the consumers do.
    Redriver(&'static str),
    /// Of retained topics. Each stays for so many milliseconds, and another then starts afresh.
    LateReader(std::ops::Range<u64>),
    ForeignProducer(Output, foreign::Settings),
    ForeignConsumer(Habits, foreign::Settings),
}

impl Part {
    /// Whose progress it counts toward.
    fn client(&self) -> Option<progress::Client> {
        match self.role {
            Role::Producer(_) | Role::ForeignProducer(..) => {
                Some(progress::Client::Producer(self.name.into()))
            }
            Role::Consumer(_) | Role::ForeignConsumer(..) => {
                Some(progress::Client::consumer(self.name))
            }
            Role::Redriver(_) | Role::LateReader(_) => None,
        }
    }
}

/// Those of every replica that the brokers have, or may get.
fn addresses(brokers: &str, rng: &mut Rng) -> Vec<String> {
    let replicas = |broker| {
        let mut nodes = Vec::from_iter(Node::all_of(broker));
        rng.shuffle(&mut nodes);
        nodes
    };
    brokers.chars().flat_map(replicas).map(|node| node.client_address().to_string()).collect()
}

pub async fn connect(brokers: &str, timeout: Duration, rng: &mut Rng) -> Result<Client> {
    Ok(Client::builder(addresses(brokers, rng).join(",")).timeout(timeout).connect().await?)
}

/// The same, with TLS where the cluster asks for it.
pub async fn connect_to(
    cluster: &Cluster,
    brokers: &str,
    timeout: Duration,
    rng: &mut Rng,
) -> Result<Client> {
    let Some(secrets) = cluster.secrets.as_ref().filter(|_| brokers.contains(HUB)) else {
        return connect(brokers, timeout, rng).await;
    };
    let builder = Client::builder(addresses(brokers, rng).join(",")).timeout(timeout);
    Ok(builder.ca_file(secrets.ca(HUB)).server_name(SERVER_NAME).connect().await?)
}

#[derive(Default)]
struct Crew {
    tasks: JoinSet<()>,
    stop: CancellationToken,
}

impl Crew {
    async fn add(&mut self, part: Part, cluster: &Cluster, rng: &mut Rng) -> Result<()> {
        let Part { name, brokers, timeout_s, role } = part;
        let (timeout, history) = (Duration::from_secs(timeout_s), cluster.history.clone());
        let (stop, is_behind, own) = (&self.stop, cluster.is_behind.clone(), rng.fork());
        let mut actor = async || {
            let (client, history) =
                (connect_to(cluster, brokers, timeout, rng).await?, history.clone());
            anyhow::Ok(Actor { name, client, timeout, history, stop: stop.clone() })
        };
        let foreign = |settings, rng| foreign::Client {
            name,
            brokers,
            settings,
            history: history.clone(),
            stop: stop.clone(),
            rng,
        };
        let work = match role {
            Role::Producer(output) => {
                let actor = actor().await?;
                async move { producer::produce(actor, output, &is_behind, own).await }.boxed()
            }
            Role::Consumer(habits) => consumer::consume(actor().await?, habits, own).boxed(),
            Role::Redriver(queue) => redriver::redrive(actor().await?, queue, own).boxed(),
            Role::LateReader(stay_ms) => late_reader::read(actor().await?, stay_ms, own).boxed(),
            Role::ForeignProducer(output, settings) => {
                let client = foreign(settings, own);
                async move { client.produce(output, &is_behind).await }.boxed()
            }
            Role::ForeignConsumer(habits, settings) => {
                foreign(settings, own).consume(habits).boxed()
            }
        };
        self.tasks
            .spawn(async move { work.await.unwrap_or_else(|error| history.fail(name, error)) });
        Ok(())
    }

    async fn finish(mut self) -> Result<()> {
        self.stop.cancel();
        let ended = async {
            while self.tasks.join_next().await.transpose()?.is_some() {}
            Ok(())
        };
        timeout(STOP_WITHIN, ended).await.context("a client did not stop")?
    }
}

#[derive(Default)]
pub struct Workloads {
    producers: Crew,
    consumers: Crew,
}

impl Workloads {
    /// Returns once every client is well under way.
    pub async fn start(parts: Vec<Part>, cluster: &mut Cluster, rng: &mut Rng) -> Result<Self> {
        let mut workloads = Self::default();
        if parts
            .iter()
            .any(|it| matches!(it.role, Role::ForeignProducer(..) | Role::ForeignConsumer(..)))
        {
            foreign::start(cluster, rng).await?;
        }
        let (producers, consumers): (Vec<_>, Vec<_>) = parts
            .into_iter()
            .partition(|part| matches!(part.client(), Some(progress::Client::Producer(_))));
        for (crew, parts) in
            [(&mut workloads.consumers, consumers), (&mut workloads.producers, producers)]
        {
            let names: Vec<_> = parts.iter().map(|part| part.name).collect();
            let clients: BTreeSet<_> = parts.iter().filter_map(Part::client).collect();
            for part in parts {
                crew.add(part, cluster, rng).await?;
            }
            let is_early = |it: &Cluster| {
                (!clients.is_subset(&progress::clients(&it.history.records()))).then_some(())
            };
            if cluster.wait_out(is_early).await?.is_some() {
                bail!("not all of these clients began: {}", names.join(", "));
            }
        }
        cluster.wait_for_clients(0, progress::ENOUGH_EACH).await?;
        Ok(workloads)
    }

    /// Stops the producers, lets the consumers take all that there is, and records what is left.
    pub async fn drain(self, cluster: &mut Cluster) -> Result<()> {
        let (history, patience) = (cluster.history.clone(), cluster.patience);
        history.enter(Phase::Draining);
        cluster.during(self.producers.finish()).await??;
        let client = connect_to(cluster, "b", patience, &mut Rng::with_seed(0)).await?;
        let left = cluster.during(wait_until_empty(&client, patience)).await??;
        cluster.wait_out(|it| live::is_owed_more(&it.history.records()).then_some(())).await?;
        history.enter(Phase::Drained);
        cluster.during(self.consumers.finish()).await??;

        left.into_iter().for_each(|left| history.record(left));
        for queue in unconsumed() {
            if client.queues(queue).await?.queues.is_empty() {
                continue;
            }
            let mut browser = client.queue(queue).browse("");
            while let Some(message) = browser.next().await? {
                let id = body::read(message.body())
                    .with_context(|| format!("{message:?} is garbled"))?;
                let header = |name| match message.headers().remove(name) {
                    Some(HeaderValue::Text(text)) => text,
                    _ => String::new(),
                };
                history.record(match queue {
                    mix::DEAD => Event::Dead {
                        destination: header("spanmq-dead-destination"),
                        id,
                        reason: header("spanmq-dead-reason"),
                    },
                    _ => Event::Found { destination: queue.into(), id },
                });
            }
        }
        history.enter(Phase::Ended);
        Ok(())
    }
}

/// The queues that are read through at the end.
fn unconsumed() -> impl Iterator<Item = &'static str> {
    mix::KEPT.into_iter().chain([mix::DEAD])
}

/// Gives what is left, if the patience runs out.
async fn wait_until_empty(client: &Client, patience: Duration) -> Result<Vec<Event>> {
    let (deadline, mut empty_listings) = (Instant::now() + patience, 0);
    while empty_listings < EMPTY_LISTINGS {
        sleep(Duration::from_millis(200)).await;
        let list = client.queues("").await?;
        let queues = list.queues.iter().filter(|queue| unconsumed().all(|name| name != queue.name));
        let all =
            queues.map(|queue| (queue, false)).chain(list.outboxes.iter().map(|it| (it, true)));
        let left = all
            .filter(|(it, _)| it.depth + it.inflight > 0 && !it.name.ends_with(":crowd"))
            .map(|(it, is_outbox)| {
                let source = Source::new(&it.name, it.durable.as_deref());
                Event::Left { source, is_outbox, messages: it.depth + it.inflight }
            });
        let silent = list.unreachable.iter().chain(&list.lost);
        let silent =
            silent.map(|broker| Event::Unsettled { why: format!("{broker} lists no queues") });
        let left: Vec<_> = left.chain(silent).collect();
        if !left.is_empty() && Instant::now() > deadline {
            return Ok(left);
        }
        empty_listings = if left.is_empty() { empty_listings + 1 } else { 0 };
    }
    Ok(Vec::new())
}
