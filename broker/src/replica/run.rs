//! Opens a replica's log, and runs the tasks of a member of its group.

use std::{sync::Arc, time::Duration};

use spanmq_store::{ReplicaLog, StoreError};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    decide::Transition, exit::Exit, group::Group, journal::Journal, lead, membership::Membership,
    probe::Prober, scrub, upkeep, wire::count,
};
use crate::{driver::EngineRunner, process::blocking};

/// A follower with no space waits this long for some, and then makes room by being rebuilt.
const FULL_FOR: Duration = Duration::from_secs(10);

/// Takes part in the group that the folder belongs to, until that must end.
pub async fn take_part(
    mut prober: Prober,
    runner: &EngineRunner,
    stop: &CancellationToken,
) -> Exit {
    prober.membership.send_replace(None);
    let disk = prober.process.disk.clone();
    let (log, slots) = match blocking(move || ReplicaLog::open(disk)).await {
        Ok(opened) => opened,
        Err(error) => return error.into(),
    };
    let journal = match Journal::start(log, slots) {
        Ok(journal) => journal,
        Err(error) => return Exit::Failed(format!("cannot start the replica's log: {error}")),
    };
    let ended = run_member(&mut prober, &journal, runner, stop).await;
    prober.membership.send_replace(None);
    // A fault in the files is the cause of whatever else failed.
    journal.close().await.map_or(ended, Exit::from)
}

async fn run_member(
    prober: &mut Prober,
    journal: &Journal,
    runner: &EngineRunner,
    stop: &CancellationToken,
) -> Exit {
    let (id, member) = (journal.group, journal.member);
    // An older copy has forgotten votes and entries that the others count on, so it must not vote.
    let claimed = prober.probe().await.answers.values().filter(|it| it.leading && it.group == id);
    if claimed.filter_map(|it| it.matched.get(&member)).any(|n| *n > count(journal.table().last()))
    {
        return StoreError::OlderCopy { folder: prober.process.disk.path("") }.into();
    }
    let (process, peers) = (prober.process.clone(), prober.peers.clone());
    let group = match Group::start(process, peers, journal.clone()).await {
        Ok(group) => Arc::new(group),
        Err(why) => return Exit::Failed(why),
    };
    prober.membership.send_replace(Some(Membership::Member(group.clone())));
    let watch_others = async {
        let mut needed_at = Instant::now();
        loop {
            if let Some(next) = prober.next().await {
                return Exit::Transition(next);
            }
            group.probed.send_replace(prober.results.clone());
            // What would free its space is queued behind the write that has none.
            let mut others = prober.results.answers.values();
            if !journal.is_waiting_for_space() || !others.any(|it| it.leading && it.group == id) {
                needed_at = Instant::now();
            } else if needed_at.elapsed() > FULL_FOR {
                tracing::error!(
                    "this replica's disk is full, and its group has gone on without it"
                );
                return Exit::Transition(Transition::Join(id));
            }
        }
    };
    let ended = tokio::select! {
        ended = lead::lead(&group, runner, stop) => ended,
        ended = watch_others => ended,
        why = group.failed() => Exit::Failed(why),
        never = upkeep::show_role(&group, stop) => match never {},
        never = upkeep::stand_by(&group) => match never {},
        never = scrub::scrub(&group) => match never {},
        never = upkeep::trim_log(&group) => match never {},
    };
    lead::hand_over(&group).await;
    // Raft may be waiting for the disk, and the disk for space.
    journal.give_up_waiting();
    let _ = group.raft.shutdown().await;
    ended
}
