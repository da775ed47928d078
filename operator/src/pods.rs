//! What Kubernetes says of a network's pods, and telling it of one that no longer answers.

use std::collections::BTreeMap;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, Patch, PatchParams},
};
use serde_json::{Value, json};
use tracing::warn;

use crate::{
    api::{condition, if_found, is_pod_ready, named},
    names::{self, BROKER_LABEL, CONTAINER, CUT_OFF_LABEL, OUTBOX_LABEL},
};

pub const REVISION_LABEL: &str = "controller-revision-hash";
const NOT_ANSWERING: &str = "NotAnswering";

/// A network's pods, by their broker's name and their number.
#[derive(Default)]
pub struct Pods(pub BTreeMap<(String, u32), BrokerPod>);

#[derive(Clone, Debug, Default)]
pub struct BrokerPod {
    pub name: String,
    pub uid: Option<String>,
    pub number: u32,
    /// Empty until it is scheduled.
    pub node: String,
    /// Of the StatefulSet's template that it was made from.
    pub revision: String,
    pub is_ready: bool,
    pub is_terminating: bool,
    /// The operator has found it silent, and its kubelet has not said otherwise since.
    pub is_marked_silent: bool,
    /// Whether the network's Service selects it. `None` for one that stores and forwards.
    pub is_selected: Option<bool>,
    /// Why the scheduler finds it no node, and since when.
    pub unschedulable: Option<(String, Timestamp)>,
    /// For a pod that cannot be scheduled: the node that its volume is tied to, if that is gone.
    pub lost_node: Option<String>,
    /// Why its container has not started, such as `ImagePullBackOff`.
    pub waits_for: String,
    pub started_at: Option<Timestamp>,
    pub restarts: u32,
    /// How its container last ended, and when.
    pub last_end: Option<(String, Timestamp)>,
}

impl Pods {
    /// Leaves out any that only has the network's labels, and is no replica.
    pub fn of(network: &str, listed: &[DynamicObject]) -> Self {
        let replica = |pod: &DynamicObject| {
            let broker = pod.labels().get(BROKER_LABEL)?;
            let set = names::of_broker(network, broker);
            pod.owner_references().iter().find(|it| it.kind == "StatefulSet" && it.name == set)?;
            let number = pod.name_any().strip_prefix(&set)?.strip_prefix('-')?.parse().ok()?;
            Some(((broker.clone(), number), BrokerPod::of(pod, number)))
        };
        Self(listed.iter().filter_map(replica).collect())
    }

    pub fn get(&self, broker: &str, number: u32) -> Option<&BrokerPod> {
        self.0.get(&(broker.into(), number))
    }

    pub fn of_broker(&self, broker: &str) -> Vec<&BrokerPod> {
        self.0.range((broker.into(), 0)..=(broker.into(), u32::MAX)).map(|(_, pod)| pod).collect()
    }
}

impl BrokerPod {
    fn of(pod: &DynamicObject, number: u32) -> Self {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let time = |value: &Value| value.as_str()?.parse::<Timestamp>().ok();
        let container =
            named(&pod.data["status"]["containerStatuses"], CONTAINER).unwrap_or(&Value::Null);
        let (scheduled, ended) =
            (condition(pod, "PodScheduled"), &container["lastState"]["terminated"]);
        let refused_at = time(&scheduled["lastTransitionTime"])
            .filter(|_| scheduled["reason"] == "Unschedulable");
        let how = || format!("{}, exit code {}", text(&ended["reason"]), ended["exitCode"]);
        let label = |name| pod.labels().get(name).map(String::as_str);
        Self {
            name: pod.name_any(),
            uid: pod.uid(),
            number,
            node: text(&pod.data["spec"]["nodeName"]),
            revision: label(REVISION_LABEL).unwrap_or_default().into(),
            is_ready: is_pod_ready(pod),
            is_terminating: pod.metadata.deletion_timestamp.is_some(),
            is_marked_silent: condition(pod, "Ready")["reason"] == NOT_ANSWERING,
            is_selected: label(CUT_OFF_LABEL)
                .map(|_| false)
                .or((label(OUTBOX_LABEL) == Some("false")).then_some(true)),
            unschedulable: refused_at.map(|since| (text(&scheduled["message"]), since)),
            lost_node: None,
            waits_for: text(&container["state"]["waiting"]["reason"]),
            started_at: time(&container["state"]["running"]["startedAt"]),
            restarts: container["restartCount"].as_u64().unwrap_or(0) as u32,
            last_end: time(&ended["finishedAt"]).map(|at| (how(), at)),
        }
    }
}

/// Takes a pod out of every Service, which Kubernetes does only a minute after its node has died.
/// A kubelet that is alive puts the condition back, so a mistake does not last.
pub async fn mark_silent(
    pods: &Api<DynamicObject>,
    name: &str,
    uid: Option<String>,
) -> kube::Result<()> {
    warn!(
        "pod {}/{name} does not answer, so it is marked as not ready",
        pods.namespace().unwrap_or_default()
    );
    let ready = json!({
        "type": "Ready",
        "status": "False",
        "reason": NOT_ANSWERING,
        "message": "the spanmq operator finds that it does not answer",
        "lastTransitionTime": Time(Timestamp::now()),
    });
    let patch = json!({"metadata": {"uid": uid}, "status": {"conditions": [ready]}});
    if_found(pods.patch_status(name, &PatchParams::default(), &Patch::Strategic(patch)).await)
        .map(drop)
}
