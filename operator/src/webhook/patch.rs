//! The patch that gives a pod its sidecar. No IO.
//!
//! The pod stays plain JSON and the patch only adds, so fields of a later Kubernetes come to no
//! harm.

use k8s_openapi::api::core::v1::ResourceRequirements;
use serde_json::{Value, json};

use super::target::{Image, Target};
use crate::{
    api::{items, named},
    names::{CLIENT_PORT, METRICS_PORT, METRICS_PORT_NAME, USER},
    pod_options::PodOptions,
};

/// The name of the sidecar's container, and of its volume.
const NAME: &str = "spanmq-sidecar";
const MOUNT_PATH: &str = "/var/run/secrets/spanmq.io";
pub const CA_KEY: &str = spanmq_tls::CA_FILE;
/// A token's lifetime. The kubelet renews it well before its end.
const TOKEN_SECONDS: u32 = 3600;

pub struct Sidecar<'a> {
    pub target: &'a Target,
    pub image: &'a Image,
    pub resources: &'a ResourceRequirements,
    pub options: PodOptions,
    /// HOST:PORT to use while the pod's own broker is away.
    pub fallback: Option<String>,
    /// Those that it listens on beside its own.
    pub ports: Vec<u16>,
    /// Of the web pages that may connect to it.
    pub origins: Vec<String>,
}

impl Sidecar<'_> {
    /// JSON Patch operations for the pod with this `spec`, or why it cannot have a sidecar.
    pub fn patch(&self, spec: &Value) -> Result<Vec<Value>, String> {
        if spec["hostNetwork"] == true {
            return Err("a pod with hostNetwork cannot have a sidecar: everything on the node \
                        could use it, with the pod's identity"
                .into());
        }
        if named(&spec["initContainers"], NAME).is_some_and(|it| it["restartPolicy"] == "Always") {
            return Ok(Vec::new());
        }
        check_room(spec, &self.ports)?;
        let secrets = self.image.pull_secrets.iter();
        let secrets = secrets.filter(|name| named(&spec["imagePullSecrets"], name).is_none());
        // The sidecar goes first, so that the pod's own init containers can use it.
        let additions = [
            ("initContainers", "0", vec![self.container(spec)]),
            ("volumes", "-", vec![self.volume()]),
            ("imagePullSecrets", "-", secrets.map(|name| json!({"name": name})).collect()),
        ];
        Ok(additions
            .into_iter()
            .flat_map(|(list, at, items)| insert(spec, list, at, items))
            .collect())
    }

    fn container(&self, spec: &Value) -> Value {
        let listen = format!("127.0.0.1:{CLIENT_PORT}");
        let field =
            |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        // The kubelet keeps a pod's tokens private to its user only if all its containers have one.
        let user = spec["securityContext"]["runAsUser"].as_u64().filter(|user| *user != 0);
        let mut container = json!({
            "name": NAME,
            "image": self.image.name,
            "restartPolicy": "Always",
            "args": [
                "sidecar",
                "--server", self.target.upstream(),
                "--listen", listen,
                "--ca", format!("{MOUNT_PATH}/{CA_KEY}"),
                "--token-file", format!("{MOUNT_PATH}/token"),
            ],
            "env": [
                field("POD_NAMESPACE", "metadata.namespace"),
                field("POD_NAME", "metadata.name"),
                {"name": "SPANMQ_POD", "value": "$(POD_NAMESPACE)/$(POD_NAME)"},
                {"name": "MIMALLOC_ALLOW_THP", "value": "0"},
                {"name": "SPANMQ_LOG_FORMAT", "value": "json"},
            ],
            // The kubelet cannot dial a pod's loopback.
            "startupProbe": {
                "exec": {"command": ["spanmq", "probe", listen]},
                "periodSeconds": 1,
                "timeoutSeconds": 5,
                "failureThreshold": 60,
            },
            "resources": self.resources,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": NAME, "mountPath": MOUNT_PATH, "readOnly": true}],
            "securityContext": {
                "runAsNonRoot": true,
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        });
        if let Some(user) = user.or((!self.options.has_assigned_ids).then_some(USER.into())) {
            container["securityContext"]["runAsUser"] = user.into();
        }
        // This is no flag, which the image of an earlier release would refuse.
        if let Some((fallback, env)) = self.fallback.as_ref().zip(container["env"].as_array_mut()) {
            env.push(json!({"name": "SPANMQ_FALLBACK", "value": fallback}));
        }
        if let Some(env) = container["env"].as_array_mut().filter(|_| !self.ports.is_empty()) {
            let ports = Vec::from_iter(self.ports.iter().map(u16::to_string)).join(",");
            env.push(json!({"name": "SPANMQ_PORTS", "value": ports}));
        }
        if let Some(env) = container["env"].as_array_mut().filter(|_| !self.origins.is_empty()) {
            env.push(json!({"name": "SPANMQ_ORIGINS", "value": self.origins.join(",")}));
        }
        // For a runtime that shows a container no cgroup.
        let limit = self.resources.limits.as_ref().and_then(|it| it.get("memory"));
        if let Some((limit, env)) = limit.zip(container["env"].as_array_mut()) {
            env.push(json!({"name": "SPANMQ_MEMORY", "value": limit}));
        }
        // The application's own use of the port comes first.
        if user_of_port(spec, METRICS_PORT).is_none()
            && !self.ports.contains(&METRICS_PORT)
            && let Some(env) = container["env"].as_array_mut()
        {
            let listen = self.options.listen(METRICS_PORT);
            env.push(json!({"name": "SPANMQ_METRICS_LISTEN", "value": listen}));
            container["ports"] =
                json!([{"name": METRICS_PORT_NAME, "containerPort": METRICS_PORT}]);
        }
        if let Some(policy) = &self.image.pull_policy {
            container["imagePullPolicy"] = policy.as_str().into();
        }
        container
    }

    fn volume(&self) -> Value {
        let token = json!({
            "path": "token",
            "audience": self.target.audience(),
            "expirationSeconds": TOKEN_SECONDS,
        });
        let ca = json!({"name": self.target.ca_config_map(), "items": [{"key": CA_KEY, "path": CA_KEY}]});
        json!({
            "name": NAME,
            "projected": {"sources": [{"serviceAccountToken": token}, {"configMap": ca}]},
        })
    }
}

