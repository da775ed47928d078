//! The children that come of `spec.access`: the admin ServiceAccount, and the NetworkPolicy.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use spanmq_control::manifest::{Network, administrator};

use super::owned::{ApplyCache, Owned};
use crate::{
    api::Kind,
    names::{self, BRIDGE_PORT, CLIENT_PORT, METRICS_PORT},
    owner::{Failure, Owner},
};

/// Tries both, and gives the first failure.
pub async fn apply_access(
    owner: &Owner,
    network: &Network,
    cache: &mut ApplyCache,
) -> Result<(), Failure> {
    let mut converge = async |kind, name: String, fields: Option<Value>| {
        let mut owned = Owned::list(owner, kind).await?;
        owned.wanted.extend(fields.map(|fields| owner.child(kind, &name, None).data(fields)));
        owned.check_names().await?;
        owned.apply_all(cache).await?;
        Ok(owned.prune().await?)
    };
    let account = Some(json!({"automountServiceAccountToken": false}));
    let account = converge(Kind::ServiceAccount, administrator(&owner.name), account).await;
    let (name, policy) = (names::of_network(&owner.name), network_policy(network));
    account.and(converge(Kind::NetworkPolicy, name, policy).await)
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
