//! Which network a pod's labels ask for, and what its sidecar takes from that network. No IO.

use std::collections::BTreeMap;

use kube::api::DynamicObject;
use serde_json::Value;

use crate::{
    kubernetes::names::{self, CLIENT_PORT},
    manifest::is_dns_label,
};

pub const INJECT_LABEL: &str = "spanmq.io/inject";
pub const NAMESPACE_LABEL: &str = "spanmq.io/namespace";
const UPSTREAM_LABEL: &str = "spanmq.io/broker";

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub network: String,
    pub namespace: String,
    pub broker: Option<String>,
    /// Whether the pod is in another namespace than the network.
    pub is_abroad: bool,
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
        Ok(Some(Self { network, is_abroad: namespace != pod_namespace, namespace, broker }))
    }

    /// HOST:PORT of the Service that the sidecar dials.
    pub fn upstream(&self) -> String {
        let service = match &self.broker {
            Some(broker) => names::of_broker(&self.network, broker),
            None => names::of_network(&self.network),
        };
        format!("{service}.{}.svc:{CLIENT_PORT}", self.namespace)
    }

    pub fn audience(&self) -> String {
        spanmq_api::token_audience(&format!("{}/{}", self.namespace, self.network))
    }

    /// The ConfigMap with the network's CA, in the network's namespace.
    pub fn ca_source(&self) -> String {
        names::of_ca_bundle(&self.network)
    }

    /// The same in the pod's namespace. No network's own has a dot in its name.
    pub fn ca_at_hand(&self) -> String {
        let source = self.ca_source();
        if self.is_abroad { format!("{source}.{}", self.namespace) } else { source }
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
        if let Some(broker) = &self.broker
            && named(&spec["brokers"], broker).is_none()
            && status["brokers"][broker].is_null()
        {
            return Err(format!(
                "the label {UPSTREAM_LABEL} names the broker {broker:?}, and network \
                 {namespace}/{network} has none of that name"
            ));
        }

        // An edit's image reaches applications only once every broker has run it.
        let mut images = [text(&status["image"]), text(&spec["image"])];
        if found.metadata.generation == Some(1) {
            images.reverse();
        }
        let pod = &spec["template"]["pod"]["spec"];
        let container = named(&pod["containers"], "broker");
        // A pod can name Secrets only in its own namespace.
        let secrets = pod["imagePullSecrets"].as_array().filter(|_| !self.is_abroad);
        Ok(Image {
            name: images.into_iter().flatten().next().unwrap_or(default.into()),
            pull_policy: container.and_then(|it| text(&it["imagePullPolicy"])),
            pull_secrets: secrets
                .into_iter()
                .flatten()
                .filter_map(|it| text(&it["name"]))
                .collect(),
        })
    }
}

/// The item of a list that has this name.
pub fn named<'a>(list: &'a Value, name: &str) -> Option<&'a Value> {
    list.as_array()?.iter().find(|item| item["name"] == name)
}

fn text(value: &Value) -> Option<String> {
    value.as_str().filter(|text| !text.is_empty()).map(String::from)
}
