//! One pass over one network: children, then the plan, then status and events.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DynamicObject, PostParams},
    runtime::{
        controller::Action,
        events::{Event, Recorder},
    },
};
use serde::Deserialize;
use serde_json::json;
use tracing::{info, warn};

use super::{
    Config, access,
    certificates::{Certificates, Pass},
    children::addresses,
    crd, names,
    owned::Applied,
    status::{Cause, Outcome, Remainder, Status, events},
    token_issuer::Issuer,
    workload::{Goal, Workload},
};
use crate::{
    control::Hub,
    manifest::{ABANDON_ANNOTATION, Admission, Network, PAUSED_ANNOTATION},
    planner::{self, health::Health},
    saved_plan::{self, BadPlan},
};

/// Counters alone are written no more often than this.
const COUNTER_PERIOD: Duration = Duration::from_secs(30);
/// And how far a move has got, no more often than this.
const MOVE_PERIOD: Duration = Duration::from_secs(2);
/// How long brokers have to find a new leader before their absence goes into status.
const ATTACH_GRACE: Duration = Duration::from_secs(15);
const FIRST_RETRY: Duration = Duration::from_millis(250);

pub struct Reconciler {
    client: Client,
    config: Config,
    hub: Hub,
    issuer: Issuer,
    recorder: Recorder,
    memories: Mutex<HashMap<String, Memory>>,
}

/// What is kept between passes over a network. Losing it costs only a few needless requests, and
/// the count of each link's failures.
#[derive(Clone)]
struct Memory {
    first_seen: Instant,
    status_written: Instant,
    failures: u32,
    applied: Applied,
    access_applied: [Applied; 2],
    health: Health,
    certificates: Certificates,
}

impl Reconciler {
    pub fn new(client: Client, config: Config, hub: Hub, issuer: Issuer) -> Self {
        let recorder = Recorder::new(client.clone(), names::MANAGER.into());
        Self { client, config, hub, issuer, recorder, memories: Mutex::default() }
    }

    fn memories(&self) -> MutexGuard<'_, HashMap<String, Memory>> {
        self.memories.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn forget(&self, id: &str) {
        self.hub.forget(id);
        self.config.meter.forget(id);
        self.memories().remove(id);
    }

    pub async fn reconcile(&self, object: &DynamicObject) -> kube::Result<Action> {
        let (id, now) = (id_of(object), Instant::now());
        if object.metadata.deletion_timestamp.is_some() {
            self.forget(&id);
            return Ok(Action::await_change());
        }
        let remembered = self.memories().get(&id).cloned();
        let mut memory = remembered.unwrap_or_else(|| Memory {
            first_seen: now,
            status_written: now,
            failures: 0,
            applied: Applied::new(),
            access_applied: Default::default(),
            health: Health::default(),
            certificates: Certificates::default(),
        });
        let result = self.converge(object, &mut memory).await;
        self.config.meter.count(result.as_ref().is_err_and(|error| !is_conflict(error)));
        memory.failures = if result.is_ok() { 0 } else { memory.failures.saturating_add(1) };
        self.memories().insert(id, memory);
        result.map(Action::requeue)
    }

    pub fn retry(&self, object: &DynamicObject, error: &kube::Error) -> Action {
        let id = id_of(object);
        if !is_conflict(error) {
            warn!(network = id, "a reconcile failed: {error}");
        }
        let failures = self.memories().get(&id).map_or(0, |memory| memory.failures);
        Action::requeue((FIRST_RETRY * (1 << failures.min(8))).min(COUNTER_PERIOD))
    }

