//! Decides what this process is, from its folder, the plan and the other replicas: a lone broker,
//! a member of a group, or a replica that waits to be one.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use spanmq_api::internal::v1::{Holding, ReplicaState, Role};
use spanmq_engine::{Fatal, Store, Wiring};
use spanmq_store::{Contents, Finished, Job, ReplicaLog, StoreError};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{
    port::door::Door,
    process::{Process, blocking},
    replica::{self, Move, Standing, Survey},
    tenure::{Tenure, Writer},
};

/// How long a starting broker waits for the operator to judge its store, before it goes on without.
const VERDICT_WITHIN: Duration = Duration::from_secs(2);
/// How long a stopping lone broker waits for the others to acknowledge what it has sent.
const DRAIN_MS: u64 = 1_000;

/// Why a stage has ended.
pub enum End {
    Stopped,
    Move(Move),
    Damaged(String),
    Failed(String),
}

impl From<StoreError> for End {
    fn from(error: StoreError) -> Self {
        if error.is_damage() {
            Self::Damaged(error.to_string())
        } else {
            Self::Failed(error.to_string())
        }
    }
}

impl From<Fatal> for End {
    fn from(fatal: Fatal) -> Self {
        match fatal {
            Fatal::Store(error) => error.into(),
            other => Self::Failed(other.to_string()),
        }
    }
}

/// Runs until `stop`, or says why it cannot.
pub async fn keep(process: Arc<Process>, stop: CancellationToken) -> Result<(), String> {
    if stop.run_until_cancelled(process.wiring_with(|_| true)).await.is_none() {
        return Ok(());
    }
    let mut ended = start(&process, &stop).await;
    loop {
        process.handle.set_door(Door::Waiting);
        ended = match ended {
            End::Failed(why) => return Err(why),
            // Any other may have come back on a kept volume, with the plan that it left under.
            End::Damaged(why) if process.config.replica == 0 && process.replicas().is_empty() => {
                return Err(why);
            }
            End::Stopped => return Ok(()),
            _ if stop.is_cancelled() => return Ok(()),
            End::Damaged(why) => {
                tracing::error!("{why}; this replica waits to be rebuilt from the leader");
                let disk = process.disk.clone();
                let group =
                    blocking(move || ReplicaLog::group_of(&*disk)).await.unwrap_or_default();
                wait(&process, Standing::Outside(Holding::Damaged, group), why, &stop).await
            }
            End::Move(next) => match make(&process, next).await {
                Ok(()) => start(&process, &stop).await,
                Err(error) => End::Failed(error.to_string()),
            },
        };
    }
}

async fn start(process: &Arc<Process>, stop: &CancellationToken) -> End {
    process.handle.set_door(Door::Waiting);
    process.handle.set_replica(ReplicaState::default());
    process.handle.status.send_modify(|status| status.report.store = None);
    let (disk, is_first) = (process.disk.clone(), process.config.replica == 0);
    match blocking(move || Contents::of(&*disk)).await {
        Err(error) => error.into(),
        Ok(Contents::Replica) => replica::run(process, stop).await,
        Ok(Contents::Lone) if is_first => lone(process, stop).await.unwrap_or_else(End::from),
        Ok(Contents::Nothing) if is_first && process.replicas().is_empty() => {
            lone(process, stop).await.unwrap_or_else(End::from)
        }
        Ok(Contents::Nothing) => {
            wait(process, Standing::Outside(Holding::Nothing, 0), String::new(), stop).await
        }
        Ok(Contents::Lone) => {
            let why = "only the first replica can keep a store that was never replicated";
            End::Damaged(format!("{}: {why}", process.disk.path("")))
        }
    }
}

