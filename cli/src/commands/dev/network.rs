//! A network of local processes, kept in line with its manifest.

use std::{fs, path::PathBuf};

use anyhow::Result;
use spanmq_api::internal::v1::{Access, TokenKey};
use spanmq_control::{
    manifest::Network,
    observed::Fault,
    passwords::{PasswordHashes, Reading},
    plan_loop::{Desired, PlanLoop, Proposal},
    planner::{self, History, PendingChange},
    server::ControlServer,
};
use tokio::time::{Instant, sleep_until};
use tracing::{error, info};

use super::certificates;
use crate::local::LocalBrokers;

pub struct LocalNetwork {
    brokers: LocalBrokers,
    server: ControlServer,
    certificates_due: Instant,
    /// With none, the brokers ask for no tokens and `spec.access.rules` has no effect.
    token_keys: Option<Vec<TokenKey>>,
    /// A folder that stands in for the users' Secrets.
    secrets: Option<PathBuf>,
    passwords: PasswordHashes,
    edits_accepted: u64,
    pending: Option<PendingChange>,
    warnings: Vec<String>,
}

/// A state in which the network was whole: the edit in force, and each replica's incarnation.
#[derive(PartialEq)]
pub struct Settled(u64, Vec<u64>);

/// Sites take certificates, so without TLS every broker runs here.
pub fn as_run(network: Network, server: &ControlServer) -> Network {
    if server.has_tls() { network } else { network.without_sites() }
}

impl LocalNetwork {
    pub fn new(
        brokers: LocalBrokers,
        server: ControlServer,
        token_keys: Option<Vec<TokenKey>>,
        secrets: Option<PathBuf>,
    ) -> Self {
        let (passwords, edits_accepted, pending, warnings) = Default::default();
        let certificates_due = Instant::now();
        Self {
            brokers,
            server,
            certificates_due,
            token_keys,
            secrets,
            passwords,
            edits_accepted,
            pending,
            warnings,
        }
    }

    /// Makes `network` the one to converge on, or says why not and changes nothing.
    pub async fn accept(&mut self, network: Network) -> Result<(), String> {
        self.brokers.accept(as_run(network, &self.server)).await?;
        self.edits_accepted += 1;
        Ok(())
    }

    /// Plans, and starts and stops processes to match.
    pub async fn converge(&mut self, plan_loop: &mut PlanLoop) -> Result<()> {
        let (network, saved) = (self.brokers.network().clone(), self.brokers.plan().cloned());
        let (access, origins) = (self.access().await, &network.access().origins);
        let desired = Desired { network: Some(&network), saved: saved.as_ref(), access, origins };
        let Proposal { plan, pending, observed, .. } =
            plan_loop.pass(desired, &mut self.brokers).await?;
        self.server.set_addresses(&network.id(), self.brokers.exposed());
        if let Some((secrets, plan)) = self.brokers.secrets().zip(plan.as_ref()) {
            certificates::keep(secrets, plan, &self.server)?;
            self.certificates_due = Instant::now() + certificates::LOOK_EVERY;
        }
        self.log(pending, plan.iter().flat_map(|plan| observed.faults(plan)).collect());
        self.brokers.run().await
    }

    async fn access(&mut self) -> Option<Access> {
        let (policy, keys) = (self.brokers.network().access(), self.token_keys.clone()?);
        self.passwords.follow(policy, self.brokers.plan().and_then(|it| it.access.as_ref()));
        for (user, secret) in &policy.users {
            let file = self.secrets.as_ref().map(|it| it.join(&secret.name).join(&secret.key));
            let value = file.and_then(|file| fs::read(file).ok());
            self.passwords.update(user, value.map_or(Reading::NoSecret, Reading::Value)).await;
        }
        let passwords = self.passwords.planned();
        Some(Access { passwords, ..policy.planned(keys, Default::default()) })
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
            () = self.brokers.changed() => {}
            () = sleep_until(self.certificates_due), if self.server.has_tls() => {}
        }
    }

    /// `None` until the manifest is in force, the network is whole and `network.json` says so.
    pub fn settled(&self) -> Option<Settled> {
        let plan = self.brokers.plan()?;
        let observed = self.server.observe(&plan.network);
        let groups = plan.brokers_at("").filter_map(|broker| observed.replicas.get(&broker.name));
        let incarnations = groups.flat_map(|group| group.values()).map(|it| it.incarnation);
        (self.pending.is_none() && observed.is_settled(plan) && self.brokers.is_listed(&observed))
            .then(|| Settled(self.edits_accepted, incarnations.collect()))
    }

    /// Leaves how far each store has got, for the next run to judge it by.
    pub async fn stop(mut self) -> Result<()> {
        self.brokers.stop().await;
        let Some(plan) = self.brokers.plan() else { return Ok(()) };
        let observed = self.server.observe(&plan.network);
        self.brokers.save_state(&planner::with_progress(plan, &History::of(&observed, None)))
    }
}
