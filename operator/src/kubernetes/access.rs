//! The children that come of `spec.access`: the admin ServiceAccount, and the NetworkPolicy.

use std::{collections::BTreeSet, fmt::Debug};

use k8s_openapi::{
    NamespaceResourceScope,
    api::{core::v1::ServiceAccount, networking::v1::NetworkPolicy},
};
use kube::{Client, Resource, ResourceExt};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    children::metadata,
    names::{self, BRIDGE_PORT, CLIENT_PORT, METRICS_PORT},
    owned::{Applied, Owned},
    status::Cause,
};
use crate::manifest::{Network, administrator};

/// Returns what could not be done. It does not fail, since the rules must reach the brokers anyway.
pub async fn apply(
    client: &Client,
    network: &Network,
    uid: &str,
    [accounts, policies]: &mut [Applied; 2],
) -> Option<Cause> {
    let (account, policy) = (Some(service_account(network, uid)), network_policy(network, uid));
    let results = [
        converge::<ServiceAccount>(client, (network, uid), account, accounts).await,
        converge::<NetworkPolicy>(client, (network, uid), policy, policies).await,
    ];
    let rejected = |error: kube::Error| Some(Cause("Rejected", error.to_string()));
    results.into_iter().find_map(|result| result.unwrap_or_else(rejected))
}

async fn converge<K>(
    client: &Client,
    (network, uid): (&Network, &str),
    wanted: Option<Value>,
    applied: &mut Applied,
) -> kube::Result<Option<Cause>>
where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
    K: Clone + Debug + Serialize + DeserializeOwned,
{
    let wanted: Option<K> =
        wanted.map(serde_json::from_value).transpose().map_err(kube::Error::SerdeError)?;
    let mut owned = Owned::<K>::list(client, network, uid).await?;
    if let Some(foreign) = owned.find_foreign(wanted.as_slice()).await? {
        let message = format!("{foreign} exists and does not belong to this network");
        return Ok(Some(Cause("NameTaken", message)));
    }
    applied.retain(|uid, _| owned.all().any(|live| live.uid().as_ref() == Some(uid)));
    if let Some(wanted) = &wanted {
        owned.apply(wanted, applied).await?;
    }
    owned.prune(wanted.as_slice()).await.map(|()| None)
}

fn service_account(network: &Network, uid: &str) -> Value {
    let mut metadata = metadata(network, uid, None);
    metadata["name"] = administrator(network.name()).into();
    json!({"metadata": metadata, "automountServiceAccountToken": false})
}

fn network_policy(network: &Network, uid: &str) -> Option<Value> {
    let admission = Some(network.admission()).filter(|it| it.has_network_policy)?;
    let brokers = json!({"matchLabels": names::selector(network.name(), None)});
    let admitted = json!({"matchExpressions": [{
        "key": "kubernetes.io/metadata.name",
        "operator": "In",
        "values": admission.namespaces().collect::<BTreeSet<_>>(),
    }]});
    let port = |number| json!([{"protocol": "TCP", "port": number}]);
    Some(json!({
        "metadata": metadata(network, uid, None),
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
