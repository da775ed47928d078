//! What a network's status and events say of its certificates. No IO.

use std::time::SystemTime;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spanmq_control::pki::{Inventory, RotationStep, RotationWait, Update};

use crate::names;

const MAX_PODS_NAMED: usize = 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct CertificateStatus {
    /// When the first broker's certificate runs out, unless the operator renews it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires: Option<Time>,
    /// When the CA that signs runs out.
    #[serde(skip_serializing_if = "Option::is_none")]
    ca_expires: Option<Time>,
    /// The step, while the CA is rotated: Trusting both CAs, Issuing from the new, Dropping the old.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub rotation: Option<RotationStep>,
    /// What that step is waiting for.
    #[serde(skip_serializing_if = "Option::is_none")]
    waiting_for: Option<String>,
}

impl CertificateStatus {
    pub fn new(network: &str, inventory: &Inventory, update: &Update) -> Self {
        Self {
            expires: inventory.first_expiry().and_then(time),
            ca_expires: time(update.ca_expiry),
            rotation: update.step,
            waiting_for: update.wait.as_ref().map(|wait| describe(network, wait)),
        }
    }

    pub fn of_site(inventory: &Inventory) -> Self {
        Self { expires: inventory.first_expiry().and_then(time), ..Self::default() }
    }

    /// The reason and the note of an event, if a rotation has moved on since `old`.
    pub fn event_since(&self, old: &Self) -> Option<(&'static str, &'static str)> {
        (self.rotation != old.rotation).then_some(match self.rotation {
            Some(RotationStep::Trusting) => ("CaTrusting", "a new CA is trusted beside the old"),
            Some(RotationStep::Issuing) => {
                ("CaIssuing", "the brokers get certificates from the new CA")
            }
            Some(RotationStep::Dropping) => ("CaDropping", "the old CA is no longer to be trusted"),
            None => ("CaRotated", "the rotation of the CA has ended"),
        })
    }
}

fn time(time: SystemTime) -> Option<Time> {
    Timestamp::try_from(time).ok().map(Time)
}

fn describe(network: &str, wait: &RotationWait) -> String {
    match wait {
        RotationWait::Clients { until } => {
            format!("clients, until {}", Timestamp::try_from(*until).unwrap_or_default())
        }
        RotationWait::Replicas(all) => {
            let named = all.iter().take(MAX_PODS_NAMED);
            let pods: Vec<_> =
                named.map(|(broker, n)| names::of_pod(network, broker, *n)).collect();
            let more = if all.len() > pods.len() { " and more" } else { "" };
            format!("pods to load it: {}{more}", pods.join(", "))
        }
    }
}
