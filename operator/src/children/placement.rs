//! Keeps a broker's replicas on different nodes while the cluster has room. No IO.
//!
//! A rule that always insisted would keep a pod from the node that has its volume. So the rule in
//! the StatefulSet's template follows how the pods stand. A change of it alone restarts no pod.

use std::collections::BTreeSet;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::{ResourceExt, api::DynamicObject};
use serde_json::{Value, json};

use super::stateful_set::{has_same_pod, pod_count, revision_of};
use crate::{api::items, nodes::HOSTNAME_LABEL, pods::BrokerPod};

const PLACEMENT: &str = "spanmq.io/placement";
/// The earlier revisions of the template that differ from the latest only in their placement.
const SAME_REVISIONS: &str = "spanmq.io/same-revisions";
/// How long a pod waits for a node of its own, before it shares one.
const PATIENCE: SignedDuration = SignedDuration::from_secs(30);
/// And how long a replica that is rebuilt does, since its lost node is likely to be replaced.
const PATIENCE_OF_REBUILD: SignedDuration = SignedDuration::from_mins(15);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    /// The scheduler only prefers different nodes.
    Preferred,
    /// A pod takes a node that has no other replica, if there is such a node.
    Apart,
    /// If there is none, it waits for one, which makes an autoscaler add it.
    ApartOrWait,
}

impl Placement {
    pub fn of(set: &DynamicObject) -> Self {
        let named = |it: &Self| set.annotations().get(PLACEMENT) == Some(&format!("{it:?}"));
        [Self::Apart, Self::ApartOrWait].into_iter().find(named).unwrap_or(Self::Preferred)
    }

    /// For a broker that is to have `count` pods, and has had `had`. `lost` is to be rebuilt.
    fn next(
        self,
        (had, count): (u32, u32),
        pods: &[&BrokerPod],
        lost: Option<u32>,
        now: Timestamp,
    ) -> Self {
        let placed = pods
            .iter()
            .filter(|it| !it.node.is_empty() && it.number < count && Some(it.number) != lost);
        let are_apart =
            BTreeSet::from_iter(placed.clone().map(|it| &it.node)).len() == placed.clone().count();
        let patience = if self == Self::ApartOrWait { PATIENCE_OF_REBUILD } else { PATIENCE };
        let mut waits = pods.iter().filter_map(|pod| pod.unschedulable.as_ref());
        match () {
            _ if count == 1 => self,
            _ if lost.is_some() && are_apart => Self::ApartOrWait,
            _ if lost.is_some() || count > had => Self::Apart,
            _ if placed.count() as u32 == count => {
                if are_apart {
                    Self::Apart
                } else {
                    Self::Preferred
                }
            }
            _ if waits.any(|(why, since)| {
                why.contains("topology spread") && now.duration_since(*since) > patience
            }) =>
            {
                Self::Preferred
            }
            _ => self,
        }
    }
}

/// Adds the placement to `wanted`, whose pods are `pods`. With `is_moving`, somebody has deleted the
/// claim of one, which is therefore as free to go anywhere as a new one.
pub fn place(
    wanted: &mut DynamicObject,
    live: Option<&DynamicObject>,
    pods: &[&BrokerPod],
    lost: Option<u32>,
    is_moving: bool,
) {
    let (before, count) = (live.map_or(Placement::Preferred, Placement::of), pod_count(wanted));
    let mut placement = before.next(
        (live.filter(|_| !is_moving).map_or(0, pod_count), count),
        pods,
        lost,
        Timestamp::now(),
    );
    if let Some(live) = live.filter(|live| has_same_pod(live, wanted)) {
        let mut same = same_revisions(live);
        match revision_of(live) {
            Some(revision) if placement != before => _ = same.insert(revision),
            // Its revision is not known yet, and the pods that have it would pass for outdated.
            _ => placement = before,
        }
        if !same.is_empty() {
            wanted.annotations_mut().insert(SAME_REVISIONS.into(), Vec::from_iter(same).join(","));
        }
    }
    if placement == Placement::Preferred {
        return;
    }
    wanted.annotations_mut().insert(PLACEMENT.into(), format!("{placement:?}"));
    let mut rule = json!({
        "topologyKey": HOSTNAME_LABEL,
        "maxSkew": 1,
        "whenUnsatisfiable": "DoNotSchedule",
        "nodeTaintsPolicy": "Honor",
        "labelSelector": wanted.data["spec"]["selector"],
    });
    if placement == Placement::ApartOrWait {
        rule["minDomains"] = count.into();
    }
    // The manifest's own rule stands, and Kubernetes allows no second of its kind.
    let rules = &mut wanted.data["spec"]["template"]["spec"]["topologySpreadConstraints"];
    let is_alike =
        |it: &Value| ["topologyKey", "whenUnsatisfiable"].iter().all(|key| it[key] == rule[key]);
    if !items(rules).any(is_alike) {
        *rules = items(rules).cloned().chain([rule]).collect();
    }
}

pub fn same_revisions(set: &DynamicObject) -> BTreeSet<&str> {
    set.annotations().get(SAME_REVISIONS).into_iter().flat_map(|it| it.split(',')).collect()
}

#[cfg(test)]
mod tests {
    use super::{Placement::*, *};

    /// A letter is a pod's node. `?` is a pod that the rule has kept waiting since time began.
    fn next(before: Placement, had: u32, nodes: &str, lost: Option<u32>, second: i64) -> Placement {
        let pod = |(number, node): (u32, char)| BrokerPod {
            number,
            node: node.to_string().replace('?', ""),
            unschedulable: (node == '?')
                .then(|| ("pod topology spread constraints".into(), Timestamp::UNIX_EPOCH)),
            ..BrokerPod::default()
        };
        let pods: Vec<_> = (0..).zip(nodes.chars()).map(pod).collect();
        before.next((had, 3), &Vec::from_iter(&pods), lost, Timestamp::from_second(second).unwrap())
    }

    #[test]
    fn the_rule_insists_unless_the_pods_share_a_node_or_it_keeps_one_waiting() {
        assert_eq!(next(Preferred, 0, "", None, 0), Apart);
        assert_eq!(next(Preferred, 1, "a", None, 0), Apart);
        assert_eq!(next(Preferred, 3, "abc", None, 0), Apart);
        assert_eq!(next(Apart, 3, "aba", None, 0), Preferred);
        assert_eq!(next(Apart, 3, "ab?", None, 30), Apart);
        assert_eq!(next(Apart, 3, "ab?", None, 31), Preferred);
        assert_eq!(next(Preferred, 3, "ab", None, 0), Preferred);
    }

    #[test]
    fn a_replica_that_is_rebuilt_waits_long_for_a_node_of_its_own() {
        assert_eq!(next(Apart, 3, "abc", Some(2), 0), ApartOrWait);
        assert_eq!(next(Preferred, 3, "aac", Some(2), 0), Apart);
        assert_eq!(next(ApartOrWait, 3, "ab?", None, 900), ApartOrWait);
        assert_eq!(next(ApartOrWait, 3, "ab?", None, 901), Preferred);
        assert_eq!(next(ApartOrWait, 3, "abd", None, 0), Apart);
    }
}
