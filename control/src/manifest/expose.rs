//! A broker's `expose`. The fields' doc comments are what `kubectl explain` shows.

use std::{collections::BTreeMap, net::IpAddr, ops::RangeInclusive};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spanmq_tls::NAME_SUFFIX;

use super::{Problem, is_dns_label, problem::Path};

const DEFAULT_PORT: u16 = 7400;
const NODE_PORTS: RangeInclusive<u16> = 30000..=32767;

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

    pub(super) fn check(&self, at: &Path) -> Result<(), Problem> {
        match (&self.host, self.kind()) {
            (Some(host), _) => check_host(host).map_err(|why| at.key("host").problem(why))?,
            (None, ExposeType::LoadBalancer) => {}
            (None, _) => {
                return Err(at.clone().problem(
                    "only a LoadBalancer gets an address by itself: set `host` to the name or IP \
                     address that others dial",
                ));
            }
        }
        match self.port {
            Some(0) => Err(at.key("port").problem("0 is not from 1 to 65535")),
            Some(port) if self.kind() == ExposeType::NodePort && !NODE_PORTS.contains(&port) => {
                let (least, most) = NODE_PORTS.into_inner();
                Err(at.key("port").problem(format!(
                    "{port} is not a node port: use one from {least} to {most}, or leave it out \
                     for Kubernetes to pick"
                )))
            }
            _ => Ok(()),
        }
    }
}

/// The host goes into the broker's certificate, so it must not stand for anybody else.
fn check_host(host: &str) -> Result<(), String> {
    let is_numeric = |label: &str| label.bytes().all(|it| it.is_ascii_digit());
    let why = match host.parse::<IpAddr>() {
        Ok(ip) if ip.is_unspecified() || ip.is_multicast() => "is no address that others can dial",
        Ok(_) => return Ok(()),
        _ if host.contains('*') => "is a wildcard: give the one name that others dial",
        _ if host.contains([':', '/']) => "is more than a host: the port goes in `port`",
        _ if format!(".{host}").ends_with(NAME_SUFFIX) => {
            "is among the names that spanmq keeps for itself"
        }
        _ if host.len() > 253
            || !host.split('.').all(is_dns_label)
            || host.rsplit('.').next().is_some_and(is_numeric) =>
        {
            "is neither an IP address nor a DNS name in lower case"
        }
        _ => return Ok(()),
    };
    Err(format!("{host:?} {why}"))
}
