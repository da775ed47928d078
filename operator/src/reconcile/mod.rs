//! Reconciles networks: runs a pass over one, remembers what the next needs, and says when it is
//! due.

mod input;
mod pass;
#[cfg(test)]
mod password_tests;
#[cfg(test)]
mod site_tests;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use bytes::Bytes;
use kube::{
    Client,
    api::DynamicObject,
    runtime::{controller::Action, events::Recorder},
};
use parking_lot::Mutex;
use spanmq_api::internal::v1::{Access, TokenKey};
use spanmq_control::{
    agent::Agent,
    manifest::{ABANDON_ANNOTATION, AccessPolicy, JoiningSpec, Network, Problem},
    plan_loop::{Desired, Given, PlanLoop, Platform, Proposal},
    server::ControlServer,
};
use tokio::sync::watch;
use tracing::warn;

use self::{
    input::{Input, Reading},
    pass::{Cluster, NetworkCache, Pass},
};
use crate::{
    Config, api::is_conflict, children, destinations::Destinations, metrics::SharedMetrics, names,
    nodes::Nodes, owner::Owner, passwords::PasswordReader, plan_store::PlanStore, site,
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
    /// In a second cluster.
    agent: Option<Agent>,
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
            agent: None,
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
        let nodes = self.nodes.borrow().clone();
        let (destinations, reading) = tokio::try_join!(
            Destinations::list(client, config, &owner.namespace, &owner.name),
            Reading::of(object, owner.clone(), &store, nodes),
        )?;
        let (delay, is_saved) = match JoiningSpec::is_meant_by(&object.data["spec"]) {
            false => self.lead(reading, destinations, state, &mut store).await?,
            true => self.follow(reading, destinations, state, &mut store).await?,
        };
        if is_saved {
            state.store = Some(store);
        }
        let deadline = state.plan_loop.next_deadline().into_iter().chain(state.passwords.due).min();
        Ok(deadline.map_or(delay, |at| delay.min(at.saturating_duration_since(Instant::now()))))
    }

    /// A pass in the first cluster, which makes the plan. Also says whether that has been saved.
    async fn lead(
        &self,
        mut reading: Reading<'_>,
        mut destinations: Destinations,
        state: &mut NetworkState,
        store: &mut PlanStore,
    ) -> kube::Result<(Duration, bool)> {
        reading.recover();
        let Reading { object, owner, saved, refusal, .. } = &reading;
        let spec = &object.data["spec"];
        let policy = AccessPolicy::read(&owner.namespace, &owner.name, spec);
        let declared = destinations.judge(&policy);
        let network = refusal.clone().map_or(Ok(()), Err).and_then(|()| {
            let network = Network::check(&owner.namespace, &owner.name, spec).map_err(invalid)?;
            Ok(network.abandoning(reading.annotation(ABANDON_ANNOTATION)).with_declared(declared))
        });
        let saved_access = saved.as_ref().and_then(|plan| plan.access.as_ref());
        state.passwords.read(owner, &policy, saved_access).await;
        let (keys, digest) = self.token_checks(saved_access);
        let passwords = state.passwords.hashes.planned();
        let access = Access { passwords, ..policy.planned(keys, digest) };
        let own_rules = spec["destinations"].as_array().map_or(0, Vec::len);
        let unusable_passwords = state.passwords.shortfall();
        let input = Input { reading, network, access, unusable_passwords, standing: None };

        let (network, saved) = (input.network.as_ref().ok(), input.reading.saved.as_ref());
        let (access, origins) = (Some(input.access.clone()), &policy.origins);
        let desired = Desired { network, saved, access, origins };
        let mut pass = Pass::new(&self.cluster, &input, &mut state.cache, store);
        let proposal = state.plan_loop.pass(desired, &mut pass).await?;
        let is_saved = pass.is_saved;
        let delay = pass.finish(&proposal).await?;
        if is_saved || proposal.plan.is_none() {
            destinations.report(&proposal, own_rules).await;
        }
        Ok((delay, is_saved))
    }

    /// The same in a second cluster, which is given the plan.
    async fn follow(
        &self,
        reading: Reading<'_>,
        destinations: Destinations,
        state: &mut NetworkState,
        store: &mut PlanStore,
    ) -> kube::Result<(Duration, bool)> {
        let Reading { object, owner, saved, refusal, .. } = &reading;
        let spec = (refusal.clone().map_or(Ok(()), Err))
            .and_then(|()| JoiningSpec::check(&object.data["spec"]).map_err(invalid));
        let (server, saved) = (&self.cluster.server, saved.as_ref());
        let site = site::attend(
            &mut state.agent,
            server,
            owner,
            &reading.claims,
            spec.as_ref().ok(),
            saved,
        )
        .await?;
        state.cache.certificates.take(&site.inventory);
        let given = site.view.as_ref().ok().and_then(|view| view.plan.as_ref());
        let (standing, network) = site.judge(spec.as_ref(), given.or(saved));
        if standing.is_shut_out && !reading.is_paused {
            children::stop_brokers(owner).await?;
        }
        let is_attached = standing.is_attached();
        let (keys, metrics_token_sha256) =
            self.token_checks(saved.and_then(|it| it.access.as_ref()));
        let rules = given.or(saved).and_then(|plan| plan.access.clone()).unwrap_or_default();
        let access = Access { keys, metrics_token_sha256, ..rules };
        let has_joined = site.view.as_ref().is_ok_and(|view| view.has_joined);
        let input =
            Input { reading, network, access, unusable_passwords: None, standing: Some(standing) };

        let mut pass = Pass::new(&self.cluster, &input, &mut state.cache, store);
        let proposal = if has_joined {
            let Access { keys, metrics_token_sha256, .. } = input.access.clone();
            let (site, saved) = (input.site(), input.reading.saved.as_ref());
            let given = Given { site, plan: given, saved, keys, metrics_token_sha256 };
            state.plan_loop.follow(given, &mut pass).await?
        } else {
            // Which brokers of a plan would be its own is not known, so only the status is written.
            let nothing = Proposal::default();
            pass.provision(&nothing).await?;
            pass.save(&nothing).await?;
            nothing
        };
        let is_saved = pass.is_saved;
        let delay = pass.finish(&proposal).await?;
        destinations.report_second_cluster().await;
        Ok((if is_attached { delay } else { delay.min(site::INVITATION_PERIOD) }, is_saved))
    }

    /// This cluster's keys for tokens, and the digest of its metrics token.
    fn token_checks(&self, saved: Option<&Access>) -> (Vec<TokenKey>, Bytes) {
        let keys = self.token_keys.borrow().clone().or_else(|| Some(saved?.keys.clone()));
        let digest = self.metrics_digest.borrow().clone();
        let digest = digest.or_else(|| Some(saved?.metrics_token_sha256.clone()));
        (keys.unwrap_or_default(), digest.unwrap_or_default())
    }
}

fn invalid(problem: Problem) -> Cause {
    Cause("InvalidSpec", problem.to_string())
}
