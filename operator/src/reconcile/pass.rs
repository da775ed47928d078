//! Kubernetes as the planning loop's platform, for one pass over one network: certificates and
//! children, then the status with the plan in it, and last the pruning.

use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use kube::{Client, Resource, api::DynamicObject, runtime::events::Recorder};
use serde::Deserialize;
use serde_json::json;
use spanmq_api::internal::v1::{Access, Plan};
use spanmq_control::{
    manifest::Network,
    plan_loop::{Platform, Proposal, Provision},
    planner::Addresses,
    server::ControlServer,
};
use tracing::{info, warn};

use crate::{
    Config,
    api::{Kind, post_params},
    certificates::{self, Certificates},
    children::{self, ApplyCache, Workload},
    metrics::{NetworkMetrics, SharedMetrics},
    owner::{Failure, Owner},
    status::{Cause, Outcome, Status, events},
};

/// Counters alone are written no more often than this.
const COUNTER_PERIOD: Duration = Duration::from_secs(30);
/// And how far a move has got, no more often than this.
const MOVE_PERIOD: Duration = Duration::from_secs(2);
/// How long brokers have to find a new leader before their absence goes into status.
const ATTACH_GRACE: Duration = Duration::from_secs(15);

/// What the passes over all networks share.
pub struct Cluster {
    pub client: Client,
    pub config: Config,
    pub server: ControlServer,
    pub recorder: Recorder,
    pub metrics: SharedMetrics,
}

/// A `BrokerNetwork`, as it was read.
pub struct Input<'a> {
    pub object: &'a DynamicObject,
    pub owner: Owner,
    pub network: Result<Network, Cause>,
    pub saved: Option<Plan>,
    pub access: Access,
    pub is_paused: bool,
    /// A later release wrote the saved plan, which must never be written over.
    pub has_newer_plan: bool,
}

/// What one pass over a network leaves for the next.
pub struct NetworkCache {
    /// Until then, a broker that is not attached may only be looking for this operator.
    pub grace_ends: Instant,
    status_written: Instant,
    applied: ApplyCache,
    certificates: Certificates,
}

impl NetworkCache {
    pub fn new() -> Self {
        let (now, (applied, certificates)) = (Instant::now(), Default::default());
        Self { grace_ends: now + ATTACH_GRACE, status_written: now, applied, certificates }
    }
}

pub struct Pass<'a> {
    cluster: &'a Cluster,
    input: &'a Input<'a>,
    cache: &'a mut NetworkCache,
    /// What is left of `ATTACH_GRACE`.
    grace: Duration,
    old: Status,
    outcome: Outcome,
    /// `None` unless the children were applied.
    workload: Option<Workload>,
    /// How soon the status may be due for writing.
    delay: Duration,
}

impl<'a> Pass<'a> {
    pub fn new(cluster: &'a Cluster, input: &'a Input, cache: &'a mut NetworkCache) -> Self {
        let old = Status::deserialize(&input.object.data["status"]).unwrap_or_default();
        let grace = cache.grace_ends.saturating_duration_since(Instant::now());
        let (outcome, workload, delay) = (Outcome::Paused, None, COUNTER_PERIOD);
        Self { cluster, input, cache, grace, old, outcome, workload, delay }
    }

    /// Prunes what the published plan has no use for. Returns how soon another pass is due.
    pub async fn finish(self, proposal: &Proposal) -> kube::Result<Duration> {
        // If the status was lost, only the brokers' plan knows of one that is still draining.
        let has_heard = self.grace.is_zero() && proposal.observed.attached().next().is_some();
        if has_heard && let Some((workload, plan)) = self.workload.zip(proposal.plan.as_ref()) {
            self.cache.certificates.prune(&self.input.owner, plan).await?;
            workload.prune().await?;
        }
        let grace = (!self.grace.is_zero()).then_some(self.grace);
        Ok(grace
            .into_iter()
            .chain(self.cache.certificates.next_deadline())
            .fold(self.delay, Duration::min))
    }

    /// An API error fails the pass, unless the access rules have changed: a revocation must not
    /// wait for other objects, which the next pass tries again.
    fn refuse(&self, failure: Failure) -> kube::Result<Cause> {
        let Input { saved, access, .. } = self.input;
        let changes_access = saved.as_ref().is_some_and(|it| it.access.as_ref() != Some(access));
        match failure {
            Failure::Api(error) if !changes_access => Err(error),
            failure => Ok(failure.into_cause()),
        }
    }

