//! Whether this replica is in a group, and how it describes itself to the others.

use std::sync::Arc;

use spanmq_api::internal::v1::{Holding, ProbeResponse};
use tokio::sync::watch;

use super::{group::Group, protocol::PROTOCOL};
use crate::status::SharedStatus;

/// What the other replicas find when they ask. There is none until the folder has been read.
pub type SharedMembership = watch::Sender<Option<Membership>>;

/// What a replica holds.
#[derive(Clone)]
pub enum Membership {
    /// In no group, with the ID of its store or of the group that it was in, or zero.
    Outside(Holding, u64),
    Member(Arc<Group>),
}

impl Membership {
    pub fn describe(&self, status: &SharedStatus) -> ProbeResponse {
        let leading = status.borrow().serving_plan.is_some();
        let common = ProbeResponse { leading, protocol: PROTOCOL, ..Default::default() };
        match self {
            &Self::Outside(holding, group) => {
                ProbeResponse { holding: holding.into(), group, ..common }
            }
            Self::Member(group) => {
                let (last, unused) = {
                    let table = group.journal.table();
                    (table.last(), table.is_unused())
                };
                ProbeResponse {
                    holding: Holding::Member.into(),
                    group: group.id,
                    member: group.member,
                    // The others join only a leader, and a new group cannot serve without them.
                    leading: leading || unused && group.leadership().is_some(),
                    last,
                    unused,
                    matched: group.matched(),
                    ..common
                }
            }
        }
    }
}
