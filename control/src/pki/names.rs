//! The names in a broker's certificate.

use std::collections::BTreeMap;

use rustls::pki_types::ServerName;
use spanmq_api::{
    internal::v1::{Plan, PlannedBroker},
    split_address,
};
use spanmq_tls::Identity;

use crate::service_names;

/// Brokers by their names, each with the host that it is exposed at.
pub type Holders = BTreeMap<String, Option<String>>;

/// The brokers that these plans have in the first cluster. A later plan's hosts count.
pub fn holders<'a>(plans: impl IntoIterator<Item = &'a Plan>) -> Holders {
    let brokers = plans.into_iter().flat_map(|plan| plan.brokers_at(""));
    brokers.map(|it| (it.name.clone(), exposed_host(it).map(String::from))).collect()
}

pub fn exposed_host(broker: &PlannedBroker) -> Option<&str> {
    Some(split_address(&broker.exposed_address)?.0)
}

/// A broker's own name, those of its Services, and then `hosts`.
pub fn names_of<'a>(broker: &Identity, hosts: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let (namespace, network) = broker.network.split_once('/').unwrap_or_default();
    let own = service_names::of_broker(network, broker.broker.as_deref().unwrap_or_default());
    let mut all = vec![broker.dns_name()];
    for service in [service_names::of_network(network), own] {
        all.extend(
            ["", ".svc", ".svc.cluster.local"].map(|end| format!("{service}.{namespace}{end}")),
        );
        all.push(service);
    }
    all.extend(hosts.into_iter().map(|host| host.trim_end_matches('.').into()));
    // A namespace may be all digits, and the last label of a host's name may not.
    all.retain(|name| ServerName::try_from(name.as_str()).is_ok());
    all
}
