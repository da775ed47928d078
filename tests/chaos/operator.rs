//! The operator's own planning loop and control server, on a runtime that can be taken away.

use std::{collections::BTreeMap, time::Duration};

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
    time::interval,
};

use crate::{
    crowd,
    history::History,
    network::{GUEST, Node, OPERATOR},
    secrets::Secrets,
    wide_area::{EXPOSED_HOST, HUB, site_of},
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
/// the guest, which has links to `b` and `d`. With sites, `b` is exposed and the others each dial it.
fn manifest(sizes: &Sizes, homes: Homes, has_sites: bool) -> Result<Network> {
    let brokers = sizes.iter().map(|(name, replicas)| {
        let outbox = json!({"enabled": matches!(*name, 'a' | GUEST)});
        let mut broker = json!({"name": name, "replicas": replicas, "storeAndForward": outbox});
        match site_of(*name) {
            _ if !has_sites => {}
            Some(site) => broker["site"] = site.into(),
            None => broker["expose"] = json!({"host": EXPOSED_HOST}),
        }
        broker
    });
    let links = [('a', 'b', 1), ('c', 'b', 1), ('d', 'c', 1), ('d', 'b', 10), ('a', 'c', 10)];
    let links = links.into_iter().chain([(GUEST, 'b', 1), (GUEST, 'd', 10)]);
    let links =
        links.filter(|(from, to, _)| sizes.contains_key(from) && (!has_sites || *to == HUB));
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
    /// Set for a network with sites.
    secrets: Option<Secrets>,
    history: History,
}

impl Operator {
    pub fn new(sizes: &Sizes, secrets: Option<Secrets>, history: History) -> Result<Self> {
        let manifest = watch::Sender::new(manifest(sizes, FIRST_HOMES, secrets.is_some())?);
        Ok(Self { manifest, saved: watch::Sender::new(None), running: None, secrets, history })
    }

    /// With no memory but the saved plan. Does nothing if it runs.
    pub fn start(&mut self) -> Result<()> {
        if self.running.is_some() {
            return Ok(());
        }
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let (secrets, saved) = (self.secrets.clone(), self.saved.clone());
        let server =
            if secrets.is_some() { ControlServer::with_tls() } else { ControlServer::default() };
        let work =
            runtime.spawn(operate(server.clone(), self.manifest.subscribe(), saved, secrets));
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
        self.manifest.send_replace(manifest(sizes, homes, self.secrets.is_some())?);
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
    secrets: Option<Secrets>,
) -> Result<()> {
    let mut plans = saved.subscribe();
    let certify = async {
        let Some(secrets) = secrets else { return std::future::pending().await };
        plans.mark_changed();
        let mut ticks = interval(Duration::from_millis(20));
        for tick in 0.. {
            ticks.tick().await;
            let is_due =
                tick % 25 == 0 || plans.has_changed()? || server.has_sites_to_store(NETWORK);
            let plan = is_due.then(|| plans.borrow_and_update().clone()).flatten();
            plan.iter().try_for_each(|plan| secrets.keep(plan, &server))?;
        }
        Ok(())
    };
    let listener = TcpListener::bind((OPERATOR, CONTROL_PORT)).await?;
    let platform = InMemory { saved, access: None, addresses: Box::new(addresses) };
    tokio::select! {
        () = platform.run(&server, manifest) => Ok(()),
        ended = certify => ended,
        ended = server.serve(listener) => Ok(ended?),
    }
}
