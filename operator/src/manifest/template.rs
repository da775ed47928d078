//! What a manifest may say about a broker's pod and volume.

use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Quantity;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping with `storage`, `resources` or `pod`")]
#[non_exhaustive]
pub struct Template {
    /// The broker's volume.
    pub storage: Option<Storage>,

    /// CPU and memory for the broker's container.
    pub resources: Option<Resources>,

    /// A pod template (`metadata` and `spec`) that is merged into the operator's. The broker's
    /// container is named "broker".
    #[serde(default)]
    #[schemars(schema_with = "any_object", skip_serializing_if = "Option::is_none")]
    pub pod: Option<Value>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping such as {size: 1Gi}")]
#[non_exhaustive]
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
#[non_exhaustive]
pub struct Resources {
    /// What the scheduler sets aside.
    pub requests: Option<BTreeMap<String, Quantity>>,

    /// The most that the container may use.
    pub limits: Option<BTreeMap<String, Quantity>>,
}

fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}
