//! Calls to the Kubernetes API.
//!
//! Objects are read and written untyped. A typed `Api` compiles its own copy of the client and of
//! the kind's serde code, and one network that does not parse would stop the watch on all.

use anyhow::anyhow;
use kube::{
    Api, Client, Error,
    api::{
        ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams,
        Preconditions,
    },
};
use serde_json::Value;
use spanmq_control::manifest::{GROUP, VERSION};
use tracing::info;

use crate::names;

/// The variants are named exactly as Kubernetes names the kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    BrokerNetwork,
    ConfigMap,
    Destination,
    Lease,
    MutatingWebhookConfiguration,
    Namespace,
    NetworkPolicy,
    Node,
    PersistentVolume,
    PersistentVolumeClaim,
    Pod,
    PodDisruptionBudget,
    Secret,
    Service,
    ServiceAccount,
    StatefulSet,
}

impl Kind {
    pub fn resource(self) -> ApiResource {
        let (group, version) = match self {
            Self::BrokerNetwork | Self::Destination => (GROUP, VERSION),
            Self::Lease => ("coordination.k8s.io", "v1"),
            Self::MutatingWebhookConfiguration => ("admissionregistration.k8s.io", "v1"),
            Self::NetworkPolicy => ("networking.k8s.io", "v1"),
            Self::PodDisruptionBudget => ("policy", "v1"),
            Self::StatefulSet => ("apps", "v1"),
            _ => ("", "v1"),
        };
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, &format!("{self:?}")))
    }

    pub fn api(self, client: &Client, namespace: &str) -> Api<DynamicObject> {
        Api::namespaced_with(client.clone(), namespace, &self.resource())
    }

    pub fn cluster_api(self, client: &Client) -> Api<DynamicObject> {
        Api::all_with(client.clone(), &self.resource())
    }
}

/// Deletes the object of this name, if there is one and it has `uid`.
pub async fn delete(
    api: &Api<DynamicObject>,
    kind: Kind,
    name: &str,
    uid: Option<String>,
) -> kube::Result<()> {
    info!("deleting {kind:?} {}/{name}", api.namespace().unwrap_or_default());
    let this_one = Preconditions { uid, resource_version: None };
    if_found(api.delete(name, &DeleteParams::background().preconditions(this_one)).await).map(drop)
}

pub async fn merge(
    api: &Api<DynamicObject>,
    name: &str,
    patch: Value,
) -> kube::Result<DynamicObject> {
    let params = PatchParams { field_manager: Some(names::MANAGER.into()), ..Default::default() };
    api.patch(name, &params, &Patch::Merge(patch)).await
}

/// The result of a call, or `None` if its object does not exist.
pub fn if_found<T>(result: kube::Result<T>) -> kube::Result<Option<T>> {
    match result {
        Err(Error::Api(status)) if status.code == 404 => Ok(None),
        result => result.map(Some),
    }
}

pub async fn default_client() -> anyhow::Result<Client> {
    Client::try_default().await.map_err(|error| {
        anyhow!("found no cluster to use, so check `kubectl config current-context`: {error}")
    })
}

pub fn post_params() -> PostParams {
    PostParams { field_manager: Some(names::MANAGER.into()), dry_run: false }
}

/// Whether a write lost a compare-and-swap. That is no fault: the next pass has the newer object.
pub fn is_conflict(error: &Error) -> bool {
    matches!(error, Error::Api(status) if status.is_conflict())
}

/// The message of a refusal that no retry would cure: an invalid object, a quota or a policy.
pub fn rejection(error: &Error) -> Option<&str> {
    match error {
        Error::Api(status) if matches!(status.code, 400 | 403 | 422) => Some(&status.message),
        _ => None,
    }
}

/// The items of a JSON list, which may be absent.
pub fn items(list: &Value) -> impl DoubleEndedIterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The item of a JSON list that has this name.
pub fn named<'a>(list: &'a Value, name: &str) -> Option<&'a Value> {
    items(list).find(|item| item["name"] == name)
}

/// An object's condition of this type, or null.
pub fn condition<'a>(object: &'a DynamicObject, kind: &str) -> &'a Value {
    items(&object.data["status"]["conditions"])
        .find(|it| it["type"] == kind)
        .unwrap_or(&Value::Null)
}

pub fn is_pod_ready(pod: &DynamicObject) -> bool {
    pod.metadata.deletion_timestamp.is_none() && condition(pod, "Ready")["status"] == "True"
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::{
        admissionregistration, apps, coordination, core::v1 as core, networking, policy,
    };
    use kube::Resource;

    use super::*;

    #[test]
    fn each_kind_is_where_its_kubernetes_type_says() {
        fn check<K: Resource<DynamicType = ()>>(kind: Kind) {
            assert_eq!(kind.resource(), ApiResource::erase::<K>(&()));
        }
        check::<admissionregistration::v1::MutatingWebhookConfiguration>(
            Kind::MutatingWebhookConfiguration,
        );
        check::<apps::v1::StatefulSet>(Kind::StatefulSet);
        check::<core::ConfigMap>(Kind::ConfigMap);
        check::<core::PersistentVolumeClaim>(Kind::PersistentVolumeClaim);
        check::<coordination::v1::Lease>(Kind::Lease);
        check::<core::Namespace>(Kind::Namespace);
        check::<core::Node>(Kind::Node);
        check::<core::PersistentVolume>(Kind::PersistentVolume);
        check::<core::Pod>(Kind::Pod);
        check::<core::Secret>(Kind::Secret);
        check::<core::Service>(Kind::Service);
        check::<core::ServiceAccount>(Kind::ServiceAccount);
        check::<networking::v1::NetworkPolicy>(Kind::NetworkPolicy);
        check::<policy::v1::PodDisruptionBudget>(Kind::PodDisruptionBudget);
    }
}