    /// Returns how soon to look again if nothing happens.
    async fn converge(
        &self,
        object: &DynamicObject,
        memory: &mut Memory,
    ) -> kube::Result<Duration> {
        let stored_status = &object.data["status"];
        let old = Status::deserialize(stored_status).unwrap_or_default();
        let saved = saved_plan::decode(stored_status["plan"].as_str().unwrap_or_default());
        let namespace = object.namespace().unwrap_or_default();
        let abandoned = object.annotations().get(ABANDON_ANNOTATION);
        let pause = object.annotations().get(PAUSED_ANNOTATION).map_or("false", String::as_str);
        let is_paused = pause == "true";
        let network = match &saved {
            Err(error @ BadPlan::Newer(_)) => Err(Cause("NewerPlan", error.to_string())),
            _ if !is_paused && pause != "false" => {
                Err(Cause("InvalidSpec", format!("{PAUSED_ANNOTATION} must be true or false")))
            }
            _ => Network::check(&namespace, &object.name_any(), &object.data["spec"])
                .map(|network| network.abandoning(abandoned.map(String::as_str)))
                .map_err(|problem| Cause("InvalidSpec", problem.to_string())),
        };
        // A status that was copied from another network holds that one's plan.
        let saved = saved.ok().filter(|plan| plan.network == id_of(object));

        let observed = self.hub.observe(&id_of(object));
        let mut history = memory.health.history(&observed, saved.as_ref(), Instant::now());
        let saved_access = saved.as_ref().and_then(|plan| plan.access.as_ref());
        let keys = self.issuer.keys().or_else(|| Some(saved_access?.keys.clone()));
        let admission = Admission::read(&namespace, &object.name_any(), &object.data["spec"]);
        let saved_digest = || Some(saved_access?.metrics_token_sha256.clone());
        let digest = self.issuer.metrics_token.digest().or_else(saved_digest).unwrap_or_default();
        history.access = Some(admission.planned(keys.unwrap_or_default(), digest));
        let decided = network.as_ref().map(|network| {
            (network, planner::decide(network, &history, |broker, n| addresses(network, broker, n)))
        });
        let pass = Pass {
            client: &self.client,
            hub: &self.hub,
            network: object,
            running: history.latest(),
            next: decided.as_ref().ok().filter(|_| !is_paused).map(|(_, (plan, _))| plan),
            observed: &observed,
        };
        let changes_access = saved.is_some() && saved_access != history.access.as_ref();
        match memory.certificates.keep(pass).await {
            Err(error) if changes_access => {
                memory.certificates.refusal = Some(Cause("Rejected", error.to_string()));
            }
            kept => kept?,
        }
        let uid = object.uid().unwrap_or_default();
        let unmet = match &network {
            Ok(it) => access::apply(&self.client, it, &uid, &mut memory.access_applied).await,
            Err(_) => None,
        };
        let (plan, mut outcome, applied) = match &decided {
            Err(cause) => (planner::keep(&history), Outcome::Refused((*cause).clone()), None),
            // A pod must not mount a Secret that is somebody else's.
            Ok(_) if let Some(cause) = &memory.certificates.refusal => {
                (planner::keep(&history), Outcome::Refused(cause.clone()), None)
            }
            Ok(_) if is_paused => (planner::keep(&history), Outcome::Paused, None),
            // Children come first: the plan must not lead through a broker that cannot be made.
            Ok((network, (plan, hold))) => {
                let last_plan = history.latest();
                let goal = Goal { network, uid: &uid, plan, last_plan, observed: &observed };
                let applying = async {
                    let mut workload =
                        Workload::survey(&self.client, &self.config, goal, &old.image).await?;
                    Ok::<_, kube::Error>((workload.apply(&mut memory.applied).await?, workload))
                };
                match applying.await {
                    Ok((Outcome::Applied(remainder), workload)) => {
                        let outcome =
                            Outcome::Applied(Remainder { hold: hold.clone(), ..remainder });
                        (Some(plan.clone()), outcome, Some(workload))
                    }
                    Ok((outcome, _)) => (planner::keep(&history), outcome, None),
                    // A revocation does not wait for the children. The next pass tries them again.
                    Err(error) if changes_access => {
                        let cause = Cause("Rejected", error.to_string());
                        (planner::keep(&history), Outcome::Refused(cause), None)
                    }
                    Err(error) => return Err(error),
                }
            }
        };
        if let Outcome::Applied(Remainder { shortfall: shortfall @ None, .. }) = &mut outcome {
            *shortfall = unmet;
        }
        // A later release's plan is never written over.
        let plan = plan.filter(|_| !matches!(network, Err(Cause("NewerPlan", _))));

        let generation = object.metadata.generation.unwrap_or_default();
        let mut status = old.next(generation, plan.as_ref(), &observed, &outcome, Timestamp::now());
        if let Some(workload) = &applied {
            status.image = workload.image_to_keep().into();
        }
        if let Some(certificates) = &memory.certificates.status {
            status.certificates = certificates.clone();
        }
        let grace = ATTACH_GRACE.saturating_sub(memory.first_seen.elapsed());
        let is_awaiting_brokers = !grace.is_zero()
            && (generation, &plan) == (old.observed_generation, &saved)
            && old.misses_a_broker(&observed);
        let period = if status.moves == old.moves { COUNTER_PERIOD } else { MOVE_PERIOD };
        let delay = if is_awaiting_brokers {
            grace
        } else if status.without_counters() == old.without_counters() {
            period.saturating_sub(memory.status_written.elapsed())
        } else {
            Duration::ZERO
        };
        if delay.is_zero() && status != old {
            self.write_status(object, &status).await?;
            memory.status_written = Instant::now();
            self.tell(object, events(&old, &status)).await;
        }

        if let Some(plan) = plan {
            self.hub.publish(plan);
        }
        self.hub.note_hold(&id_of(object), decided.as_ref().ok().and_then(|it| it.1.1.clone()));
        self.config.meter.show(id_of(object), if is_awaiting_brokers { &old } else { &status });
        // If the status was lost, only the brokers' plan knows of one that is still draining.
        let has_heard = grace.is_zero() && observed.attached().next().is_some();
        if let Some(workload) = applied.filter(|_| has_heard) {
            memory.certificates.prune(pass).await?;
            workload.prune().await?;
        }
        let delay = if delay.is_zero() { COUNTER_PERIOD } else { delay };
        let delay = if grace.is_zero() { delay } else { delay.min(grace) };
        let delay = if status.moves.is_empty() { delay } else { delay.min(MOVE_PERIOD) };
        let look = memory.health.next_look().map(|at| at.saturating_duration_since(Instant::now()));
        Ok(look.into_iter().chain(memory.certificates.next_look()).fold(delay, Duration::min))
    }

