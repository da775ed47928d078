//! The brokers that a plan has for this machine, each replica as a child process.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
};

use anyhow::{Context, Result, anyhow, ensure};
use futures::future::join_all;
use serde_json::{Value, json};
use spanmq_api::internal::v1::Plan;
use spanmq_control::{
    manifest::Network,
    observed::Observed,
    plan::replica_count,
    plan_loop::{Platform, Proposal, Provision},
    planner::Addresses,
    saved_plan,
    server::ControlServer,
};
use tokio::{process::Command, sync::watch};
use tracing::info;

use super::{
    child::{Child, Pids},
    folder::{ADDRESS_FILE, Folder, Owner, State},
    ports::Port,
    replica::{Replica, ReplicaId},
    secrets::Secrets,
};

pub struct LocalBrokers {
    network: Network,
    folder: Folder,
    /// `None` without TLS.
    secrets: Option<Secrets>,
    state: State,
    plan: Option<Plan>,
    server: ControlServer,
    control: SocketAddr,
    program: PathBuf,
    replicas: BTreeMap<ReplicaId, Replica>,
    /// Processes to stop once the plan without them has been published.
    removed: Vec<Child>,
    pids: Pids,
    pid_changes: watch::Receiver<BTreeMap<String, u32>>,
    /// What `network.json` says.
    listed: Value,
}

