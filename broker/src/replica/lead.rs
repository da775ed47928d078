//! Being the broker while this member leads, and ceasing to.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use openraft::{ChangeMembers, impls::ProgressResponder};
use spanmq_api::internal::v1::{LogEdit, OpenStore};
use spanmq_engine::{Fatal, Store};
use spanmq_home::Home;
use spanmq_store::{Finished, Job};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    exit::Exit,
    group::{Group, LEASE},
    member_planner::{Change, MemberPlanner},
    protocol::SILENCE,
    wire::{Edit, LeaderId, MemberId},
};
use crate::driver::{EngineRun, EngineRunner, LogWriter};

const RECHECK: Duration = Duration::from_millis(20);
const MANAGE_EVERY: Duration = Duration::from_millis(100);
/// How long a leader that steps down waits for its peers. It is short, since nobody serves then.
const DRAIN_MS: u64 = 50;
/// Stepping down, or a hand-over, is not waited for longer.
const YIELD_WITHIN: Duration = Duration::from_millis(500);
const CHANGE_WITHIN: Duration = Duration::from_secs(5);
/// A leader whose own disk takes longer than this gives way to a member that keeps up.
const OWN_DISK_WITHIN: Duration = Duration::from_secs(2);

/// Serves whenever it is elected, until it is stopped or fails.
pub async fn lead(group: &Arc<Group>, runner: &EngineRunner, stop: &CancellationToken) -> Exit {
    while !stop.is_cancelled() {
        let Some((leader_id, _)) = group.leadership().filter(|(_, silence)| *silence < LEASE)
        else {
            let is_elected = group.leadership().is_some();
            let pause = if is_elected { Duration::from_millis(2) } else { SILENCE };
            stop.run_until_cancelled(group.changed(pause)).await;
            continue;
        };
        let step_down = stop.child_token();
        let give_way = async {
            step_down.run_until_cancelled(manage(group)).await;
            step_down.cancel();
            sleep(YIELD_WITHIN).await;
        };
        tokio::select! {
            served = serve(group, runner, leader_id, step_down.clone()) => match served {
                Err(fatal) => return fatal.into(),
                Ok(()) if step_down.is_cancelled() => {}
                Ok(()) => sleep(RECHECK).await,
            },
            why = deposed(group, leader_id) => tracing::warn!("this replica no longer leads: {why}"),
            () = give_way => {}
        }
        if step_down.is_cancelled() && !stop.is_cancelled() {
            hand_over(group).await;
        }
    }
    Exit::Stopped
}

async fn deposed(group: &Group, leader_id: LeaderId) -> &'static str {
    loop {
        match group.leadership() {
            Some((now, silence)) if now == leader_id && silence > SILENCE => {
                return "it has lost its quorum";
            }
            Some((now, _)) if now == leader_id => group.changed(MANAGE_EVERY).await,
            _ => return "another has been elected",
        }
    }
}

/// Returns early, with no error, if it turns out not to lead.
async fn serve(
    group: &Arc<Group>,
    runner: &EngineRunner,
    leader_id: LeaderId,
    stop: CancellationToken,
) -> Result<(), Fatal> {
    if group.is_forming() {
        tracing::info!("this broker is new, and serves once its replicas have joined");
    }
    while group.is_forming() {
        if stop.run_until_cancelled(group.changed(MANAGE_EVERY)).await.is_none() {
            return Ok(());
        }
    }
    let process = &group.process;
    let known = process.status.plan().and_then(|it| it.known_store()).unwrap_or_default().tenure;
    let last = process.status.borrow().incarnation.max(known);
    let tenure = process.clock.now().max(last.saturating_add(1));
    process.raise_incarnation(tenure);
    // Once this has committed, all that came before it has, and a majority knows the incarnation.
    if !group.raft.write_blank().await.is_ok_and(|written| written.log_id.leader_id == leader_id) {
        return Ok(());
    }
    let Ok((replay, view)) = group.standby.take().await else { return Ok(()) };
    let wiring = process.status.plan_where(|_| true).await;
    let home = Home::resume(view.lead()?, replay, wiring.policy().clone());
    let state =
        OpenStore { id: group.id, opening: fastrand::u64(1..), tenure, ..Default::default() };
    let store = Store::take_over(home, state, process.clock.now());
    tracing::info!(term = leader_id.term, "this replica leads");
    let writer = Box::new(RaftWriter { group: group.clone(), leader_id });
    runner.run(EngineRun { store, wiring, writer, stop, drain_ms: DRAIN_MS }).await
}

