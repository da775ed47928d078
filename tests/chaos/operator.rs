//! The operator's own planning loop and control server, on a runtime that can be taken away.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use serde_json::json;
use spanmq_api::internal::v1::Plan;
use spanmq_control::{
    manifest::Network, observed::Observed, planner::Addresses, server::ControlServer,
    testing::InMemory,
};
use tokio::{
    net::TcpListener,
    runtime::{Builder, Runtime},
    sync::watch,
};

use crate::{
    crowd,
    history::History,
    network::{GUEST, Node, OPERATOR},
    workloads::{late_reader, mix},
};

pub const NETWORK: &str = "default/chaos";
pub const CONTROL_PORT: u16 = 7500;
/// Each broker's memory.
pub const BUDGET_MIB: u64 = 256;

/// How many replicas each broker has.
pub type Sizes = BTreeMap<char, u8>;

/// The default home, and the homes of the queues and of the topics whose names start with `c.`.
/// The partitions of the queues that start with `split.` take all three in turn.
pub type Homes = [char; 3];
pub const FIRST_HOMES: Homes = ['b', 'c', 'c'];

/// The tree is a - b - c - d, and every bridge has a standby. `a` stores and forwards, and so does
/// the guest, which has links to `b` and `d`.
fn manifest(sizes: &Sizes, homes: Homes) -> Result<Network> {
    let brokers = sizes.iter().map(|(name, replicas)| {
        let outbox = json!({"enabled": matches!(*name, 'a' | GUEST)});
        json!({"name": name, "replicas": replicas, "storeAndForward": outbox})
    });
    let links = [('a', 'b', 1), ('c', 'b', 1), ('d', 'c', 1), ('d', 'b', 10), ('a', 'c', 10)];
    let links = links.into_iter().chain([(GUEST, 'b', 1), (GUEST, 'd', 10)]);
    let links = links.filter(|(from, ..)| sizes.contains_key(from));
    // Nothing is to wait long after a nack, and only one queue limits the failures.
    let patient = |pattern: &str| {
        let redelivery = json!({"delay": "50ms", "maxDelay": "200ms"});
        json!({"match": pattern, "maxDeliveries": 0, "redelivery": redelivery})
    };
    let spec = json!({
        "brokers": Vec::from_iter(brokers),
        "links": Vec::from_iter(links.map(|(from, to, cost)| json!({"from": from, "to": to, "cost": cost}))),
        "defaultHome": homes[0],
        "template": {"resources": {"limits": {"memory": format!("{BUDGET_MIB}Mi")}}},
        "destinations": [
            {"match": "queue:c.>", "home": homes[1]},
            {"match": "topic:c.>", "home": homes[2]},
            {"match": "queue:split.>", "partitions": 5, "homes": homes},
            {"match": mix::KEYED, "deadLetter": mix::REDRIVEN},
            {"match": mix::TIMED, "maxDeliveries": 2},
            {"match": crowd::QUEUE, "maxBytes": "12Mi", "whenFull": "Block"},
            {"match": late_reader::RETAINED, "retain": {"maxAge": "7d"}},
            patient("queue:>"),
            patient("topic:>"),
        ],
    });
    Network::check("default", "chaos", &spec).map_err(|problem| anyhow!("{problem}"))
}

fn addresses(broker: &str, replica: u32) -> Addresses {
    let node = Node { broker: broker.chars().next().unwrap_or('a'), replica: replica as u8 };
    Addresses { peer: node.peer_address().to_string(), client: node.client_address().to_string() }
}

pub struct Operator {
    /// These two stand for the Kubernetes API: they outlast the operator.
    manifest: watch::Sender<Network>,
    saved: watch::Sender<Option<Plan>>,
    running: Option<(ControlServer, Runtime)>,
    history: History,
}

impl Operator {
    pub fn new(sizes: &Sizes, history: History) -> Result<Self> {
        let manifest = watch::Sender::new(manifest(sizes, FIRST_HOMES)?);
        Ok(Self { manifest, saved: watch::Sender::new(None), running: None, history })
    }

    /// With no memory but the saved plan. Does nothing if it runs.
    pub fn start(&mut self) -> Result<()> {
        if self.running.is_some() {
            return Ok(());
        }
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let server = ControlServer::default();
        let work =
            runtime.spawn(operate(server.clone(), self.manifest.subscribe(), self.saved.clone()));
        let history = self.history.clone();
        tokio::spawn(async move {
            match work.await {
                Ok(Err(error)) => history.fail("the operator", error),
                Err(error) if error.is_panic() => history.fail("the operator", error),
                _ => {}
            }
        });
        self.running = Some((server, runtime));
        Ok(())
    }

    /// Returns once its port is free.
    pub fn stop(&mut self) {
        if let Some((_, runtime)) = self.running.take() {
            // A runtime cannot be waited for on another's thread.
            let _ = std::thread::spawn(move || drop(runtime)).join();
        }
    }

    pub fn edit(&self, sizes: &Sizes, homes: Homes) -> Result<()> {
        self.manifest.send_replace(manifest(sizes, homes)?);
        Ok(())
    }

    pub fn plan(&self) -> Plan {
        self.saved.borrow().clone().unwrap_or_default()
    }

    pub fn observe(&self) -> Observed {
        self.running.as_ref().map(|(server, _)| server.observe(NETWORK)).unwrap_or_default()
    }
}

impl Drop for Operator {
    fn drop(&mut self) {
        self.stop();
    }
}

async fn operate(
    server: ControlServer,
    manifest: watch::Receiver<Network>,
    saved: watch::Sender<Option<Plan>>,
) -> Result<()> {
    let listener = TcpListener::bind((OPERATOR, CONTROL_PORT)).await?;
    let platform = InMemory { saved, access: None, addresses: Box::new(addresses) };
    tokio::select! {
        () = platform.run(&server, manifest) => Ok(()),
        ended = server.serve(listener) => Ok(ended?),
    }
}
