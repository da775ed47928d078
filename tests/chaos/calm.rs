//! What is counted before the first fault: crossings of each bridge, and duplicates.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use spanmq_api::v1::{BridgeState, StatsRequest, TopologyRequest};
use spanmq_client::{Client, Message, internal::ask};
use spanmq_model::{Event, Probe};
use tokio::time::sleep;

use crate::{cluster::Cluster, workloads::connect};

const TRIES: usize = 3;
const TIMEOUT: Duration = Duration::from_secs(20);
const PUBLICATIONS: u64 = 10;
const TOPIC: &str = "topic:probe";
const TRAFFIC_FOR: Duration = Duration::from_secs(2);

/// While nothing else is sent. Two subscribers on a broker, and several beyond a bridge, must not
/// draw two copies over it.
pub async fn probe(cluster: &mut Cluster) -> Result<()> {
    for (publisher, home, subscribers) in [("a", None, "ccdd"), ("d", Some("b"), "bdd")] {
        undisturbed(cluster, async || {
            let client = dial(publisher).await?;
            let mut consumers = Vec::new();
            for broker in subscribers.chars() {
                consumers.push(dial(&broker.to_string()).await?.subscribe(TOPIC).await?);
            }
            let (producer, before) = (client.producer().await?, crossings(&client).await?);
            for _ in 0..PUBLICATIONS {
                producer.publish(Message::new(TOPIC, "probe").transient(home.is_none())).await?;
                for consumer in &mut consumers {
                    consumer.receive_within(TIMEOUT).await?.context("a probe did not arrive")?;
                }
            }
            let crossings = rise(&before, crossings(&client).await?);
            for consumer in consumers {
                consumer.close().await?;
            }
            let probe = Probe {
                publisher: publisher.into(),
                home: home.map(Into::into),
                subscribers: subscribers.chars().map(Into::into).collect(),
                publications: PUBLICATIONS,
                crossings: crossings.map(|((from, to), count)| (from, to, count)).collect(),
            };
            Ok(vec![Event::Probed { probe: probe.into() }])
        })
        .await?;
    }
    Ok(())
}

/// While the workloads run.
pub async fn count_duplicates(cluster: &mut Cluster) -> Result<()> {
    undisturbed(cluster, async || {
        let client = dial("b").await?;
        let before = duplicates(&client).await?;
        sleep(TRAFFIC_FOR).await;
        let counts = rise(&before, duplicates(&client).await?);
        Ok(counts.map(|(broker, count)| Event::Duplicates { broker, count }).collect())
    })
    .await
}

/// A starved machine can cause an election by itself. That is a fault, so it is tried again.
async fn undisturbed(
    cluster: &mut Cluster,
    count: impl AsyncFn() -> Result<Vec<Event>>,
) -> Result<()> {
    for _ in 0..TRIES {
        let epoch = cluster.operator.plan().epoch;
        let events = cluster.during(count()).await?;
        cluster.wait_out(Cluster::unsettled).await?;
        if cluster.operator.plan().epoch == epoch {
            events?.into_iter().for_each(|event| cluster.history.record(event));
            return Ok(());
        }
    }
    bail!("the plan keeps changing, though there is no fault")
}

async fn dial(broker: &str) -> Result<Client> {
    connect(broker, TIMEOUT, &mut Rng::with_seed(0)).await
}

fn rise<K: Ord>(
    before: &BTreeMap<K, u64>,
    after: BTreeMap<K, u64>,
) -> impl Iterator<Item = (K, u64)> {
    after.into_iter().map(|(key, count)| {
        let rise = count.saturating_sub(before.get(&key).copied().unwrap_or(0));
        (key, rise)
    })
}

async fn crossings(client: &Client) -> Result<BTreeMap<(String, String), u64>> {
    let topology = ask(client, async |mut admin| admin.topology(TopologyRequest {}).await).await?;
    all_answered(&topology.unreachable)?;
    let up = topology.bridges.into_iter().filter(|bridge| bridge.state() == BridgeState::Up);
    Ok(up
        .flat_map(|it| {
            [((it.from.clone(), it.to.clone()), it.sent), ((it.to, it.from), it.received)]
        })
        .collect())
}

async fn duplicates(client: &Client) -> Result<BTreeMap<String, u64>> {
    let stats = ask(client, async |mut admin| admin.stats(StatsRequest::default()).await).await?;
    all_answered(&stats.unreachable)?;
    Ok(stats.brokers.into_iter().map(|(broker, counters)| (broker, counters.duplicates)).collect())
}

fn all_answered(unreachable: &[String]) -> Result<()> {
    ensure!(unreachable.is_empty(), "no counters came from {}", unreachable.join(", "));
    Ok(())
}
