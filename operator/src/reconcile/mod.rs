//! Reconciles networks: runs a pass over one, remembers what the next needs, and says when it is
//! due.

mod pass;
#[cfg(test)]
mod password_tests;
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
use crate::{
    Config,
    api::{Kind, is_conflict},
    destinations::Destinations,
    metrics::SharedMetrics,
    names,
    nodes::Nodes,
    owner::Owner,
    passwords::PasswordReader,
    plan_store::PlanStore,
    pods::Pods,
    status::Cause,
};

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
    pub nodes: watch::Sender<Nodes>,
    networks: Mutex<HashMap<String, NetworkState>>,
}

/// What is kept between passes over a network. Losing it costs only a few needless requests, and
/// the count of each link's failures.
struct NetworkState {
    plan_loop: PlanLoop,
    cache: NetworkCache,
    passwords: PasswordReader,
    /// Read again after any failure.
    store: Option<PlanStore>,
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
        let (token_keys, metrics_digest, nodes, networks) = Default::default();
        let cluster = Cluster { client, config, server, recorder, metrics };
        Self { cluster, token_keys, metrics_digest, nodes, networks }
    }

    pub fn forget(&self, id: &str) {
        self.cluster.server.forget(id);
        self.cluster.metrics.lock().networks.remove(id);
        self.networks.lock().remove(id);
    }

    /// Tells the Destinations that name a network which does not exist.
    pub async fn report_missing(&self, namespace: &str, name: &str) {
        match Destinations::list(&self.cluster.client, &self.cluster.config, namespace, name).await
        {
            Ok(orphans) => orphans.report_no_network(&format!("{namespace}/{name}")).await,
            Err(error) => warn!("cannot list Destinations: {error}"),
        }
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
            passwords: PasswordReader::default(),
            store: None,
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
        let Cluster { client, config, .. } = &self.cluster;
        let owner = Owner::of(client, object);
        let mut store = match state.store.take().filter(|store| store.is_of(&owner)) {
            Some(store) => store,
            None => PlanStore::read(&owner).await?,
        };
        let (mut destinations, pods, claims) = tokio::try_join!(
            Destinations::list(client, config, &owner.namespace, &owner.name),
            owner.list(Kind::Pod),
            owner.list(Kind::PersistentVolumeClaim),
        )?;
        let policy = AccessPolicy::read(&owner.namespace, &owner.name, &object.data["spec"]);
        let (saved, newer) = saved_plan(object, &owner, &store);
        let (network, is_paused) = read_spec(object, &owner, newer.as_ref());
        let declared = destinations.judge(&policy);
        let (mut pods, nodes) = (Pods::of(&owner.name, &pods), self.nodes.borrow().clone());
        if nodes.is_some() {
            crate::children::note_lost_nodes(&owner, &claims, &mut pods).await?;
        }
        let saved_access = saved.as_ref().and_then(|plan| plan.access.as_ref());
        state.passwords.read(&owner, &policy, saved_access).await;
        let passwords = state.passwords.hashes.planned();
        let input = Input {
            object,
            network: network.map(|network| network.with_declared(declared)),
            access: Access { passwords, ..self.access(&policy, saved_access) },
            unusable_passwords: state.passwords.shortfall(),
            saved,
            is_paused,
            has_newer_plan: newer.is_some(),
            pods,
            claims,
            nodes,
            owner,
        };
        let (network, saved) = (input.network.as_ref().ok(), input.saved.as_ref());
        let (access, origins) = (Some(input.access.clone()), &policy.origins);
        let desired = Desired { network, saved, access, origins };
        let mut pass = Pass::new(&self.cluster, &input, &mut state.cache, &mut store);
        let proposal = state.plan_loop.pass(desired, &mut pass).await?;
        let is_saved = pass.is_saved;
        let delay = pass.finish(&proposal).await?;
        if is_saved {
            state.store = Some(store);
        }
        if is_saved || proposal.plan.is_none() {
            let own_rules = object.data["spec"]["destinations"].as_array().map_or(0, Vec::len);
            destinations.report(&proposal, own_rules).await;
        }
        let deadline = state.plan_loop.next_deadline().into_iter().chain(state.passwords.due).min();
        Ok(deadline.map_or(delay, |at| delay.min(at.saturating_duration_since(Instant::now()))))
    }

    fn access(&self, policy: &AccessPolicy, saved: Option<&Access>) -> Access {
        let keys = self.token_keys.borrow().clone().or_else(|| Some(saved?.keys.clone()));
        let digest = self.metrics_digest.borrow().clone();
        let digest = digest.or_else(|| Some(saved?.metrics_token_sha256.clone()));
        policy.planned(keys.unwrap_or_default(), digest.unwrap_or_default())
    }
}

/// The newer of the plans in the Secret and, from an earlier release, in the status. With it comes
/// the error, if a later release wrote either.
fn saved_plan(
    object: &DynamicObject,
    owner: &Owner,
    store: &PlanStore,
) -> (Option<Plan>, Option<Cause>) {
    let in_status = saved_plan::decode(object.data["status"]["plan"].as_str().unwrap_or_default());
    let both = [&in_status, &store.plan];
    let newer =
        both.iter().find_map(|it| it.as_ref().err().filter(|it| matches!(it, BadPlan::Newer(_))));
    // A status that was copied from another network holds that one's plan.
    let own = both.into_iter().flatten().filter(|plan| plan.network == owner.id());
    (
        own.max_by_key(|plan| plan.epoch).cloned(),
        newer.map(|error| Cause("NewerPlan", error.to_string())),
    )
}

/// The network, or why it is refused, and whether it is paused.
fn read_spec(
    object: &DynamicObject,
    owner: &Owner,
    newer: Option<&Cause>,
) -> (Result<Network, Cause>, bool) {
    let annotation = |name| object.annotations().get(name).map(String::as_str);
    let paused = annotation(PAUSED_ANNOTATION).map_or(Ok(false), str::parse);
    let network = match newer {
        Some(cause) => Err(cause.clone()),
        None if paused.is_err() => {
            Err(Cause("InvalidSpec", format!("{PAUSED_ANNOTATION} must be true or false")))
        }
        None => Network::check(&owner.namespace, &owner.name, &object.data["spec"])
            .map(|network| network.abandoning(annotation(ABANDON_ANNOTATION)))
            .map_err(|problem| Cause("InvalidSpec", problem.to_string())),
    };
    (network, paused == Ok(true))
}
