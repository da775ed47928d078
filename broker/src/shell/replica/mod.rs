//! One replica of a broker: Raft over its store. The leader runs the core, and the others keep
//! the log and relay their clients.

mod decide;
mod group;
mod journal;
mod lead;
mod machine;
mod members;
mod scrub;
mod service;
mod survey;
mod table;
#[cfg(test)]
mod tests;
mod transport;
mod upkeep;
mod wire;

use std::{sync::Arc, time::Duration};

use spanmq_api::internal::v1::{Holding, ProbeResponse};
use spanmq_store::{ReplicaLog, StoreError};
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;

pub use self::{decide::Move, service::service, survey::Survey, transport::Client};
use self::{group::Group, journal::Journal, survey::Sight, wire::count};
use super::{
    keeper::End,
    process::{Process, blocking},
};

/// What this replica stands for election and leads in. It rises with the log's format, so that a
/// replica of an earlier release refuses a leader whose records it could not read.
const PROTOCOL: u32 = 2;
/// It votes for and follows replicas back to this protocol, and probes in it so that they answer.
const OLDEST_PROTOCOL: u32 = 1;
/// A follower with no space waits this long for some, and then makes room by being rebuilt.
const FULL_FOR: Duration = Duration::from_secs(10);

/// What a replica holds.
#[derive(Clone)]
pub enum Standing {
    /// In no group, with the ID of its store or of the group that it was in, or zero.
    Outside(Holding, u64),
    Member(Arc<Group>),
}

impl Standing {
    fn describe(&self, process: &Process) -> ProbeResponse {
        let leading = process.handle.status.borrow().wiring.is_some();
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
                    leading: leading || unused && group.reign().is_some(),
                    last,
                    unused,
                    matched: group.matched(),
                    ..common
                }
            }
        }
    }
}

/// Takes part in the group that the folder belongs to, until that must end.
pub async fn run(process: &Arc<Process>, stop: &CancellationToken) -> End {
    process.standing.send_replace(None);
    let disk = process.disk.clone();
    let (mirror, slots) = match blocking(move || ReplicaLog::open(disk)).await {
        Ok(opened) => opened,
        Err(error) => return error.into(),
    };
    let (id, member) = (mirror.file().group, mirror.file().member);
    let journal = match Journal::start(mirror, slots) {
        Ok(journal) => journal,
        Err(error) => return End::Failed(format!("cannot start the replica's log: {error}")),
    };
    let ended = take_part(process, &journal, id, member, stop).await;
    process.standing.send_replace(None);
    // A fault in the files is the cause of whatever else failed.
    journal.close().await.map_or(ended, End::from)
}

async fn take_part(
    process: &Arc<Process>,
    journal: &Journal,
    id: u64,
    member: u64,
    stop: &CancellationToken,
) -> End {
    // An older copy has forgotten votes and entries that the others count on, so it must not vote.
    let mut survey = Survey::new(process);
    let claimed = survey.look().await.answers.values().filter(|it| it.leading && it.group == id);
    if claimed.filter_map(|it| it.matched.get(&member)).any(|n| *n > count(journal.table().last()))
    {
        return StoreError::OlderCopy { folder: process.disk.path("") }.into();
    }
    let group = match Group::start(process, journal.clone(), id, member).await {
        Ok(group) => Arc::new(group),
        Err(why) => return End::Failed(why),
    };
    process.standing.send_replace(Some(Standing::Member(group.clone())));
    let (sights, sight) = watch::channel(Sight::default());
    let watch_others = async {
        let mut needed_at = Instant::now();
        loop {
            if let Some(next) = survey.next().await {
                return End::Move(next);
            }
            sights.send_replace(survey.sight().clone());
            // What would free its space is queued behind the write that has none.
            let mut others = survey.sight().answers.values();
            if !journal.is_waiting_for_space() || !others.any(|it| it.leading && it.group == id) {
                needed_at = Instant::now();
            } else if needed_at.elapsed() > FULL_FOR {
                tracing::error!(
                    "this replica's disk is full, and its group has gone on without it"
                );
                return End::Move(Move::Join(id));
            }
        }
    };
    let ended = tokio::select! {
        ended = lead::lead(&group, &sight, stop) => ended,
        ended = watch_others => ended,
        why = group.failed() => End::Failed(why),
        never = upkeep::show_role(&group, &sight, stop) => match never {},
        never = upkeep::stand_by(&group) => match never {},
        never = scrub::scrub(&group, &sight) => match never {},
        never = upkeep::trim_log(&group) => match never {},
    };
    lead::hand_over(&group).await;
    // Raft may be waiting for the disk, and the disk for space.
    journal.give_up_waiting();
    let _ = group.raft.shutdown().await;
    ended
}
