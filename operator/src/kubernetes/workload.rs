//! Brings a network's Services, StatefulSets and disruption budgets in line with its spec.

use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{PersistentVolumeClaim, Pod, Service},
    policy::v1::PodDisruptionBudget,
};
use kube::{Api, Client, ResourceExt};
use spanmq_api::internal::v1::{Plan, PlannedBroker};

use super::{
    Config,
    children::{
        Blueprint, Claim, current_status, has_same_pod, image_of, is_rolled_out, pod_count,
    },
    names,
    owned::{self, Applied, Owned},
    rollout::{self, ReplicaPod},
    status::{Cause, Outcome, Remainder},
    volumes::{self, Growth, Wish},
};
use crate::{
    manifest::{Broker, MAX_REPLICAS, Network},
    observed::Observed,
    planner::replicas,
};

/// A spec, and what is known of the brokers that run it.
#[derive(Clone, Copy)]
pub struct Goal<'a> {
    pub network: &'a Network,
    pub uid: &'a str,
    /// The plan for `network`, and the one that it follows.
    pub plan: &'a Plan,
    pub last_plan: Option<&'a Plan>,
    pub observed: &'a Observed,
}

pub struct Workload<'a> {
    client: &'a Client,
    goal: Goal<'a>,
    image: String,
    /// What `image` is when the spec names none.
    kept_image: String,
    services: Owned<Service>,
    sets: Owned<StatefulSet>,
    budgets: Owned<PodDisruptionBudget>,
    wanted_services: Vec<Service>,
    wanted_budgets: Vec<PodDisruptionBudget>,
    wanted_sets: Vec<StatefulSet>,
    /// Each with whether it exists.
    leaving_sets: Vec<(StatefulSet, bool)>,
    wanted_volumes: Vec<Wish>,
}

impl<'a> Workload<'a> {
    /// Reads what exists, and works out what should. `kept_image` is empty if none is known.
    pub async fn survey(
        client: &'a Client,
        config: &Config,
        goal: Goal<'a>,
        kept_image: &str,
    ) -> kube::Result<Self> {
        let Goal { network, uid, plan, observed, .. } = goal;
        let services = Owned::list(client, network, uid).await?;
        let budgets = Owned::list(client, network, uid).await?;
        let sets = Owned::list(client, network, uid).await?;
        let running = sets.all().filter(|set| is_rolled_out(set)).find_map(image_of);
        let kept_image = given(kept_image).or(running).unwrap_or(&config.broker_image).to_owned();
        let image =
            network.spec().image.as_deref().and_then(given).unwrap_or(&kept_image).to_owned();

        let blueprint =
            Blueprint { network, uid, image: &image, control_address: &config.control_address };
        let wanted_services = vec![blueprint.service(None).map_err(kube::Error::SerdeError)?];
        let mut workload = Self {
            client,
            goal,
            image: image.clone(),
            kept_image,
            services,
            sets,
            budgets,
            wanted_services,
            wanted_budgets: Vec::new(),
            wanted_sets: Vec::new(),
            leaving_sets: Vec::new(),
            wanted_volumes: Vec::new(),
        };
        for broker in &network.spec().brokers {
            let running = workload.set_of(&broker.name).map_or(0, pod_count);
            let planned = plan.brokers.iter().find(|planned| planned.name == broker.name);
            let pods = planned.map_or(running, |it| rollout::size(it, running, observed));
            workload.want(&blueprint, broker, pods).map_err(kube::Error::SerdeError)?;
        }
        for planned in plan.brokers.iter().filter(|planned| planned.leaving && !planned.forgotten) {
            workload.keep(&blueprint, planned).map_err(kube::Error::SerdeError)?;
        }
        Ok(workload)
    }

    /// The spec no longer has this broker's template, so its StatefulSet stays as it is. If that is
    /// gone, one with the network's template brings it back on its volumes, to pass on what it has.
    fn keep(&mut self, blueprint: &Blueprint, planned: &PlannedBroker) -> serde_json::Result<()> {
        let (broker, pods) = (Broker::named(&planned.name), replicas::count(planned));
        let is_there = self.set_of(&broker.name).is_some();
        let set = blueprint.stateful_set(&broker, &blueprint.claim(&broker), pods)?;
        self.leaving_sets.push((set, is_there));
        self.want_around(blueprint, &broker.name, pods)
    }

    fn set_of(&self, broker: &str) -> Option<&StatefulSet> {
        self.sets.get(&names::of_broker(self.goal.network.name(), broker))
    }

    fn want(
        &mut self,
        blueprint: &Blueprint,
        broker: &Broker,
        pods: u32,
    ) -> serde_json::Result<()> {
        let (name, asked) = (&broker.name, blueprint.claim(broker));
        let made = self.set_of(name).and_then(Claim::of).unwrap_or_else(|| asked.clone());
        self.wanted_sets.push(blueprint.stateful_set(broker, &made, pods)?);
        self.wanted_volumes.push(Wish { broker: name.clone(), pods, asked, made });
        self.want_around(blueprint, name, pods)
    }

    /// What a broker's pods need beside their StatefulSet.
    fn want_around(
        &mut self,
        blueprint: &Blueprint,
        name: &str,
        pods: u32,
    ) -> serde_json::Result<()> {
        self.wanted_services.push(blueprint.service(Some(name))?);
        for number in 0..pods.min(MAX_REPLICAS) {
            self.wanted_services.push(blueprint.replica_service(name, number)?);
        }
        if pods > 1 {
            self.wanted_budgets.push(blueprint.budget(name, pods)?);
        }
        Ok(())
    }