/// Writes the engine's log by proposing each edit to the group.
#[derive(Clone)]
struct RaftWriter {
    group: Arc<Group>,
    leader_id: LeaderId,
}

impl RaftWriter {
    /// Gives its index once it has committed. It is refused, and so safe to repeat, while the
    /// lease has lapsed; and for ever once the term is over.
    async fn commit(&self, edit: LogEdit) -> u64 {
        loop {
            let (responder, outcome) = ProgressResponder::complete_only();
            let write = self.group.raft.write(Edit(edit.clone()));
            let _ = write.with_leader(self.leader_id).responder(responder).await;
            match outcome.await {
                Ok(Ok(written)) => return written.log_id.index,
                Ok(Err(_)) => sleep(RECHECK).await,
                Err(_) => std::future::pending().await,
            }
        }
    }
}

impl LogWriter for RaftWriter {
    fn write(&self, job: Job) -> BoxFuture<'static, Finished> {
        let this = self.clone();
        let write = async move {
            let mut entries = 0;
            for edit in job.edits() {
                entries = this.commit(edit).await + 1;
            }
            // The others alone can make a majority, but the home reads from this disk.
            if this.group.journal.until_written(entries).await.is_err() {
                std::future::pending::<()>().await;
            }
            job.done().with_less_space(this.group.probed.borrow().shortfall_bytes)
        };
        write.boxed()
    }

    fn may_serve(&self) -> bool {
        self.group
            .leadership()
            .is_some_and(|(leader_id, silence)| leader_id == self.leader_id && silence < LEASE)
    }
}

fn planner(group: &Group) -> MemberPlanner {
    let probed = group.probed.borrow();
    let of_group = probed.answers.iter().filter(|(_, it)| it.group == group.id && it.member != 0);
    let present = of_group.map(|(replica, answer)| (*replica, answer.member));
    MemberPlanner {
        me: group.member,
        members: group.with_metrics(|metrics| metrics.membership_config.membership().clone()),
        planned: group.process.status.replicas(),
        present: present.chain([(group.process.config.replica, group.member)]).collect(),
        in_step: group.in_step(),
    }
}

/// Brings the members in line with the plan. Returns when another should lead.
async fn manage(group: &Group) {
    let began = Instant::now();
    let (mut written, mut moved_at) = (0, began);
    loop {
        sleep(MANAGE_EVERY).await;
        let on_disk = group.journal.written();
        if std::mem::replace(&mut written, on_disk) != on_disk
            || on_disk == group.journal.table().held().end
        {
            moved_at = Instant::now();
        }
        let is_ahead = |member| group.matched().get(&member).is_some_and(|has| *has > on_disk);
        if moved_at.elapsed() > OWN_DISK_WITHIN && successor(group).is_some_and(is_ahead) {
            return tracing::warn!("this replica's disk is slow or full, so another will lead");
        }
        // The others may have a newer plan, which a probe brings.
        if group.probed.borrow().asked_at.is_none_or(|asked_at| asked_at < began) {
            continue;
        }
        let planner = planner(group);
        let change = match planner.next_change() {
            None => continue,
            Some(Change::HandOver) => return,
            Some(Change::Add(member, replica)) => {
                tracing::info!(replica, "a replica joins as a learner");
                ChangeMembers::AddNodes([(member, replica)].into())
            }
            Some(Change::Remove(member)) => ChangeMembers::RemoveNodes([member].into()),
            Some(Change::Voters(voters)) => {
                tracing::info!(replicas = ?planner.replicas_of(&voters), "the voters change");
                ChangeMembers::ReplaceAllVoters(voters)
            }
        };
        // Whatever became of it, the next look starts from what is then in force.
        let _ = timeout(CHANGE_WITHIN, group.raft.change_membership(change, false)).await;
    }
}

fn successor(group: &Group) -> Option<MemberId> {
    let (planner, matched) = (planner(group), group.matched());
    let lively = group.answering(LEASE / 2);
    planner.successors().max_by_key(|member| (lively.contains(member), matched.get(member)))
}

/// If this member leads, has another elected now, where it would take a second to be missed.
pub async fn hand_over(group: &Group) {
    let Some(successor) = successor(group).filter(|_| group.leadership().is_some()) else { return };
    let succeeded = async {
        let _ = group.raft.trigger().transfer_leader(successor).await;
        while group.with_metrics(|it| it.current_leader.is_none_or(|leader| leader == group.member))
        {
            group.changed(RECHECK).await;
        }
    };
    if timeout(YIELD_WITHIN, succeeded).await.is_ok() {
        tracing::info!("this replica has handed over");
    }
}
