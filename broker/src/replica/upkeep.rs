//! What every member does beside Raft: says what it is, keeps ready to lead, and trims its log.

use std::{convert::Infallible, time::Duration};

use spanmq_api::internal::v1::{ReplicaState, Role};
use spanmq_front::Route;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::{
    group::{Group, ScrubReport},
    probe::ClientRouter,
    protocol::SILENCE,
    wire::{Wire, count},
};

const SHOW_EVERY: Duration = Duration::from_millis(100);
/// A take-over replays what has committed since the last of these.
const CATCH_UP_EVERY: Duration = Duration::from_millis(50);
const TRIM_EVERY: Duration = Duration::from_millis(500);
/// A member that is away for less of the log than this needs no snapshot.
const KEPT_WEIGHT: u64 = 256 << 20;
/// For a member that is there and catching up.
const HELD_WEIGHT: u64 = 1 << 30;
/// Less than this is not worth a write of the file `raft`. A checkpoint always weighs as much.
const TRIM_WEIGHT: u64 = 256 << 10;
/// A follower with more committed entries than this still to come is not ready.
const READY_LAG: u64 = 1_000;

/// Keeps the route and the report in line with what this member is.
pub async fn show_role(group: &Group, stop: &CancellationToken) -> Infallible {
    let (process, mut router) = (&group.process, ClientRouter::new());
    let mut status = process.status.subscribe();
    // What a probe saw before this may be a leader that has since followed this one.
    let mut elected_at = Instant::now();
    loop {
        let is_serving = status.borrow_and_update().serving_plan.is_some();
        if group.leadership().is_some_and(|(_, silence)| silence < SILENCE) && !group.is_forming() {
            (elected_at, router) = (Instant::now(), ClientRouter::new());
        }
        let (state, leader) = if is_serving { (leading(group), None) } else { following(group) };
        let seen = Some(group.probed.borrow())
            .filter(|it| it.asked_at > Some(elected_at))
            .and_then(|it| it.leader());
        process.status.set_route(match is_serving {
            true if stop.is_cancelled() => Route::Hold,
            true => Route::Local,
            false => router.route(process, leader.or(seen)),
        });
        let ScrubReport { damage, repairs } = group.scrub_report.borrow().clone();
        let state = ReplicaState { damage, repairs, ..state };
        let damage = Some("its disk is full".into())
            .filter(|_| !is_serving && group.journal.is_waiting_for_space());
        process.status.set_replica(match damage {
            Some(damage) => ReplicaState { role: Role::Damaged.into(), damage, ..state },
            None => state,
        });
        tokio::select! {
            () = group.changed(SHOW_EVERY) => {}
            _ = status.changed() => {}
        }
    }
}

fn leading(group: &Group) -> ReplicaState {
    let in_step = group.in_step();
    group.with_metrics(|metrics| {
        let (next, members) = (&metrics.membership_config, &metrics.committed_membership_config);
        let mut all: Vec<_> =
            members.nodes().chain(next.nodes()).map(|(_, replica)| *replica).collect();
        all.sort_unstable();
        all.dedup();
        let is_settled = members.membership().get_joint_config().len() == 1 && members == next;
        let voters = members
            .voter_ids()
            .filter(|it| in_step.contains(it) && (is_settled || *it == group.member));
        let mut in_step: Vec<_> = voters.filter_map(|it| members.get_node(&it).copied()).collect();
        in_step.sort_unstable();
        let sets = members.membership().get_joint_config().iter();
        let voters = sets.map(|set| set.len() as u32).min().unwrap_or(0);
        let role = Role::Leading.into();
        ReplicaState { role, members: all, in_step, voters, ..Default::default() }
    })
}

/// With the number of the leader's replica, if it is known and has been heard lately.
fn following(group: &Group) -> (ReplicaState, Option<u32>) {
    let hears = group.heard_at.borrow().is_some_and(|at| at.elapsed() < SILENCE);
    group.with_metrics(|metrics| {
        let members = &metrics.membership_config;
        let leader = metrics.current_leader.filter(|leader| hears && *leader != group.member);
        // While it takes another's place, the group cannot yet do without a third.
        let sets = metrics.committed_membership_config.membership().get_joint_config();
        let is_voter = !sets.is_empty() && sets.iter().all(|set| set.contains(&group.member));
        let lag = count(metrics.cluster_committed.pack())
            .saturating_sub(count(metrics.last_applied.pack()));
        let role = match leader {
            None => Role::Waiting,
            Some(_) if is_voter && lag <= READY_LAG => Role::Following,
            Some(_) => Role::Learning,
        };
        let replica = leader.and_then(|leader| members.get_node(&leader).copied());
        (ReplicaState { role: role.into(), ..Default::default() }, replica)
    })
}

/// A leader's home is ahead of the committed log, so only the others do this.
pub async fn stand_by(group: &Group) -> Infallible {
    let mut standby = group.standby.clone();
    loop {
        if group.leadership().is_none() {
            // A fault ends the journal, and so this.
            let _ = standby.catch_up().await;
        }
        sleep(CATCH_UP_EVERY).await;
        standby.changed().await;
    }
}

pub async fn trim_log(group: &Group) -> Infallible {
    let mut oldest = 0;
    loop {
        sleep(TRIM_EVERY).await;
        let Ok(space) = group.journal.ask(|log| log.sweep()).await else { continue };
        let (matched, answering) = (group.matched(), group.answering(3 * SILENCE));
        let needed_from =
            answering.iter().map(|member| matched.get(member).copied().unwrap_or(0)).min();
        let (covered, applied) =
            group.with_metrics(|it| (count(it.snapshot.pack()), count(it.last_applied.pack())));
        let (is_snapshot_due, purge_to) = {
            let (mut table, written) = (group.journal.table(), group.journal.written());
            table.forget_bodies(written);
            let purged = std::mem::replace(&mut oldest, table.held().start).max(1)..oldest;
            if matched.values().any(|has| purged.contains(has)) {
                tracing::info!(
                    "a replica is further behind than the log is kept, and needs a snapshot"
                );
            }
            let kept_from = table.newest(KEPT_WEIGHT.min(space.free_bytes / 8));
            let held_from = table.newest(HELD_WEIGHT.min(space.free_bytes / 2));
            let first = kept_from.min(needed_from.unwrap_or(u64::MAX)).max(held_from).min(covered);
            let least = TRIM_WEIGHT.min(space.free_bytes / 8);
            (
                table.weight(covered..applied) >= least.max(1),
                (table.weight(0..first) > least).then_some(first),
            )
        };
        if is_snapshot_due {
            let _ = group.raft.trigger().snapshot().await;
        }
        if let Some(last) = purge_to.and_then(|first| first.checked_sub(1)) {
            let _ = group.raft.trigger().purge_log(last).await;
            group.purging.send_replace(last + 1);
        }
    }
}
