//! The children that come of `spec.access`: the admin ServiceAccount, and the NetworkPolicies.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use spanmq_api::internal::v1::Plan;
use spanmq_control::manifest::{Network, administrator};

use super::owned::{ApplyCache, Owned};
use crate::{
    api::Kind,
    names::{self, BRIDGE_PORT, BROKER_LABEL, CLIENT_PORT, METRICS_PORT},
    owner::{Failure, Owner},
};

/// Tries both, and gives the first failure. `plan` is this cluster's part.
pub async fn apply_access(
    owner: &Owner,
    network: &Network,
    plan: Option<&Plan>,
    cache: &mut ApplyCache,
) -> Result<(), Failure> {
    let mut converge = async |kind, wanted: Vec<(String, Value)>| {
        let mut owned = Owned::list(owner, kind).await?;
        let child = |(name, fields): (String, Value)| owner.child(kind, &name, None).data(fields);
        owned.wanted.extend(wanted.into_iter().map(child));
        owned.check_names().await?;
        owned.apply_all(cache).await?;
        Ok(owned.prune().await?)
    };
    let account = (administrator(&owner.name), json!({"automountServiceAccountToken": false}));
    let account = converge(Kind::ServiceAccount, vec![account]).await;
    let name = names::of_network(&owner.name);
    let outside = policy_for_outsiders(network, plan).map(|it| (format!("{name}.exposed"), it));
    let policies = network_policy(network).map(|it| (name, it)).into_iter().chain(outside);
    account.and(converge(Kind::NetworkPolicy, policies.collect()).await)
}

/// Opens the client port of each exposed broker to all, which holds also while it is leaving.
pub(super) fn policy_for_outsiders(network: &Network, plan: Option<&Plan>) -> Option<Value> {
    let planned = plan.into_iter().flat_map(|plan| &plan.brokers);
    let planned = planned.filter(|it| !it.exposed_address.is_empty()).map(|it| &it.name);
    let asked = network.local_brokers().filter(|it| it.expose.is_some()).map(|it| &it.name);
    let exposed = BTreeSet::from_iter(asked.chain(planned));
    let brokers = json!({
        "matchLabels": names::selector(network.name(), None),
        "matchExpressions": [{"key": BROKER_LABEL, "operator": "In", "values": exposed}],
    });
    let ingress = json!([{"ports": [{"protocol": "TCP", "port": CLIENT_PORT}]}]);
    (network.access().has_network_policy && !exposed.is_empty()).then(|| {
        json!({"spec": {"podSelector": brokers, "policyTypes": ["Ingress"], "ingress": ingress}})
    })
}

pub(super) fn network_policy(network: &Network) -> Option<Value> {
    let access = Some(network.access()).filter(|it| it.has_network_policy)?;
    let brokers = json!({"matchLabels": names::selector(network.name(), None)});
    let admitted = json!({"matchExpressions": [{
        "key": "kubernetes.io/metadata.name",
        "operator": "In",
        "values": access.namespaces().collect::<BTreeSet<_>>(),
    }]});
    let port = |number| json!([{"protocol": "TCP", "port": number}]);
    Some(json!({
        "spec": {
            "podSelector": brokers,
            "policyTypes": ["Ingress"],
            "ingress": [
                {"ports": port(CLIENT_PORT), "from": [{"namespaceSelector": admitted}]},
                {"ports": port(BRIDGE_PORT), "from": [{"podSelector": brokers}]},
                {"ports": port(METRICS_PORT), "from": [{"namespaceSelector": {}}]},
            ],
        },
    }))
}
