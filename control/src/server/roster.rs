//! One network's sites, as the control server of the first cluster holds them.
//!
//! A call changes the registry in memory, and waits until the platform has stored that. So no site
//! or plan relies on what a restart would forget. Only shutting out takes effect at once.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::SystemTime,
};

use spanmq_api::internal::v1::Plan;
use spanmq_tls::{Chain, Digest, Registrar};
use tokio::sync::watch;

use crate::{
    manifest::Network,
    observed::Observed,
    pki::{Authority, Error},
    sites::{Registry, signer_digest},
};

pub struct Roster {
    network: String,
    /// As it is to be stored.
    pub registry: Registry,
    pub stored: watch::Sender<Registry>,
    /// The newest CA.
    pub authority: Arc<Authority>,
    /// The one that sites are told of. It lags until the certificate that they would ask for is stored.
    pub announced: Option<Arc<Authority>>,
    /// The last manifest that was valid.
    pub manifest: Option<Arc<Network>>,
    /// The open stream of each site that has one.
    pub streams: BTreeMap<String, Attached>,
    /// Tells the streams that their assignments may have changed.
    pub news: watch::Sender<()>,
    chains: Vec<(u64, Chain)>,
    members: Arc<BTreeSet<Digest>>,
}

pub struct Attached {
    pub stream: u64,
    pub instance: u64,
    pub key: Digest,
}

impl Roster {
    pub fn new(network: &str, registry: Registry, authority: Authority) -> Self {
        let (stored, announced, manifest, streams, news, chains, members) = Default::default();
        let (network, authority) = (network.into(), authority.into());
        Self {
            network,
            registry,
            stored,
            authority,
            announced,
            manifest,
            streams,
            news,
            chains,
            members,
        }
    }

    /// With a CA that it has no certificate from, it shows the latest, and the caller says why that fails.
    pub fn registrar(&self, ca: u64) -> Option<Registrar> {
        let (_, chain) = self.chains.iter().find(|it| it.0 == ca).or(self.chains.last())?;
        Some(Registrar { chain: chain.clone(), members: self.members.clone() })
    }

    pub fn is_stored(&self) -> bool {
        self.registry == *self.stored.borrow()
    }

    /// Takes what the platform holds now.
    pub fn read(&mut self, stored: Registry, authority: Authority) {
        if *self.stored.borrow() != stored {
            self.chains = stored.chains();
            self.stored.send_replace(stored);
            self.news.send_replace(());
        }
        self.authority = authority.into();
        let is_new = self.announced.as_ref().map(|it| it.fingerprint())
            != Some(self.authority.fingerprint());
        if is_new && self.stored.borrow().knows(&signer_digest(&self.authority)) {
            self.announced = Some(self.authority.clone());
            self.news.send_replace(());
        }
    }

    /// Brings the registry in line with the plan and the CA.
    pub fn tend(&mut self, plan: Option<&Plan>, now: SystemTime) -> Result<(), Error> {
        if let Some(plan) = plan {
            self.registry.keep_only(&plan.sites.iter().map(|site| site.name.as_str()).collect());
        }
        self.count_members();
        self.registry.certify(&self.network, &self.authority, now)
    }

    fn count_members(&mut self) {
        let members = self.registry.members().map(|(_, key)| key).collect();
        if *self.members != members {
            self.members = Arc::new(members);
            self.news.send_replace(());
        }
    }

    /// Shows the planner who is invited and who has joined. Says whether that has changed.
    pub fn show(&self, observed: &mut Observed) -> bool {
        let (stored, mut has_changed) = (self.stored.borrow(), false);
        let invited: BTreeMap<_, _> = stored.invited().collect();
        observed.sites.retain(|name, _| invited.contains_key(name.as_str()));
        for (name, until) in invited {
            let (status, member) =
                (observed.sites.entry(name.into()).or_default(), stored.member_of(name));
            has_changed |= (status.member, status.invited_until) != (member, until);
            (status.member, status.invited_until) = (member, until);
        }
        has_changed
    }
}
