//! The names, labels and ports of what the operator makes.

use std::collections::BTreeMap;

pub use spanmq_control::service_names::{of_broker, of_network};

pub const CLIENT_PORT: u16 = 7400;
pub const BRIDGE_PORT: u16 = 7401;
pub const METRICS_PORT: u16 = 7409;
/// The chart's PodMonitors find the port by this name.
pub const METRICS_PORT_NAME: &str = "spanmq-metrics";
/// Whom brokers and sidecars run as.
pub const USER: u32 = 65532;
pub const BROKER_LABEL: &str = "spanmq.io/broker-name";
pub const NETWORK_LABEL: &str = "spanmq.io/network";
/// On a pod: whether its broker stores and forwards. The network's Service selects by it.
pub const OUTBOX_LABEL: &str = "spanmq.io/store-and-forward";
/// On a pod, in place of that one, while the network's Service is to leave it out.
pub const CUT_OFF_LABEL: &str = "spanmq.io/cut-off";
/// The container of a broker's pod.
pub const CONTAINER: &str = "broker";
pub const VOLUME: &str = "data";
pub const MANAGER: &str = "spanmq-operator";
pub const MANAGED_SELECTOR: &str = "app.kubernetes.io/managed-by=spanmq-operator";

/// The ConfigMap with the CAs that clients trust.
pub fn of_ca_bundle(network: &str) -> String {
    format!("{network}-spanmq-ca")
}

/// The Secret with the CA's key. No network's or broker's name has a dot, so no other object can
/// have this name.
pub fn of_ca_secret(network: &str) -> String {
    format!("{}.ca", of_network(network))
}

/// In the first cluster: the Secret that says who is invited and who has joined.
pub fn of_sites_secret(network: &str) -> String {
    format!("{}.sites", of_network(network))
}

/// In another cluster: the Secret with the site's own key.
pub fn of_agent_secret(network: &str) -> String {
    format!("{}.site", of_network(network))
}

/// The Secret with the network's plan.
pub fn of_plan_secret(network: &str) -> String {
    format!("{}.plan", of_network(network))
}

/// The Secret that one broker's pods mount.
pub fn of_broker_secret(network: &str, broker: &str) -> String {
    format!("{}.tls", of_broker(network, broker))
}

/// The Service that reaches one replica. The number comes before the broker's name, so that this
/// cannot equal the name of another broker's Service.
pub fn of_replica(network: &str, broker: &str, number: u32) -> String {
    format!("{network}-spanmq{number}-{broker}")
}

/// The Service that opens a broker to the outside.
pub fn of_exposed(network: &str, broker: &str) -> String {
    format!("{network}-exposed-{broker}")
}

/// A replica's pod, as its StatefulSet names it.
pub fn of_pod(network: &str, broker: &str, number: u32) -> String {
    format!("{}-{number}", of_broker(network, broker))
}

/// A replica's volume claim, as its StatefulSet names it.
pub fn of_claim(network: &str, broker: &str, number: u32) -> String {
    format!("{VOLUME}-{}", of_pod(network, broker, number))
}

/// Finds a network's pods, and everything else of it.
pub fn network_selector(network: &str) -> String {
    format!("{MANAGED_SELECTOR},{NETWORK_LABEL}={network}")
}

/// Selects the pods of a network, or of one broker in it. A StatefulSet's selector is immutable.
pub fn selector(network: &str, broker: Option<&str>) -> BTreeMap<String, String> {
    let labels = [("app.kubernetes.io/managed-by", MANAGER), (NETWORK_LABEL, network)];
    let labels = labels.into_iter().chain(broker.map(|broker| (BROKER_LABEL, broker)));
    labels.map(|(key, value)| (key.into(), value.into())).collect()
}

pub fn labels(network: &str, broker: Option<&str>) -> BTreeMap<String, String> {
    let mut labels = selector(network, broker);
    for (key, value) in [("name", "spanmq"), ("instance", network), ("component", "broker")] {
        labels.insert(format!("app.kubernetes.io/{key}"), value.into());
    }
    labels
}
