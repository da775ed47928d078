//! Reads the `Destination` objects that name a network, and writes their statuses.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Condition, jiff::Timestamp};
use kube::{
    Client, ResourceExt,
    api::{DynamicObject, ListParams},
    runtime::reflector::ObjectRef,
};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spanmq_api::internal::v1::Rule;
use spanmq_control::{
    manifest::{
        AccessPolicy,
        destination::{self, Declaration, Refusal, Verdict},
        is_dns_label,
    },
    plan_loop::Proposal,
    planner::{PARTITIONS_HELD, recount},
};
use tracing::warn;

use crate::{
    Config,
    api::{self, Kind},
    status::{Cause, next_condition},
};

/// In one pass, so that many Destinations do not hold up their network. Each write brings another.
const MAX_WRITES: usize = 32;

/// Whether the rule is in force.
#[derive(Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct DestinationStatus {
    /// The generation of the spec that this status is about.
    observed_generation: i64,
    /// Ready.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    conditions: Vec<Condition>,
    /// The last spec that was accepted. Its rule stays while a later one is refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    accepted: Option<Value>,
}

fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

/// The network that a Destination names.
pub fn network_of(object: &DynamicObject) -> Option<ObjectRef<DynamicObject>> {
    let named = &object.data["spec"]["network"];
    let namespace = named["namespace"].as_str().or(object.metadata.namespace.as_deref())?;
    let name = named["name"].as_str().filter(|name| is_dns_label(name))?;
    Some(ObjectRef::new_with(name, Kind::BrokerNetwork.resource()).within(namespace))
}

/// One network's Destinations, oldest first.
pub struct Destinations {
    client: Client,
    objects: Vec<DynamicObject>,
    verdicts: Vec<Verdict>,
}

impl Destinations {
    pub async fn list(
        client: &Client,
        config: &Config,
        namespace: &str,
        network: &str,
    ) -> kube::Result<Self> {
        let named = ListParams::default().fields(&format!("spec.network.name={network}"));
        // Whoever applies the CRDs by hand may have left this one out.
        let listed = api::if_found(config.watched(Kind::Destination, client).list(&named).await)?;
        let mut objects = listed.map(|it| it.items).unwrap_or_default();
        objects.retain(|it| {
            network_of(it).is_some_and(|it| it.namespace.as_deref() == Some(namespace))
        });
        objects.sort_by_key(|it| (it.creation_timestamp(), it.namespace(), it.name_any()));
        Ok(Self { client: client.clone(), objects, verdicts: Vec::new() })
    }

    /// Gives the rules of those that count.
    pub fn judge(&mut self, access: &AccessPolicy) -> impl Iterator<Item = Rule> {
        self.verdicts =
            destination::judge(access, &Vec::from_iter(self.objects.iter().map(declaration)));
        self.verdicts.iter().filter_map(|verdict| verdict.rule.clone())
    }

    /// `own_rules` counts the manifest's rules, which come first in the plan.
    pub async fn report(&self, proposal: &Proposal, own_rules: usize) {
        let (rules, epoch) =
            proposal.plan.as_ref().map_or((&[][..], 0), |it| (&it.rules, it.epoch));
        let is_taken = proposal.observed.brokers.values().all(|broker| broker.epoch == epoch);
        let ready = |object: &DynamicObject, verdict: &Verdict| {
            let old = api::condition(object, "Ready");
            let was_ready = old["status"] == "True"
                && old["observedGeneration"].as_i64() == object.metadata.generation;
            if let Some(Refusal(reason, message)) = &verdict.refusal {
                let rest =
                    if verdict.rule.is_some() { "; its last accepted spec stands" } else { "" };
                return (false, Cause(reason, format!("{message}{rest}")));
            }
            match verdict.rule.as_ref().filter(|rule| rules.contains(rule)) {
                None => {
                    let message = "the network is paused, or its manifest is refused";
                    (false, Cause("NetworkHeld", message.into()))
                }
                Some(_) if !is_taken && !was_ready => {
                    (false, Cause("Pending", "waiting for the brokers to take it".into()))
                }
                Some(rule)
                    if proposal
                        .plan
                        .as_ref()
                        .is_some_and(|it| recount::is_awaited(it, &rule.pattern)) =>
                {
                    let message = "its other settings are in force, and each queue keeps its count \
                                   of partitions until it is empty and not paused";
                    (false, Cause(PARTITIONS_HELD, message.into()))
                }
                Some(rule) => {
                    match destination::outranking(&rules[..own_rules.min(rules.len())], rule) {
                        None => (true, Cause("InForce", "the brokers have its rule".into())),
                        Some((pattern, setting)) => {
                            let message = format!(
                                "the network's own rule for {pattern} outranks its {setting}"
                            );
                            (true, Cause("Outranked", message))
                        }
                    }
                }
            }
        };
        self.write(
            self.objects
                .iter()
                .zip(&self.verdicts)
                .map(|(it, verdict)| ready(it, verdict))
                .collect(),
        )
        .await;
    }

    pub async fn report_no_network(&self, network: &str) {
        let cause = Cause("NetworkNotFound", format!("there is no BrokerNetwork {network}"));
        self.write(vec![(false, cause); self.objects.len()]).await;
    }

    pub async fn report_second_cluster(&self) {
        let message = "this cluster is only a site of the network: make the Destination in the \
                       first cluster, or add its rule to the manifest there";
        self.write(vec![(false, Cause("NotFirstCluster", message.into())); self.objects.len()])
            .await;
    }

    /// A failure harms only the object that it concerns.
    async fn write(&self, conditions: Vec<(bool, Cause)>) {
        let changed =
            self.objects.iter().zip(conditions).zip(0..).filter_map(|((object, ready), at)| {
                let old =
                    DestinationStatus::deserialize(&object.data["status"]).unwrap_or_default();
                let observed_generation = object.metadata.generation.unwrap_or_default();
                let ready = next_condition(
                    &old.conditions,
                    "Ready",
                    ready,
                    observed_generation,
                    Timestamp::now(),
                );
                let accepted = match self.verdicts.get(at) {
                    Some(Verdict { refusal: None, .. }) => Some(object.data["spec"].clone()),
                    _ => old.accepted.clone(),
                };
                let new =
                    DestinationStatus { observed_generation, conditions: vec![ready], accepted };
                (new != old).then(|| {
                    let mut object = object.clone();
                    object.data["status"] = json!(new);
                    object
                })
            });
        for object in Vec::from_iter(changed.take(MAX_WRITES)) {
            let Declaration { namespace, name, .. } = declaration(&object);
            let api = Kind::Destination.api(&self.client, namespace);
            match api::if_found(api.replace_status(name, &api::post_params(), &object).await) {
                Err(error) if !api::is_conflict(&error) => {
                    warn!("cannot write the status of Destination {namespace}/{name}: {error}")
                }
                _ => {}
            }
        }
    }
}

fn declaration(object: &DynamicObject) -> Declaration<'_> {
    let [namespace, name] = [&object.metadata.namespace, &object.metadata.name]
        .map(|it| it.as_deref().unwrap_or_default());
    Declaration {
        namespace,
        name,
        spec: &object.data["spec"],
        accepted: object.data["status"].get("accepted"),
    }
}
