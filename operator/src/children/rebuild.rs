//! Gives a replica a new volume, when its own is tied to a node that will never return.

use std::collections::BTreeSet;

use kube::{
    ResourceExt,
    api::{DeleteParams, DynamicObject, ListParams, Preconditions},
};
use serde_json::json;
use spanmq_api::internal::v1::{Plan, PlannedBroker};
use spanmq_control::{
    observed::Observed,
    plan::{may_hold_messages, quorum, replica_count},
};

use crate::{
    api::{self, Kind, if_found, items},
    names,
    nodes::{HOSTNAME_LABEL, Node, Nodes},
    owner::Owner,
    pods::Pods,
};

/// On a volume that has been kept: the claim that it had, as `NAMESPACE/NAME`.
const REPLACED_ANNOTATION: &str = "spanmq.io/replaced-claim";

/// A replica whose volume is out of reach for good.
pub struct Lost<'a> {
    pub number: u32,
    claim: &'a DynamicObject,
    volume: String,
    node: String,
}

impl<'a> Lost<'a> {
    async fn find(
        owner: &Owner,
        claims: &'a [DynamicObject],
        broker: &str,
        number: u32,
    ) -> kube::Result<Option<Self>> {
        let name = names::of_claim(&owner.name, broker, number);
        let Some(claim) = claims.iter().find(|claim| claim.name_any() == name) else {
            return Ok(None);
        };
        let Some(volume) = claim.data["spec"]["volumeName"].as_str() else { return Ok(None) };
        let found = if_found(Kind::PersistentVolume.cluster_api(&owner.client).get(volume).await)?;
        let Some(node) = found.as_ref().and_then(tied_to) else { return Ok(None) };
        // The API server is asked, since the watch may not have told of a new node yet.
        let api = Kind::Node.cluster_api(&owner.client);
        let labelled =
            api.list(&ListParams::default().labels(&format!("{HOSTNAME_LABEL}={node}"))).await?;
        let named = if_found(api.get(node).await)?;
        let is_gone = labelled.iter().chain(&named).all(|it| Node::of(it).is_out_of_service);
        Ok(is_gone.then(|| Lost { number, claim, volume: volume.into(), node: node.into() }))
    }
}

/// Sets the `lost_node` of the pods that cannot be scheduled.
pub async fn note_lost_nodes(
    owner: &Owner,
    claims: &[DynamicObject],
    pods: &mut Pods,
) -> kube::Result<()> {
    for ((broker, number), pod) in pods.0.iter_mut().filter(|(_, pod)| pod.unschedulable.is_some())
    {
        pod.lost_node = Lost::find(owner, claims, broker, *number).await?.map(|lost| lost.node);
    }
    Ok(())
}

/// What is known of a network's replicas.
#[derive(Clone, Copy)]
pub struct Replicas<'a> {
    pub owner: &'a Owner,
    pub plan: &'a Plan,
    pub observed: &'a Observed,
    pub pods: &'a Pods,
    pub claims: &'a [DynamicObject],
    pub nodes: &'a Nodes,
}

