//! Reads what matters of a StatefulSet. No IO.

use kube::{ResourceExt, api::DynamicObject};
use serde_json::Value;

use crate::{api::named, names::CONTAINER};

/// An annotation that tells whether applying a StatefulSet would restart its pods.
pub const POD_HASH: &str = "spanmq.io/pod-hash";

/// The part of a volume claim that Kubernetes does not let a StatefulSet change.
#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub size: String,
    pub class: Option<String>,
}

impl Claim {
    pub fn of(set: &DynamicObject) -> Option<Self> {
        let spec = &set.data["spec"]["volumeClaimTemplates"][0]["spec"];
        let size = spec["resources"]["requests"]["storage"].as_str()?.into();
        Some(Self { size, class: spec["storageClassName"].as_str().map(String::from) })
    }
}

pub fn has_same_pod(a: &DynamicObject, b: &DynamicObject) -> bool {
    a.annotations().get(POD_HASH) == b.annotations().get(POD_HASH)
}

pub fn pod_count(set: &DynamicObject) -> u32 {
    set.data["spec"]["replicas"].as_u64().map_or(1, |count| count as u32)
}

/// The status, once it is about the latest spec.
fn current_status(set: &DynamicObject) -> Option<&Value> {
    set.data.get("status").filter(|it| it["observedGeneration"].as_i64() == set.metadata.generation)
}

/// The revision of its template, once that is known.
pub fn revision_of(set: &DynamicObject) -> Option<&str> {
    current_status(set)?["updateRevision"].as_str()
}

pub fn has_ready_pod(set: &DynamicObject) -> bool {
    set.data["status"]["readyReplicas"].as_u64() > Some(0)
}

/// Whether it has just the pods that it should, all of the latest template and ready.
pub fn is_rolled_out(set: &DynamicObject) -> bool {
    let counts = ["replicas", "updatedReplicas", "readyReplicas"];
    current_status(set).is_some_and(|status| counts.iter().all(|it| status[it] == pod_count(set)))
}

pub fn image_of(set: &DynamicObject) -> Option<&str> {
    named(&set.data["spec"]["template"]["spec"]["containers"], CONTAINER)?["image"].as_str()
}
