//! Brings a network's Services, StatefulSets and disruption budgets in line with its spec.

use std::collections::BTreeMap;

use kube::{ResourceExt, api::DynamicObject};
use serde_json::json;
use spanmq_api::internal::v1::{Plan, PlannedBroker};
use spanmq_control::{
    manifest::{Broker, MAX_REPLICAS, Network, Problem},
    observed::Observed,
    plan::replica_count,
};

use super::{
    builder::ChildBuilder,
    expose,
    owned::{ApplyCache, Owned},
    placement::{self, Placement},
    rebuild::{Lost, Replicas},
    rollout::{self, ReplicaPod, is_up_to_date},
    stateful_set::{
        Claim, has_ready_pod, has_same_pod, image_of, is_rolled_out, pod_count, revision_of,
    },
    volumes::{self, DesiredVolumes},
};
use crate::{
    Config,
    api::{self, Kind},
    names,
    nodes::Nodes,
    owner::{Failure, Owner},
    pod_options::PodOptions,
    pods::{Pods, REVISION_LABEL},
    status::{Cause, Outstanding},
};

/// A spec, and what is known of the brokers that run it.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub config: &'a Config,
    pub owner: &'a Owner,
    pub network: &'a Network,
    /// This cluster's part of the plan for `network`, and of the one that it follows.
    pub plan: &'a Plan,
    pub running: Option<&'a Plan>,
    pub observed: &'a Observed,
    pub pods: &'a Pods,
    pub claims: &'a [DynamicObject],
    pub nodes: &'a Nodes,
    pub options: PodOptions,
}

impl<'a> Scope<'a> {
    /// The spec's brokers that are to run here, with their entries in the plan. A second cluster
    /// may have a spec that is a step ahead of its plan, or behind.
    fn staying(self) -> impl Iterator<Item = (&'a Broker, &'a PlannedBroker)> {
        self.network.local_brokers().filter_map(|broker| {
            Some((
                broker,
                self.plan.brokers.iter().find(|it| it.name == broker.name && !it.leaving)?,
            ))
        })
    }
}

pub struct Workload {
    /// The image for when the spec names none. The spec's becomes this only once it has worked, so
    /// that taking a bad image out of the spec undoes it.
    pub image_to_keep: String,
    /// A note for each replica that has been given a new volume.
    pub rebuilt: Vec<String>,
    /// HOST:PORT of the exposed brokers, by their names.
    pub addresses: BTreeMap<String, String>,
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

        let Scope { plan, observed, pods, claims, nodes, options, .. } = scope;
        let replicas = Replicas { owner, plan, observed, pods, claims, nodes };
        let mut lost = BTreeMap::new();
        for broker in plan.brokers.iter().filter(|broker| !broker.leaving) {
            lost.extend(replicas.next_to_rebuild(broker).await?.map(|it| (&*broker.name, it)));
        }

        let (image_to_keep, (rebuilt, addresses)) = (kept_image.clone(), Default::default());
        let mut workload = Self { image_to_keep, rebuilt, addresses, services, sets, budgets };
        let builder = ChildBuilder {
            has_default_resources: true,
            network,
            owner,
            image,
            control_address: &config.control_address,
            options,
        };
        let volumes = (workload.build(&builder, scope, &lost))
            .map_err(|problem| Failure::Refused(Cause("InvalidSpec", problem.to_string())))?;
        workload.services.check_names().await?;
        workload.sets.check_names().await?;
        workload.budgets.check_names().await?;
        workload.expose(scope, cache).await?;
        workload.write(scope, cache).await.map_err(Failure::of_write)?;
        for (broker, lost) in lost {
            // The new pod must be made from the template that keeps it apart from the others.
            let is_placed = |set: &DynamicObject| {
                pod_count(set) == 1
                    || Placement::of(set) != Placement::Preferred && revision_of(set).is_some()
            };
            if workload.set_of(owner, broker).is_some_and(is_placed) {
                workload
                    .rebuilt
                    .push(replicas.rebuild(broker, &lost).await.map_err(Failure::of_write)?);
            }
        }

