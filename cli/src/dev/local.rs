//! A network of local processes, kept in line with its manifest.

use std::{collections::BTreeMap, io::ErrorKind, net::SocketAddr, path::PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use futures::future::join_all;
use serde_json::{Value, json};
use spanmq_api::internal::v1::Plan;
use spanmq_operator::{
    control::Hub,
    manifest::Network,
    observed::Fault,
    planner::{self, edits::Hold},
    stored,
};
use tokio::{process::Command, sync::watch};
use tracing::{error, info};

use super::{
    child::{Child, Pids},
    folder::{ADDRESS_FILE, Folder, State},
    ports::Port,
};

pub struct LocalNetwork {
    network: Network,
    folder: Folder,
    state: State,
    plan: Option<Plan>,
    hub: Hub,
    control: SocketAddr,
    program: PathBuf,
    brokers: BTreeMap<String, Broker>,
    pids: Pids,
    pid_changes: watch::Receiver<BTreeMap<String, u32>>,
    edits_accepted: u64,
    /// Lags while an edit is held.
    edits_in_force: u64,
    warnings: Vec<String>,
}

struct Broker {
    client_port: Port,
    peer_port: Port,
    child: Option<Child>,
}

/// A state in which the network was whole: the edit in force, and each broker's incarnation.
#[derive(PartialEq)]
pub struct Settled(u64, Vec<u64>);

impl LocalNetwork {
    pub async fn start(
        network: Network,
        folder: Folder,
        first_port: u16,
        hub: Hub,
        control: SocketAddr,
    ) -> Result<Self> {
        let mut state = folder.load()?;
        let place = folder.path().display();
        let plan = (state.plan.as_deref().map(stored::decode).transpose())
            .with_context(|| format!("cannot use the plan in {place}"))?;
        if let Some(Plan { network: other, .. }) = &plan {
            ensure!(*other == network.id(), "{place} holds network {other}: choose another --data");
        }
        if state.first_port != first_port {
            (state.first_port, state.ports) = (first_port, BTreeMap::new());
        }
        let (pids, pid_changes) = watch::channel(BTreeMap::new());
        let mut local = Self {
            network: network.clone(),
            folder,
            state,
            plan,
            hub,
            control,
            program: std::env::current_exe().context("cannot find this program's file")?,
            brokers: BTreeMap::new(),
            pids,
            pid_changes,
            edits_accepted: 0,
            edits_in_force: 0,
            warnings: Vec::new(),
        };
        local.accept(network).await.map_err(|why| anyhow!(why))?;
        local.converge().await?;
        info!("addresses are in {}", local.folder.path().join(ADDRESS_FILE).display());
        Ok(local)
    }

    /// Makes `network` the one to converge on, or says why not and changes nothing.
    pub async fn accept(&mut self, network: Network) -> Result<(), String> {
        if network.id() != self.network.id() {
            return Err(format!("a running network cannot be renamed to {}", network.id()));
        }
        let mut added = BTreeMap::new();
        // A broker that was taken out between two runs must still be asked what it holds.
        let planned = self.plan.iter().flat_map(|plan| &plan.brokers).map(|it| it.name.as_str());
        for name in network.broker_names().chain(planned) {
            if self.brokers.contains_key(name) || added.contains_key(name) {
                continue;
            }
            let client_port = self.client_port(name, &added).await?;
            let peer_port = Port::kept_or_free(self.state.ports.get(name).map(|[_, peer]| *peer));
            let peer_port = peer_port.await.map_err(|error| format!("no free port: {error}"))?;
            added.insert(name.to_owned(), Broker { client_port, peer_port, child: None });
        }
        self.brokers.extend(added);
        self.network = network;
        self.edits_accepted += 1;
        Ok(())
    }

    async fn client_port(
        &self,
        name: &str,
        added: &BTreeMap<String, Broker>,
    ) -> Result<Port, String> {
        let kept = self.state.ports.get(name).map(|[client, _]| *client);
        let first = self.state.first_port;
        if first == 0 {
            return Port::kept_or_free(kept)
                .await
                .map_err(|error| format!("no free port: {error}"));
        }
        let is_spoken_for = |number: &u16| {
            self.state.ports.values().flatten().any(|port| port == number)
                || added.values().flat_map(Broker::ports).any(|port| port == *number)
        };
        let number = (kept.or_else(|| (first..=u16::MAX).find(|number| !is_spoken_for(number))))
            .ok_or_else(|| {
                format!("there are too few ports from {first}: choose a lower --port")
            })?;
        let port = if kept.is_some() { Port::reclaim(number).await } else { Port::reserve(number) };
        port.map_err(|error| match error.kind() {
            ErrorKind::AddrInUse => format!(
                "port {number}, for broker {name}, is taken: stop what is using it, \
                 or choose another --port (0 picks free ones)"
            ),
            _ => format!("cannot use port {number} ({error}): choose another --port"),
        })
    }

    /// Plans, and starts and stops processes to match.
    pub async fn converge(&mut self) -> Result<()> {
        let observed = self.hub.observe(&self.network.id());
        let history = observed.history(self.plan.as_ref());
        let (plan, hold) = planner::decide(&self.network, &history, |name| {
            self.brokers.get(name).map(|b| b.peer_port.address.to_string()).unwrap_or_default()
        });
        self.warn(hold, observed.faults(&plan));
        if plan.proposal.is_none() {
            self.edits_in_force = self.edits_accepted;
            if self.plan.as_ref().is_some_and(|before| before.proposal.is_some()) {
                info!("the manifest strands no messages, and is in force");
            }
        }

        let is_planned = |name: &str| plan.brokers.iter().any(|broker| broker.name == name);
        let is_wanted = |name: &str| self.network.broker_names().any(|wanted| wanted == name);
        let removed = self.brokers.extract_if(.., |name, _| !is_planned(name) && !is_wanted(name));
        let removed: Vec<Child> = removed.filter_map(|(_, broker)| broker.child).collect();
        self.save(&plan)?;
        self.hub.publish(plan.clone());

        let mut has_changed = !removed.is_empty();
        for (name, broker) in &mut self.brokers {
            if broker.child.is_some() || !is_planned(name) {
                continue;
            }
            let mut command = Command::new(&self.program);
            command.args(["broker", "--exit-with-stdin", "--name", name]);
            command.args(["--network", &self.network.id()]);
            command.args(["--control", &self.control.to_string()]);
            command.args(["--listen", &broker.client_port.address.to_string()]);
            command.args(["--peer-listen", &broker.peer_port.address.to_string()]);
            command.arg("--data").arg(self.folder.of_broker(name));
            broker.child = Some(Child::start(name.clone(), command, self.pids.clone()));
            info!("broker {name} takes clients on {}", broker.client_port.address);
            has_changed = true;
        }
        join_all(removed.into_iter().map(Child::stop)).await;
        if has_changed { self.write_addresses() } else { Ok(()) }
    }

    fn save(&mut self, plan: &Plan) -> Result<()> {
        let ports = self.brokers.iter().map(|(name, b)| (name.clone(), b.ports())).collect();
        if self.plan.as_ref() != Some(plan) || self.state.ports != ports {
            (self.state.plan, self.state.ports) = (Some(stored::encode(plan)), ports);
            self.folder.save(&self.state)?;
            self.plan = Some(plan.clone());
        }
        Ok(())
    }

    /// Logs what a person must put right, once for each time that it arises.
    fn warn(&mut self, hold: Option<Hold>, faults: Vec<Fault>) {
        let mut warnings: Vec<_> = faults.into_iter().map(|fault| fault.message).collect();
        if let Some(Hold::Blocked(why)) = hold {
            warnings.push(format!("{why}; the network is left as it was"));
        }
        warnings.iter().filter(|it| !self.warnings.contains(it)).for_each(|it| error!("{it}"));
        self.warnings = warnings;
    }

    pub async fn process_changed(&mut self) {
        let _ = self.pid_changes.changed().await;
    }

    pub fn write_addresses(&mut self) -> Result<()> {
        let pids = self.pid_changes.borrow_and_update().clone();
        let describe = |(name, broker): (&String, &Broker)| {
            let (address, pids) = (broker.client_port.address, Vec::from_iter(pids.get(name)));
            (name.clone(), json!({"addresses": [address], "pids": pids, "leader": 0}))
        };
        let brokers: Value =
            self.brokers.iter().filter(|(_, it)| it.child.is_some()).map(describe).collect();
        self.folder.replace(ADDRESS_FILE, &json!({"brokers": brokers}))
    }

    /// `None` until the network is whole and `network.json` says so.
    pub fn settled(&self) -> Option<Settled> {
        let (plan, observed) = (self.plan.as_ref()?, self.hub.observe(&self.network.id()));
        let incarnations = observed.brokers.values().map(|broker| broker.incarnation);
        (observed.is_settled(plan) && !self.pid_changes.has_changed().unwrap_or(false))
            .then(|| Settled(self.edits_in_force, incarnations.collect()))
    }

    /// Leaves how far each store has got, for the next run to judge it by.
    pub async fn stop(mut self) -> Result<()> {
        let children = self.brokers.values_mut().filter_map(|broker| broker.child.take());
        join_all(children.map(Child::stop)).await;
        let observed = self.hub.observe(&self.network.id());
        let last = self.plan.as_ref().map(|it| planner::with_progress(it, &observed.history(None)));
        last.map_or(Ok(()), |plan| self.save(&plan))
    }
}

impl Broker {
    fn ports(&self) -> [u16; 2] {
        [self.client_port.address.port(), self.peer_port.address.port()]
    }
}
