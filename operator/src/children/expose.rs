//! The Services that open brokers to the outside, and the addresses that the cluster gives them.

use std::collections::BTreeMap;

use kube::{ResourceExt, api::DynamicObject};
use serde_json::{Value, json};
use spanmq_api::{internal::v1::PlannedBroker, join_address};
use spanmq_control::manifest::{Broker, Expose, ExposeType, Network};

use super::owned::Owned;
use crate::{
    api::{Kind, items, rejection},
    names::{self, BROKER_LABEL, CLIENT_PORT},
    owner::{Failure, Owner},
    status::Cause,
};

/// It leads to the ready replicas. While there is none it leads to all, since sites reach the
/// operator through a broker that has no leader, or whose home is closed.
pub fn service(owner: &Owner, broker: &str, expose: &Expose, has_ready_pod: bool) -> DynamicObject {
    let mut port = json!({"name": "tls-client", "port": CLIENT_PORT, "targetPort": CLIENT_PORT});
    if let Some(number) = expose.port() {
        port[if expose.kind() == ExposeType::NodePort { "nodePort" } else { "port" }] =
            json!(number);
    }
    let spec = json!({
        "type": expose.kind(),
        "selector": names::selector(&owner.name, Some(broker)),
        "ports": [port],
        "publishNotReadyAddresses": !has_ready_pod,
        "ipFamilyPolicy": "PreferDualStack",
    });
    let name = names::of_exposed(&owner.name, broker);
    let mut service = owner.child(Kind::Service, &name, Some(broker)).data(json!({"spec": spec}));
    service.metadata.annotations.clone_from(&expose.annotations);
    service
}

/// The broker that a Service exposes, if it is such a Service.
pub fn broker_of<'a>(owner: &Owner, service: &'a DynamicObject) -> Option<&'a str> {
    let broker = service.labels().get(BROKER_LABEL)?;
    (service.name_any() == names::of_exposed(&owner.name, broker)).then_some(broker)
}

/// HOST:PORT of each exposed broker of this cluster, as far as it is known.
pub fn addresses(owner: &Owner, network: &Network, services: &Owned) -> BTreeMap<String, String> {
    let known = network.local_brokers().filter_map(|broker| {
        let service = services.get(&names::of_exposed(&owner.name, &broker.name))?;
        Some((broker.name.clone(), address(broker.expose.as_ref()?, &service.data)?))
    });
    known.collect()
}

/// Names the Services whose addresses the plan does not have yet.
pub fn awaited<'a>(
    owner: &Owner,
    brokers: impl Iterator<Item = (&'a Broker, &'a PlannedBroker)>,
    given: &BTreeMap<String, String>,
) -> Option<Cause> {
    let exposed = brokers.filter(|(broker, _)| broker.expose.is_some()).map(|(_, planned)| planned);
    let unknown = exposed.filter(|it| given.get(&it.name) != Some(&it.exposed_address));
    let unknown = Vec::from_iter(unknown.map(|it| names::of_exposed(&owner.name, &it.name)));
    let what = "waiting for a load balancer, or for `expose.host`, to give an address to Services";
    Cause::listing("AwaitingAddress", what, &unknown)
}

/// Why the API server did not take the Service of `broker`.
pub fn failure(broker: &str, error: kube::Error) -> Failure {
    Failure::Refused(match rejection(&error) {
        Some(why) if why.contains("already allocated") => Cause(
            "PortTaken",
            format!(
                "another Service has the node port of broker {broker}, so change its expose.port: {why}"
            ),
        ),
        Some(why) => Cause("Rejected", format!("cannot expose broker {broker}: {why}")),
        None => return Failure::Api(error),
    })
}

fn address(expose: &Expose, service: &Value) -> Option<String> {
    // A name outlasts the addresses behind it.
    let balancer = ["hostname", "ip"].into_iter().find_map(|key| {
        items(&service["status"]["loadBalancer"]["ingress"]).find_map(|it| it[key].as_str())
    });
    let picked = || service["spec"]["ports"][0]["nodePort"].as_u64()?.try_into().ok();
    Some(join_address(expose.host.as_deref().or(balancer)?, expose.port().or_else(picked)?))
}
