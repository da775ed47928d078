//! The names of a network's Kubernetes Services, which its brokers' certificates must cover.

/// The Service that reaches any broker that does not store and forward.
pub fn of_network(network: &str) -> String {
    format!("{network}-spanmq")
}

/// One broker's StatefulSet, Service and disruption budget.
pub fn of_broker(network: &str, broker: &str) -> String {
    format!("{network}-spanmq-{broker}")
}
