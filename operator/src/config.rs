//! The operator's settings, which are the flags of `spanmq operator`.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use k8s_openapi::api::core::v1::ResourceRequirements;
use kube::{Api, Client, api::DynamicObject};

use crate::api::Kind;

#[derive(Clone, clap::Args)]
pub struct Config {
    /// The image for networks that name none
    #[arg(long, value_name = "IMAGE")]
    pub broker_image: String,

    /// Where brokers reach this operator's control server
    #[arg(long, value_name = "HOST:PORT")]
    pub control_address: String,

    /// Where the control server and gRPC health listen
    #[arg(long, value_name = "IP:PORT", default_value = "0.0.0.0:7402")]
    pub listen: SocketAddr,

    /// Serve only this namespace [default: all]
    #[arg(long, value_name = "NAMESPACE")]
    pub watch_namespace: Option<String>,

    /// The Lease, in the operator's own namespace, that elects the leader
    #[arg(long, value_name = "NAME", default_value = "spanmq-operator")]
    pub lease: String,

    /// This operator's pod, which names it in the Lease [default: a name from its process's ID]
    #[arg(long, env = "POD_NAME", value_name = "NAME")]
    pub pod: Option<String>,

    /// Its pod's addresses. With an IPv6 one, it and new pods listen on IPv6 too
    #[arg(long, env = "POD_IPS", value_name = "IP[,IP…]", value_delimiter = ',')]
    pub pod_ips: Vec<IpAddr>,

    /// The labels of its replicas, of which it takes a dead one out of their Service
    #[arg(long, value_name = "SELECTOR")]
    pub peers: Option<String>,

    /// Give pods no user or group, since the platform assigns them. OpenShift needs no such flag
    #[arg(long)]
    pub assigned_ids: bool,

    /// Inject sidecars, behind this Service in the operator's own namespace
    #[arg(long, value_name = "NAME")]
    pub webhook_service: Option<String>,

    /// Where the webhook listens
    #[arg(long, value_name = "IP:PORT", default_value = "0.0.0.0:7443")]
    pub webhook_listen: SocketAddr,

    /// The requests and limits of each sidecar
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = resources)]
    pub sidecar_resources: ResourceRequirements,
}

impl Config {
    /// The objects of a kind, in every namespace that this operator serves.
    pub(crate) fn watched(&self, kind: Kind, client: &Client) -> Api<DynamicObject> {
        match &self.watch_namespace {
            Some(namespace) => kind.api(client, namespace),
            None => kind.cluster_api(client),
        }
    }

    pub(crate) fn has_ipv6(&self) -> bool {
        self.pod_ips.iter().any(IpAddr::is_ipv6)
    }

    /// In a pod that has IPv6, `0.0.0.0` stands for every address of both families.
    pub fn widen(&self, address: SocketAddr) -> SocketAddr {
        let widens = address.ip().is_unspecified() && self.has_ipv6();
        if widens { (Ipv6Addr::UNSPECIFIED, address.port()).into() } else { address }
    }
}

fn resources(json: &str) -> serde_json::Result<ResourceRequirements> {
    serde_json::from_str(json)
}
