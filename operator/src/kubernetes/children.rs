//! The Services and StatefulSets that make up a network. No IO.

use std::collections::BTreeMap;

use k8s_openapi::{
    DeepMerge,
    api::{
        apps::v1::StatefulSet,
        core::v1::{PodTemplateSpec, Service},
    },
};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::names::{self, BRIDGE_PORT, CLIENT_PORT, OUTBOX_LABEL};
use crate::{
    manifest::{API_VERSION, Broker, KIND, Network, Quantity, Resources, Template, WhenDeleted},
    planner::Addresses,
};

const CONTAINER: &str = "broker";
const DATA_PATH: &str = "/data";
const DEFAULT_STORAGE: &str = "10Gi";
const USER: u32 = 65532;
/// Tells whether applying a StatefulSet would restart its pod.
const POD_HASH: &str = "spanmq.io/pod-hash";

/// What the children of a network are made from. The plan is no part of it, so that rewiring
/// restarts no pod.
pub struct Blueprint<'a> {
    pub network: &'a Network,
    pub uid: &'a str,
    pub image: &'a str,
    pub control_address: &'a str,
}

/// The part of a volume claim that Kubernetes does not let a StatefulSet change.
#[derive(Debug)]
pub struct Claim {
    size: String,
    class: Option<String>,
}

impl Claim {
    pub fn of(set: &StatefulSet) -> Option<Self> {
        let spec = set.spec.as_ref()?.volume_claim_templates.as_ref()?.first()?.spec.as_ref()?;
        let size = spec.resources.as_ref()?.requests.as_ref()?.get("storage")?.0.clone();
        Some(Self { size, class: spec.storage_class_name.clone() })
    }
}

impl PartialEq for Claim {
    /// The API server respells sizes.
    fn eq(&self, other: &Self) -> bool {
        let bytes = |claim: &Self| Quantity::parse(&claim.size).map(|size| size.bytes());
        bytes(self) == bytes(other) && self.class == other.class
    }
}

pub fn addresses(network: &Network, broker: &str, _replica: u32) -> Addresses {
    let host = format!("{}.{}.svc", names::of_broker(network.name(), broker), network.namespace());
    Addresses { peer: format!("{host}:{BRIDGE_PORT}"), client: format!("{host}:{CLIENT_PORT}") }
}

