//! The planning loop of one network: observe, decide, provision, save, and only then publish.
//!
//! The operator, `spanmq dev` and the tests all run [`PlanLoop::pass`], each on its own
//! [`Platform`]. A site runs [`PlanLoop::follow`]. Nothing else can send a plan to brokers.

use std::{collections::BTreeSet, time::Instant};

use prost::bytes::Bytes;
use spanmq_api::internal::v1::{Access, Plan, PlannedBroker, TokenKey};
use tokio::time::timeout_at;

use crate::{
    manifest::Network,
    observed::Observed,
    planner::{self, Addresses, History, PendingChange, health::HealthTracker},
    server::ControlServer,
};

/// Where a network's brokers run, and where its plan is saved.
pub trait Platform {
    type Error;

    fn addresses(&self, broker: &str, replica: u32) -> Addresses;

    /// Makes what the proposed plan needs, so that no plan leads through a broker that cannot run.
    fn provision(
        &mut self,
        proposal: &Proposal,
    ) -> impl Future<Output = Result<Provision, Self::Error>> + Send;

    /// Stores the plan, and returns whether brokers may have it.
    fn save(
        &mut self,
        proposal: &Proposal,
    ) -> impl Future<Output = Result<bool, Self::Error>> + Send;
}

/// What came of [`Platform::provision`].
pub enum Provision {
    Done,
    /// The running plan stays, with only its dead bridges, stores and access rules updated.
    Refused,
    /// There are new addresses, so the plan must be made again.
    Replan,
}

/// The input of one pass.
pub struct Desired<'a> {
    /// `None` while the manifest is invalid.
    pub network: Option<&'a Network>,
    pub saved: Option<&'a Plan>,
    /// With none, the brokers ask for no tokens.
    pub access: Option<Access>,
    /// Of the web pages that may connect.
    pub origins: &'a [String],
}

/// The input of one pass at a site.
#[derive(Default)]
pub struct Given<'a> {
    pub site: &'a str,
    /// From the first cluster. `None` until one has come in this run.
    pub plan: Option<&'a Plan>,
    pub saved: Option<&'a Plan>,
    /// Those of the site's own cluster. A machine has none.
    pub keys: Vec<TokenKey>,
    pub metrics_token_sha256: Bytes,
}

impl Given<'_> {
    /// The newest plan, with what only the site knows. `latest` is the one that its brokers may have.
    fn fill_in(&self, latest: Option<&Plan>, platform: &impl Platform) -> Option<Plan> {
        let given = self.plan.filter(|given| latest.is_none_or(|it| it.epoch <= given.epoch));
        let mut plan = given.or(latest)?.clone();
        for broker in plan.brokers.iter_mut().filter(|it| it.site == self.site) {
            planner::address(broker, |name, number| platform.addresses(name, number));
        }
        if let Some(access) = &mut plan.access {
            access.keys.clone_from(&self.keys);
            access.metrics_token_sha256 = self.metrics_token_sha256.clone();
        }
        if let Some(latest) = latest.filter(|it| it.epoch == plan.epoch) {
            plan.revision = latest.revision;
            plan.revision += u64::from(plan != *latest);
        }
        Some(plan)
    }
}

/// What one pass has seen and decided.
#[derive(Default)]
pub struct Proposal {
    pub observed: Observed,
    /// The latest plan before this pass.
    pub running: Option<Plan>,
    /// The plan for the manifest, or after [`Provision::Refused`] the updated running one.
    pub plan: Option<Plan>,
    pub pending: Option<PendingChange>,
    /// Brokers that neither the operator nor their neighbours hear.
    pub absent: BTreeSet<String>,
}

impl Proposal {
    /// Whether nobody hears a replica, though others are there to. That it is not attached proves
    /// nothing by itself: the operator may be the one that is new, or cut off.
    pub fn is_silent(&self, broker: &PlannedBroker, number: u32) -> bool {
        let has_witness =
            self.observed.leader(&broker.name).is_some() || self.absent.contains(&broker.name);
        has_witness && !self.observed.is_heard(broker, number)
    }
}

pub struct PlanLoop {
    server: ControlServer,
    /// `NAMESPACE/NAME`.
    network: String,
    health: HealthTracker,
}

impl PlanLoop {
    pub fn new(server: &ControlServer, network: String) -> Self {
        Self { server: server.clone(), network, health: HealthTracker::default() }
    }

    /// Takes the network one step towards `desired`. After an error nothing has been published.
    pub async fn pass<P: Platform>(
        &mut self,
        desired: Desired<'_>,
        platform: &mut P,
    ) -> Result<Proposal, P::Error> {
        let Desired { network, saved, access, origins } = desired;
        let mut proposal =
            Proposal { observed: self.server.observe(&self.network), ..Proposal::default() };
        let history = History {
            access,
            origins,
            ..self.health.history(&proposal.observed, saved, Instant::now())
        };
        proposal.running = history.latest().cloned();
        proposal.absent.clone_from(&history.assessment.absent);
        let mut provision = Provision::Replan;
        while let Provision::Replan = provision {
            if let Some(network) = network {
                let (plan, pending) =
                    planner::decide(network, &history, |it, n| platform.addresses(it, n));
                (proposal.plan, proposal.pending) = (Some(plan), pending);
            }
            provision = platform.provision(&proposal).await?;
        }
        if let Provision::Refused = provision {
            proposal.plan = planner::keep(&history);
        }
        if platform.save(&proposal).await?
            && let Some(plan) = &proposal.plan
        {
            self.server.publish(plan.clone(), network);
        }
        let blocked = proposal.pending.as_ref().filter(|it| it.is_blocked);
        self.server.set_blocked(&self.network, blocked.map(|it| it.message.clone()));
        Ok(proposal)
    }

    /// The same at a site, which decides nothing. A plan goes out even if the platform refuses to
    /// provide for it, since it may take a grant away.
    pub async fn follow<P: Platform>(
        &mut self,
        given: Given<'_>,
        platform: &mut P,
    ) -> Result<Proposal, P::Error> {
        let observed = self.server.observe(&self.network);
        let History { in_force, assessment, .. } =
            self.health.history(&observed, given.saved, Instant::now());
        let known = in_force.into_iter().chain(given.saved);
        let running = known.max_by_key(|plan| (plan.epoch, plan.revision)).cloned();
        let mut proposal =
            Proposal { running, absent: assessment.absent, observed, ..Proposal::default() };
        loop {
            proposal.plan = given.fill_in(proposal.running.as_ref(), platform);
            if !matches!(platform.provision(&proposal).await?, Provision::Replan) {
                break;
            }
        }
        if platform.save(&proposal).await?
            && let Some(plan) = &proposal.plan
        {
            self.server.publish(plan.clone(), None);
        }
        Ok(proposal)
    }

    /// When another pass is due, even if no broker reports anything.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.health.next_deadline()
    }

    /// Waits until another pass is due, on a server that has only this network. Safe to cancel.
    pub async fn changed(&self) {
        match self.next_deadline() {
            Some(moment) => _ = timeout_at(moment.into(), self.server.changed()).await,
            None => _ = self.server.changed().await,
        }
    }
}
