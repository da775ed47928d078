//! Decides what this process is, from its folder, the plan and the other replicas: a lone broker,
//! a member of a group, or a replica that waits to be one.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use spanmq_api::internal::v1::{Holding, ReplicaState, Role};
use spanmq_engine::{Fatal, Store, Wiring};
use spanmq_front::Route;
use spanmq_store::{Contents, Finished, Job, ReplicaLog, StoreError};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::{
    driver::{EngineRun, EngineRunner, LogWriter},
    process::{Process, blocking},
    replica::{self, Exit, Membership, Peers, Prober, SharedMembership, Transition},
};

/// How long a starting broker waits for the operator to judge its store, before it goes on without.
const VERDICT_WITHIN: Duration = Duration::from_secs(2);
/// How long a stopping lone broker waits for the others to acknowledge what it has sent.
const DRAIN_MS: u64 = 1_000;

/// Writes the log of a lone broker to its own disk.
struct LocalWriter;

impl LogWriter for LocalWriter {
    fn write(&self, job: Job) -> BoxFuture<'static, Finished> {
        blocking(move || job.run()).boxed()
    }

    fn may_serve(&self) -> bool {
        true
    }
}

/// Takes a process from one role to the next.
pub struct Lifecycle {
    pub process: Arc<Process>,
    pub peers: Peers,
    pub membership: SharedMembership,
    pub runner: EngineRunner,
    pub stop: CancellationToken,
}

impl Lifecycle {
    /// Runs until `stop`, or says why it cannot.
    pub async fn run(self) -> Result<(), String> {
        let Self { process, stop, .. } = &self;
        if stop.run_until_cancelled(process.status.plan_where(|_| true)).await.is_none() {
            return Ok(());
        }
        let mut ended = self.start().await;
        loop {
            process.status.set_route(Route::Hold);
            ended = match ended {
                Exit::Failed(why) => return Err(why),
                // Another replica may be back on a kept volume, with the plan that it left under.
                Exit::Damaged(why)
                    if process.config.replica == 0 && process.status.replicas().is_empty() =>
                {
                    return Err(why);
                }
                Exit::Stopped => return Ok(()),
                _ if stop.is_cancelled() => return Ok(()),
                Exit::Damaged(why) => {
                    tracing::error!("{why}; this replica waits to be rebuilt from the leader");
                    let disk = process.disk.clone();
                    let group =
                        blocking(move || ReplicaLog::group_of(&*disk)).await.unwrap_or_default();
                    self.wait(Membership::Outside(Holding::Damaged, group), why).await
                }
                Exit::Transition(next) => match self.change_folder(next).await {
                    Ok(()) => self.start().await,
                    Err(error) => Exit::Failed(error.to_string()),
                },
            };
        }
    }

    fn prober(&self) -> Prober {
        Prober::new(self.process.clone(), self.peers.clone(), self.membership.clone())
    }

    /// Takes the role that the folder calls for.
    async fn start(&self) -> Exit {
        let process = &self.process;
        process.status.set_route(Route::Hold);
        process.status.set_replica(ReplicaState::default());
        process.status.send_modify(|status| status.report.store = None);
        let (disk, is_first) = (process.disk.clone(), process.config.replica == 0);
        match blocking(move || Contents::of(&*disk)).await {
            Err(error) => error.into(),
            Ok(Contents::Replica) => {
                replica::take_part(self.prober(), &self.runner, &self.stop).await
            }
            Ok(Contents::Lone) if is_first => self.serve_alone().await.unwrap_or_else(Exit::from),
            Ok(Contents::Nothing) if is_first && process.status.replicas().is_empty() => {
                self.serve_alone().await.unwrap_or_else(Exit::from)
            }
            Ok(Contents::Nothing) => {
                self.wait(Membership::Outside(Holding::Nothing, 0), String::new()).await
            }
            Ok(Contents::Lone) => {
                let why = "only the first replica can keep a store that was never replicated";
                Exit::Damaged(format!("{}: {why}", process.disk.path("")))
            }
        }
    }