impl Blueprint<'_> {
    /// One for the network, and one for each broker.
    pub fn services(&self) -> serde_json::Result<Vec<Service>> {
        let brokers = self.network.broker_names().map(Some);
        [None].into_iter().chain(brokers).map(|broker| self.service(broker)).collect()
    }

    fn service(&self, broker: Option<&str>) -> serde_json::Result<Service> {
        let port = |name, port| json!({"name": name, "port": port, "targetPort": port});
        let mut ports = vec![port("tls-client", CLIENT_PORT)];
        ports.extend(broker.map(|_| port("tls-bridge", BRIDGE_PORT)));
        let mut selector = names::selector(self.network.name(), broker);
        selector.extend(broker.is_none().then(|| (OUTBOX_LABEL.into(), false.to_string())));
        serde_json::from_value(json!({
            "metadata": self.metadata(broker),
            "spec": {"selector": selector, "ports": ports},
        }))
    }

    pub fn claim(&self, broker: &Broker) -> Claim {
        let size = self.setting(broker, |template| template.storage.as_ref()?.size.clone());
        Claim {
            size: size.map_or(DEFAULT_STORAGE.into(), |size| size.to_string()),
            class: self.setting(broker, |it| it.storage.as_ref()?.storage_class_name.clone()),
        }
    }

    pub fn stateful_set(&self, broker: &Broker, claim: &Claim) -> serde_json::Result<StatefulSet> {
        let (network, name) = (self.network.name(), Some(broker.name.as_str()));
        let pod = self.pod(broker)?;
        let mut metadata = self.metadata(name);
        metadata["annotations"] = json!({POD_HASH: format!("{:016x}", hash(&pod))});
        let when_deleted = self.setting(broker, |it| it.storage.as_ref()?.when_deleted);
        serde_json::from_value(json!({
            "metadata": metadata,
            "spec": {
                "replicas": 1,
                "serviceName": names::of_broker(network, &broker.name),
                // The ordered policy would not replace a pod that never became ready.
                "podManagementPolicy": "Parallel",
                "selector": {"matchLabels": names::selector(network, name)},
                "template": pod,
                "persistentVolumeClaimRetentionPolicy": {
                    "whenDeleted": when_deleted.unwrap_or(WhenDeleted::Retain),
                    "whenScaled": "Retain",
                },
                "volumeClaimTemplates": [{
                    "metadata": {"name": "data", "labels": names::selector(network, name)},
                    "spec": {
                        "accessModes": ["ReadWriteOnce"],
                        "storageClassName": claim.class,
                        "resources": {"requests": {"storage": claim.size}},
                    },
                }],
            },
        }))
    }

    fn metadata(&self, broker: Option<&str>) -> Value {
        let network = self.network.name();
        json!({
            "name": broker.map_or(names::of_network(network), |it| names::of_broker(network, it)),
            "namespace": self.network.namespace(),
            "labels": names::labels(network, broker),
            "ownerReferences": [{
                "apiVersion": API_VERSION,
                "kind": KIND,
                "name": network,
                "uid": self.uid,
                "controller": true,
            }],
        })
    }

    /// The network's template and then the broker's, which overrides it.
    fn templates<'a>(&'a self, broker: &'a Broker) -> impl Iterator<Item = &'a Template> {
        self.network.spec().template.iter().chain(&broker.template)
    }

    fn setting<T>(&self, broker: &Broker, get: impl Fn(&Template) -> Option<T>) -> Option<T> {
        self.templates(broker).filter_map(get).last()
    }

    fn pod(&self, broker: &Broker) -> serde_json::Result<PodTemplateSpec> {
        let mut pod = PodTemplateSpec::deserialize(self.base_pod(&broker.name))?;
        let mut selector = names::selector(self.network.name(), Some(&broker.name));
        // In the template, so that a pod that is replaced while the operator is down has it too.
        selector.insert(OUTBOX_LABEL.into(), broker.outbox().is_some().to_string());
        let patches = self.templates(broker).flat_map(|template| {
            template.resources.iter().map(resources_patch).chain(template.pod.clone())
        });
        for patch in patches.chain([json!({"metadata": {"labels": selector}})]) {
            pod.merge_from(PodTemplateSpec::deserialize(patch)?);
        }
        Ok(pod)
    }

    fn base_pod(&self, broker: &str) -> Value {
        let network = self.network.name();
        let container = json!({
            "name": CONTAINER,
            "image": self.image,
            "args": [
                "broker",
                "--name", broker,
                "--network", self.network.id(),
                "--control", self.control_address,
                "--listen", format!("0.0.0.0:{CLIENT_PORT}"),
                "--peer-listen", format!("0.0.0.0:{BRIDGE_PORT}"),
                "--data", DATA_PATH,
            ],
            "ports": [
                {"name": "tls-client", "containerPort": CLIENT_PORT},
                {"name": "tls-bridge", "containerPort": BRIDGE_PORT},
            ],
            "readinessProbe": {
                "grpc": {"port": CLIENT_PORT},
                "periodSeconds": 2,
                "timeoutSeconds": 2,
                "failureThreshold": 5,
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": "data", "mountPath": DATA_PATH}],
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": {"drop": ["ALL"]},
            },
        });
        json!({
            "metadata": {"labels": names::labels(network, Some(broker))},
            "spec": {
                "containers": [container],
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "securityContext": {
                    "runAsNonRoot": true,
                    "runAsUser": USER,
                    "runAsGroup": USER,
                    "fsGroup": USER,
                    "fsGroupChangePolicy": "OnRootMismatch",
                    "seccompProfile": {"type": "RuntimeDefault"},
                },
                "topologySpreadConstraints": [{
                    "topologyKey": "kubernetes.io/hostname",
                    "maxSkew": 1,
                    "whenUnsatisfiable": "ScheduleAnyway",
                    "labelSelector": {"matchLabels": names::selector(network, None)},
                }],
            },
        })
    }
}

fn resources_patch(resources: &Resources) -> Value {
    let spell = |amounts: &BTreeMap<String, Quantity>| -> Value {
        amounts.iter().map(|(name, amount)| (name.clone(), amount.to_string())).collect()
    };
    let resources = json!({
        "requests": resources.requests.as_ref().map(spell),
        "limits": resources.limits.as_ref().map(spell),
    });
    json!({"spec": {"containers": [{"name": CONTAINER, "resources": resources}]}})
}

pub fn hash(object: &impl Serialize) -> u64 {
    xxh3_64(&serde_json::to_vec(object).unwrap_or_default())
}

