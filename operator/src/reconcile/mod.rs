//! Reconciles networks: runs a pass over one, remembers what the next needs, and says when it is
//! due.

mod pass;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use bytes::Bytes;
use kube::{
    Client, ResourceExt,
    api::DynamicObject,
    runtime::{controller::Action, events::Recorder},
};
use parking_lot::Mutex;
use spanmq_api::internal::v1::{Access, Plan, TokenKey};
use spanmq_control::{
    manifest::{ABANDON_ANNOTATION, AccessPolicy, Network, PAUSED_ANNOTATION},
    plan_loop::{Desired, PlanLoop},
    saved_plan::{self, BadPlan},
    server::ControlServer,
};
use tokio::sync::watch;
use tracing::warn;

use self::pass::{Cluster, Input, NetworkCache, Pass};
use crate::{Config, api::is_conflict, metrics::SharedMetrics, names, owner::Owner, status::Cause};

const LONGEST_RETRY: Duration = Duration::from_secs(30);
const RETRY: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(500))
    .with_max_delay(LONGEST_RETRY)
    .without_max_times();

pub struct Reconciler {
    pub cluster: Cluster,
    /// The cluster's keys for tokens. Until they have been read, those of the saved plan stay.
    pub token_keys: watch::Sender<Option<Vec<TokenKey>>>,
    /// The digest of the metrics token, likewise.
    pub metrics_digest: watch::Sender<Option<Bytes>>,
    networks: Mutex<HashMap<String, NetworkState>>,
}

/// What is kept between passes over a network. Losing it costs only a few needless requests, and
/// the count of each link's failures.
struct NetworkState {
    plan_loop: PlanLoop,
    cache: NetworkCache,
    backoff: ExponentialBackoff,
}

impl Reconciler {
    pub fn new(
        client: Client,
        config: Config,
        server: ControlServer,
        metrics: SharedMetrics,
    ) -> Self {
        let recorder = Recorder::new(client.clone(), names::MANAGER.into());
        let (token_keys, metrics_digest, networks) = Default::default();
        let cluster = Cluster { client, config, server, recorder, metrics };
        Self { cluster, token_keys, metrics_digest, networks }
    }

    pub fn forget(&self, id: &str) {
        self.cluster.server.forget(id);
        self.cluster.metrics.lock().networks.remove(id);
        self.networks.lock().remove(id);
    }

    /// Must not run twice at once for one network, which the controller ensures.
    pub async fn reconcile(&self, object: &DynamicObject) -> kube::Result<Action> {
        let id = Owner::of(&self.cluster.client, object).id();
        if object.metadata.deletion_timestamp.is_some() {
            self.forget(&id);
            return Ok(Action::await_change());
        }
        let mut state = self.networks.lock().remove(&id).unwrap_or_else(|| NetworkState {
            plan_loop: PlanLoop::new(&self.cluster.server, id.clone()),
            cache: NetworkCache::new(),
            backoff: RETRY.build(),
        });
        let result = self.converge(object, &mut state).await;
        if result.is_ok() {
            state.backoff = RETRY.build();
        }
        self.networks.lock().insert(id, state);
        let mut metrics = self.cluster.metrics.lock();
        metrics.reconciles += 1;
        metrics.failures += u64::from(result.as_ref().is_err_and(|error| !is_conflict(error)));
        result.map(Action::requeue)
    }

    pub fn retry(&self, object: &DynamicObject, error: &kube::Error) -> Action {
        let id = Owner::of(&self.cluster.client, object).id();
        if !is_conflict(error) {
            warn!(network = id, "a reconcile failed: {error}");
        }
        let delay = self.networks.lock().get_mut(&id).and_then(|state| state.backoff.next());
        Action::requeue(delay.unwrap_or(LONGEST_RETRY))
    }

    /// Returns how soon to look again if nothing happens.
    async fn converge(
        &self,
        object: &DynamicObject,
        state: &mut NetworkState,
    ) -> kube::Result<Duration> {
        let input = self.read(object);
        let (network, saved) = (input.network.as_ref().ok(), input.saved.as_ref());
        let desired = Desired { network, saved, access: Some(input.access.clone()) };
        let mut pass = Pass::new(&self.cluster, &input, &mut state.cache);
        let proposal = state.plan_loop.pass(desired, &mut pass).await?;
        let delay = pass.finish(&proposal).await?;
        let deadline = state.plan_loop.next_deadline();
        Ok(deadline.map_or(delay, |at| delay.min(at.saturating_duration_since(Instant::now()))))
    }

    fn read<'a>(&self, object: &'a DynamicObject) -> Input<'a> {
        let (owner, spec) = (Owner::of(&self.cluster.client, object), &object.data["spec"]);
        let annotation = |name| object.annotations().get(name).map(String::as_str);
        let saved = saved_plan::decode(object.data["status"]["plan"].as_str().unwrap_or_default());
        let paused = annotation(PAUSED_ANNOTATION).map_or(Ok(false), str::parse);
        let network = match &saved {
            Err(error @ BadPlan::Newer(_)) => Err(Cause("NewerPlan", error.to_string())),
            _ if paused.is_err() => {
                Err(Cause("InvalidSpec", format!("{PAUSED_ANNOTATION} must be true or false")))
            }
            _ => Network::check(&owner.namespace, &owner.name, spec)
                .map(|network| network.abandoning(annotation(ABANDON_ANNOTATION)))
                .map_err(|problem| Cause("InvalidSpec", problem.to_string())),
        };
        let has_newer_plan = matches!(saved, Err(BadPlan::Newer(_)));
        // A status that was copied from another network holds that one's plan.
        let saved = saved.ok().filter(|plan| plan.network == owner.id());
        let access = self.access(&owner, spec, saved.as_ref());
        Input {
            object,
            owner,
            network,
            saved,
            access,
            is_paused: paused == Ok(true),
            has_newer_plan,
        }
    }

    fn access(&self, owner: &Owner, spec: &serde_json::Value, saved: Option<&Plan>) -> Access {
        let saved = saved.and_then(|plan| plan.access.as_ref());
        let keys = self.token_keys.borrow().clone().or_else(|| Some(saved?.keys.clone()));
        let digest = self.metrics_digest.borrow().clone();
        let digest = digest.or_else(|| Some(saved?.metrics_token_sha256.clone()));
        let policy = AccessPolicy::read(&owner.namespace, &owner.name, spec);
        policy.planned(keys.unwrap_or_default(), digest.unwrap_or_default())
    }
}
