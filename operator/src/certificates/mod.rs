//! Keeps a network's CA, its brokers' certificates and what its clients trust.

mod secrets;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant, SystemTime},
};

use kube::{
    ResourceExt,
    api::{DynamicObject, ListParams, Patch, PatchParams},
};
use serde_json::{Value, json};
use spanmq_api::internal::v1::Plan;
use spanmq_control::{
    observed::Observed,
    pki::{self, DesiredCertificates, Holders, Inventory, Location, RotationWait, Source, Update},
    plan::all_replicas,
    server::ControlServer,
};
use tracing::warn;

pub use self::secrets::SecretStore;
use self::secrets::{given_ca, keepers};
use crate::{
    api::Kind,
    names,
    owner::{Failure, Owner},
    status::{Cause, CertificateStatus},
};

/// On a network: a new value asks for a new CA.
const ROTATE_ANNOTATION: &str = "spanmq.io/rotate-ca";
/// On a network: the least time that each step of a rotation takes.
const STEP_ANNOTATION: &str = "spanmq.io/rotation-step";
/// On a pod: the fingerprint of the files that it should have.
const FINGERPRINT_ANNOTATION: &str = "spanmq.io/certificates";
const DEFAULT_STEP: Duration = Duration::from_hours(1);
const LONGEST_STEP: Duration = Duration::from_hours(90 * 24);
/// While nothing is under way, the Secrets are read no more often than this.
const FRESH_FOR: Duration = Duration::from_secs(10);
/// A step takes two rounds of writes, and a rotation with nothing to wait for has three steps.
const MAX_ROUNDS: usize = 10;

/// What is known of one network's certificates. Losing it costs one more reading of them.
#[derive(Default)]
pub struct Certificates {
    /// `None` until the Secrets have been read.
    pub status: Option<CertificateStatus>,
    /// When all was last found in order, and what that followed from.
    checked: Option<(Instant, Value)>,
    step_ends: Option<SystemTime>,
    /// The fingerprint of each broker that has had a Secret since the last pruning.
    fingerprints: BTreeMap<String, u64>,
}

/// One network, at one pass.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub server: &'a ControlServer,
    pub object: &'a DynamicObject,
    pub owner: &'a Owner,
    /// The plan that the brokers run, and the one that may follow it.
    pub running: Option<&'a Plan>,
    pub next: Option<&'a Plan>,
    pub observed: &'a Observed,
    pub claims: &'a [DynamicObject],
}

impl<'a> Scope<'a> {
    /// Read loosely, as a network whose spec is refused still runs.
    fn ca_secret_name(&self) -> Option<&'a str> {
        self.object.data["spec"]["certificates"]["caSecretName"].as_str()
    }
}

impl Certificates {
    /// Goes by the plans and not the spec, as a network whose spec is refused still runs.
    pub async fn keep(&mut self, scope: Scope<'_>) -> Result<(), Failure> {
        let brokers = pki::holders(scope.running.into_iter().chain(scope.next));
        if brokers.is_empty() {
            return Ok(());
        }
        let keepers = Vec::from_iter(keepers(scope.claims).map(ResourceExt::uid));
        let inputs = json!([
            scope.owner.uid,
            brokers,
            scope.object.annotations(),
            scope.ca_secret_name(),
            keepers
        ]);
        let mut result = Ok(());
        if scope.server.has_sites_to_store(&scope.owner.id())
            || !self
                .checked
                .as_ref()
                .is_some_and(|(at, then)| *then == inputs && at.elapsed() < FRESH_FOR)
        {
            (self.checked, self.step_ends) = (None, None);
            result = self.check(scope, &brokers).await;
            self.checked =
                (result.is_ok() && !self.is_rotating()).then(|| (Instant::now(), inputs));
        }
        if !matches!(result, Err(Failure::Api(_))) {
            self.hand_over(scope).await;
        }
        result
    }

    /// In place of [`Self::keep`] in a second cluster, whose agent has got the certificates.
    pub fn take(&mut self, inventory: &Inventory) {
        for location in inventory.0.keys() {
            if let Location::Broker(name) = location {
                self.fingerprints.extend(inventory.fingerprint(name).map(|it| (name.clone(), it)));
            }
        }
        self.status = Some(CertificateStatus::of_site(inventory));
    }

    /// Hurries the files to the pods. If that fails, the kubelet only takes longer.
    pub async fn hand_over(&self, scope: Scope<'_>) {
        if let Err(error) = self.refresh_mounts(scope).await {
            warn!("cannot tell the kubelet of new certificates: {error}");
        }
    }