impl LocalBrokers {
    /// Loads the last run's state and reserves ports. No process starts until [`Self::run`].
    pub async fn open(
        network: Network,
        folder: Folder,
        first_port: u16,
        server: ControlServer,
        control: SocketAddr,
    ) -> Result<Self> {
        let mut state = folder.load()?;
        let (place, plan) = (folder.path().display(), folder.plan(&state)?);
        if let Some(Plan { network: other, .. }) = &plan {
            ensure!(*other == network.id(), "{place} holds network {other}: choose another --data");
        }
        if state.first_port != first_port {
            (state.first_port, state.ports) = (first_port, BTreeMap::new());
        }
        let (pids, pid_changes) = watch::channel(BTreeMap::new());
        let mut local = Self {
            network: network.clone(),
            secrets: server.has_tls().then(|| Secrets::within(folder.path())),
            folder,
            state,
            plan,
            server,
            control,
            program: std::env::current_exe().context("cannot find this program's file")?,
            replicas: BTreeMap::new(),
            removed: Vec::new(),
            pids,
            pid_changes,
            listed: Value::Null,
        };
        local.accept(network).await.map_err(|why| anyhow!(why))?;
        Ok(local)
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    /// The last that was saved.
    pub fn plan(&self) -> Option<&Plan> {
        self.plan.as_ref()
    }

    pub fn secrets(&self) -> Option<&Secrets> {
        self.secrets.as_ref()
    }

    /// The client address of each exposed broker's first replica.
    pub fn exposed(&self) -> BTreeMap<String, String> {
        let exposed = self.network.local_brokers().filter(|it| it.expose.is_some());
        exposed.map(|it| (it.name.clone(), self.addresses(&it.name, 0).client)).collect()
    }

    /// Makes `network` the one to run, or says why not and changes nothing.
    pub async fn accept(&mut self, network: Network) -> Result<(), String> {
        if network.id() != self.network.id() {
            return Err(format!("a running network cannot be renamed to {}", network.id()));
        }
        let mut ids =
            ReplicaId::all(network.local_brokers().map(|it| (&*it.name, it.replica_count())));
        // A broker that was taken out between two runs must still pass on what it holds.
        ids.extend(self.planned(self.plan.as_ref()));
        self.reserve_ports(ids).await?;
        self.network = network;
        Ok(())
    }

    fn planned(&self, plan: Option<&Plan>) -> Vec<ReplicaId> {
        let brokers = plan.into_iter().flat_map(|plan| plan.brokers_at(self.network.here()));
        ReplicaId::all(brokers.map(|broker| (&*broker.name, replica_count(broker))))
    }

    /// Reserves ports for all of `ids` that have none yet. On an error it reserves none.
    async fn reserve_ports(&mut self, mut ids: Vec<ReplicaId>) -> Result<(), String> {
        // So a broker's first port does not depend on how many replicas the others have.
        ids.sort_by_key(|id| id.number > 0);
        let mut added = BTreeMap::new();
        for id in ids {
            if self.replicas.contains_key(&id) || added.contains_key(&id) {
                continue;
            }
            let label = id.label();
            let client_port = self.client_port(&label, &added).await?;
            let peer_port =
                Port::kept_or_free(self.state.ports.get(&label).map(|it| it[1])).await?;
            added
                .insert(id, Replica { client_port, peer_port, child: None, arguments: Vec::new() });
        }
        self.replicas.extend(added);
        Ok(())
    }

    async fn client_port(
        &self,
        name: &str,
        added: &BTreeMap<ReplicaId, Replica>,
    ) -> Result<Port, String> {
        let kept = self.state.ports.get(name).map(|[client, _]| *client);
        let first = self.state.first_port;
        if first == 0 {
            return Port::kept_or_free(kept).await;
        }
        let is_spoken_for = |number: &u16| {
            self.state.ports.values().flatten().any(|port| port == number)
                || added.values().flat_map(Replica::ports).any(|port| port == *number)
        };
        let number = kept.or_else(|| (first..=u16::MAX).find(|number| !is_spoken_for(number)));
        let too_few = || format!("there are too few ports from {first}: choose a lower --port");
        let number = number.ok_or_else(too_few)?;
        let port = if kept.is_some() { Port::reclaim(number).await } else { Port::reserve(number) };
        port.map_err(|error| match error.kind() {
            ErrorKind::AddrInUse => format!(
                "port {number}, for broker {name}, is taken: stop what is using it, \
                 or choose another --port (0 picks free ones)"
            ),
            _ => format!("cannot use port {number} ({error}): choose another --port"),
        })
    }

    /// Starts and stops processes to match the saved plan.
    pub async fn run(&mut self) -> Result<()> {
        for id in self.planned(self.plan.as_ref()) {
            self.run_replica(&id).await;
        }
        join_all(self.removed.drain(..).map(Child::stop)).await;
        self.write_addresses()
    }

    /// Starts a replica, unless it is running as it should.
    async fn run_replica(&mut self, id: &ReplicaId) {
        let (label, arguments) = (id.label(), self.arguments(id));
        let is_due = |it: &&mut Replica| it.child.is_none() || it.arguments != arguments;
        let Some(replica) = self.replicas.get_mut(id).filter(is_due) else { return };
        join_all(replica.child.take().map(Child::stop)).await;
        let mut command = Command::new(&self.program);
        command.args(&arguments);
        info!("broker {label} takes clients on {}", replica.client_port.address);
        (replica.child, replica.arguments) =
            (Some(Child::start(label, command, self.pids.clone())), arguments);
    }

    fn arguments(&self, id: &ReplicaId) -> Vec<OsString> {
        let Addresses { peer, client } = self.addresses(&id.broker, id.number);
        let mut flags = BTreeMap::from([
            ("--name", OsString::from(&id.broker)),
            ("--replica", id.number.to_string().into()),
            ("--network", self.network.id().into()),
            ("--control", self.control.to_string().into()),
            ("--listen", client.into()),
            ("--peer-listen", peer.into()),
            ("--data", self.folder.of_replica(&id.label()).into()),
        ]);
        flags.extend(self.secrets.as_ref().map(|it| ("--tls", it.of_broker(&id.broker).into())));
        if let Some(address) = self.outside_address(id) {
            let is_shared = self.replicas.get(id).is_some_and(|it| it.ports()[0] == address.port());
            flags.insert(
                if is_shared { "--listen" } else { "--expose" },
                address.to_string().into(),
            );
        }
        let trust = (self.folder.owner == Owner::Join).then_some("--trust-loopback");
        let words = ["broker", "--exit-with-stdin"].into_iter().chain(trust).map(OsString::from);
        words.chain(flags.into_iter().flat_map(|(flag, value)| [flag.into(), value])).collect()
    }

    /// Where a site's exposed broker listens for others. Its first replica does, for all of them.
    fn outside_address(&self, id: &ReplicaId) -> Option<SocketAddr> {
        let broker = self.network.broker(&id.broker).filter(|_| id.number == 0)?;
        let expose = broker.expose.as_ref().filter(|_| self.folder.owner == Owner::Join)?;
        // The host may be that of a router in front of this machine.
        let ip = match expose.host.as_deref()?.parse() {
            Ok(IpAddr::V4(Ipv4Addr::LOCALHOST)) => Ipv4Addr::LOCALHOST.into(),
            Ok(IpAddr::V6(_)) => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        };
        Some(SocketAddr::new(ip, expose.port()?))
    }

    pub fn save_state(&mut self, plan: &Plan) -> Result<()> {
        let ports = self.replicas.iter().map(|(id, it)| (id.label(), it.ports())).collect();
        if self.plan.as_ref() != Some(plan) || self.state.ports != ports {
            (self.state.plan, self.state.ports) = (Some(saved_plan::encode(plan)), ports);
            self.folder.save(&self.state)?;
            self.plan = Some(plan.clone());
        }
        Ok(())
    }

    /// Waits until a process starts or ends. Safe to cancel.
    pub async fn changed(&mut self) {
        let _ = self.pid_changes.changed().await;
    }

    fn write_addresses(&mut self) -> Result<()> {
        self.pid_changes.mark_unchanged();
        let listing = self.listing(&self.server.observe(&self.network.id()));
        if listing != self.listed {
            self.folder.replace(ADDRESS_FILE, &listing)?;
            self.listed = listing;
        }
        Ok(())
    }

    fn listing(&self, observed: &Observed) -> Value {
        let pids = self.pid_changes.borrow();
        let describe = |name: &String| {
            let group = self.replicas.iter().filter(|(id, _)| id.broker == *name);
            let (addresses, pids): (Vec<_>, Vec<_>) = (group.filter(|(_, it)| it.child.is_some()))
                .map(|(id, it)| (it.client_port.address, pids.get(&id.label())))
                .unzip();
            let leader = observed.leader(name);
            (name.clone(), json!({"addresses": addresses, "pids": pids, "leader": leader}))
        };
        let brokers = self.plan.iter().flat_map(|plan| plan.brokers_at(self.network.here()));
        json!({"brokers": brokers.map(|broker| describe(&broker.name)).collect::<Value>()})
    }

    /// Whether `network.json` is up to date.
    pub fn is_listed(&self, observed: &Observed) -> bool {
        self.listing(observed) == self.listed
    }

    pub async fn stop(&mut self) {
        let children = self.replicas.values_mut().filter_map(|replica| replica.child.take());
        join_all(children.map(Child::stop)).await;
    }
}

impl Platform for LocalBrokers {
    type Error = anyhow::Error;

