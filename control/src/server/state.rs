//! What the control server knows of its networks.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use spanmq_api::{
    internal::v1::{Overview, Plan, sites_client::SitesClient},
    v1::{BrokerInfo, Finding},
};
use spanmq_tls::{Answer, Asked, Credentials, Identity};
use tokio::sync::{Notify, watch};
use tonic::{Status, transport::Channel};

use super::roster::Roster;
use crate::observed::Observed;

#[derive(Default)]
pub struct State {
    pub networks: HashMap<String, NetworkEntry>,
    /// Networks whose brokers or sites have reported something new.
    pub changed: BTreeSet<String>,
    pub changes: Arc<Notify>,
    streams_opened: u64,
    /// The certificate that this server shows to each network's brokers.
    pub credentials: HashMap<String, Arc<Credentials>>,
    /// In the first cluster: each network's sites.
    pub rosters: HashMap<String, Roster>,
    /// At a site: the connection to each network's operator, while there is one.
    pub uplinks: HashMap<String, SitesClient<Channel>>,
}

pub struct NetworkEntry {
    pub observed: Observed,
    pub plans: watch::Sender<Arc<Plan>>,
    /// Hears of each change, for an agent to pass on.
    pub news: watch::Sender<()>,
    /// Why an edit of the manifest is stuck, for `spanmq doctor`.
    pub blocked: Option<String>,
    /// What the platform shows of the replicas, likewise.
    pub findings: Vec<Finding>,
    pub brokers: Vec<BrokerInfo>,
}

impl NetworkEntry {
    pub fn new(plan: Arc<Plan>) -> Self {
        let (observed, news, blocked, findings, brokers) = Default::default();
        Self { observed, plans: watch::Sender::new(plan), news, blocked, findings, brokers }
    }

    pub fn plan(&self) -> Arc<Plan> {
        self.plans.borrow().clone()
    }

    pub fn overview(&self) -> Overview {
        let mut overview = self.observed.overview(&self.plan(), self.blocked.clone());
        overview.findings.extend_from_slice(&self.findings);
        overview.brokers.extend_from_slice(&self.brokers);
        overview
    }
}

impl State {
    pub fn mark_changed(&mut self, network: &str) {
        self.networks.get(network).iter().for_each(|entry| entry.news.send_replace(()));
        self.changed.insert(network.into());
        self.changes.notify_one();
    }

    pub fn next_stream(&mut self) -> u64 {
        self.streams_opened += 1;
        self.streams_opened
    }

    /// Who this server is to a network's brokers: its operator, or a site's agent.
    pub fn identity(&self, network: &str) -> Identity {
        let certified = self.credentials.get(network).map(|it| it.identity().clone());
        certified.unwrap_or_else(|| Identity::operator(network))
    }

    pub fn answer(&self, asked: &Asked) -> Option<Answer> {
        match asked {
            Asked::Party(_) => self.credentials.get(asked.network()).cloned().map(Answer::Party),
            Asked::Registrar { network, ca } => {
                self.rosters.get(network)?.registrar(*ca).map(Answer::Registrar)
            }
        }
    }

    /// A network's entry with its sites, which have both only in the first cluster.
    pub fn with_sites(
        &mut self,
        network: &str,
    ) -> Result<(&mut NetworkEntry, &mut Roster), Status> {
        self.networks
            .get_mut(network)
            .zip(self.rosters.get_mut(network))
            .ok_or_else(no_such_network)
    }
}

pub fn no_such_network() -> Status {
    Status::unavailable("this operator stands by, or has no such network")
}