    async fn apply(&mut self, proposal: &Proposal) -> kube::Result<Outcome> {
        let (Cluster { config, server, .. }, Input { object, owner, .. }) =
            (self.cluster, self.input);
        let (running, observed) = (proposal.running.as_ref(), &proposal.observed);
        let next = proposal.plan.as_ref().filter(|_| !self.input.is_paused);
        let scope = certificates::Scope { server, object, owner, running, next, observed };
        let uncertified = self.cache.certificates.keep(scope).await.err();
        let uncertified = uncertified.map(|failure| self.refuse(failure)).transpose()?;
        let network = match &self.input.network {
            Ok(network) => network,
            Err(cause) => return Ok(Outcome::Refused(cause.clone())),
        };
        let cache = &mut self.cache.applied;
        // The rules must reach the brokers even if this fails.
        let unmet = children::apply_access(owner, network, cache).await.err();
        // A pod must not mount a Secret that is somebody else's.
        if let Some(cause) = uncertified {
            return Ok(Outcome::Refused(cause));
        }
        let Some(plan) = next else { return Ok(Outcome::Paused) };
        let scope = children::Scope { config, owner, network, plan, running, observed };
        match Workload::apply(scope, &self.old.image, cache).await {
            Ok((workload, mut outstanding)) => {
                outstanding.pending = proposal.pending.clone();
                outstanding.shortfall = outstanding.shortfall.or(unmet.map(Failure::into_cause));
                self.workload = Some(workload);
                Ok(Outcome::Applied(outstanding))
            }
            Err(failure) => self.refuse(failure).map(Outcome::Refused),
        }
    }

    /// Fails with a conflict unless the object is still as it was read. So two operators that both
    /// think they lead cannot send different plans under one epoch.
    async fn write_status(&mut self, status: &Status) -> kube::Result<()> {
        let (owner, mut object) = (&self.input.owner, self.input.object.clone());
        object.data["status"] = json!(status);
        owner.api(Kind::BrokerNetwork).replace_status(&owner.name, &post_params(), &object).await?;
        self.cache.status_written = Instant::now();

        let reference = object.object_ref(&Kind::BrokerNetwork.resource());
        for event in events(&self.old, status) {
            let note = event.note.as_deref().unwrap_or_default();
            info!(network = owner.id(), reason = event.reason, "{note}");
            if let Err(error) = self.cluster.recorder.publish(&event, &reference).await {
                warn!("cannot record an event: {error}");
            }
        }
        Ok(())
    }
}

impl Platform for Pass<'_> {
    type Error = kube::Error;

    fn addresses(&self, broker: &str, replica: u32) -> Addresses {
        children::addresses(&self.input.owner, broker, replica)
    }

    async fn provision(&mut self, proposal: &Proposal) -> kube::Result<Provision> {
        self.outcome = self.apply(proposal).await?;
        Ok(if self.workload.is_some() { Provision::Done } else { Provision::Refused })
    }

    async fn save(&mut self, Proposal { plan, observed, .. }: &Proposal) -> kube::Result<bool> {
        let (input, old) = (self.input, &self.old);
        let plan = plan.as_ref().filter(|_| !input.has_newer_plan);
        let generation = input.object.metadata.generation.unwrap_or_default();
        let mut status = old.next(generation, plan, observed, &self.outcome, Timestamp::now());
        if let Some(workload) = &self.workload {
            status.image = workload.image_to_keep.clone();
        }
        if let Some(certificates) = &self.cache.certificates.status {
            status.certificates = certificates.clone();
        }
        let is_awaiting_brokers = !self.grace.is_zero()
            && (generation, plan) == (old.observed_generation, input.saved.as_ref())
            && old.misses_a_broker(observed);
        let metrics = NetworkMetrics::of(if is_awaiting_brokers { old } else { &status });
        let period = if status.moves == old.moves { COUNTER_PERIOD } else { MOVE_PERIOD };
        let wait = if is_awaiting_brokers {
            self.grace
        } else if status.without_counters() == old.without_counters() {
            period.saturating_sub(self.cache.status_written.elapsed())
        } else {
            Duration::ZERO
        };
        if !wait.is_zero() {
            self.delay = wait;
        } else if status != *old {
            self.write_status(&status).await?;
        }
        if !status.moves.is_empty() {
            self.delay = self.delay.min(MOVE_PERIOD);
        }
        self.cluster.metrics.lock().networks.insert(input.owner.id(), metrics);
        Ok(plan.is_some())
    }
}