    fn addresses(&self, broker: &str, number: u32) -> Addresses {
        let replica = self.replicas.get(&ReplicaId { broker: broker.into(), number });
        replica.map(Replica::addresses).unwrap_or_default()
    }

    async fn provision(&mut self, proposal: &Proposal) -> Result<Provision> {
        let planned = self.planned(proposal.plan.as_ref());
        // A plan that a broker brought may have replicas that neither file knows of.
        if planned.iter().any(|id| !self.replicas.contains_key(id)) {
            self.reserve_ports(planned).await.map_err(|why| anyhow!(why))?;
            return Ok(Provision::Replan);
        }
        let is_unwanted = |id: &ReplicaId, _: &mut Replica| {
            let wanted = self.network.broker(&id.broker).map_or(0, |it| it.replica_count());
            id.number >= wanted && !planned.contains(id)
        };
        let unwanted: Vec<_> = self.replicas.extract_if(.., is_unwanted).collect();
        for (id, replica) in unwanted {
            match replica.child {
                // Before the plan is saved, or a crash would leave its folder for good.
                Some(child) if self.network.deletes_volumes_of(&id.broker) => {
                    child.stop().await;
                    self.folder.discard(&id.label())?;
                }
                child => self.removed.extend(child),
            }
        }
        Ok(Provision::Done)
    }

    async fn save(&mut self, proposal: &Proposal) -> Result<bool> {
        let Some(plan) = &proposal.plan else { return Ok(false) };
        self.save_state(plan).map(|()| true)
    }
}
