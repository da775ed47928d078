//! The operator's settings, which are the flags of `spanmq operator`.

use std::net::SocketAddr;

use k8s_openapi::api::core::v1::ResourceRequirements;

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

fn resources(json: &str) -> serde_json::Result<ResourceRequirements> {
    serde_json::from_str(json)
}
