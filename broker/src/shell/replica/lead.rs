//! Being the broker while this member leads, and ceasing to.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use openraft::{ChangeMembers, impls::ProgressResponder};
use spanmq_api::internal::v1::{LogEdit, OpenStore};
use spanmq_engine::{Fatal, Store};
use spanmq_home::Home;
use spanmq_store::{Finished, Job};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    group::{Group, LEASE, Reign, SILENCE},
    members::{Change, Roster},
    survey::Sight,
    wire::{Edit, MemberId},
};
use crate::shell::{
    keeper::End,
    tenure::{Tenure, Writer},
};

const RECHECK: Duration = Duration::from_millis(20);
const MANAGE_EVERY: Duration = Duration::from_millis(100);
/// Its own clients have nobody meanwhile, so it is short.
const DRAIN_MS: u64 = 50;
/// A resignation, or a hand-over, is not waited for longer.
const YIELD_WITHIN: Duration = Duration::from_millis(500);
const CHANGE_WITHIN: Duration = Duration::from_secs(5);
/// A leader whose own disk takes longer than this gives way to a member that keeps up.
const OWN_DISK_WITHIN: Duration = Duration::from_secs(2);

/// Serves whenever it is elected, until it is stopped or fails.
pub async fn lead(
    group: &Arc<Group>,
    sight: &watch::Receiver<Sight>,
    stop: &CancellationToken,
) -> End {
    while !stop.is_cancelled() {
        let Some((reign, _)) = group.reign().filter(|(_, silence)| *silence < LEASE) else {
            let is_elected = group.reign().is_some();
            let pause = if is_elected { Duration::from_millis(2) } else { SILENCE };
            stop.run_until_cancelled(group.news(pause)).await;
            continue;
        };
        let resign = stop.child_token();
        let give_way = async {
            resign.run_until_cancelled(manage(group, sight)).await;
            resign.cancel();
            sleep(YIELD_WITHIN).await;
        };
        tokio::select! {
            served = serve(group, reign, resign.clone()) => match served {
                Err(fatal) => return fatal.into(),
                Ok(()) if resign.is_cancelled() => {}
                Ok(()) => sleep(RECHECK).await,
            },
            why = deposed(group, reign) => tracing::warn!("this replica no longer leads: {why}"),
            () = give_way => {}
        }
        if resign.is_cancelled() && !stop.is_cancelled() {
            hand_over(group).await;
        }
    }
    End::Stopped
}

async fn deposed(group: &Group, reign: Reign) -> &'static str {
    loop {
        match group.reign() {
            Some((now, silence)) if now == reign && silence > SILENCE => {
                return "it has lost its quorum";
            }
            Some((now, _)) if now == reign => group.news(MANAGE_EVERY).await,
            _ => return "another has been elected",
        }
    }
}

/// Returns early, with no error, if it turns out not to lead.
async fn serve(group: &Arc<Group>, reign: Reign, resign: CancellationToken) -> Result<(), Fatal> {
    if group.is_forming() {
        tracing::info!("this broker is new, and serves once its replicas have joined");
    }
    while group.is_forming() {
        if resign.run_until_cancelled(group.news(MANAGE_EVERY)).await.is_none() {
            return Ok(());
        }
    }
    let process = &group.process;
    let known = process.wiring().and_then(|it| it.known_store()).unwrap_or_default().tenure;
    let tenure = process.handle.clock.now().max(process.incarnation().max(known).saturating_add(1));
    process.raise_incarnation(tenure);
    // Once this has committed, all that came before it has, and a majority knows the incarnation.
    if !group.raft.write_blank().await.is_ok_and(|written| written.log_id.leader_id == reign) {
        return Ok(());
    }
    let Ok((replay, view)) = group.standby.take().await else { return Ok(()) };
    let wiring = process.wiring_with(|_| true).await;
    let home = Home::resume(view.lead()?, replay, wiring.policy().clone());
    let state =
        OpenStore { id: group.id, opening: fastrand::u64(1..), tenure, ..Default::default() };
    let store = Store::take_over(home, state, process.handle.clock.now());
    tracing::info!(term = reign.term, "this replica leads");
    let writer = Box::new(Proposer { group: group.clone(), reign });
    Tenure { store, wiring, writer, resign, drain_ms: DRAIN_MS }.serve(process).await
}

