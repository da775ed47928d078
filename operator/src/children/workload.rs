//! Brings a network's Services, StatefulSets and disruption budgets in line with its spec.

use kube::{ResourceExt, api::DynamicObject};
use spanmq_api::internal::v1::{Plan, PlannedBroker};
use spanmq_control::{
    manifest::{Broker, MAX_REPLICAS, Network, Problem},
    observed::Observed,
    plan::replica_count,
};

use super::{
    builder::ChildBuilder,
    owned::{ApplyCache, Owned},
    rollout::{self, ReplicaPod},
    stateful_set::{Claim, has_outdated_pods, has_same_pod, image_of, is_rolled_out, pod_count},
    volumes::{self, DesiredVolumes},
};
use crate::{
    Config,
    api::{self, Kind},
    names,
    owner::{Failure, Owner, is_owned_by},
    status::{Cause, Outstanding},
};

/// A spec, and what is known of the brokers that run it.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub config: &'a Config,
    pub owner: &'a Owner,
    pub network: &'a Network,
    /// The plan for `network`, and the one that it follows.
    pub plan: &'a Plan,
    pub running: Option<&'a Plan>,
    pub observed: &'a Observed,
}

pub struct Workload {
    /// The image for when the spec names none. The spec's becomes this only once it has worked, so
    /// that taking a bad image out of the spec undoes it.
    pub image_to_keep: String,
    services: Owned,
    /// The wanted sets are those of the spec's brokers, in order, and then those that are leaving.
    sets: Owned,
    budgets: Owned,
}

impl Workload {
    /// Applies what should exist, and says what is not ready. `kept_image` is empty if none is
    /// known.
    pub async fn apply(
        scope: Scope<'_>,
        kept_image: &str,
        cache: &mut ApplyCache,
    ) -> Result<(Self, Outstanding), Failure> {
        let Scope { config, owner, network, .. } = scope;
        let services = Owned::list(owner, Kind::Service).await?;
        let budgets = Owned::list(owner, Kind::PodDisruptionBudget).await?;
        let sets = Owned::list(owner, Kind::StatefulSet).await?;
        let running = sets.all().filter(|set| is_rolled_out(set)).find_map(image_of);
        let kept_image = given(kept_image).or(running).unwrap_or(&config.broker_image).to_owned();
        let image = network.spec().image.as_deref().and_then(given).unwrap_or(&kept_image);

        let mut workload = Self { image_to_keep: kept_image.clone(), services, sets, budgets };
        let builder =
            ChildBuilder { network, owner, image, control_address: &config.control_address };
        let volumes = (workload.build(&builder, scope))
            .map_err(|problem| Failure::Refused(Cause("InvalidSpec", problem.to_string())))?;
        workload.services.check_names().await?;
        workload.sets.check_names().await?;
        workload.budgets.check_names().await?;
        workload.write(scope, cache).await.map_err(Failure::of_write)?;

        let growth = volumes::grow(owner, &volumes).await?;
        let brokers = network.broker_names().zip(&workload.sets.wanted);
        let rolling = brokers.filter(|(_, wanted)| {
            let live = workload.sets.get(&wanted.name_any());
            !live.is_some_and(|live| has_same_pod(live, wanted) && is_rolled_out(live))
        });
        let rolling: Vec<_> = rolling.map(|(broker, _)| broker.to_owned()).collect();
        if rolling.is_empty() {
            workload.image_to_keep = image.into();
        }
        Ok((workload, Outstanding { rolling, ..growth }))
    }

    /// Deletes what neither the spec nor the plan has.
    pub async fn prune(&self) -> kube::Result<()> {
        self.sets.prune().await?;
        self.budgets.prune().await?;
        self.services.prune().await
    }