/// Changes the folder.
async fn make(process: &Process, next: Move) -> Result<(), StoreError> {
    let (disk, replica, member) =
        (process.disk.clone(), process.config.replica, fastrand::u64(1..));
    match next {
        Move::Join(_) => {
            // This folder is new, but the broker is not.
            process.take_first_life();
            tracing::info!("this replica is being built from the leader");
        }
        Move::Found => tracing::info!("this replica founds the broker's group"),
        Move::FoundAgain => tracing::error!(
            "most of the broker's replicas have lost their disks; this one goes on with what it has"
        ),
        Move::Serve => return Ok(()),
    }
    blocking(move || {
        match next {
            Move::Join(group) => ReplicaLog::join(disk, group, member),
            Move::FoundAgain => {
                ReplicaLog::open(disk)?.0.found_again(fastrand::u64(1..), member, replica)
            }
            Move::Found | Move::Serve => ReplicaLog::found(disk, member, replica),
        }
        .map(drop)
    })
    .await
}

/// With no store that it may serve.
async fn wait(
    process: &Arc<Process>,
    standing: Standing,
    damage: String,
    stop: &CancellationToken,
) -> End {
    let role = if damage.is_empty() { Role::Waiting } else { Role::Damaged };
    let state = ReplicaState { role: role.into(), damage: damage.clone(), ..Default::default() };
    process.handle.set_replica(state);
    process.standing.send_replace(Some(standing));
    let mut survey = Survey::new(process);
    let next = async {
        loop {
            match survey.next().await {
                Some(Move::Serve) if !damage.is_empty() => return End::Failed(damage),
                Some(next) => return End::Move(next),
                None => process.handle.set_door(survey.door()),
            }
        }
    };
    stop.run_until_cancelled(next).await.unwrap_or(End::Stopped)
}

struct OwnDisk;

impl Writer for OwnDisk {
    fn write(&self, job: Job) -> BoxFuture<'static, Finished> {
        blocking(move || job.run()).boxed()
    }

    fn may_serve(&self) -> bool {
        true
    }
}

/// Serves from a store that is not replicated, until it is to be.
async fn lone(process: &Arc<Process>, stop: &CancellationToken) -> Result<End, Fatal> {
    let wiring = process.wiring_with(|_| true).await;
    let (disk, policy) = (process.disk.clone(), wiring.policy().clone());
    let (opening, now) = (fastrand::u64(1..), process.handle.clock.now());
    let store = blocking(move || Store::open(disk, opening, policy)?.begin(now)).await?;

    let standing = Standing::Outside(Holding::Lone, store.id());
    process.standing.send_replace(Some(standing.clone()));
    let mut survey = Survey::new(process);
    if !wiring.replicas().is_empty() {
        // It may be a copy from before the group was founded.
        match survey.next().await {
            Some(Move::Serve) => {}
            Some(next) => return Ok(End::Move(next)),
            None if survey.sees_group_of(store.id()) => {
                return Ok(wait(process, standing, String::new(), stop).await);
            }
            None => {}
        }
    }

    // The stored plan is as old as the store, so only the operator can tell if that is too old.
    process.handle.status.send_modify(|status| status.report.store = store.report());
    let (role, members) = (Role::Leading.into(), vec![0]);
    let state = ReplicaState { role, in_step: members.clone(), members, ..Default::default() };
    process.handle.set_replica(ReplicaState { voters: 1, ..state });
    let is_judged = |it: &Wiring| it.known_store().is_some_and(|known| known.opening == opening);
    let (id, resign) = (store.id(), stop.child_token());
    let mut serving = std::pin::pin!(async {
        let verdict = timeout(VERDICT_WITHIN, process.wiring_with(is_judged));
        if resign.run_until_cancelled(verdict).await.is_none() {
            return Ok(());
        }
        process.handle.set_door(Door::Open);
        let (writer, resign) = (Box::new(OwnDisk), resign.clone());
        Tenure { store, wiring, writer, resign, drain_ms: DRAIN_MS }.serve(process).await
    });
    let next = async {
        loop {
            process.wiring_with(|wiring| !wiring.replicas().is_empty()).await;
            match survey.next().await {
                Some(Move::Serve) => {}
                Some(next) => return next,
                // Starts over, and so waits for that group's leader.
                None if survey.sees_group_of(id) => return Move::Serve,
                None => {}
            }
        }
    };
    tokio::select! {
        ended = &mut serving => ended.map(|()| End::Stopped),
        next = next => {
            resign.cancel();
            serving.await.map(|()| End::Move(next))
        }
    }
}