/// Whether the sidecar's name and ports are free.
fn check_room(spec: &Value, ports: &[u16]) -> Result<(), String> {
    for list in ["initContainers", "containers", "volumes"] {
        if named(&spec[list], NAME).is_some() {
            return Err(format!("spec.{list} has the name {NAME:?}, which the sidecar needs"));
        }
    }
    for port in [CLIENT_PORT].iter().chain(ports) {
        if let Some(it) = user_of_port(spec, *port) {
            return Err(format!(
                "container {} has port {port}, which the sidecar needs",
                it["name"]
            ));
        }
    }
    Ok(())
}

fn user_of_port(spec: &Value, number: u16) -> Option<&Value> {
    let is_it = |port: &Value| {
        port["containerPort"] == number && port["protocol"].as_str().unwrap_or("TCP") == "TCP"
    };
    items(&spec["initContainers"])
        .chain(items(&spec["containers"]))
        .find(|it| items(&it["ports"]).any(is_it))
}

/// `at` is an index, or `-` for the end.
fn insert(spec: &Value, list: &str, at: &str, items: Vec<Value>) -> Vec<Value> {
    let add = |path: String, value: Value| json!({"op": "add", "path": path, "value": value});
    if spec[list].is_array() || items.is_empty() {
        items.into_iter().map(|item| add(format!("/spec/{list}/{at}"), item)).collect()
    } else {
        vec![add(format!("/spec/{list}"), items.into())]
    }
}