        let mut outstanding = volumes::grow(owner, claims, &volumes).await?;
        workload.addresses = expose::addresses(owner, network, &workload.services);
        outstanding.awaited = outstanding
            .awaited
            .or_else(|| expose::awaited(owner, scope.staying(), &workload.addresses));
        for ((Broker { name: broker, .. }, _), wanted) in scope.staying().zip(&workload.sets.wanted)
        {
            let (live, pods) =
                (workload.sets.get(&wanted.name_any()).unwrap_or(wanted), pods.of_broker(broker));
            let are = |is_current| {
                pods.iter().filter(move |pod| is_up_to_date(pod, live) == Some(is_current))
            };
            let count = pod_count(live) as usize;
            if pods.len() != count || are(true).filter(|pod| pod.is_ready).count() != count {
                outstanding.rolling.push(broker.into());
            }
            if !has_same_pod(live, wanted) || are(false).next().is_some() {
                outstanding.outdated.push(broker.into());
            }
        }
        if outstanding.rolling.is_empty() && outstanding.outdated.is_empty() {
            workload.image_to_keep = image.into();
        }
        Ok((workload, outstanding))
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
        lost: &BTreeMap<&str, Lost>,
    ) -> Result<Vec<DesiredVolumes>, Problem> {
        self.services.wanted.push(builder.service(None));
        let mut volumes = Vec::new();
        for (broker, planned) in scope.staying() {
            let (live, asked) = (self.set_of(scope.owner, &broker.name), builder.claim(broker));
            let running = live.map_or(0, pod_count);
            let pods = rollout::size(planned, running, scope.observed);
            let made = live.and_then(Claim::of).unwrap_or_else(|| asked.clone());
            let mut set = builder.stateful_set(broker, &made, pods)?;
            // Pods that work with the plain options, or with no resources, stay so until they change
            // anyway. So an upgrade restarts none.
            let plain = PodOptions::default();
            for (options, has_default_resources) in
                [(builder.options, false), (plain, true), (plain, false)]
            {
                let works = |it: &&DynamicObject| options == builder.options || has_ready_pod(it);
                if let Some(live) = live.filter(works).filter(|live| !has_same_pod(live, &set)) {
                    let earlier = ChildBuilder { options, has_default_resources, ..*builder };
                    let earlier = earlier.stateful_set(broker, &made, pods)?;
                    set = if has_same_pod(live, &earlier) { earlier } else { set };
                }
            }
            let lost = lost.get(&*broker.name).map(|it| it.number);
            let deleted = scope.claims.iter().filter(|it| it.metadata.deletion_timestamp.is_some());
            let is_moving = deleted
                .filter_map(|it| it.labels().get(names::BROKER_LABEL))
                .any(|it| *it == broker.name);
            placement::place(&mut set, live, &scope.pods.of_broker(&broker.name), lost, is_moving);
            self.want(builder, &broker.name, set);
            if let Some(expose) = &broker.expose {
                let is_ready = scope.pods.of_broker(&broker.name).iter().any(|pod| pod.is_ready);
                let service = expose::service(scope.owner, &broker.name, expose, is_ready);
                self.services.wanted.push(service);
            }
            volumes.push(DesiredVolumes { broker: broker.name.clone(), pods, asked, made });
        }
        let stays = |broker: &PlannedBroker| scope.staying().any(|(_, it)| it.id == broker.id);
        for planned in scope.plan.brokers.iter().filter(|it| !stays(it) && !it.forgotten) {
            let broker = Broker::named(&planned.name);
            let set =
                builder.stateful_set(&broker, &builder.claim(&broker), replica_count(planned))?;
            self.want(builder, &broker.name, set);
            // Sites may need it to pass on what they hold. The spec no longer says how it is made.
            self.services.kept.push(names::of_exposed(&scope.owner.name, &broker.name));
        }
        Ok(volumes)
    }

    fn want(&mut self, builder: &ChildBuilder, name: &str, set: DynamicObject) {
        let pods = pod_count(&set);
        self.sets.wanted.push(set);
        self.services.wanted.push(builder.service(Some(name)));
        let replicas = (0..pods.min(MAX_REPLICAS)).map(|n| builder.replica_service(name, n));
        self.services.wanted.extend(replicas);
        self.budgets.wanted.extend((pods > 1).then(|| builder.budget(name, pods)));
    }

    fn set_of(&self, owner: &Owner, broker: &str) -> Option<&DynamicObject> {
        self.sets.get(&names::of_broker(&owner.name, broker))
    }

    /// Applies the Services of exposed brokers. Those that are given up go first, since another may
    /// want their ports.
    async fn expose(&mut self, scope: Scope<'_>, cache: &mut ApplyCache) -> Result<(), Failure> {
        let Scope { owner, plan, running, .. } = scope;
        let known = || running.into_iter().chain([plan]).flat_map(|plan| &plan.brokers);
        let is_given_up = |service: &DynamicObject| {
            expose::broker_of(owner, service).is_some_and(|name| known().any(|it| it.name == name))
        };
        self.services.prune_if(is_given_up).await?;
        for (broker, _) in scope.staying().filter(|(broker, _)| broker.expose.is_some()) {
            let is_its = |services: &Owned, index: usize| {
                expose::broker_of(owner, &services.wanted[index]) == Some(&broker.name)
            };
            let applied = self.services.apply_if(cache, is_its).await;
            applied.map_err(|error| expose::failure(&broker.name, error))?;
        }
        Ok(())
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
        let staying = scope.staying().count();
        self.sets.apply_if(cache, |sets, index| may_apply(sets, index, staying)).await?;
        for broker in &plan.brokers {
            self.replace_a_pod(scope, broker).await?;
        }
        Ok(())
    }

    /// Takes a replicated broker one step towards its latest template.
    async fn replace_a_pod(&self, scope: Scope<'_>, broker: &PlannedBroker) -> kube::Result<()> {
        let Scope { owner, observed, .. } = scope;
        let set =
            self.set_of(owner, &broker.name).filter(|set| !broker.leaving && pod_count(set) > 1);
        let Some((set, revision)) = set.and_then(|set| Some((set, revision_of(set)?))) else {
            return Ok(());
        };
        let (api, pods) = (owner.api(Kind::Pod), scope.pods.of_broker(&broker.name));
        let replicas: Vec<_> = pods.iter().filter_map(|pod| ReplicaPod::of(pod, set)).collect();
        let next = rollout::next_to_replace(&replicas, broker, observed);
        for pod in pods.into_iter().filter(|pod| pod.revision != revision && !pod.is_terminating) {
            let differs_in_placement = is_up_to_date(pod, set) == Some(true);
            if differs_in_placement && !pod.node.is_empty() {
                // It has its node, so it is as good as one from the latest template.
                let patch =
                    json!({"metadata": {"uid": pod.uid, "labels": {REVISION_LABEL: revision}}});
                api::if_found(api::merge(&api, &pod.name, patch).await)?;
            } else if next == Some(pod.number)
                || differs_in_placement && pod.unschedulable.is_some()
            {
                api::delete(&api, Kind::Pod, &pod.name, pod.uid.clone()).await?;
            }
        }
        Ok(())
    }
}

/// Stops every broker. Scaling keeps the volumes, whatever `whenDeleted` says.
pub async fn stop_brokers(owner: &Owner) -> kube::Result<()> {
    let (sets, api) = (Owned::list(owner, Kind::StatefulSet).await?, owner.api(Kind::StatefulSet));
    for set in sets.all().filter(|set| pod_count(set) > 0) {
        api::if_found(api::merge(&api, &set.name_any(), json!({"spec": {"replicas": 0}})).await)?;
    }
    Ok(())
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
