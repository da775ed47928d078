//! The control server: plans go down to brokers and sites, and their reports come up.

mod brokers;
mod claims;
mod joining;
mod reports;
mod roster;
mod site_session;
mod sites;
mod state;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use spanmq_api::{
    internal::v1::{
        Plan, SiteReport, control_server, sites_client::SitesClient, sites_server::SitesServer,
    },
    v1::{BrokerInfo, Finding},
};
use spanmq_tls::{Credentials, Directory, Peer};
use tokio::{net::TcpListener, sync::watch};
use tonic::transport::{Channel, Server};

use self::{
    brokers::BrokerService,
    roster::Roster,
    sites::SiteService,
    state::{NetworkEntry, State},
};
use crate::{
    manifest::Network,
    observed::Observed,
    pki::{self, Files, Inventory, Location},
    sites::Registry,
    tokens::TokenReviewer,
};

/// A broker or a site that vanishes without closing its connection is detached after these two.
const PING_AFTER: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(4);
/// Of one site, with all its replicas.
const MAX_REPORT_BYTES: usize = 1 << 20;

/// Holds each network's latest plan and its brokers' reports. Clones share one state.
#[derive(Clone, Default)]
pub struct ControlServer {
    state: Arc<Mutex<State>>,
    reviewer: Option<Arc<TokenReviewer>>,
    has_tls: bool,
}

impl ControlServer {
    /// A server that requires brokers' certificates. It admits no broker of a network until it has
    /// that network's [CA](Self::take_inventory), or an agent has given it a certificate.
    pub fn with_tls() -> Self {
        Self { has_tls: true, ..Self::default() }
    }

    pub fn has_tls(&self) -> bool {
        self.has_tls
    }

    /// Sets the certificate for the network that it names. Open connections are not affected.
    pub(crate) fn set_credentials(&self, credentials: Credentials) {
        let network = credentials.identity().network.clone();
        self.state.lock().credentials.insert(network, credentials.into());
    }

    /// Takes a network's CA and its record of sites, as the platform holds them. If it gives files,
    /// write them to [`Location::Sites`] and call it again.
    pub fn take_inventory(
        &self,
        network: &str,
        inventory: &Inventory,
        now: SystemTime,
    ) -> Result<Option<Files>, pki::Error> {
        let Some(authority) = inventory.authority()? else { return Ok(None) };
        inventory
            .operator_credentials(network, now)
            .into_iter()
            .for_each(|it| self.set_credentials(it));
        let (stored, state) =
            (Registry::read(inventory.0.get(&Location::Sites))?, &mut *self.state.lock());
        let roster = (state.rosters.entry(network.into()))
            .or_insert_with(|| Roster::new(network, stored.clone(), authority.clone()));
        roster.read(stored, authority);
        let entry = state.networks.get_mut(network);
        roster.tend(entry.as_ref().map(|it| it.plan()).as_deref(), now)?;
        let files = (!roster.is_stored()).then(|| roster.registry.files());
        if entry.is_some_and(|entry| roster.show(&mut entry.observed)) {
            state.mark_changed(network);
        }
        Ok(files)
    }

    /// Whether [`Self::take_inventory`] has something to write, which a site or a person waits for.
    pub fn has_sites_to_store(&self, network: &str) -> bool {
        self.state.lock().rosters.get(network).is_some_and(|roster| !roster.is_stored())
    }

    /// Without a reviewer, no token passes a review.
    pub fn with_reviewer(self, reviewer: TokenReviewer) -> Self {
        Self { reviewer: Some(reviewer.into()), ..self }
    }

    /// Sends a plan, which must have been saved, to its brokers, and to sites with their parts of
    /// `manifest`. Until a network has a plan here they are refused with `UNAVAILABLE`, as they
    /// always are by an operator on standby.
    pub(crate) fn publish(&self, plan: Plan, manifest: Option<&Network>) {
        let (plan, state) = (Arc::new(plan), &mut *self.state.lock());
        let entry = (state.networks.entry(plan.network.clone()))
            .or_insert_with(|| NetworkEntry::new(plan.clone()));
        if entry.observed.sent.as_ref() != Some(&plan) {
            entry.observed.follow(plan.clone());
            entry.plans.send_replace(plan.clone());
        }
        let Some(roster) = state.rosters.get_mut(&plan.network) else { return };
        if let Some(new) = manifest
            && roster.manifest.as_ref().is_none_or(|old| old.given() != new.given())
        {
            roster.manifest = Some(new.clone().into());
            roster.news.send_replace(());
        }
        // A failure shows when the inventory is next taken.
        let (was_stored, _) = (roster.is_stored(), roster.tend(Some(&plan), SystemTime::now()));
        if roster.show(&mut entry.observed) || was_stored && !roster.is_stored() {
            state.mark_changed(&plan.network);
        }
    }