    /// Fills in the wanted children, and returns what their volumes should be.
    fn build(
        &mut self,
        builder: &ChildBuilder,
        scope: Scope,
    ) -> Result<Vec<DesiredVolumes>, Problem> {
        self.services.wanted.push(builder.service(None));
        let mut volumes = Vec::new();
        for broker in &scope.network.spec().brokers {
            let (live, asked) = (self.set_of(scope.owner, &broker.name), builder.claim(broker));
            let running = live.map_or(0, pod_count);
            let planned = scope.plan.brokers.iter().find(|planned| planned.name == broker.name);
            let pods = planned.map_or(running, |it| rollout::size(it, running, scope.observed));
            let made = live.and_then(Claim::of).unwrap_or_else(|| asked.clone());
            self.want(builder, broker, &made, pods)?;
            volumes.push(DesiredVolumes { broker: broker.name.clone(), pods, asked, made });
        }
        for planned in scope.plan.brokers.iter().filter(|it| it.leaving && !it.forgotten) {
            let broker = Broker::named(&planned.name);
            self.want(builder, &broker, &builder.claim(&broker), replica_count(planned))?;
        }
        Ok(volumes)
    }

    fn want(
        &mut self,
        builder: &ChildBuilder,
        broker: &Broker,
        claim: &Claim,
        pods: u32,
    ) -> Result<(), Problem> {
        let name = &broker.name;
        self.sets.wanted.push(builder.stateful_set(broker, claim, pods)?);
        self.services.wanted.push(builder.service(Some(name)));
        let replicas = (0..pods.min(MAX_REPLICAS)).map(|n| builder.replica_service(name, n));
        self.services.wanted.extend(replicas);
        self.budgets.wanted.extend((pods > 1).then(|| builder.budget(name, pods)));
        Ok(())
    }

    fn set_of(&self, owner: &Owner, broker: &str) -> Option<&DynamicObject> {
        self.sets.get(&names::of_broker(&owner.name, broker))
    }

    async fn write(&mut self, scope: Scope<'_>, cache: &mut ApplyCache) -> kube::Result<()> {
        let Scope { owner, network, plan, running, .. } = scope;
        self.services.apply_all(cache).await?;
        self.budgets.apply_all(cache).await?;
        // Kubernetes keeps a deleted claim for as long as its pod runs.
        let kind = Kind::PersistentVolumeClaim;
        for claim in volumes::discarded(network, running.unwrap_or(plan), plan) {
            api::delete(&owner.api(kind), kind, &claim, None).await?;
        }
        let staying = network.spec().brokers.len();
        self.sets.apply_if(cache, |sets, index| may_apply(sets, index, staying)).await?;
        for broker in &plan.brokers {
            self.replace_a_pod(scope, broker).await?;
        }
        Ok(())
    }

    /// Takes a replicated broker one step towards its latest template.
    async fn replace_a_pod(&self, scope: Scope<'_>, broker: &PlannedBroker) -> kube::Result<()> {
        let Scope { owner, observed, .. } = scope;
        let is_behind = |set: &&_| !broker.leaving && pod_count(set) > 1 && has_outdated_pods(set);
        let Some(set) = self.set_of(owner, &broker.name).filter(is_behind) else { return Ok(()) };
        let mut pods = owner.list(Kind::Pod).await?;
        pods.retain(|pod| is_owned_by(pod, &set.uid().unwrap_or_default()));
        let replicas: Vec<_> = pods.iter().filter_map(|pod| ReplicaPod::of(pod, set)).collect();
        let next = rollout::next_to_replace(&replicas, broker, observed);
        let name = next.map(|number| names::of_pod(&owner.name, &broker.name, number));
        match pods.iter().find(|pod| pod.metadata.name == name) {
            Some(pod) => owner.delete(Kind::Pod, pod).await,
            None => Ok(()),
        }
    }
}

/// Whether the wanted set at `index` may be applied now. The first `staying` are the spec's.
fn may_apply(sets: &Owned, index: usize, staying: usize) -> bool {
    let wanted = &sets.wanted[index];
    // A leaving broker whose set is gone comes back on its volumes, to pass on what it has.
    let Some(live) = sets.get(&wanted.name_any()) else { return true };
    let mut others = sets.wanted[..staying].iter().filter_map(|it| sets.get(&it.name_any()));
    // A working pod is replaced only while all the others work, so a bad image stops at one.
    let restarts = is_rolled_out(live) && !has_same_pod(live, wanted);
    // The spec no longer has a leaving broker's template, so its set stays as it is.
    index < staying && (!restarts || others.all(is_rolled_out))
}

fn given(image: &str) -> Option<&str> {
    (!image.is_empty()).then_some(image)
}