    /// How soon a rotation may go on, if no broker reports anything.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.step_ends.map(|end| end.duration_since(SystemTime::now()).unwrap_or_default())
    }

    /// Deletes the Secrets of brokers that `plan` does not have.
    pub async fn prune(&mut self, owner: &Owner, plan: &Plan) -> kube::Result<()> {
        let is_planned = |name: &String| plan.brokers.iter().any(|broker| broker.name == *name);
        let gone = self.fingerprints.keys().filter(|name| !is_planned(name));
        let gone = gone.cloned().map(Location::Broker).collect();
        SecretStore::read(owner, gone).await?.delete_all().await?;
        self.fingerprints.retain(|name, _| is_planned(name));
        Ok(())
    }

    fn is_rotating(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.rotation.is_some())
    }

    async fn check(&mut self, scope: Scope<'_>, brokers: &Holders) -> Result<(), Failure> {
        let annotation = |name| scope.object.annotations().get(name).map(String::as_str);
        let step_time = annotation(STEP_ANNOTATION).map_or(Ok(DEFAULT_STEP), step_time);
        let given = match scope.ca_secret_name() {
            Some(name) => Some(given_ca(scope.owner, name).await?),
            None => None,
        };
        let desired = DesiredCertificates {
            source: given
                .as_ref()
                .map_or(Source::Own, |ca| ca.as_ref().map_or(Source::Unusable, Source::Given)),
            network: &scope.owner.id(),
            brokers,
            extra_names: &[],
            request: annotation(ROTATE_ANNOTATION).unwrap_or_default(),
            step_time: step_time.clone().unwrap_or(DEFAULT_STEP),
        };
        let mut store = SecretStore::read(scope.owner, desired.locations()).await?;
        let refusal =
            given.as_ref().and_then(|ca| ca.as_ref().err()).cloned().map(Failure::Refused);
        if !store.inventory().has_authority()
            && let Some(refusal) = refusal
        {
            return Err(refusal);
        }
        let update = converge(&mut store, desired, scope).await;

        // Whatever failed, the brokers that have certificates must be let in.
        let stored = store_sites(&mut store, scope).await;
        let inventory = store.inventory();
        let fingerprint = |name: &String| Some((name.clone(), inventory.fingerprint(name)?));
        self.fingerprints.extend(brokers.keys().filter_map(fingerprint));
        let (update, ()) = (update?, stored?);
        self.status = Some(CertificateStatus::new(&scope.owner.name, &inventory, &update));
        if let Some(RotationWait::Clients { until }) = update.wait {
            self.step_ends = Some(until);
        }
        store.keep_keys_with(scope.claims).await?;
        refusal.map_or(step_time.map(drop).map_err(Failure::Refused), Err)
    }

    /// Annotates the pods that have not loaded their files. A kubelet refreshes a mounted Secret
    /// within a minute or two, or at once if the pod changes.
    async fn refresh_mounts(&self, scope: Scope<'_>) -> kube::Result<()> {
        let (network, mut behind) = (&scope.owner.name, BTreeMap::new());
        for (broker, number) in scope.running.into_iter().flat_map(all_replicas) {
            let Some(wanted) = self.fingerprints.get(&broker.name) else { continue };
            let replica = scope.observed.replica(&broker.name, number);
            if replica.map_or(self.is_rotating() || !broker.site.is_empty(), |it| {
                it.credentials != *wanted
            }) {
                behind
                    .insert(names::of_pod(network, &broker.name, number), format!("{wanted:016x}"));
            }
        }
        if behind.is_empty() {
            return Ok(());
        }
        let pods = scope.owner.api(Kind::Pod);
        let labelled = ListParams::default().labels(&names::network_selector(network));
        for pod in pods.list_metadata(&labelled).await? {
            if let Some(wanted) = behind.get(&pod.name_any())
                && pod.annotations().get(FINGERPRINT_ANNOTATION) != Some(wanted)
            {
                let patch = json!({"metadata": {"annotations": {FINGERPRINT_ANNOTATION: wanted}}});
                pods.patch(&pod.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
            }
        }
        Ok(())
    }
}

/// Writes until there is nothing left to write.
async fn converge(
    store: &mut SecretStore<'_>,
    desired: DesiredCertificates<'_>,
    scope: Scope<'_>,
) -> Result<Update, Failure> {
    for _ in 0..MAX_ROUNDS {
        let update =
            store.inventory().update(desired, scope.running, scope.observed, SystemTime::now());
        let update = update.map_err(refused)?;
        if update.writes.is_empty() {
            return Ok(update);
        }
        // One broker's Secret that cannot be written must not keep the others from being renewed.
        let mut refusal = Ok(());
        for (location, files) in update.writes {
            match store.write(&location, &files).await {
                failed @ Err(Failure::Refused(_)) if location != Location::Authority => {
                    refusal = refusal.and(failed)
                }
                written => written?,
            }
        }
        refusal?;
    }
    let message = "something alters the network's Secrets as they are written";
    Err(Failure::Refused(Cause("Rejected", message.into())))
}

/// Gives the control server the CA, and stores what it has to note of sites.
async fn store_sites(store: &mut SecretStore<'_>, scope: Scope<'_>) -> Result<(), Failure> {
    for _ in 0..MAX_ROUNDS {
        let due =
            scope.server.take_inventory(&scope.owner.id(), &store.inventory(), SystemTime::now());
        let Some(files) = due.map_err(refused)? else { break };
        store.write(&Location::Sites, &files).await?;
    }
    Ok(())
}

fn refused(error: pki::Error) -> Failure {
    let reason = if matches!(error, pki::Error::Newer) { "NewerPlan" } else { "Rejected" };
    Failure::Refused(Cause(reason, error.to_string()))
}

fn step_time(text: &str) -> Result<Duration, Cause> {
    humantime::parse_duration(text).ok().filter(|time| *time <= LONGEST_STEP).ok_or_else(|| {
        let problem = "it must be a duration of up to 90 days, such as 10m";
        Cause("InvalidSpec", format!("annotation {STEP_ANNOTATION}: {problem}"))
    })
}
