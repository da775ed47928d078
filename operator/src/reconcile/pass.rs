//! Kubernetes as the planning loop's platform, for one pass over one network: certificates and
//! children, then the plan and the status, and last the Services' endpoints and the pruning.

use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use kube::{
    Client, Resource,
    runtime::events::{Event, EventType, Recorder},
};
use serde::Deserialize;
use serde_json::json;
use spanmq_api::{internal::v1::Plan, v1::Finding};
use spanmq_control::{
    observed::Observed,
    plan_loop::{Platform, Proposal, Provision},
    planner::Addresses,
    server::ControlServer,
};
use tracing::{info, warn};
use xxhash_rust::xxh3::xxh3_64;

use super::input::{Input, Reading};
use crate::{
    Config,
    api::{Kind, is_conflict, post_params},
    certificates::{self, Certificates},
    children::{self, ApplyCache, Workload},
    local,
    metrics::{NetworkMetrics, SharedMetrics},
    names,
    owner::Failure,
    plan_store::PlanStore,
    pod_options::PodOptions,
    site::is_on_its_way,
    status::{
        Cause, Outcome, Status, events,
        findings::{Survey, is_outage},
    },
};

/// Counters alone are written no more often than this.
const COUNTER_PERIOD: Duration = Duration::from_secs(30);
/// And how far a move has got, no more often than this.
const MOVE_PERIOD: Duration = Duration::from_secs(2);
/// How long brokers have to find a new leader before their absence goes into status.
const ATTACH_GRACE: Duration = Duration::from_secs(15);
/// And how long they have to take a new plan, before they count as not ready for lack of it.
const HANDOUT_GRACE: Duration = Duration::from_secs(2);
/// How often a pod that waits for a node is looked at, since its placement may be relaxed.
const PENDING_PERIOD: Duration = Duration::from_secs(5);

/// What the passes over all networks share.
pub struct Cluster {
    pub client: Client,
    pub config: Config,
    pub server: ControlServer,
    pub recorder: Recorder,
    pub metrics: SharedMetrics,
}

/// What one pass over a network leaves for the next.
pub struct NetworkCache {
    /// Until then, a broker that is not attached may only be looking for this operator.
    pub grace_ends: Instant,
    status_written: Instant,
    /// Since when some broker has lacked the latest plan.
    handout_began: Option<Instant>,
    options: Option<PodOptions>,
    applied: ApplyCache,
    pub certificates: Certificates,
}

impl NetworkCache {
    pub fn new() -> Self {
        let (now, (handout_began, options, applied, certificates)) =
            (Instant::now(), Default::default());
        Self {
            grace_ends: now + ATTACH_GRACE,
            status_written: now,
            handout_began,
            options,
            applied,
            certificates,
        }
    }
}

