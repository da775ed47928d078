//! Which network a pod's labels ask for, and what its sidecar takes from that network. No IO.

use std::collections::BTreeMap;

use kube::api::DynamicObject;
use serde_json::Value;
use spanmq_api::parse_origin;
use spanmq_control::manifest::is_dns_label;

use crate::{
    api::{items, named},
    names::{self, CLIENT_PORT, CONTAINER},
};

pub const INJECT_LABEL: &str = "spanmq.io/inject";
pub const NAMESPACE_LABEL: &str = "spanmq.io/namespace";
const UPSTREAM_LABEL: &str = "spanmq.io/broker";
const PORTS_ANNOTATION: &str = "spanmq.io/ports";
const ORIGINS_ANNOTATION: &str = "spanmq.io/origins";
/// The sidecar does not run as root, and so cannot listen below this.
const LOWEST_PORT: u16 = 1_024;

/// The ports that a pod wants its sidecar on, beside the usual one.
pub fn ports(annotations: &BTreeMap<String, String>) -> Result<Vec<u16>, String> {
    let Some(text) = annotations.get(PORTS_ANNOTATION) else { return Ok(Vec::new()) };
    let port = |word: &str| word.parse().ok().filter(|port| *port >= LOWEST_PORT);
    let ports: Option<_> =
        text.split(',').map(str::trim).filter(|it| !it.is_empty()).map(port).collect();
    ports.ok_or_else(|| {
        format!("the annotation {PORTS_ANNOTATION} is {text:?}, and must be ports from {LOWEST_PORT} up, between commas")
    })
}

/// The web pages that may open a WebSocket to a pod's sidecar.
pub fn origins(annotations: &BTreeMap<String, String>) -> Result<Vec<String>, String> {
    let words = annotations.get(ORIGINS_ANNOTATION).into_iter().flat_map(|it| it.split(','));
    let origins = words.map(str::trim).filter(|it| !it.is_empty()).map(parse_origin);
    origins
        .collect::<Result<_, _>>()
        .map_err(|why| format!("the annotation {ORIGINS_ANNOTATION}: {why}"))
}

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub network: String,
    pub namespace: String,
    pub broker: Option<String>,
    /// Whether the pod is in another namespace than the network.
    pub is_cross_namespace: bool,
}

/// How a network's image is pulled.
#[derive(Debug, Default, PartialEq)]
pub struct Image {
    pub name: String,
    pub pull_policy: Option<String>,
    pub pull_secrets: Vec<String>,
}

impl Target {
    /// `None` for a pod that asks for no sidecar.
    pub fn of(
        labels: &BTreeMap<String, String>,
        pod_namespace: &str,
    ) -> Result<Option<Self>, String> {
        let name = |label: &str, kind: &str| match labels.get(label) {
            Some(name) if !is_dns_label(name) => {
                Err(format!("the label {label} is {name:?}, which no {kind} can be named"))
            }
            name => Ok(name.cloned()),
        };
        let Some(network) = name(INJECT_LABEL, "network")? else { return Ok(None) };
        let namespace = name(NAMESPACE_LABEL, "namespace")?.unwrap_or(pod_namespace.into());
        let broker = name(UPSTREAM_LABEL, "broker")?;
        Ok(Some(Self {
            network,
            is_cross_namespace: namespace != pod_namespace,
            namespace,
            broker,
        }))
    }

    /// HOST:PORT of the Service that the sidecar dials.
    pub fn upstream(&self) -> String {
        let service = match &self.broker {
            Some(broker) => names::of_broker(&self.network, broker),
            None => names::of_network(&self.network),
        };
        format!("{service}.{}.svc:{CLIENT_PORT}", self.namespace)
    }

    /// For a pod that names a broker, the network's Service. A broker that stores and forwards has
    /// no stand-in: messages sent through another would pass those in its outbox.
    pub fn fallback(&self, network: Option<&DynamicObject>) -> Option<String> {
        let (network, broker) = (&network?.data, self.broker.as_ref()?);
        let is_pinned = match named(&network["spec"]["brokers"], broker) {
            Some(broker) => broker["storeAndForward"]["enabled"] == true,
            None => network["status"]["brokers"][broker]["storeAndForward"] == true,
        };
        (!is_pinned).then(|| Self { broker: None, ..self.clone() }.upstream())
    }

    pub fn audience(&self) -> String {
        spanmq_api::token_audience(&format!("{}/{}", self.namespace, self.network))
    }

    /// The ConfigMap with the network's CA, in the network's namespace.
    pub fn ca_source(&self) -> String {
        names::of_ca_bundle(&self.network)
    }

    /// The ConfigMap that the pod mounts: the source, or a copy in the pod's namespace. A copy's
    /// name has a dot, so it cannot be that of another network's source.
    pub fn ca_config_map(&self) -> String {
        let source = self.ca_source();
        if self.is_cross_namespace { format!("{source}.{}", self.namespace) } else { source }
    }

    /// Checks the labels against what the API server has under the network's name. That is read
    /// loosely, because a network whose spec is refused runs on as it was.
    pub fn image(&self, found: Option<&DynamicObject>, default: &str) -> Result<Image, String> {
        let Self { network, namespace, .. } = self;
        let Some(found) = found.filter(|it| it.metadata.deletion_timestamp.is_none()) else {
            return Err(format!(
                "the label {INJECT_LABEL} names the network {network:?}, and namespace \
                 {namespace:?} has none of that name: see `kubectl get bn -A`"
            ));
        };
        let (spec, status) = (&found.data["spec"], &found.data["status"]);
        if let Some(broker) = &self.broker {
            let known = named(&spec["brokers"], broker).or(status["brokers"].get(broker));
            let problem = match known.map(|it| text(&it["site"])) {
                Some(site) if site == text(&status["site"]) => None,
                Some(site) => Some(format!("runs it at the site {:?}", site.unwrap_or_default())),
                None if spec["join"].is_null() => Some("has none of that name".into()),
                None => Some("has none of that name in this cluster".into()),
            };
            if let Some(problem) = problem {
                return Err(format!(
                    "the label {UPSTREAM_LABEL} names the broker {broker:?}, and network \
                     {namespace}/{network} {problem}"
                ));
            }
        }

        // An edit's image reaches applications only once every broker has run it.
        let mut images = [text(&status["image"]), text(&spec["image"])];
        if found.metadata.generation == Some(1) {
            images.reverse();
        }
        let pod = &spec["template"]["pod"]["spec"];
        let container = named(&pod["containers"], CONTAINER);
        // A pod can name Secrets only in its own namespace.
        let secrets = items(&pod["imagePullSecrets"]).filter(|_| !self.is_cross_namespace);
        Ok(Image {
            name: images.into_iter().flatten().next().unwrap_or(default.into()),
            pull_policy: container.and_then(|it| text(&it["imagePullPolicy"])),
            pull_secrets: secrets.filter_map(|it| text(&it["name"])).collect(),
        })
    }
}

fn text(value: &Value) -> Option<String> {
    value.as_str().filter(|text| !text.is_empty()).map(String::from)
}
