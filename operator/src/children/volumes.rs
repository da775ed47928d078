//! Grows a network's volume claims in place, and says which are to go.
//!
//! A StatefulSet's template for claims cannot be changed. So a new replica's claim starts at the
//! size that its broker began with, and is grown like the others.

use kube::{ResourceExt, api::DynamicObject};
use serde_json::json;
use spanmq_api::internal::v1::{Plan, PlannedBroker};
use spanmq_control::{
    manifest::{Network, Quantity},
    plan::replica_count,
};
use tracing::info;

use super::stateful_set::Claim;
use crate::{
    api::{Kind, items, merge, rejection},
    names,
    owner::Owner,
    status::{Cause, Outstanding},
};

/// What the spec asks for one broker's volumes, and what its StatefulSet was made with.
pub struct DesiredVolumes {
    pub broker: String,
    pub pods: u32,
    pub asked: Claim,
    pub made: Claim,
}

#[derive(Debug, PartialEq)]
enum Need {
    Nothing,
    Resize,
    Await,
    Shrink,
}

/// Raises the claims that are too small. Gives those that have yet to grow, and those that cannot.
pub async fn grow(
    owner: &Owner,
    claims: &[DynamicObject],
    desired: &[DesiredVolumes],
) -> kube::Result<Outstanding> {
    let (mut fixed, mut refused, mut awaited) = (Vec::new(), Vec::new(), Vec::new());
    for DesiredVolumes { broker, pods, asked, made } in desired {
        let mut is_fixed = asked.class != made.class || bytes(&asked.size) < bytes(&made.size);
        let own: Vec<_> = (0..*pods).map(|n| names::of_claim(&owner.name, broker, n)).collect();
        for claim in claims.iter().filter(|claim| own.contains(&claim.name_any())) {
            match need(claim, &asked.size) {
                Need::Nothing => {}
                Need::Shrink => is_fixed = true,
                Need::Await => awaited.push(describe(claim)),
                Need::Resize => match resize(owner, claim, &asked.size).await {
                    Ok(()) => awaited.push(claim.name_any()),
                    Err(error) => match rejection(&error) {
                        Some(why) => refused.push((claim.name_any(), why.to_owned())),
                        None => return Err(error),
                    },
                },
            }
        }
        fixed.extend(is_fixed.then(|| broker.clone()));
    }

    let fixed =
        Cause::listing("StorageFixed", "a volume cannot shrink or change class; kept for", &fixed);
    let refused = refused.first().map(|(_, why)| {
        let claims: Vec<_> = refused.iter().map(|(claim, _)| claim.as_str()).collect();
        Cause("VolumeCannotGrow", format!("cannot grow {}: {why}", claims.join(", ")))
    });
    let awaited = Cause::listing("VolumeGrowing", "waiting for volumes to grow", &awaited);
    Ok(Outstanding { awaited, shortfall: refused.or(fixed), ..Outstanding::default() })
}

/// The claims to delete, of the replicas that have left their groups between two plans.
pub fn discarded(network: &Network, before: &Plan, after: &Plan) -> Vec<String> {
    let claims = |broker: &PlannedBroker| {
        let old = before.brokers.iter().find(|old| old.id == broker.id).map_or(0, replica_count);
        Vec::from_iter(
            (replica_count(broker)..old).map(|n| names::of_claim(network.name(), &broker.name, n)),
        )
    };
    after
        .brokers
        .iter()
        .filter(|it| network.deletes_volumes_of(&it.name))
        .flat_map(claims)
        .collect()
}

fn bytes(size: &str) -> Option<u64> {
    Quantity::parse(size).map(|size| size.bytes())
}

fn need(claim: &DynamicObject, size: &str) -> Need {
    let amounts = [&claim.data["spec"]["resources"]["requests"], &claim.data["status"]["capacity"]];
    let [requested, capacity] = amounts.map(|it| bytes(it["storage"].as_str()?));
    // A claim that is not bound has no capacity, and cannot be changed.
    let (Some(asked), Some(requested), Some(capacity)) = (bytes(size), requested, capacity) else {
        return Need::Nothing;
    };
    match (asked > capacity, asked == requested) {
        (true, true) => Need::Await,
        (true, false) => Need::Resize,
        // To take back a growth that has not happened is no shrinking.
        (false, _) if asked < requested && requested <= capacity => Need::Shrink,
        (false, _) => Need::Nothing,
    }
}

/// The claim's name, with what its storage driver last said of it.
fn describe(claim: &DynamicObject) -> String {
    match items(&claim.data["status"]["conditions"]).rev().find_map(|it| it["message"].as_str()) {
        Some(message) => format!("{} ({message})", claim.name_any()),
        None => claim.name_any(),
    }
}

async fn resize(owner: &Owner, claim: &DynamicObject, size: &str) -> kube::Result<()> {
    let (name, namespace) = (claim.name_any(), claim.namespace().unwrap_or_default());
    let patch = json!({"spec": {"resources": {"requests": {"storage": size}}}});
    merge(&owner.api(Kind::PersistentVolumeClaim), &name, patch).await?;
    info!("growing PersistentVolumeClaim {namespace}/{name} to {size}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use spanmq_api::internal::v1::PlannedReplica;

    use super::*;

    #[test]
    fn fewer_replicas_delete_claims_only_if_the_spec_says_so() {
        let plan = |count| {
            let replicas = vec![PlannedReplica::default(); count];
            let broker = PlannedBroker { id: 1, name: "a".into(), replicas, ..Default::default() };
            Plan { brokers: vec![broker], ..Plan::default() }
        };
        let gone = |of_network: Option<&str>, of_broker: Option<&str>| {
            let template = |policy: Option<&str>| match policy {
                Some(policy) => json!({"storage": {"whenDeleted": policy}}),
                None => json!({}),
            };
            let broker = json!({"name": "a", "replicas": 3, "template": template(of_broker)});
            let spec = json!({"brokers": [broker], "template": template(of_network)});
            discarded(&Network::check("shop", "demo", &spec).unwrap(), &plan(5), &plan(3)).join(" ")
        };
        assert_eq!(gone(None, None), "");
        assert_eq!(gone(Some("Retain"), None), "");
        assert_eq!(gone(Some("Delete"), Some("Retain")), "");
        let last_two = "data-demo-spanmq-a-3 data-demo-spanmq-a-4";
        assert_eq!(gone(Some("Delete"), None), last_two);
        assert_eq!(gone(Some("Retain"), Some("Delete")), last_two);
    }

    #[test]
    fn a_claim_is_raised_only_when_its_volume_is_too_small() {
        for (requested, capacity, asked, needed) in [
            ("10Gi", Some("10Gi"), "10240Mi", Need::Nothing),
            ("10Gi", Some("10Gi"), "20Gi", Need::Resize),
            ("10Gi", None, "20Gi", Need::Nothing),
            ("10Gi", Some("100Gi"), "20Gi", Need::Nothing),
            ("20Gi", Some("10Gi"), "20Gi", Need::Await),
            ("20Gi", Some("20Gi"), "10Gi", Need::Shrink),
            ("20Ti", Some("10Gi"), "20Gi", Need::Resize),
            ("20Ti", Some("10Gi"), "10Gi", Need::Nothing),
        ] {
            let claim = serde_json::from_value(json!({
                "spec": {"resources": {"requests": {"storage": requested}}},
                "status": {"capacity": capacity.map(|it| json!({"storage": it}))},
            }));
            assert_eq!(need(&claim.unwrap(), asked), needed, "{requested} {capacity:?} {asked}");
        }
    }
}
