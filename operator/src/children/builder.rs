//! Builds the Services, StatefulSets and disruption budgets that make up a network. No IO.

use std::collections::BTreeMap;

use kube::{ResourceExt, api::DynamicObject};
use serde_json::{Value, json};
use spanmq_control::{
    manifest::{Broker, Network, Problem, Quantity, Resources, merge_pods},
    plan::quorum,
    planner::Addresses,
};
use xxhash_rust::xxh3::xxh3_64;

use super::stateful_set::{Claim, POD_HASH};
use crate::{
    api::Kind,
    names::{
        self, BRIDGE_PORT, CLIENT_PORT, CONTAINER, METRICS_PORT, METRICS_PORT_NAME, OUTBOX_LABEL,
        USER, VOLUME,
    },
    nodes::{HOSTNAME_LABEL, ZONE_LABEL},
    owner::Owner,
    pod_options::PodOptions,
};

const DEFAULT_REQUESTS: [(&str, &str); 2] = [("cpu", "100m"), ("memory", "256Mi")];
const DATA_PATH: &str = "/data";
const TLS_VOLUME: &str = "tls";
const TLS_PATH: &str = "/tls";
const DEFAULT_STORAGE: &str = "10Gi";

/// What the children of a network are made from. Neither the plan nor the number of replicas is
/// part of a pod, so that changing them restarts none.
#[derive(Clone, Copy)]
pub struct ChildBuilder<'a> {
    pub network: &'a Network,
    pub owner: &'a Owner,
    pub image: &'a str,
    pub control_address: &'a str,
    pub options: PodOptions,
    /// False for pods that run without them, since adding them would restart those.
    pub has_default_resources: bool,
}

pub fn addresses(owner: &Owner, broker: &str, replica: u32) -> Addresses {
    let host =
        format!("{}.{}.svc", names::of_replica(&owner.name, broker, replica), owner.namespace);
    Addresses { peer: format!("{host}:{BRIDGE_PORT}"), client: format!("{host}:{CLIENT_PORT}") }
}

