//! What the cluster shows to be wrong with a network's replicas, for its status and for `doctor`.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use spanmq_api::{
    counted,
    internal::v1::PlannedBroker,
    v1::{BrokerInfo, Cause, Finding, Replica},
};
use spanmq_control::{
    manifest::printable,
    plan::{all_replicas, quorum, replica_count},
    plan_loop::Proposal,
};

use crate::{
    nodes::{Node, Nodes},
    pods::{BrokerPod, Pods},
};

/// How long a restart is worth a word.
const RECENT: SignedDuration = SignedDuration::from_mins(10);
/// A new pod may be unschedulable for this long, while its volume is made.
const SCHEDULING_GRACE: SignedDuration = SignedDuration::from_secs(10);
const MAX_FINDINGS: usize = 100;
const RUNBOOK: &str = "see \"A node that never returns\" in docs/operations.md";

/// One network, as the brokers and the cluster show it.
#[derive(Clone, Copy)]
pub struct Survey<'a> {
    pub proposal: &'a Proposal,
    pub pods: &'a Pods,
    pub nodes: &'a Nodes,
    /// The brokers have had the time to find this operator.
    pub is_warm: bool,
    pub now: Timestamp,
}

/// Whether a finding says that a replica does not run.
pub fn is_outage(finding: &Finding) -> bool {
    matches!(finding.cause(), Cause::ReplicaDown | Cause::Unschedulable)
}

fn finding(cause: Cause, broker: &str, problem: &str, fix: &str) -> Finding {
    let (cause, broker, problem, fix) =
        (cause.into(), broker.into(), printable(problem), fix.into());
    Finding { cause, broker, problem, fix, ..Finding::default() }
}