#[derive(Clone)]
struct Proposer {
    group: Arc<Group>,
    reign: Reign,
}

impl Proposer {
    /// Gives its index once it has committed. It is refused, and so safe to repeat, while the
    /// lease has lapsed; and for ever once the reign is over.
    async fn commit(&self, edit: LogEdit) -> u64 {
        loop {
            let (responder, outcome) = ProgressResponder::complete_only();
            let write = self.group.raft.write(Edit(edit.clone()));
            let _ = write.with_leader(self.reign).responder(responder).await;
            match outcome.await {
                Ok(Ok(written)) => return written.log_id.index,
                Ok(Err(_)) => sleep(RECHECK).await,
                Err(_) => std::future::pending().await,
            }
        }
    }
}

impl Writer for Proposer {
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
            job.done()
        };
        write.boxed()
    }

    fn may_serve(&self) -> bool {
        self.group.reign().is_some_and(|(reign, silence)| reign == self.reign && silence < LEASE)
    }
}

fn roster(group: &Group, sight: &Sight) -> Roster {
    let of_group = sight.answers.iter().filter(|(_, it)| it.group == group.id && it.member != 0);
    let present = of_group.map(|(replica, answer)| (*replica, answer.member));
    Roster {
        me: group.member,
        members: group.with_metrics(|metrics| metrics.membership_config.membership().clone()),
        planned: group.process.replicas(),
        present: present.chain([(group.process.config.replica, group.member)]).collect(),
        in_step: group.in_step(),
    }
}

/// Brings the members in line with the plan. Returns when another should lead.
async fn manage(group: &Group, sight: &watch::Receiver<Sight>) {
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
        // The others may have a newer plan, which a survey brings.
        if sight.borrow().asked_at.is_none_or(|asked_at| asked_at < began) {
            continue;
        }
        let roster = roster(group, &sight.borrow());
        let change = match roster.next_change() {
            None => continue,
            Some(Change::HandOver) => return,
            Some(Change::Add(member, replica)) => {
                tracing::info!(replica, "a replica joins as a learner");
                ChangeMembers::AddNodes([(member, replica)].into())
            }
            Some(Change::Remove(member)) => ChangeMembers::RemoveNodes([member].into()),
            Some(Change::Voters(voters)) => {
                tracing::info!(replicas = ?roster.replicas_of(&voters), "the voters change");
                ChangeMembers::ReplaceAllVoters(voters)
            }
        };
        // Whatever became of it, the next look starts from what is then in force.
        let _ = timeout(CHANGE_WITHIN, group.raft.change_membership(change, false)).await;
    }
}

fn successor(group: &Group) -> Option<MemberId> {
    let (roster, matched) = (roster(group, &Sight::default()), group.matched());
    let lively = group.answering(LEASE / 2);
    roster.successors().max_by_key(|member| (lively.contains(member), matched.get(member)))
}

/// If this member leads, has another elected now, where it would take a second to be missed.
pub async fn hand_over(group: &Group) {
    let Some(successor) = successor(group).filter(|_| group.reign().is_some()) else { return };
    let succeeded = async {
        let _ = group.raft.trigger().transfer_leader(successor).await;
        while group.with_metrics(|it| it.current_leader.is_none_or(|leader| leader == group.member))
        {
            group.news(RECHECK).await;
        }
    };
    if timeout(YIELD_WITHIN, succeeded).await.is_ok() {
        tracing::info!("this replica has handed over");
    }
}