    pub async fn apply(&mut self, applied: &mut Applied) -> kube::Result<Outcome> {
        let foreign = (self.services.find_foreign(&self.wanted_services).await?)
            .or(self.sets.find_foreign(&self.wanted_sets).await?)
            .or(self.sets.find_foreign(&self.leaving().cloned().collect::<Vec<_>>()).await?)
            .or(self.budgets.find_foreign(&self.wanted_budgets).await?);
        if let Some(foreign) = foreign {
            let message = format!("{foreign} exists and does not belong to this network");
            return Ok(Outcome::Refused(Cause("NameTaken", message)));
        }
        match self.apply_all(applied).await {
            // An invalid pod template, a quota or an admission policy: for a person to put right.
            Err(kube::Error::Api(status)) if matches!(status.code, 400 | 403 | 422) => {
                return Ok(Outcome::Refused(Cause("Rejected", status.message)));
            }
            result => result?,
        }

        let Growth { awaited, shortfall } =
            volumes::grow(self.client, self.goal.network, &self.wanted_volumes).await?;
        let rolling = self.rolling().cloned().collect();
        Ok(Outcome::Applied(Remainder { rolling, hold: None, awaited, shortfall }))
    }

    async fn apply_all(&mut self, applied: &mut Applied) -> kube::Result<()> {
        let uids =
            self.services.all().map(Service::uid).chain(self.sets.all().map(StatefulSet::uid));
        let uids: Vec<String> =
            uids.chain(self.budgets.all().map(|it| it.uid())).flatten().collect();
        applied.retain(|uid, _| uids.contains(uid));

        for service in &self.wanted_services {
            self.services.apply(service, applied).await?;
        }
        for budget in &self.wanted_budgets {
            self.budgets.apply(budget, applied).await?;
        }
        self.discard_claims().await?;
        for wanted in &self.wanted_sets {
            // A working pod is replaced only while all the others work, so a bad image stops at one.
            let live = self.sets.get(&wanted.name_any());
            let restarts = live.is_some_and(|it| is_rolled_out(it) && !has_same_pod(it, wanted));
            let mut kept = self.wanted_sets.iter().filter_map(|it| self.sets.get(&it.name_any()));
            if !restarts || kept.all(is_rolled_out) {
                self.sets.apply(wanted, applied).await?;
            }
        }
        for (set, _) in self.leaving_sets.iter().filter(|(_, is_there)| !is_there) {
            self.sets.apply(set, applied).await?;
        }
        for broker in self.goal.plan.brokers.iter().filter(|broker| !broker.leaving) {
            self.replace_a_pod(broker).await?;
        }
        Ok(())
    }

    /// Each claim lasts for as long as its pod does.
    async fn discard_claims(&self) -> kube::Result<()> {
        let Goal { network, plan, last_plan, .. } = self.goal;
        let claims =
            Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), network.namespace());
        for claim in volumes::discarded(network, last_plan.unwrap_or(plan), plan) {
            owned::delete(&claims, &claim, None).await?;
        }
        Ok(())
    }

    /// Takes a replicated broker one step towards its latest template.
    async fn replace_a_pod(&self, broker: &PlannedBroker) -> kube::Result<()> {
        let Goal { network, observed, .. } = self.goal;
        let is_behind = |set: &&StatefulSet| {
            pod_count(set) > 1
                && current_status(set).is_some_and(|it| it.updated_replicas != Some(it.replicas))
        };
        let Some(set) = self.set_of(&broker.name).filter(is_behind) else { return Ok(()) };
        let pods = Owned::<Pod>::list(self.client, network, &set.uid().unwrap_or_default()).await?;
        let replicas: Vec<_> = pods.all().filter_map(|pod| ReplicaPod::of(pod, set)).collect();
        match rollout::next_to_replace(&replicas, broker, observed) {
            Some(number) => pods.delete(&names::of_pod(network.name(), &broker.name, number)).await,
            None => Ok(()),
        }
    }

    /// An image is kept only once it has worked, so that taking a bad one out of the spec undoes it.
    pub fn image_to_keep(&self) -> &str {
        if self.rolling().next().is_none() { &self.image } else { &self.kept_image }
    }

    /// The brokers whose pods are not ready, or not yet as the spec has them.
    fn rolling(&self) -> impl Iterator<Item = &String> {
        (self.wanted_sets.iter())
            .filter(|wanted| {
                let live = self.sets.get(&wanted.name_any());
                !live.is_some_and(|live| has_same_pod(live, wanted) && is_rolled_out(live))
            })
            .filter_map(|set| set.labels().get(names::BROKER_LABEL))
    }

    fn leaving(&self) -> impl Iterator<Item = &StatefulSet> {
        self.leaving_sets.iter().map(|(set, _)| set)
    }

    /// Deletes what neither the spec nor the plan has.
    pub async fn prune(&self) -> kube::Result<()> {
        let kept: Vec<_> = self.wanted_sets.iter().chain(self.leaving()).cloned().collect();
        self.sets.prune(&kept).await?;
        self.budgets.prune(&self.wanted_budgets).await?;
        self.services.prune(&self.wanted_services).await
    }
}

fn given(image: &str) -> Option<&str> {
    (!image.is_empty()).then_some(image)
}
