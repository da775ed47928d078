//! The Services, StatefulSets and disruption budgets that make up a network. No IO.

use std::collections::BTreeMap;

use k8s_openapi::{
    DeepMerge,
    api::{
        apps::v1::{StatefulSet, StatefulSetStatus},
        core::v1::{PodTemplateSpec, Service},
        policy::v1::PodDisruptionBudget,
    },
};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::names::{
    self, BRIDGE_PORT, CLIENT_PORT, METRICS_PORT, METRICS_PORT_NAME, OUTBOX_LABEL, USER, VOLUME,
};
use crate::{
    manifest::{API_VERSION, Broker, KIND, Network, Quantity, Resources, Template},
    planner::{Addresses, replicas::quorum},
};

const CONTAINER: &str = "broker";
const DATA_PATH: &str = "/data";
const TLS_VOLUME: &str = "tls";
const TLS_PATH: &str = "/tls";
const DEFAULT_STORAGE: &str = "10Gi";
/// Tells whether applying a StatefulSet would restart its pod.
const POD_HASH: &str = "spanmq.io/pod-hash";

/// What the children of a network are made from. Neither the plan nor the number of replicas is
/// part of a pod, so that changing them restarts none.
pub struct Blueprint<'a> {
    pub network: &'a Network,
    pub uid: &'a str,
    pub image: &'a str,
    pub control_address: &'a str,
}

/// The part of a volume claim that Kubernetes does not let a StatefulSet change.
#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub size: String,
    pub class: Option<String>,
}

impl Claim {
    pub fn of(set: &StatefulSet) -> Option<Self> {
        let spec = set.spec.as_ref()?.volume_claim_templates.as_ref()?.first()?.spec.as_ref()?;
        let size = spec.resources.as_ref()?.requests.as_ref()?.get("storage")?.0.clone();
        Some(Self { size, class: spec.storage_class_name.clone() })
    }
}

pub fn addresses(network: &Network, broker: &str, replica: u32) -> Addresses {
    let host = format!(
        "{}.{}.svc",
        names::of_replica(network.name(), broker, replica),
        network.namespace()
    );
    Addresses { peer: format!("{host}:{BRIDGE_PORT}"), client: format!("{host}:{CLIENT_PORT}") }
}

