//! A broker's `expose`. The fields' doc comments are what `kubectl explain` shows.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const DEFAULT_PORT: u16 = 7400;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[serde(expecting = "a mapping such as {type: LoadBalancer}")]
pub struct Expose {
    /// The type of its Service. The default is LoadBalancer. ClusterIP is for a TCP gateway of your
    /// own. It means nothing on a machine.
    #[serde(rename = "type")]
    pub kind: Option<ExposeType>,

    /// The name or IP address that others dial. Left out, the load balancer's.
    #[schemars(length(max = 253))]
    pub host: Option<String>,

    /// The port that others dial. The default is 7400. With NodePort it is the node port, and the
    /// default is one that Kubernetes picks.
    #[schemars(range(min = 1))]
    pub port: Option<u16>,

    /// For the Service.
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum ExposeType {
    #[default]
    LoadBalancer,
    NodePort,
    #[serde(rename = "ClusterIP")]
    ClusterIp,
}

impl Expose {
    pub fn kind(&self) -> ExposeType {
        self.kind.unwrap_or_default()
    }

    /// `None` where Kubernetes picks it.
    pub fn port(&self) -> Option<u16> {
        self.port.or((self.kind() != ExposeType::NodePort).then_some(DEFAULT_PORT))
    }

    /// HOST:PORT, unless the cluster has to supply a part of it.
    pub fn address(&self) -> Option<String> {
        Some(spanmq_api::join_address(self.host.as_deref()?, self.port()?))
    }
}
