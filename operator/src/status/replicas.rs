//! What a network's status says of replicas. No IO.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spanmq_api::internal::v1::{Plan, PlannedBroker, Role};
use spanmq_control::{
    observed::Observed,
    plan::{all_replicas, quorum, replica_count},
};

use super::Cause;
use crate::names;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReplicaStatus {
    /// The name of its pod.
    pod: String,
    /// Leader or Follower; Learner while it is being given the log; Waiting while it knows of no
    /// leader; Damaged until it can be rebuilt; or Absent while it is not attached to the operator.
    role: ReplicaRole,
    /// Whether it votes, and has caught up with the leader.
    pub in_step: bool,
    #[serde(flatten)]
    pub place: Place,
}

/// Where a replica runs, and since when.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Place {
    /// Its pod's node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// When its container started. It changes with each restart, and with each new pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Time>,
    /// How often its pod's container has ended and started again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restarts: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
enum ReplicaRole {
    Leader,
    Follower,
    Learner,
    Waiting,
    Damaged,
    Absent,
}

pub fn pod_name(plan: &Plan, broker: &PlannedBroker, number: u32) -> String {
    let network = plan.network.rsplit('/').next().unwrap_or_default();
    names::of_pod(network, &broker.name, number)
}

fn role(broker: &PlannedBroker, number: u32, observed: &Observed) -> ReplicaRole {
    match observed.replica(&broker.name, number).map(|replica| replica.state.role()) {
        Some(Role::Leading) => ReplicaRole::Leader,
        Some(Role::Following) => ReplicaRole::Follower,
        Some(Role::Learning) => ReplicaRole::Learner,
        Some(Role::Waiting) => ReplicaRole::Waiting,
        Some(Role::Damaged) => ReplicaRole::Damaged,
        None => ReplicaRole::Absent,
    }
}

/// Empty for a lone broker.
pub fn describe(plan: &Plan, broker: &PlannedBroker, observed: &Observed) -> Vec<ReplicaStatus> {
    let describe = |number| ReplicaStatus {
        pod: pod_name(plan, broker, number),
        role: role(broker, number, observed),
        in_step: observed.is_in_step(&broker.name, number),
        place: Place::default(),
    };
    (0..broker.replicas.len() as u32).map(describe).collect()
}

/// The brokers that have run, and have too few replicas left to elect a leader.
pub fn lost_quorum(plan: &Plan, observed: &Observed) -> Option<Cause> {
    let lost = |broker: &PlannedBroker| {
        let (name, count) = (&broker.name, replica_count(broker));
        let (fit, needed) = (observed.short_of_quorum(broker)?, quorum(count));
        Some(format!("broker {name} needs {needed} of its {count} replicas, and has {fit}"))
    };
    let lost: Vec<_> = plan.brokers.iter().filter_map(lost).collect();
    (!lost.is_empty()).then(|| Cause("QuorumLost", lost.join("; ")))
}

/// The replicas that are not as the manifest has them.
pub fn shortfall(plan: &Plan, observed: &Observed) -> Option<Cause> {
    let (mut damaged, mut awaited, mut growing) = (Vec::new(), Vec::new(), String::new());
    for broker in &plan.brokers {
        if let Some(disks) = observed.quorum_while_growing(broker) {
            let name = &broker.name;
            growing += &format!(
                "; broker {name} is growing, and confirms from {disks} of its disks until they have caught up"
            );
        }
        for (number, planned) in (0..).zip(&broker.replicas) {
            let pod = pod_name(plan, broker, number);
            let state = observed.replica(&broker.name, number).map(|replica| &replica.state);
            if let Some(state) = state.filter(|state| !state.damage.is_empty()) {
                damaged.push(format!("{pod} is damaged: {}", state.damage));
            } else if planned.leaving {
                awaited.push(format!("{pod} (to leave)"));
            } else if !observed.is_in_step(&broker.name, number) {
                awaited.push(pod);
            }
        }
    }
    if !damaged.is_empty() {
        return Some(Cause("ReplicaDamaged", damaged.join("; ")));
    }
    let message = format!("waiting for replicas: {}{growing}", awaited.join(", "));
    (!awaited.is_empty()).then_some(Cause("ReplicasNotReady", message))
}

/// The pods whose brokers will soon refuse to publish, or do.
pub fn nearly_full(plan: &Plan, observed: &Observed) -> Option<Cause> {
    let is_full = |(broker, number): &(&PlannedBroker, u32)| {
        observed.replica(&broker.name, *number).is_some_and(|it| it.volume_nearly_full)
    };
    let pods: Vec<_> =
        all_replicas(plan).filter(is_full).map(|(it, n)| pod_name(plan, it, n)).collect();
    let advice =
        "drain its queues or raise template.storage.size, since the volume is nearly full on";
    let full = observed.brokers.iter().filter(|(_, it)| it.disk_full).map(|(name, _)| name.clone());
    let refuses =
        "drain its queues or raise template.storage.size, since the disk is full at broker";
    Cause::listing("DiskFull", refuses, &Vec::from_iter(full)).or(Cause::listing(
        "VolumeNearlyFull",
        advice,
        &pods,
    ))
}
