//! A network of local processes, kept in line with its manifest.

use std::{collections::BTreeMap, fs, io::ErrorKind, net::SocketAddr, path::PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use futures::future::join_all;
use serde_json::{Value, json};
use spanmq_api::internal::v1::{Access, Plan, TokenKey};
use spanmq_control::{
    manifest::Network,
    observed::{Fault, Observed},
    passwords::{PasswordHashes, Reading},
    plan::replica_count,
    plan_loop::{Desired, PlanLoop, Platform, Proposal, Provision},
    planner::{self, Addresses, History, PendingChange},
    saved_plan,
    server::ControlServer,
};
use tokio::{
    process::Command,
    sync::watch,
    time::{Instant, sleep_until},
};
use tracing::{error, info};

use super::{
    certificates::{self, Certificates},
    child::{Child, Pids},
    folder::{ADDRESS_FILE, Folder, State},
    ports::Port,
    replica::{Replica, ReplicaId},
};

pub struct LocalNetwork {
    network: Network,
    folder: Folder,
    certificates: Option<Certificates>,
    certificates_due: Instant,
    state: State,
    plan: Option<Plan>,
    server: ControlServer,
    /// With none, the brokers ask for no tokens and `spec.access.rules` has no effect.
    token_keys: Option<Vec<TokenKey>>,
    /// A folder that stands in for the users' Secrets.
    pub secrets: Option<PathBuf>,
    passwords: PasswordHashes,
    control: SocketAddr,
    program: PathBuf,
    replicas: BTreeMap<ReplicaId, Replica>,
    /// Processes to stop once the plan without them has been published.
    removed: Vec<Child>,
    pids: Pids,
    pid_changes: watch::Receiver<BTreeMap<String, u32>>,
    /// What `network.json` says.
    listed: Value,
    edits_accepted: u64,
    pending: Option<PendingChange>,
    warnings: Vec<String>,
}

/// A state in which the network was whole: the edit in force, and each replica's incarnation.
#[derive(PartialEq)]
pub struct Settled(u64, Vec<u64>);

impl LocalNetwork {
    /// Loads the last run's state and reserves ports. Nothing runs until `converge`.
    pub async fn open(
        network: Network,
        folder: Folder,
        first_port: u16,
        server: ControlServer,
        control: SocketAddr,
        token_keys: Option<Vec<TokenKey>>,
    ) -> Result<Self> {
        let mut state = folder.load()?;
        let place = folder.path().display();
        let plan = (state.plan.as_deref().map(saved_plan::decode).transpose())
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
            certificates: server.has_tls().then(|| Certificates::within(folder.path())),
            certificates_due: Instant::now(),
            folder,
            state,
            plan,
            token_keys,
            secrets: None,
            passwords: PasswordHashes::default(),
            server,
            control,
            program: std::env::current_exe().context("cannot find this program's file")?,
            replicas: BTreeMap::new(),
            removed: Vec::new(),
            pids,
            pid_changes,
            listed: Value::Null,
            edits_accepted: 0,
            pending: None,
            warnings: Vec::new(),
        };
        local.accept(network).await.map_err(|why| anyhow!(why))?;
        Ok(local)
    }

    /// Makes `network` the one to converge on, or says why not and changes nothing.
    pub async fn accept(&mut self, network: Network) -> Result<(), String> {
        if network.id() != self.network.id() {
            return Err(format!("a running network cannot be renamed to {}", network.id()));
        }
        let wanted = network.spec().brokers.iter().map(|it| (&*it.name, it.replica_count()));
        let mut ids = ReplicaId::all(wanted);
        // A broker that was taken out between two runs must still pass on what it holds.
        ids.extend(self.plan.iter().flat_map(planned));
        self.reserve_ports(ids).await?;
        self.network = network;
        self.edits_accepted += 1;
        Ok(())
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
            added.insert(id, Replica { client_port, peer_port, child: None });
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

    /// Plans, and starts and stops processes to match.
    pub async fn converge(&mut self, plan_loop: &mut PlanLoop) -> Result<()> {
        let (network, saved) = (self.network.clone(), self.plan.clone());
        let (access, origins) = (self.access().await, &network.access().origins);
        let desired = Desired { network: Some(&network), saved: saved.as_ref(), access, origins };
        let Proposal { plan, pending, observed, .. } = plan_loop.pass(desired, self).await?;
        self.log(pending, plan.iter().flat_map(|plan| observed.faults(plan)).collect());
        plan.iter().flat_map(planned).for_each(|id| self.run(&id));
        join_all(self.removed.drain(..).map(Child::stop)).await;
        self.write_addresses()
    }

    async fn access(&mut self) -> Option<Access> {
        let (policy, keys) = (self.network.access(), self.token_keys.clone()?);
        self.passwords.follow(policy, self.plan.as_ref().and_then(|it| it.access.as_ref()));
        for (user, secret) in &policy.users {
            let file = self.secrets.as_ref().map(|it| it.join(&secret.name).join(&secret.key));
            let value = file.and_then(|file| fs::read(file).ok());
            self.passwords.update(user, value.map_or(Reading::NoSecret, Reading::Value)).await;
        }
        let passwords = self.passwords.planned();
        Some(Access { passwords, ..policy.planned(keys, Default::default()) })
    }

    /// Starts a replica, unless it is running.
    fn run(&mut self, id: &ReplicaId) {
        let Some(replica) = self.replicas.get_mut(id).filter(|it| it.child.is_none()) else {
            return;
        };
        let (label, addresses) = (id.label(), replica.addresses());
        let mut command = Command::new(&self.program);
        command.args(["broker", "--exit-with-stdin", "--name", &id.broker]);
        command.args(["--network", &self.network.id()]);
        command.args(["--control", &self.control.to_string()]);
        command.args(["--listen", &addresses.client, "--peer-listen", &addresses.peer]);
        command.arg("--data").arg(self.folder.of_replica(&label));
        command.args(["--replica", &id.number.to_string()]);
        if let Some(certificates) = &self.certificates {
            command.arg("--tls").arg(certificates.of_broker(&id.broker));
        }
        info!("broker {label} takes clients on {}", addresses.client);
        replica.child = Some(Child::start(label, command, self.pids.clone()));
    }

    fn save_state(&mut self, plan: &Plan) -> Result<()> {
        let ports = self.replicas.iter().map(|(id, it)| (id.label(), it.ports())).collect();
        if self.plan.as_ref() != Some(plan) || self.state.ports != ports {
            (self.state.plan, self.state.ports) = (Some(saved_plan::encode(plan)), ports);
            self.folder.save(&self.state)?;
            self.plan = Some(plan.clone());
        }
        Ok(())
    }

    /// Logs each fault, and what the manifest waits for, once for each time that it arises.
    fn log(&mut self, pending: Option<PendingChange>, faults: Vec<Fault>) {
        let warnings: Vec<_> = faults.into_iter().map(|fault| fault.message).collect();
        warnings.iter().filter(|it| !self.warnings.contains(it)).for_each(|it| error!("{it}"));
        match &pending {
            _ if pending == self.pending => {}
            Some(PendingChange { message, is_blocked: true, .. }) => error!("{message}"),
            Some(PendingChange { message, .. }) => info!("{message}"),
            None => info!("the manifest is in force"),
        }
        (self.warnings, self.pending) = (warnings, pending);
    }

    /// Waits until a process starts or ends, or the certificates are due for a look. Safe to
    /// cancel.
    pub async fn changed(&mut self) {
        tokio::select! {
            _ = self.pid_changes.changed() => {}
            () = sleep_until(self.certificates_due), if self.certificates.is_some() => {}
        }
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
        let brokers = self.plan.iter().flat_map(|plan| &plan.brokers);
        json!({"brokers": brokers.map(|broker| describe(&broker.name)).collect::<Value>()})
    }

    /// `None` until the manifest is in force, the network is whole and `network.json` says so.
    pub fn settled(&self) -> Option<Settled> {
        let (plan, observed) = (self.plan.as_ref()?, self.server.observe(&self.network.id()));
        let incarnations = observed.attached().map(|replica| replica.incarnation);
        (self.pending.is_none()
            && observed.is_settled(plan)
            && self.listing(&observed) == self.listed)
            .then(|| Settled(self.edits_accepted, incarnations.collect()))
    }

    /// Leaves how far each store has got, for the next run to judge it by.
    pub async fn stop(mut self) -> Result<()> {
        let children = self.replicas.values_mut().filter_map(|replica| replica.child.take());
        join_all(children.map(Child::stop)).await;
        let observed = self.server.observe(&self.network.id());
        let last =
            self.plan.as_ref().map(|it| planner::with_progress(it, &History::of(&observed, None)));
        last.map_or(Ok(()), |plan| self.save_state(&plan))
    }
}

impl Platform for LocalNetwork {
    type Error = anyhow::Error;

    fn addresses(&self, broker: &str, number: u32) -> Addresses {
        let replica = self.replicas.get(&ReplicaId { broker: broker.into(), number });
        replica.map(Replica::addresses).unwrap_or_default()
    }

    async fn provision(&mut self, proposal: &Proposal) -> Result<Provision> {
        let planned: Vec<_> = proposal.plan.iter().flat_map(planned).collect();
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
        self.save_state(plan)?;
        if let Some(certificates) = &self.certificates {
            certificates.keep(plan, &self.server)?;
            self.certificates_due = Instant::now() + certificates::LOOK_EVERY;
        }
        Ok(true)
    }
}

fn planned(plan: &Plan) -> Vec<ReplicaId> {
    ReplicaId::all(plan.brokers.iter().map(|broker| (&*broker.name, replica_count(broker))))
}