pub struct Pass<'a> {
    cluster: &'a Cluster,
    input: &'a Input<'a>,
    cache: &'a mut NetworkCache,
    store: &'a mut PlanStore,
    /// Whether the plan has been saved, and so published.
    pub is_saved: bool,
    findings: Vec<Finding>,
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
    pub fn new(
        cluster: &'a Cluster,
        input: &'a Input,
        cache: &'a mut NetworkCache,
        store: &'a mut PlanStore,
    ) -> Self {
        let old = Status::deserialize(&input.reading.object.data["status"]).unwrap_or_default();
        let grace = cache.grace_ends.saturating_duration_since(Instant::now());
        let (outcome, workload, delay) = (Outcome::Paused, None, COUNTER_PERIOD);
        let (is_saved, findings) = Default::default();
        Self {
            cluster,
            input,
            cache,
            store,
            is_saved,
            findings,
            grace,
            old,
            outcome,
            workload,
            delay,
        }
    }

    /// Prunes what the published plan has no use for. Returns how soon another pass is due.
    pub async fn finish(self, whole: &Proposal) -> kube::Result<Duration> {
        let proposal = &self.input.part_of(whole);
        let (Reading { owner, pods, .. }, places) =
            (&self.input.reading, self.survey(proposal).places());
        self.cluster.server.describe(&owner.id(), places, self.findings);
        if let Some(workload) = &self.workload {
            self.cluster.server.set_addresses(&owner.id(), workload.addresses.clone());
        }
        children::drop_bad_pods(owner, pods, proposal).await?;
        // If the saved plan was lost, only the brokers' knows of one that is still draining.
        let has_heard =
            self.is_saved && self.grace.is_zero() && proposal.observed.attached().next().is_some();
        // A volume may go with its StatefulSet, and those of a removed site are to stay.
        let may_prune = has_heard && self.input.removal(whole).is_none();
        if may_prune && let Some((workload, plan)) = self.workload.zip(proposal.plan.as_ref()) {
            self.cache.certificates.prune(&self.input.reading.owner, plan).await?;
            workload.prune().await?;
        }
        let grace = (!self.grace.is_zero()).then_some(self.grace);
        Ok(grace
            .into_iter()
            .chain(self.cache.certificates.next_deadline())
            .chain(pods.0.values().any(|pod| pod.unschedulable.is_some()).then_some(PENDING_PERIOD))
            .fold(self.delay, Duration::min))
    }

    fn survey<'b>(&self, proposal: &'b Proposal) -> Survey<'b>
    where
        'a: 'b,
    {
        let Reading { pods, nodes, .. } = &self.input.reading;
        Survey { proposal, pods, nodes, is_warm: self.grace.is_zero(), now: Timestamp::now() }
    }

    /// An API error fails the pass, unless the access rules have changed: a revocation must not
    /// wait for other objects, which the next pass tries again.
    fn refuse(&self, failure: Failure) -> kube::Result<Cause> {
        let Input { reading: Reading { saved, .. }, access, .. } = self.input;
        let changes_access = saved.as_ref().is_some_and(|it| it.access.as_ref() != Some(access));
        match failure {
            Failure::Api(error) if !changes_access => Err(error),
            failure => Ok(failure.into_cause()),
        }
    }

    /// Why the brokers may lack their certificates.
    async fn certify(&mut self, whole: &Proposal) -> kube::Result<Option<Cause>> {
        let Reading { object, owner, claims, is_paused, .. } = &self.input.reading;
        let (running, observed) = (whole.running.as_ref(), &whole.observed);
        let (server, next) = (&self.cluster.server, whole.plan.as_ref().filter(|_| !is_paused));
        let scope = certificates::Scope { server, object, owner, running, next, observed, claims };
        let certificates = &mut self.cache.certificates;
        if self.input.standing.is_some() {
            certificates.hand_over(scope).await;
            return Ok(None);
        }
        certificates.keep(scope).await.err().map(|failure| self.refuse(failure)).transpose()
    }

    async fn apply(&mut self, whole: &Proposal) -> kube::Result<Outcome> {
        let (uncertified, proposal) = (self.certify(whole).await?, &self.input.part_of(whole));
        let (Cluster { client, config, .. }, Reading { owner, pods, claims, nodes, .. }) =
            (self.cluster, &self.input.reading);
        let (running, observed) = (proposal.running.as_ref(), &proposal.observed);
        let next = proposal.plan.as_ref().filter(|_| !self.input.reading.is_paused);
        let network = match &self.input.network {
            Ok(network) => network,
            Err(cause) if is_on_its_way(cause) => return Ok(Outcome::Joining(cause.clone())),
            Err(cause) => return Ok(Outcome::Refused(cause.clone())),
        };
        let cache = &mut self.cache.applied;
        // The rules must reach the brokers even if this fails.
        let unmet =
            children::apply_access(owner, network, proposal.plan.as_ref(), cache).await.err();
        // A pod must not mount a Secret that is somebody else's.
        if let Some(cause) = uncertified {
            return Ok(Outcome::Refused(cause));
        }
        let Some(plan) = next else { return Ok(Outcome::Paused) };
        // OpenShift annotates a namespace just after it is made, so this is kept only once a pod runs.
        let options = match self.cache.options {
            Some(options) if pods.0.values().any(|pod| pod.is_ready) => options,
            _ => {
                *self.cache.options.insert(PodOptions::of(client, config, &owner.namespace).await?)
            }
        };
        let scope = children::Scope {
            config,
            owner,
            network,
            plan,
            running,
            observed,
            pods,
            claims,
            nodes,
            options,
        };
        match Workload::apply(scope, &self.old.image, cache).await {
            Ok((workload, mut outstanding)) => {
                outstanding.pending = proposal.pending.clone();
                outstanding.is_pending_elsewhere = local::waits_for_a_site(whole);
                outstanding.shortfall = (outstanding.shortfall.or(unmet.map(Failure::into_cause)))
                    .or_else(|| self.input.unusable_passwords.clone());
                if let Some((standing, plan)) =
                    self.input.standing.as_ref().zip(whole.plan.as_ref())
                {
                    standing.add_to(&mut outstanding, plan, &whole.observed);
                }
                for note in &workload.rebuilt {
                    let (reason, action) =
                        ("Rebuilding".into(), format!("Rebuild{:x}", xxh3_64(note.as_bytes())));
                    let note = Some(note.clone());
                    self.record(&Event {
                        type_: EventType::Warning,
                        reason,
                        note,
                        action,
                        secondary: None,
                    })
                    .await;
                }
                self.workload = Some(workload);
                Ok(self
                    .input
                    .removal(whole)
                    .map_or(Outcome::Applied(outstanding), Outcome::Refused))
            }
            Err(failure) => self.refuse(failure).map(Outcome::Refused),
        }
    }

    /// `plan` and `observed` are of the whole network, and `survey` of this cluster's part.
    fn next_status(&self, plan: Option<&Plan>, observed: &Observed, survey: &Survey) -> Status {
        let (Input { reading: Reading { object, .. }, standing, .. }, old, now) =
            (self.input, &self.old, survey.now);
        let (generation, part) = (object.metadata.generation.unwrap_or_default(), survey.proposal);
        let mut status =
            old.next(generation, plan.and(part.plan.as_ref()), &part.observed, &self.outcome, now);
        status.site = self.input.site().into();
        if let Some(plan) = plan.filter(|plan| !plan.sites.is_empty()) {
            status.describe(plan, observed);
            status.steady_round_trips(old);
        }
        status.add_survey(old, survey, &self.findings);
        match (standing, plan) {
            (Some(standing), _) => status.add_attachment(old, standing.attached.clone(), now),
            (None, Some(plan)) => status.add_sites(old, plan, observed, now),
            (None, None) => {}
        }
        status
    }

    async fn write_status(&mut self, status: &Status) -> kube::Result<()> {
        let (owner, mut object) = (&self.input.reading.owner, self.input.reading.object.clone());
        object.data["status"] = json!(status);
        owner.api(Kind::BrokerNetwork).replace_status(&owner.name, &post_params(), &object).await?;
        self.cache.status_written = Instant::now();
        for event in events(&self.old, status) {
            self.record(&event).await;
        }
        Ok(())
    }

    async fn record(&self, event: &Event) {
        let note = event.note.as_deref().unwrap_or_default();
        info!(network = self.input.reading.owner.id(), reason = event.reason, "{note}");
        let reference = self.input.reading.object.object_ref(&Kind::BrokerNetwork.resource());
        if let Err(error) = self.cluster.recorder.publish(event, &reference).await {
            warn!("cannot record an event: {error}");
        }
    }

    /// How long the status stays as it is, so as not to blame brokers that have yet to find this
    /// operator, or to hear of a new plan.
    fn patience(
        &mut self,
        Proposal { plan, observed, .. }: &Proposal,
        whole: &Observed,
        generation: i64,
    ) -> Duration {
        let epoch = plan.as_ref().map_or(0, |plan| plan.epoch);
        let is_handing_out = observed.brokers.values().any(|broker| broker.epoch < epoch);
        let began = &mut self.cache.handout_began;
        *began = is_handing_out.then(|| began.unwrap_or_else(Instant::now));
        let is_down = |broker: &str, number| {
            let pod = names::of_pod(&self.input.reading.owner.name, broker, number);
            self.findings.iter().any(|it| it.pod == pod && is_outage(it))
        };
        let mut missing = self.old.working().filter(|(name, n)| whole.replica(name, *n).is_none());
        match *began {
            _ if generation != self.old.observed_generation => Duration::ZERO,
            _ if !self.grace.is_zero() && missing.any(|(name, number)| !is_down(name, number)) => {
                self.grace
            }
            Some(began) if self.old.has_settled(generation) => {
                HANDOUT_GRACE.saturating_sub(began.elapsed())
            }
            _ => Duration::ZERO,
        }
    }
}