    /// Fails with a conflict unless the object is still as it was read. So two operators that both
    /// think they lead cannot send different plans under one epoch.
    async fn write_status(&self, object: &DynamicObject, status: &Status) -> kube::Result<()> {
        let namespace = object.namespace().unwrap_or_default();
        let api = Api::namespaced_with(self.client.clone(), &namespace, &crd::resource());
        let mut object = object.clone();
        object.data["status"] = json!(status);
        let params = PostParams { field_manager: Some(names::MANAGER.into()), dry_run: false };
        let _: DynamicObject = api.replace_status(&object.name_any(), &params, &object).await?;
        Ok(())
    }

    async fn tell(&self, object: &DynamicObject, events: Vec<Event>) {
        let reference = object.object_ref(&crd::resource());
        for event in events {
            info!(
                network = id_of(object),
                reason = event.reason,
                "{}",
                event.note.as_deref().unwrap_or_default()
            );
            if let Err(error) = self.recorder.publish(&event, &reference).await {
                warn!("cannot record an event: {error}");
            }
        }
    }
}

/// It is the compare-and-swap at work: the next pass has the newer object.
fn is_conflict(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.is_conflict())
}

pub fn id(namespace: Option<&str>, name: &str) -> String {
    format!("{}/{name}", namespace.unwrap_or_default())
}

pub fn id_of(object: &DynamicObject) -> String {
    id(object.metadata.namespace.as_deref(), &object.name_any())
}
