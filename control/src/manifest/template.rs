//! What a manifest may say about a broker's pod and volume.

use std::collections::BTreeMap;

use k8s_openapi::{DeepMerge, api::core::v1::PodTemplateSpec};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Problem, Quantity, problem::Path};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping with `storage`, `resources` or `pod`")]
pub struct Template {
    /// The broker's volume.
    pub storage: Option<Storage>,

    /// CPU and memory for the broker's container. The memory limit is the broker's budget, and is
    /// 1Gi by default.
    pub resources: Option<Resources>,

    /// A pod template (`metadata` and `spec`) that is merged into the operator's. The broker's
    /// container is named "broker".
    #[serde(default)]
    #[schemars(schema_with = "any_object", skip_serializing_if = "Option::is_none")]
    pub pod: Option<Value>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping such as {size: 1Gi}")]
pub struct Storage {
    /// The size of the volume. The default is 10Gi. It can grow, if its StorageClass allows,
    /// and cannot shrink.
    pub size: Option<Quantity>,

    /// The StorageClass. Left out, the cluster's default. It is fixed once the broker exists.
    pub storage_class_name: Option<String>,

    /// Whether the volume claim is kept (Retain, the default) or deleted (Delete) when its broker
    /// or the network is deleted, or its replica leaves because `replicas` is lowered.
    pub when_deleted: Option<WhenDeleted>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum WhenDeleted {
    Retain,
    Delete,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping with `requests` or `limits`")]
pub struct Resources {
    /// What the scheduler sets aside.
    pub requests: Option<BTreeMap<String, Quantity>>,

    /// The most that the container may use.
    pub limits: Option<BTreeMap<String, Quantity>>,
}

impl Template {
    /// The amount under `requests` or `limits` for the broker's container. `pod` overrides `resources`.
    pub fn amount(&self, kind: &str, resource: &str) -> Option<Quantity> {
        let containers = self.pod.as_ref().and_then(|pod| pod["spec"]["containers"].as_array());
        let broker = containers.into_iter().flatten().find(|it| it["name"] == "broker");
        let patched =
            broker.and_then(|it| Quantity::deserialize(&it["resources"][kind][resource]).ok());
        let Some(Resources { requests, limits }) = &self.resources else { return patched };
        patched.or_else(|| {
            if kind == "limits" { limits } else { requests }.as_ref()?.get(resource).cloned()
        })
    }

    pub(super) fn check(&self, at: &Path) -> Result<(), Problem> {
        let size = self.storage.as_ref().and_then(|storage| storage.size.as_ref());
        if let Some(size) = size.filter(|size| size.bytes() < 1 << 20) {
            return Err(at.key("storage").key("size").problem(format!("{size} is less than 1Mi")));
        }
        self.pod.iter().try_for_each(|pod| at.key("pod").check_fields::<PodTemplateSpec>(pod))
    }
}

/// Merges pod templates as Kubernetes would, each over those before it.
///
/// Keep all use of the typed pod in this file: each new way to read one is slow to compile.
pub fn merge_pods(pods: &[Value]) -> Result<Value, Problem> {
    let mut merged = PodTemplateSpec::default();
    for pod in pods {
        merged.merge_from(Path::default().parse(pod)?);
    }
    Ok(json!(merged))
}

fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}