impl Platform for Pass<'_> {
    type Error = kube::Error;

    fn addresses(&self, broker: &str, replica: u32) -> Addresses {
        children::addresses(&self.input.reading.owner, broker, replica)
    }

    async fn provision(&mut self, proposal: &Proposal) -> kube::Result<Provision> {
        self.outcome = self.apply(proposal).await?;
        Ok(if self.workload.is_some() { Provision::Done } else { Provision::Refused })
    }

    async fn save(&mut self, whole: &Proposal) -> kube::Result<bool> {
        let (input, proposal) = (self.input, &self.input.part_of(whole));
        let mut plan = whole.plan.as_ref().filter(|_| !input.reading.has_newer_plan);
        if let Some(next) = plan {
            match self.store.save(&input.reading.owner, next).await {
                Ok(()) => self.is_saved = true,
                Err(Failure::Api(error)) => return Err(error),
                Err(Failure::Refused(cause)) => {
                    (plan, self.outcome) = (None, Outcome::Refused(cause))
                }
            }
        }
        let (survey, generation) =
            (self.survey(proposal), input.reading.object.metadata.generation.unwrap_or_default());
        self.findings = survey.findings(match &self.outcome {
            Outcome::Applied(outstanding) => &outstanding.outdated,
            _ => &[],
        });
        let patience = self.patience(proposal, &whole.observed, generation);
        let (old, mut status) = (&self.old, self.next_status(plan, &whole.observed, &survey));
        if self.is_saved {
            status.plan.clear();
        }
        if let Some(workload) = &self.workload {
            status.image = workload.image_to_keep.clone();
        }
        if let Some(certificates) = &self.cache.certificates.status {
            status.certificates = certificates.clone();
        }
        status.fit();
        let metrics = NetworkMetrics::of(if patience.is_zero() { &status } else { old });
        let period = if status.moves == old.moves { COUNTER_PERIOD } else { MOVE_PERIOD };
        let wait = if !patience.is_zero() {
            patience
        } else if status.without_counters() == old.without_counters() {
            period.saturating_sub(self.cache.status_written.elapsed())
        } else {
            Duration::ZERO
        };
        if !wait.is_zero() {
            self.delay = wait;
        } else if status != *old {
            match self.write_status(&status).await {
                // The write that came first brings another pass, and the plan need not wait for it.
                Err(error) if is_conflict(&error) => {}
                written => written?,
            }
        }
        if !status.moves.is_empty() {
            self.delay = self.delay.min(MOVE_PERIOD);
        }
        self.cluster.metrics.lock().networks.insert(input.reading.owner.id(), metrics);
        Ok(self.is_saved)
    }
}