impl Survey<'_> {
    /// The worst first. `outdated` has the brokers that a rollout has yet to finish.
    pub fn findings(&self, outdated: &[String]) -> Vec<Finding> {
        let Some(plan) = &self.proposal.plan else { return Vec::new() };
        let of_pod = |(broker, number): (&PlannedBroker, u32)| {
            let pod = self.pods.get(&broker.name, number)?;
            let found = self.outage(broker, pod).or_else(|| self.warning(broker, pod))?;
            let node = pod.lost_node.as_ref().unwrap_or(&pod.node).clone();
            Some(Finding { pod: pod.name.clone(), node, ..found })
        };
        let mut findings: Vec<_> = all_replicas(plan).filter_map(of_pod).collect();
        if let Some(cause) =
            findings.iter().find(|it| is_outage(it)).filter(|_| !outdated.is_empty())
        {
            let Finding { broker, pod, node, .. } = cause.clone();
            let problem = format!(
                "a rollout waits for pod {pod}, and has yet to reach brokers {}",
                outdated.join(", ")
            );
            let held = finding(
                Cause::RolloutHeld,
                &broker,
                &problem,
                "it goes on by itself once that pod works",
            );
            findings.push(Finding { pod, node, ..held });
        }
        findings.extend(plan.brokers.iter().filter_map(|broker| self.crowding(broker)));
        findings.sort_by_key(|finding| finding.cause);
        findings.truncate(MAX_FINDINGS);
        findings
    }

    /// Where each replica runs.
    pub fn places(&self) -> Vec<BrokerInfo> {
        let member = |pod: &BrokerPod| Replica {
            in_step: None,
            pod: pod.name.clone(),
            node: pod.node.clone(),
            zone: self.node(pod).map(|node| node.zone.clone()).unwrap_or_default(),
            restarts: pod.restarts,
        };
        let broker = |it: &PlannedBroker| {
            let members = (0..replica_count(it))
                .map(|n| self.pods.get(&it.name, n).map(member).unwrap_or_default());
            BrokerInfo {
                name: it.name.clone(),
                members: members.collect(),
                ..BrokerInfo::default()
            }
        };
        self.proposal.plan.iter().flat_map(|plan| &plan.brokers).map(broker).collect()
    }

    fn node(&self, pod: &BrokerPod) -> Option<&Node> {
        self.nodes.as_ref()?.get(&pod.node)
    }

    /// Why a replica does not run, unless it is only starting or stopping.
    fn outage(&self, broker: &PlannedBroker, pod: &BrokerPod) -> Option<Finding> {
        let (BrokerPod { name, node, number, .. }, observed) = (pod, &self.proposal.observed);
        if let Some(node) = &pod.lost_node {
            let problem = format!(
                "pod {name} of broker {} has its volume on node {node}, which is gone",
                broker.name
            );
            let fix = format!("unless it is rebuilt by itself, {RUNBOOK}, from step 2");
            return Some(finding(Cause::ReplicaDown, &broker.name, &problem, &fix));
        }
        if let Some((why, since)) = &pod.unschedulable {
            // The scheduler goes on to say that evicting other pods would not help.
            let why = why.split(" preemption:").next().unwrap_or(why).trim_end_matches(['.', ',']);
            let problem =
                format!("pod {name} of broker {} cannot be scheduled: {why}", broker.name);
            let fix = format!("add a node, or make room; if its volume's node is down, {RUNBOOK}");
            let is_late =
                broker.store.is_some() || self.now.duration_since(*since) > SCHEDULING_GRACE;
            return is_late.then(|| finding(Cause::Unschedulable, &broker.name, &problem, &fix));
        }
        if node.is_empty() || observed.is_heard(broker, *number) {
            return None;
        }
        let is_silent = pod.is_marked_silent
            || pod.is_ready && (self.is_warm || self.proposal.is_silent(broker, *number));
        let logs =
            format!("see `kubectl describe pod {name}` and `kubectl logs --previous {name}`");
        let of_node = format!("bring the node back; if it is gone for good, {RUNBOOK}");
        let of_lost_node = format!("unless it starts elsewhere by itself, {RUNBOOK}, from step 2");
        let crashes = pod.restarts > 1 && !pod.is_ready && self.recent_end(pod).is_some();
        let (what, fix) = match self.node(pod) {
            None if self.nodes.is_some() => ("is down, and its node is deleted", of_lost_node),
            Some(node) if node.is_out_of_service => {
                ("is down, and its node is out of service", of_lost_node)
            }
            Some(node) if !node.is_ready => ("is down, and its node is not ready", of_node),
            _ if pod.waits_for.contains("Image") => ("cannot get its image", logs),
            _ if crashes || pod.waits_for.ends_with("Error") => ("keeps failing", logs),
            _ if is_silent => (
                "does not answer",
                format!("see that node {node} runs; if it is gone for good, {RUNBOOK}"),
            ),
            _ => return None,
        };
        let problem = format!("pod {name} of broker {}, on node {node}, {what}", broker.name);
        Some(finding(Cause::ReplicaDown, &broker.name, &problem, &fix))
    }

    fn recent_end<'a>(&self, pod: &'a BrokerPod) -> Option<&'a (String, Timestamp)> {
        pod.last_end.as_ref().filter(|(_, at)| self.now.duration_since(*at) < RECENT)
    }

    /// What is amiss with a replica that runs.
    fn warning(&self, broker: &PlannedBroker, pod: &BrokerPod) -> Option<Finding> {
        let (BrokerPod { name, node, .. }, observed) = (pod, &self.proposal.observed);
        if observed.replica(&broker.name, pod.number).is_some_and(|it| it.volume_nearly_full) {
            let problem = format!("the volume of pod {name}, on node {node}, is nearly full");
            let fix = "drain its queues, or raise template.storage.size";
            return Some(finding(Cause::VolumeNearlyFull, &broker.name, &problem, fix));
        }
        let ((how, at), restarts) =
            (self.recent_end(pod)?, counted(pod.restarts.into(), "restart"));
        let problem =
            format!("pod {name}, on node {node}, ended at {at} ({how}), and has had {restarts}");
        let fix = format!("see why with `kubectl logs --previous {name}`");
        Some(finding(Cause::Restarted, &broker.name, &problem, &fix))
    }

    /// Replicas on one node, or a majority in one of the cluster's zones.
    fn crowding(&self, broker: &PlannedBroker) -> Option<Finding> {
        let (name, count) = (&broker.name, replica_count(broker));
        let mut pods = self.pods.of_broker(name);
        pods.retain(|pod| pod.number < count && !pod.is_terminating);
        let fullest = |place_of: &dyn Fn(&BrokerPod) -> String, too_many: u32| {
            let mut places = BTreeMap::<_, Vec<_>>::new();
            pods.iter().for_each(|pod| places.entry(place_of(pod)).or_default().push(&*pod.name));
            places.remove("");
            let (place, names) = places.into_iter().max_by_key(|(_, names)| names.len())?;
            (names.len() as u32 >= too_many).then(|| (place, names.join(", ")))
        };
        let fix =
            |kind| format!("add a {kind}, and then see \"Move a replica\" in docs/operations.md");
        if let Some((node, names)) = fullest(&|pod| pod.node.clone(), 2) {
            let problem = format!(
                "replicas of broker {name} share node {node}, and would fail together: {names}"
            );
            return Some(Finding {
                node,
                ..finding(Cause::SharedNode, name, &problem, &fix("node"))
            });
        }
        let zone_of =
            |pod: &BrokerPod| self.node(pod).map(|node| node.zone.clone()).unwrap_or_default();
        let (zone, names) = fullest(&zone_of, quorum(count).max(2))?;
        let zones: BTreeSet<_> = self
            .nodes
            .as_ref()?
            .values()
            .map(|node| &node.zone)
            .filter(|it| !it.is_empty())
            .collect();
        let problem = format!(
            "most replicas of broker {name} share zone {zone}, and would fail together: {names}"
        );
        (zones.len() > 1)
            .then(|| finding(Cause::SharedZone, name, &problem, &fix("node in another zone")))
    }
}
