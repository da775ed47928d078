//! Keeps a network's CA, its brokers' certificates and what its clients trust.

mod status;
mod vault;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant, SystemTime},
};

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, ListParams, Patch, PatchParams},
};
use serde_json::json;
use spanmq_api::internal::v1::Plan;
use tracing::warn;

pub use self::status::CertificateStatus;
use self::vault::Vault;
use super::{children::hash, names, reconcile, status::Cause};
use crate::{
    control::Hub,
    observed::Observed,
    pki::{self, Place, Review, Wait, Wish},
    planner::replicas,
};

/// On a network: a new value asks for a new CA.
const ROTATE_ANNOTATION: &str = "spanmq.io/rotate-ca";
/// On a network: the least time that each step of a rotation takes.
const STEP_ANNOTATION: &str = "spanmq.io/rotation-step";
/// On a pod: the fingerprint of the files that it should have.
const NUDGE_ANNOTATION: &str = "spanmq.io/certificates";
const DEFAULT_STEP: Duration = Duration::from_hours(1);
const LONGEST_STEP: Duration = Duration::from_hours(90 * 24);
/// While nothing is under way, the Secrets are read no more often than this.
const FRESH_FOR: Duration = Duration::from_secs(10);
/// A step takes two rounds of writes, and a rotation with nothing to wait for has three steps.
const MAX_ROUNDS: usize = 10;

/// What is known of one network's certificates. Losing it costs one more reading of them.
#[derive(Clone, Default)]
pub struct Certificates {
    /// `None` until they have been read.
    pub status: Option<CertificateStatus>,
    /// Why they are not as they should be.
    pub refusal: Option<Cause>,
    /// When all was last found in order, and a hash of what was wished for then.
    checked: Option<(Instant, u64)>,
    step_ends: Option<SystemTime>,
    /// Of each broker that has had a Secret since the last pruning.
    fingerprints: BTreeMap<String, u64>,
}

/// One look at one network.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub client: &'a Client,
    pub hub: &'a Hub,
    pub network: &'a DynamicObject,
    /// The plan that the brokers run, and the one that may follow it.
    pub running: Option<&'a Plan>,
    pub next: Option<&'a Plan>,
    pub observed: &'a Observed,
}

impl Certificates {
    /// Goes by the plans and not the spec, as a network whose spec is refused still runs.
    pub async fn keep(&mut self, pass: Pass<'_>) -> kube::Result<()> {
        let planned = pass.running.into_iter().chain(pass.next).flat_map(|plan| &plan.brokers);
        let brokers: BTreeSet<_> = planned.map(|broker| broker.name.clone()).collect();
        if brokers.is_empty() {
            return Ok(());
        }
        let wished = hash(&(pass.network.uid(), &brokers, pass.network.annotations()));
        if !self.checked.is_some_and(|(at, then)| then == wished && at.elapsed() < FRESH_FOR) {
            (self.checked, self.step_ends) = (None, None);
            self.refusal = self.check(pass, &brokers).await?.err();
            self.checked =
                (self.refusal.is_none() && !self.is_rotating()).then(|| (Instant::now(), wished));
        }
        // Without it the kubelet only takes longer.
        if let Err(error) = self.nudge(pass).await {
            warn!("cannot tell the kubelet of new certificates: {error}");
        }
        Ok(())
    }

    /// How soon a rotation may go on, if no broker reports anything.
    pub fn next_look(&self) -> Option<Duration> {
        self.step_ends.map(|end| end.duration_since(SystemTime::now()).unwrap_or_default())
    }

    /// Deletes the Secrets of brokers that the next plan does not have.
    pub async fn prune(&mut self, pass: Pass<'_>) -> kube::Result<()> {
        let Some(plan) = pass.next else { return Ok(()) };
        let is_planned = |name: &String| plan.brokers.iter().any(|broker| broker.name == *name);
        let gone = self.fingerprints.keys().filter(|name| !is_planned(name));
        let gone = gone.cloned().map(Place::Broker).collect();
        Vault::read(pass.client, pass.network, gone).await?.delete_secrets().await?;
        self.fingerprints.retain(|name, _| is_planned(name));
        Ok(())
    }

