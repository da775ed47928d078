//! One entry of `status.sites`.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spanmq_api::v1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SiteStatus {
    /// NotInvited; Invited; Attached while the operator hears it; Away once it has joined and is
    /// not heard; or Removed while the spec no longer has it and it may hold messages.
    pub state: SiteState,
    /// When its state last changed.
    pub since: Time,
    /// The releases that run there, as it has last said.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub version: String,
    /// Whether no other site's traffic passes through it.
    pub leaf: bool,
    /// Why it was last refused, or is of no use though it is attached.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub problem: String,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum SiteState {
    NotInvited,
    Invited,
    Attached,
    Away,
    Removed,
}

impl From<v1::SiteState> for SiteState {
    fn from(state: v1::SiteState) -> Self {
        match state {
            v1::SiteState::NotInvited => Self::NotInvited,
            v1::SiteState::Invited => Self::Invited,
            v1::SiteState::Attached => Self::Attached,
            v1::SiteState::Away | v1::SiteState::Unspecified => Self::Away,
            v1::SiteState::Removed => Self::Removed,
        }
    }
}