    async fn change_folder(&self, next: Transition) -> Result<(), StoreError> {
        let process = &self.process;
        let (disk, replica, member) =
            (process.disk.clone(), process.config.replica, fastrand::u64(1..));
        match next {
            Transition::Join(_) => {
                // This folder is new, but the broker is not.
                process.take_first_start();
                tracing::info!("this replica is being built from the leader");
            }
            Transition::Found => tracing::info!("this replica founds the broker's group"),
            Transition::FoundAgain => tracing::error!(
                "most of the broker's replicas have lost their disks; this one goes on with what it has"
            ),
            Transition::Serve => return Ok(()),
        }
        blocking(move || {
            match next {
                Transition::Join(group) => ReplicaLog::join(disk, group, member),
                Transition::FoundAgain => {
                    ReplicaLog::open(disk)?.0.found_again(fastrand::u64(1..), member, replica)
                }
                Transition::Found | Transition::Serve => ReplicaLog::found(disk, member, replica),
            }
            .map(drop)
        })
        .await
    }

    /// Waits for a transition, with no store that it may serve.
    async fn wait(&self, membership: Membership, damage: String) -> Exit {
        let Self { process, stop, .. } = self;
        let role = if damage.is_empty() { Role::Waiting } else { Role::Damaged };
        let state =
            ReplicaState { role: role.into(), damage: damage.clone(), ..Default::default() };
        process.status.set_replica(state);
        self.membership.send_replace(Some(membership));
        let mut prober = self.prober();
        let next = async {
            loop {
                match prober.next().await {
                    Some(Transition::Serve) if !damage.is_empty() => return Exit::Failed(damage),
                    Some(next) => return Exit::Transition(next),
                    None => process.status.set_route(prober.route()),
                }
            }
        };
        stop.run_until_cancelled(next).await.unwrap_or(Exit::Stopped)
    }

    /// Serves from a store that is not replicated, until it is to be.
    async fn serve_alone(&self) -> Result<Exit, Fatal> {
        let process = &self.process;
        let wiring = process.status.plan_where(|_| true).await;
        let (disk, policy) = (process.disk.clone(), wiring.policy().clone());
        let (opening, now) = (fastrand::u64(1..), process.clock.now());
        let store = blocking(move || Store::open(disk, opening, policy)?.begin(now)).await?;

        let membership = Membership::Outside(Holding::Lone, store.id());
        self.membership.send_replace(Some(membership.clone()));
        let mut prober = self.prober();
        if !wiring.replicas().is_empty() {
            // It may be a copy from before the group was founded.
            match prober.next().await {
                Some(Transition::Serve) => {}
                Some(next) => return Ok(Exit::Transition(next)),
                None if prober.sees_group_of(store.id()) => {
                    return Ok(self.wait(membership, String::new()).await);
                }
                None => {}
            }
        }

        // The stored plan is as old as the store, so only the operator can tell if that is too old.
        process.status.send_modify(|status| status.report.store = store.report());
        let (role, members) = (Role::Leading.into(), vec![0]);
        let state = ReplicaState { role, in_step: members.clone(), members, ..Default::default() };
        process.status.set_replica(ReplicaState { voters: 1, ..state });
        let is_judged =
            |it: &Wiring| it.known_store().is_some_and(|known| known.opening == opening);
        let (id, stop) = (store.id(), self.stop.child_token());
        let mut serving = std::pin::pin!(async {
            let verdict = timeout(VERDICT_WITHIN, process.status.plan_where(is_judged));
            if stop.run_until_cancelled(verdict).await.is_none() {
                return Ok(());
            }
            process.status.set_route(Route::Local);
            let (writer, stop) = (Box::new(LocalWriter), stop.clone());
            self.runner.run(EngineRun { store, wiring, writer, stop, drain_ms: DRAIN_MS }).await
        });
        let next = async {
            loop {
                process.status.plan_where(|wiring| !wiring.replicas().is_empty()).await;
                match prober.next().await {
                    Some(Transition::Serve) => {}
                    Some(next) => return next,
                    // Starts over, and so waits for that group's leader.
                    None if prober.sees_group_of(id) => return Transition::Serve,
                    None => {}
                }
            }
        };
        tokio::select! {
            ended = &mut serving => ended.map(|()| Exit::Stopped),
            next = next => {
                stop.cancel();
                serving.await.map(|()| Exit::Transition(next))
            }
        }
    }
}