    fn is_rotating(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.rotation.is_some())
    }

    async fn check(
        &mut self,
        pass: Pass<'_>,
        brokers: &BTreeSet<String>,
    ) -> kube::Result<Result<(), Cause>> {
        let Pass { client, hub, network, .. } = pass;
        let annotation = |name| network.annotations().get(name).map(String::as_str);
        let step_time = annotation(STEP_ANNOTATION).map_or(Ok(DEFAULT_STEP), step_time);
        let wish = Wish {
            network: &reconcile::id_of(network),
            brokers,
            more_names: &[],
            request: annotation(ROTATE_ANNOTATION).unwrap_or_default(),
            step_time: step_time.clone().unwrap_or(DEFAULT_STEP),
        };
        let places = [Place::Authority, Place::Bundle].into_iter();
        let places = places.chain(brokers.iter().cloned().map(Place::Broker)).collect();
        let mut vault = Vault::read(client, network, places).await?;
        let settled = settle(&mut vault, wish, pass).await;

        // Whatever failed, the brokers that have certificates must be let in.
        let stock = vault.stock();
        if let Some(credentials) = stock.operator_credentials(wish.network, SystemTime::now()) {
            hub.present(credentials);
        }
        let fingerprint = |name: &String| Some((name.clone(), stock.fingerprint(name)?));
        self.fingerprints.extend(brokers.iter().filter_map(fingerprint));
        Ok(settled?.and_then(|review| {
            self.status = Some(CertificateStatus::new(&network.name_any(), &stock, &review));
            if let Some(Wait::Clients { until }) = review.wait {
                self.step_ends = Some(until);
            }
            step_time.map(drop)
        }))
    }

    /// A kubelet refreshes a mounted Secret within a minute or two, or at once if the pod changes.
    async fn nudge(&self, pass: Pass<'_>) -> kube::Result<()> {
        let (network, mut behind) = (pass.network.name_any(), BTreeMap::new());
        for broker in pass.running.iter().flat_map(|plan| &plan.brokers) {
            let Some(wanted) = self.fingerprints.get(&broker.name) else { continue };
            for number in 0..replicas::count(broker) {
                let replica = pass.observed.replica(&broker.name, number);
                if replica.map_or(self.is_rotating(), |it| it.credentials != *wanted) {
                    let pod = names::of_pod(&network, &broker.name, number);
                    behind.insert(pod, format!("{wanted:016x}"));
                }
            }
        }
        if behind.is_empty() {
            return Ok(());
        }
        let namespace = pass.network.namespace().unwrap_or_default();
        let pods = Api::<Pod>::namespaced(pass.client.clone(), &namespace);
        let labelled = ListParams::default().labels(&names::network_selector(&network));
        for pod in pods.list_metadata(&labelled).await? {
            if let Some(wanted) = behind.get(&pod.name_any())
                && pod.annotations().get(NUDGE_ANNOTATION) != Some(wanted)
            {
                let patch = json!({"metadata": {"annotations": {NUDGE_ANNOTATION: wanted}}});
                pods.patch(&pod.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
            }
        }
        Ok(())
    }
}

/// Writes until there is nothing left to write.
async fn settle(
    vault: &mut Vault<'_>,
    wish: Wish<'_>,
    pass: Pass<'_>,
) -> kube::Result<Result<Review, Cause>> {
    for _ in 0..MAX_ROUNDS {
        let review = vault.stock().review(wish, pass.running, pass.observed, SystemTime::now());
        let writes = match review {
            Ok(review) if review.writes.is_empty() => return Ok(Ok(review)),
            Ok(review) => review.writes,
            Err(error @ pki::Error::Newer) => {
                return Ok(Err(Cause("NewerPlan", error.to_string())));
            }
            Err(error) => return Ok(Err(Cause("Rejected", error.to_string()))),
        };
        // One Secret that cannot be written must not keep the others from being renewed.
        let mut refusal = None;
        for (place, files) in writes {
            let is_needed_by_all = place == Place::Authority;
            match vault.write(place, &files).await? {
                Err(cause) if is_needed_by_all => return Ok(Err(cause)),
                written => refusal = refusal.or(written.err()),
            }
        }
        if let Some(cause) = refusal {
            return Ok(Err(cause));
        }
    }
    Ok(Err(Cause("Rejected", "something alters the network's Secrets as they are written".into())))
}

fn step_time(text: &str) -> Result<Duration, Cause> {
    humantime::parse_duration(text).ok().filter(|time| *time <= LONGEST_STEP).ok_or_else(|| {
        let problem = "it must be a duration of up to 90 days, such as 10m";
        Cause("InvalidSpec", format!("annotation {STEP_ANNOTATION}: {problem}"))
    })
}
