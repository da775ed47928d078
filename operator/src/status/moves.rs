//! How far each handover of a move has got. No IO.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spanmq_api::internal::v1::{Handover, Plan};
use spanmq_control::{
    observed::Observed,
    plan::broker_name,
    planner::{History, moves},
};

/// Every broker could hand over to every other: too many to store.
const MAX_SHOWN: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MoveStatus {
    /// The broker that has been the home.
    from: String,
    /// The broker that is to be.
    to: String,
    /// Copying while the old home serves and the edit can be undone, and then Switching.
    phase: Phase,
    /// What the moving queues and durable subscriptions hold. Absent while it is not known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes: Option<i64>,
    /// About how much of that has not been copied.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_left: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
enum Phase {
    Copying,
    Switching,
}

pub fn describe(plan: &Plan, observed: &Observed) -> Vec<MoveStatus> {
    let Some(change) = &plan.moving else { return Vec::new() };
    let (history, name) =
        (History::of(observed, None), |id| broker_name(plan, id).unwrap_or_default());
    let is_copying = change.generation > plan.homes_generation;
    let one = |handover: &Handover| {
        let departing = moves::departing(handover, change, plan, &history);
        MoveStatus {
            from: name(handover.source).into(),
            to: name(handover.target).into(),
            phase: if is_copying { Phase::Copying } else { Phase::Switching },
            bytes: departing.and_then(|it| it.bytes.try_into().ok()),
            bytes_left: departing.and_then(|it| it.bytes_left.try_into().ok()),
        }
    };
    change.handovers.iter().take(MAX_SHOWN).map(one).collect()
}