impl ChildBuilder<'_> {
    /// The Service for clients of `broker`, or with none, of the network.
    pub fn service(&self, broker: Option<&str>) -> DynamicObject {
        // A broker that stores and forwards is left out, unless no other could take its clients.
        let local = Vec::from_iter(self.network.local_brokers());
        let only = local.first().filter(|it| local.len() == 1 && it.outbox().is_some());
        let selected = broker.or(only.map(|it| &*it.name));
        let mut selector = names::selector(self.network.name(), selected);
        selector.extend(selected.is_none().then(|| (OUTBOX_LABEL.into(), false.to_string())));
        let ports = [port("tls-client", CLIENT_PORT)];
        let spec =
            json!({"selector": selector, "ports": ports, "ipFamilyPolicy": "PreferDualStack"});
        self.child(Kind::Service, broker, spec)
    }

    /// For bridges and the other replicas, which must reach a pod before it is ready. A headless
    /// Service would leave them with a replaced pod's address for as long as DNS caches it.
    pub fn replica_service(&self, broker: &str, number: u32) -> DynamicObject {
        let network = self.network.name();
        let mut selector = names::selector(network, Some(broker));
        selector.insert("apps.kubernetes.io/pod-index".into(), number.to_string());
        let ports = [port("tls-client", CLIENT_PORT), port("tls-bridge", BRIDGE_PORT)];
        let spec = json!({"selector": selector, "ports": ports, "publishNotReadyAddresses": true});
        let name = names::of_replica(network, broker, number);
        self.owner.child(Kind::Service, &name, Some(broker)).data(json!({"spec": spec}))
    }

    /// For a broker of several pods. One for a lone pod could only keep its node from draining.
    pub fn budget(&self, broker: &str, pods: u32) -> DynamicObject {
        let selector = json!({"matchLabels": names::selector(self.network.name(), Some(broker))});
        let spec = json!({"selector": selector, "minAvailable": quorum(pods)});
        self.child(Kind::PodDisruptionBudget, Some(broker), spec)
    }

    pub fn claim(&self, broker: &Broker) -> Claim {
        let storage = || self.network.templates(broker).filter_map(|it| it.storage.as_ref());
        let size = storage().filter_map(|it| it.size.as_ref()).next_back();
        Claim {
            size: size.map_or(DEFAULT_STORAGE.into(), |size| size.to_string()),
            class: storage().filter_map(|it| it.storage_class_name.clone()).next_back(),
        }
    }

    pub fn stateful_set(
        &self,
        broker: &Broker,
        claim: &Claim,
        pods: u32,
    ) -> Result<DynamicObject, Problem> {
        let (network, name) = (self.network.name(), Some(broker.name.as_str()));
        let pod = self.pod(broker)?;
        // The partition is the default. Setting it makes the field ours, so that a later apply of
        // `OnDelete`, which forbids the field, removes it.
        let strategy = match pods {
            1 => json!({"type": "RollingUpdate", "rollingUpdate": {"partition": 0}}),
            _ => json!({"type": "OnDelete"}),
        };
        let mut volume = json!({
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": claim.size}},
        });
        if let Some(class) = &claim.class {
            volume["storageClassName"] = class.as_str().into();
        }
        let spec = json!({
            "replicas": pods,
            "updateStrategy": strategy,
            "serviceName": names::of_broker(network, &broker.name),
            // The ordered policy would not replace a pod that never became ready.
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": names::selector(network, name)},
            "template": pod,
            "persistentVolumeClaimRetentionPolicy": {
                "whenDeleted": self.network.when_deleted(broker),
                // Otherwise scaling to zero by hand would delete the broker's data.
                "whenScaled": "Retain",
            },
            "volumeClaimTemplates": [{
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": VOLUME, "labels": names::selector(network, name)},
                "spec": volume,
            }],
        });
        let (mut set, hash) =
            (self.child(Kind::StatefulSet, name, spec), xxh3_64(pod.to_string().as_bytes()));
        set.annotations_mut().insert(POD_HASH.into(), format!("{hash:016x}"));
        Ok(set)
    }

    fn child(&self, kind: Kind, broker: Option<&str>, spec: Value) -> DynamicObject {
        let network = self.network.name();
        let name = broker.map_or(names::of_network(network), |it| names::of_broker(network, it));
        self.owner.child(kind, &name, broker).data(json!({"spec": spec}))
    }

    pub(super) fn pod(&self, broker: &Broker) -> Result<Value, Problem> {
        let mut pods = vec![self.base_pod(&broker.name)];
        pods.extend(self.has_default_resources.then(|| self.default_resources(broker)));
        for template in self.network.templates(broker) {
            pods.extend(template.resources.iter().map(resources_patch).chain(template.pod.clone()));
        }
        let mut selector = names::selector(self.network.name(), Some(&broker.name));
        // In the template, so that a pod that is replaced while the operator is down has it too.
        selector.insert(OUTBOX_LABEL.into(), broker.outbox().is_some().to_string());
        pods.push(json!({"metadata": {"labels": selector}}));
        merge_pods(&pods)
    }

    /// A request is left out beside a limit of the manifest's, which Kubernetes then takes for both.
    fn default_resources(&self, broker: &Broker) -> Value {
        let is_unlimited = |(resource, _): &(&str, &str)| {
            self.network.amount(broker, "limits", resource).is_none()
        };
        let requests: BTreeMap<_, _> = DEFAULT_REQUESTS.into_iter().filter(is_unlimited).collect();
        let mut resources = json!({"limits": {"memory": format!("{}Mi", self.network.memory_bytes(broker).div_ceil(1 << 20))}});
        if !requests.is_empty() {
            resources["requests"] = json!(requests);
        }
        json!({"spec": {"containers": [{"name": CONTAINER, "resources": resources}]}})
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
                "--listen", self.options.listen(CLIENT_PORT),
                "--peer-listen", self.options.listen(BRIDGE_PORT),
                "--data", DATA_PATH,
                "--tls", TLS_PATH,
            ],
            "env": [
                {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
                // These are not flags, so that the manifest's pod template can override them.
                {"name": "SPANMQ_METRICS_LISTEN", "value": self.options.listen(METRICS_PORT)},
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
        let id = (!self.options.has_assigned_ids).then_some(USER);
        let apart = [HOSTNAME_LABEL, ZONE_LABEL].map(|key| {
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
                    "runAsUser": id,
                    "runAsGroup": id,
                    "fsGroup": id,
                    "fsGroupChangePolicy": "OnRootMismatch",
                    "seccompProfile": {"type": "RuntimeDefault"},
                },
                "affinity": {
                    "podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": apart},
                },
                "topologySpreadConstraints": [{
                    "topologyKey": HOSTNAME_LABEL,
                    "maxSkew": 1,
                    "whenUnsatisfiable": "ScheduleAnyway",
                    "labelSelector": {"matchLabels": names::selector(network, None)},
                }],
            },
        })
    }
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
