//! A plan as it is stored: by the operator, and in the state of `spanmq dev`.

use std::collections::BTreeSet;

use base64::{Engine, prelude::BASE64_STANDARD};
use prost::Message;
use spanmq_api::internal::{PLAN_FORMAT, v1::Plan};

use crate::manifest::MAX_REPLICAS;

/// Leaves room to count on, within the integers that JSON carries exactly.
pub(crate) const MAX_EPOCH: u64 = 1 << 52;
/// A delivery token has 16 bits for its home.
const MAX_BROKER_ID: u32 = 1 << 16;

/// Why a stored or reported plan cannot be built on.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadPlan {
    #[error("the plan has format {0} and this release reads up to {PLAN_FORMAT}: upgrade it")]
    Newer(u32),
    #[error("the plan is damaged")]
    Damaged,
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