impl Blueprint<'_> {
    /// A broker's, or with none, the network's.
    pub fn service(&self, broker: Option<&str>) -> serde_json::Result<Service> {
        let mut selector = names::selector(self.network.name(), broker);
        selector.extend(broker.is_none().then(|| (OUTBOX_LABEL.into(), false.to_string())));
        serde_json::from_value(json!({
            "metadata": self.metadata(broker),
            "spec": {"selector": selector, "ports": [port("tls-client", CLIENT_PORT)]},
        }))
    }

    /// For bridges and the other replicas, which must reach a pod before it is ready. A headless
    /// Service would leave them with a replaced pod's address for as long as DNS caches it.
    pub fn replica_service(&self, broker: &str, number: u32) -> serde_json::Result<Service> {
        let network = self.network.name();
        let mut metadata = self.metadata(Some(broker));
        metadata["name"] = names::of_replica(network, broker, number).into();
        let mut selector = names::selector(network, Some(broker));
        selector.insert("apps.kubernetes.io/pod-index".into(), number.to_string());
        serde_json::from_value(json!({
            "metadata": metadata,
            "spec": {
                "selector": selector,
                "ports": [port("tls-client", CLIENT_PORT), port("tls-bridge", BRIDGE_PORT)],
                "publishNotReadyAddresses": true,
            },
        }))
    }

    /// For a broker of several pods. One for a lone pod could only keep its node from draining.
    pub fn budget(&self, broker: &str, pods: u32) -> serde_json::Result<PodDisruptionBudget> {
        serde_json::from_value(json!({
            "metadata": self.metadata(Some(broker)),
            "spec": {
                "selector": {"matchLabels": names::selector(self.network.name(), Some(broker))},
                "minAvailable": quorum(pods),
            },
        }))
    }

    pub fn claim(&self, broker: &Broker) -> Claim {
        let size = self.setting(broker, |template| template.storage.as_ref()?.size.clone());
        Claim {
            size: size.map_or(DEFAULT_STORAGE.into(), |size| size.to_string()),
            class: self.setting(broker, |it| it.storage.as_ref()?.storage_class_name.clone()),
        }
    }

    pub fn stateful_set(
        &self,
        broker: &Broker,
        claim: &Claim,
        pods: u32,
    ) -> serde_json::Result<StatefulSet> {
        let (network, name) = (self.network.name(), Some(broker.name.as_str()));
        let pod = self.pod(broker)?;
        let mut metadata = self.metadata(name);
        metadata["annotations"] = json!({POD_HASH: format!("{:016x}", hash(&pod))});
        // The partition is the default. It is set so as to be ours, and go when it must.
        let strategy = match pods {
            1 => json!({"type": "RollingUpdate", "rollingUpdate": {"partition": 0}}),
            _ => json!({"type": "OnDelete"}),
        };
        serde_json::from_value(json!({
            "metadata": metadata,
            "spec": {
                "replicas": pods,
                "updateStrategy": strategy,
                "serviceName": names::of_broker(network, &broker.name),
                // The ordered policy would not replace a pod that never became ready.
                "podManagementPolicy": "Parallel",
                "selector": {"matchLabels": names::selector(network, name)},
                "template": pod,
                "persistentVolumeClaimRetentionPolicy": {
                    "whenDeleted": self.network.when_deleted(broker),
                    // Or scaling it to zero by hand would delete the broker's data.
                    "whenScaled": "Retain",
                },
                "volumeClaimTemplates": [{
                    "metadata": {"name": VOLUME, "labels": names::selector(network, name)},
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
        metadata(self.network, self.uid, broker)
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
                "--replica", "$(POD_NAME)",
                "--network", self.network.id(),
                "--control", self.control_address,
                "--listen", format!("0.0.0.0:{CLIENT_PORT}"),
                "--peer-listen", format!("0.0.0.0:{BRIDGE_PORT}"),
                "--data", DATA_PATH,
                "--tls", TLS_PATH,
            ],
            "env": [
                {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
                // These are not flags, so that the manifest's pod template can override them.
                {"name": "SPANMQ_METRICS_LISTEN", "value": format!("0.0.0.0:{METRICS_PORT}")},
                {"name": "SPANMQ_LOG_FORMAT", "value": "json"},
            ],
            "ports": [
                {"name": "tls-client", "containerPort": CLIENT_PORT},
                {"name": "tls-bridge", "containerPort": BRIDGE_PORT},
                {"name": METRICS_PORT_NAME, "containerPort": METRICS_PORT},
            ],
            "readinessProbe": {
                // On the client port, a follower would answer with its leader's health.
                "grpc": {"port": BRIDGE_PORT},
                "periodSeconds": 2,
                "timeoutSeconds": 2,
                "failureThreshold": 5,
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [
                {"name": VOLUME, "mountPath": DATA_PATH},
                {"name": TLS_VOLUME, "mountPath": TLS_PATH, "readOnly": true},
            ],
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": {"drop": ["ALL"]},
            },
        });
        let apart = ["kubernetes.io/hostname", "topology.kubernetes.io/zone"].map(|key| {
            let replicas = json!({"matchLabels": names::selector(network, Some(broker))});
            json!({"weight": 100, "podAffinityTerm": {"topologyKey": key, "labelSelector": replicas}})
        });
        json!({
            "metadata": {"labels": names::labels(network, Some(broker))},
            "spec": {
                "containers": [container],
                "volumes": [{
                    "name": TLS_VOLUME,
                    "secret": {"secretName": names::of_broker_secret(network, broker)},
                }],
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
                "affinity": {
                    "podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": apart},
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

/// For a child of the network, or of one broker in it.
pub fn metadata(network: &Network, uid: &str, broker: Option<&str>) -> Value {
    let (namespace, network) = (network.namespace(), network.name());
    json!({
        "name": broker.map_or(names::of_network(network), |it| names::of_broker(network, it)),
        "namespace": namespace,
        "labels": names::labels(network, broker),
        "ownerReferences": [{
            "apiVersion": API_VERSION,
            "kind": KIND,
            "name": network,
            "uid": uid,
            "controller": true,
        }],
    })
}

fn port(name: &str, number: u16) -> Value {
    json!({"name": name, "port": number, "targetPort": number})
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

pub fn pod_count(set: &StatefulSet) -> u32 {
    set.spec.as_ref().and_then(|spec| spec.replicas).map_or(1, i32::unsigned_abs)
}

/// The status, once it is about the latest spec.
pub fn current_status(set: &StatefulSet) -> Option<&StatefulSetStatus> {
    set.status.as_ref().filter(|status| status.observed_generation == set.metadata.generation)
}

/// Whether it has just the pods that it should, all of the latest template and ready.
pub fn is_rolled_out(set: &StatefulSet) -> bool {
    current_status(set).is_some_and(|status| {
        let counts = [Some(status.replicas), status.updated_replicas, status.ready_replicas];
        counts.iter().all(|count| count.map(i32::unsigned_abs) == Some(pod_count(set)))
    })
}

pub fn image_of(set: &StatefulSet) -> Option<&str> {
    let containers = &set.spec.as_ref()?.template.spec.as_ref()?.containers;
    containers.iter().find(|container| container.name == CONTAINER)?.image.as_deref()
}

#[cfg(test)]
#[path = "children_tests.rs"]
mod tests;