pub fn has_same_pod(a: &StatefulSet, b: &StatefulSet) -> bool {
    a.annotations().get(POD_HASH) == b.annotations().get(POD_HASH)
}

/// Whether its pod is of the latest template, and ready.
pub fn is_rolled_out(set: &StatefulSet) -> bool {
    set.status.as_ref().is_some_and(|status| {
        status.observed_generation == set.metadata.generation
            && status.updated_replicas == Some(1)
            && status.ready_replicas == Some(1)
            && status.current_revision == status.update_revision
    })
}

pub fn image_of(set: &StatefulSet) -> Option<&str> {
    let containers = &set.spec.as_ref()?.template.spec.as_ref()?.containers;
    containers.iter().find(|container| container.name == CONTAINER)?.image.as_deref()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_set(spec: Value) -> StatefulSet {
        let network = &Network::check("shop", "demo", &spec).unwrap();
        let blueprint = Blueprint { network, uid: "1", image: "spanmq:1", control_address: "op:1" };
        let broker = &network.spec().brokers[0];
        blueprint.stateful_set(broker, &blueprint.claim(broker)).unwrap()
    }

    #[test]
    fn wiring_rules_and_other_brokers_do_not_touch_a_stateful_set() {
        let alone = first_set(json!({"brokers": [{"name": "a"}]}));
        let linked = first_set(json!({
            "brokers": [{"name": "a"}, {"name": "b", "storeAndForward": {"enabled": true}}],
            "links": [{"from": "a", "to": "b"}],
            "defaultHome": "b",
            "destinations": [{"match": "topic:>", "home": "a"}],
            "limits": {"maxBodyBytes": "1Mi"},
        }));
        assert_eq!(alone, linked);
    }

    #[test]
    fn the_networks_service_leaves_out_brokers_that_store_and_forward() {
        let broker = |name, enabled| json!({"name": name, "storeAndForward": {"enabled": enabled}});
        let spec = json!({"brokers": [{"name": "a"}, broker("b", true), broker("c", false)]});
        let network = &Network::check("shop", "demo", &spec).unwrap();
        let blueprint = Blueprint { network, uid: "1", image: "spanmq:1", control_address: "op:1" };
        let reached = |service: Service| -> String {
            let selector = service.spec.unwrap().selector.unwrap();
            let is_selected = |broker: &&Broker| {
                let labels = blueprint.pod(broker).unwrap().metadata.unwrap().labels.unwrap();
                selector.iter().all(|(key, value)| labels.get(key) == Some(value))
            };
            network.spec().brokers.iter().filter(is_selected).map(|it| it.name.as_str()).collect()
        };
        let reached: Vec<_> = blueprint.services().unwrap().into_iter().map(reached).collect();
        assert_eq!(reached, ["ac", "a", "b", "c"]);
    }

    #[test]
    fn a_broker_overrides_the_template_field_by_field() {
        let env = json!([{"name": "SPANMQ_LOG", "value": "debug"}]);
        let set = first_set(json!({
            "brokers": [{"name": "a", "template": {
                "storage": {"size": "2Gi"},
                "resources": {"limits": {"memory": "2Gi"}},
                "pod": {"metadata": {"labels": {"team": "x", "spanmq.io/network": "other"}}},
            }}],
            "template": {
                "storage": {"size": "1Gi", "storageClassName": "fast", "whenDeleted": "Delete"},
                "resources": {"limits": {"cpu": 2, "memory": "1Gi"}},
                "pod": {"spec": {"containers": [{"name": "broker", "env": env}]}},
            },
        }));
        let claim = Claim { size: "2048Mi".into(), class: Some("fast".into()) };
        assert_eq!((Claim::of(&set), image_of(&set)), (Some(claim), Some("spanmq:1")));
        assert!(!has_same_pod(&set, &first_set(json!({"brokers": [{"name": "a"}]}))));

        let spec = json!(set.spec);
        assert_eq!(spec["persistentVolumeClaimRetentionPolicy"]["whenDeleted"], "Delete");
        let labels = &spec["template"]["metadata"]["labels"];
        assert_eq!((&labels["team"], &labels["spanmq.io/network"]), (&json!("x"), &json!("demo")));
        let container = &spec["template"]["spec"]["containers"][0];
        assert_eq!(container["resources"], json!({"limits": {"cpu": "2", "memory": "2Gi"}}));
        assert_eq!((&container["env"], &container["args"][0]), (&env, &json!("broker")));
    }
}