    pub(crate) fn set_blocked(&self, network: &str, why: Option<String>) {
        if let Some(entry) = self.state.lock().networks.get_mut(network) {
            entry.blocked = why;
        }
    }

    /// Sets what `spanmq doctor` and `spanmq topology` are told of where the replicas run.
    pub fn describe(&self, network: &str, brokers: Vec<BrokerInfo>, findings: Vec<Finding>) {
        if let Some(entry) = self.state.lock().networks.get_mut(network) {
            (entry.brokers, entry.findings) = (brokers, findings);
        }
    }

    /// Sets the HOST:PORT that the platform has given to exposed brokers, by their names.
    pub fn set_addresses(&self, network: &str, addresses: BTreeMap<String, String>) {
        let mut state = self.state.lock();
        let Some(entry) = state.networks.get_mut(network) else { return };
        let known = &mut entry.observed.addresses;
        if addresses.iter().any(|(broker, address)| known.get(broker) != Some(address)) {
            known.extend(addresses);
            state.mark_changed(network);
        }
    }

    /// Ends the streams of a network that is gone.
    pub fn forget(&self, network: &str) {
        let mut state = self.state.lock();
        state.networks.remove(network);
        state.credentials.remove(network);
        state.rosters.remove(network);
    }

    pub fn observe(&self, network: &str) -> Observed {
        self.state
            .lock()
            .networks
            .get(network)
            .map(|entry| entry.observed.clone())
            .unwrap_or_default()
    }

    /// Waits for a network in which more than counters and progress has changed. Each change goes
    /// to one caller only. Safe to cancel.
    pub async fn changed(&self) -> String {
        let changes = self.state.lock().changes.clone();
        loop {
            if let Some(network) = self.state.lock().changed.pop_first() {
                return network;
            }
            changes.notified().await;
        }
    }

    /// Serves brokers and sites until the future is dropped, and gRPC health for the kubelet.
    pub fn serve(
        &self,
        listener: TcpListener,
    ) -> BoxFuture<'static, Result<(), tonic::transport::Error>> {
        let (_reporter, health) = tonic_health::server::health_reporter();
        let state = self.state.clone();
        let directory: Directory = Arc::new(move |asked| state.lock().answer(asked?));
        let incoming =
            spanmq_tls::accept(spanmq_tls::sockets(listener), self.has_tls.then_some(directory));
        let brokers = BrokerService { state: self.state.clone(), reviewer: self.reviewer.clone() };
        let router = Server::builder()
            .http2_keepalive_interval(Some(PING_AFTER))
            .http2_keepalive_timeout(Some(PING_TIMEOUT))
            .add_service(health)
            .add_service(control_server::ControlServer::with_interceptor(
                brokers,
                Peer::admit_brokers,
            ))
            .add_service(
                SitesServer::new(SiteService(self.state.clone()))
                    .max_decoding_message_size(MAX_REPORT_BYTES),
            );
        Box::pin(router.serve_with_incoming(incoming))
    }
}

/// For the agent of a site, whose brokers attach to this server.
impl ControlServer {
    /// Makes [`Self::changed`] give this network.
    pub(crate) fn wake(&self, network: &str) {
        self.state.lock().mark_changed(network);
    }

    pub(crate) fn set_uplink(&self, network: &str, uplink: Option<SitesClient<Channel>>) {
        let uplinks = &mut self.state.lock().uplinks;
        match uplink {
            Some(uplink) => uplinks.insert(network.into(), uplink),
            None => uplinks.remove(network),
        };
    }

    /// What there is to pass on, and what hears of the next change to more than counters.
    pub(crate) fn to_relay(&self, network: &str) -> Option<(SiteReport, watch::Receiver<()>)> {
        let state = self.state.lock();
        let NetworkEntry { observed, findings, brokers, news, .. } = state.networks.get(network)?;
        let replicas = (observed.replicas.iter())
            .flat_map(|(broker, group)| group.values().map(|it| reports::relayed(broker, it)));
        let report = SiteReport {
            replicas: replicas.collect(),
            addresses: observed.addresses.clone(),
            findings: findings.clone(),
            brokers: brokers.clone(),
            ..SiteReport::default()
        };
        Some((report, news.subscribe()))
    }
}
