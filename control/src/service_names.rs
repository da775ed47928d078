//! The names of a network's Kubernetes Services, which its brokers' certificates must cover.

pub use spanmq_api::network_service as of_network;

/// One broker's StatefulSet, Service and disruption budget.
pub fn of_broker(network: &str, broker: &str) -> String {
    format!("{network}-spanmq-{broker}")
}