impl<'a> Replicas<'a> {
    /// The replica of `broker` to rebuild now. It is one whose data the others have, or that has
    /// none, and it waits while another is catching up.
    pub async fn next_to_rebuild(self, broker: &PlannedBroker) -> kube::Result<Option<Lost<'a>>> {
        let mut first = None;
        for number in replaceable(self.plan, self.observed, broker) {
            let Some(lost) = self.lost(broker, number).await? else { return Ok(None) };
            first.get_or_insert(lost);
        }
        Ok(first)
    }

    async fn lost(self, broker: &PlannedBroker, number: u32) -> kube::Result<Option<Lost<'a>>> {
        let Self { owner, observed, pods, claims, nodes: Some(nodes), .. } = self else {
            return Ok(None);
        };
        let host = pods.get(&broker.name, number).and_then(|pod| nodes.get(&pod.node));
        if observed.is_heard(broker, number) || host.is_some_and(|node| !node.is_out_of_service) {
            return Ok(None);
        }
        Lost::find(owner, claims, &broker.name, number).await
    }

    /// Keeps the old volume, and removes its claim and its pod, which the StatefulSet then makes
    /// anew. It is safe to repeat. Gives the note for an event.
    pub async fn rebuild(self, broker: &str, lost: &Lost<'_>) -> kube::Result<String> {
        let (owner, Lost { number, claim, volume, node }) = (self.owner, lost);
        let keep = json!({
            "metadata": {"annotations": {REPLACED_ANNOTATION: format!("{}/{}", owner.namespace, claim.name_any())}},
            "spec": {"persistentVolumeReclaimPolicy": "Retain"},
        });
        api::merge(&Kind::PersistentVolume.cluster_api(&owner.client), volume, keep).await?;
        owner.delete(Kind::PersistentVolumeClaim, claim).await?;
        if let Some(pod) = self.pods.get(broker, *number) {
            // No kubelet is there to say that the pod has ended.
            let this_one = Preconditions { uid: pod.uid.clone(), resource_version: None };
            let at_once = DeleteParams::default().grace_period(0).preconditions(this_one);
            if_found(owner.api(Kind::Pod).delete(&pod.name, &at_once).await)?;
        }
        let pod = names::of_pod(&owner.name, broker, *number);
        Ok(format!(
            "pod {pod} gets a new volume, since node {node} is gone; PersistentVolume {volume} is kept"
        ))
    }
}

/// The replicas that are not in step, if nothing would be lost with their volumes.
fn replaceable(plan: &Plan, observed: &Observed, broker: &PlannedBroker) -> Vec<u32> {
    let count = replica_count(broker);
    let behind: Vec<_> = (0..count).filter(|it| !observed.is_in_step(&broker.name, *it)).collect();
    let is_safe = match count {
        1 => broker.store.is_some() && !may_hold_messages(plan, broker),
        _ => count - behind.len() as u32 >= quorum(count),
    };
    if is_safe { behind } else { Vec::new() }
}

/// The one node that a volume can be used on. `None` for one that any node of a zone can use.
fn tied_to(volume: &DynamicObject) -> Option<&str> {
    // Each driver of local disks has a label of its own for the node's name.
    let names_node = |key: &str| {
        let last = key.rsplit('/').next().unwrap_or(key);
        ["hostname", "node", "nodename", "nodeid", "metadata.name"].contains(&last)
    };
    let mut nodes = BTreeSet::new();
    for term in items(&volume.data["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]) {
        let mut needs = items(&term["matchExpressions"]).chain(items(&term["matchFields"]));
        let need = needs
            .find(|it| it["operator"] == "In" && it["key"].as_str().is_some_and(names_node))?;
        nodes.extend(items(&need["values"]).filter_map(|it| it.as_str()));
    }
    nodes.pop_first().filter(|_| nodes.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::WithGroup;

    #[test]
    fn no_volume_is_replaced_that_may_have_the_only_copy() {
        let of = |roles: &str, has_stored| {
            let (name, replicas) = ("b".into(), vec![Default::default(); roles.len()]);
            let store = Some(Default::default());
            let broker =
                PlannedBroker { id: 2, name, replicas, store, has_stored, ..Default::default() };
            replaceable(&Plan::default(), &Observed::default().with_group("b", roles), &broker)
        };
        assert_eq!(
            [of("LF-", true), of("-FL-F", true), of("-", false)],
            [vec![2], vec![0, 3], vec![0]]
        );
        for roles in ["L--", "W--", "Ll-", "LF---", "-"] {
            assert!(of(roles, true).is_empty(), "{roles}");
        }
    }

    #[test]
    fn only_a_volume_of_one_node_is_tied() {
        for (key, values, tied) in [
            ("kubernetes.io/hostname", json!(["n1"]), Some("n1")),
            ("topology.topolvm.io/node", json!(["n1"]), Some("n1")),
            ("kubernetes.io/hostname", json!(["n1", "n2"]), None),
            ("topology.kubernetes.io/zone", json!(["z1"]), None),
        ] {
            let term =
                json!({"matchExpressions": [{"key": key, "operator": "In", "values": values}]});
            let volume =
                json!({"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}});
            assert_eq!(tied_to(&serde_json::from_value(volume).unwrap()), tied, "{key}");
        }
    }
}
