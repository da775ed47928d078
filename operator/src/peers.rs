//! Each replica of the operator watches the others, and takes a dead one out of their Service.
//! Otherwise half of the calls to the webhook would go to a dead node for a minute.

use std::{
    collections::BTreeMap, convert::Infallible, future::pending, io::ErrorKind, net::IpAddr,
    time::Duration,
};

use futures::{StreamExt, future::join_all};
use kube::{
    Client, ResourceExt,
    api::DynamicObject,
    runtime::{WatchStreamExt, reflector, watcher},
};
use tokio::{
    net::TcpStream,
    time::{MissedTickBehavior, interval, timeout},
};
use tracing::warn;

use crate::{
    Config,
    api::{Kind, is_pod_ready},
    pods::mark_silent,
};

const PROBE_EVERY: Duration = Duration::from_secs(1);
const SILENT_PROBES: u32 = 3;

pub async fn watch(client: &Client, config: &Config) -> Infallible {
    let Some(selector) = &config.peers else { return pending().await };
    let api = Kind::Pod.api(client, client.default_namespace());
    let writer = reflector::store::Writer::new(Kind::Pod.resource());
    let (peers, events) =
        (writer.as_reader(), watcher(api.clone(), watcher::Config::default().labels(selector)));
    let follow = events.default_backoff().reflect(writer).for_each(async |event| {
        event.err().iter().for_each(|error| warn!("a watch failed: {error}"));
    });
    let probe = async {
        // By UID, of those that have answered. One that never has may be behind a NetworkPolicy.
        let mut silences = BTreeMap::new();
        let mut ticks = interval(PROBE_EVERY);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let mut others = peers.state();
            others.retain(|pod| is_pod_ready(pod) && pod.metadata.name != config.pod);
            let answers =
                join_all(others.iter().map(|pod| answers(pod, config.listen.port()))).await;
            let before = std::mem::take(&mut silences);
            for (pod, has_answered) in others.iter().zip(answers) {
                let count = if has_answered {
                    Some(0)
                } else {
                    before.get(&pod.uid()).map(|it: &u32| it + 1)
                };
                if count >= Some(SILENT_PROBES) {
                    match mark_silent(&api, &pod.name_any(), pod.uid()).await {
                        Ok(()) => continue,
                        Err(error) => warn!("cannot mark pod {}: {error}", pod.name_any()),
                    }
                }
                silences.extend(count.map(|count| (pod.uid(), count)));
            }
        }
    };
    tokio::join!(follow, probe).1
}

/// A refusal is an answer too: the node is alive, and its kubelet will notice.
async fn answers(pod: &DynamicObject, port: u16) -> bool {
    let Some(Ok(ip)) = pod.data["status"]["podIP"].as_str().map(str::parse::<IpAddr>) else {
        return false;
    };
    match timeout(PROBE_EVERY, TcpStream::connect((ip, port))).await {
        Ok(Err(error)) => error.kind() == ErrorKind::ConnectionRefused,
        dialled => dialled.is_ok(),
    }
}
