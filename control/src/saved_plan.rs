//! A plan as it is stored: by the operator, and in the state of `spanmq dev`.

use std::collections::BTreeSet;

use base64::{Engine, prelude::BASE64_STANDARD};
use prost::Message;
use spanmq_api::internal::{PLAN_FORMAT, v1::Plan};

use crate::manifest::{MAX_REPLICAS, RECOVERED_PLAN_ANNOTATION, printable};

/// Leaves room to count on, within the integers that JSON carries exactly.
pub(crate) const MAX_EPOCH: u64 = 1 << 52;
/// A delivery token has 16 bits for its home.
const MAX_BROKER_ID: u32 = 1 << 16;

/// More epochs than the plan that one site has can lag behind another's.
const RECOVERY_LEAP: u64 = 1_000_000_000;

/// Why a stored or reported plan cannot be built on.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadPlan {
    #[error("the plan has format {0} and this release reads up to {PLAN_FORMAT}: upgrade it")]
    Newer(u32),
    #[error("the plan is damaged")]
    Damaged,
}

/// Why a site's copy of the plan cannot stand in for a lost one.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadRecovery {
    #[error("{RECOVERED_PLAN_ANNOTATION} is not a whole plan: copy all of it from the site again")]
    Damaged,
    #[error("{RECOVERED_PLAN_ANNOTATION}: {0}")]
    Unreadable(BadPlan),
    #[error(
        "{RECOVERED_PLAN_ANNOTATION} is the plan of network {0}, and this is {1}: give the new \
         BrokerNetwork the namespace and name of the old"
    )]
    OtherNetwork(String, String),
}

/// The plan that stands in for a lost one of `network`, from a site's copy as a person has pasted
/// it. It outranks every site's, and has nothing of the site's own or of the lost cluster's.
pub fn recover(text: &str, network: &str) -> Result<Plan, BadRecovery> {
    let text = String::from_iter(text.split_whitespace());
    let mut plan = decode(text.trim_matches(['"', '\''])).map_err(|error| match error {
        BadPlan::Damaged => BadRecovery::Damaged,
        newer => BadRecovery::Unreadable(newer),
    })?;
    // A text that is cut short between two fields still decodes. The sites come last.
    let is_whole = |site: &str| site.is_empty() || plan.site(site).is_some();
    if plan.default_home == 0 || !plan.brokers.iter().all(|broker| is_whole(&broker.site)) {
        return Err(BadRecovery::Damaged);
    }
    if plan.network != network {
        return Err(BadRecovery::OtherNetwork(printable(&plan.network), network.into()));
    }
    (plan.epoch, plan.revision) = (plan.epoch + RECOVERY_LEAP, 0);
    // The copy may be older than a replacement, so every site is to be invited again.
    plan.sites.iter_mut().for_each(|site| (site.member, site.gateways) = Default::default());
    for broker in &mut plan.brokers {
        (broker.peer_address, broker.exposed_address) = Default::default();
        for replica in &mut broker.replicas {
            (replica.peer_address, replica.client_address) = Default::default();
        }
    }
    check(&plan).map_or(Err(BadRecovery::Damaged), |()| Ok(plan))
}

pub fn encode(plan: &Plan) -> String {
    BASE64_STANDARD.encode(plan.encode_to_vec())
}

pub fn decode(text: &str) -> Result<Plan, BadPlan> {
    from_bytes(&BASE64_STANDARD.decode(text).map_err(|_| BadPlan::Damaged)?)
}

pub fn from_bytes(bytes: &[u8]) -> Result<Plan, BadPlan> {
    let plan = Plan::decode(bytes).map_err(|_| BadPlan::Damaged)?;
    check(&plan).map(|()| plan)
}

/// Checks what the planner carries over from an earlier plan: the epoch, IDs and replicas.
pub(crate) fn check(plan: &Plan) -> Result<(), BadPlan> {
    if plan.format > PLAN_FORMAT {
        return Err(BadPlan::Newer(plan.format));
    }
    let mut ids = BTreeSet::new();
    let sound = (1..MAX_EPOCH).contains(&plan.epoch)
        && (1..MAX_BROKER_ID).contains(&plan.next_broker_id)
        && plan.brokers.iter().all(|broker| broker.replicas.len() <= MAX_REPLICAS as usize)
        && (plan.brokers.iter())
            .all(|broker| (1..plan.next_broker_id).contains(&broker.id) && ids.insert(broker.id));
    if sound { Ok(()) } else { Err(BadPlan::Damaged) }
}
