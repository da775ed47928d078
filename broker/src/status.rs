//! What this process is doing now, for any of its tasks to read or wait for.

use std::{mem::replace, ops::Deref, sync::Arc};

use spanmq_api::internal::v1::{PlannedReplica, ReplicaState, Report};
use spanmq_engine::Wiring;
use spanmq_front::Route;
use tokio::sync::watch;

pub const NO_PLAN: &str = "the broker has no plan from the operator yet";

#[derive(Default)]
pub struct Status {
    /// The broker's highest incarnation that this replica knows of.
    pub incarnation: u64,
    /// The engine's plan, while this replica runs the engine.
    pub serving_plan: Option<Arc<Wiring>>,
    /// The latest plan, which may not have reached the engine yet.
    pub latest_plan: Option<Arc<Wiring>>,
    /// What the engine last said of itself.
    pub report: Report,
    pub replica: ReplicaState,
    /// The fingerprint of what the keyring holds.
    pub credentials: u64,
    pub volume_nearly_full: bool,
}

/// A watch on the [`Status`]. Clones share it.
#[derive(Clone)]
pub struct SharedStatus {
    status: watch::Sender<Status>,
    /// Apart from the rest, since every client connection waits on it.
    pub route: watch::Sender<Route>,
}

impl Deref for SharedStatus {
    type Target = watch::Sender<Status>;

    fn deref(&self) -> &Self::Target {
        &self.status
    }
}

impl SharedStatus {
    pub fn new(incarnation: u64, stored: Option<Wiring>) -> Self {
        let route = if stored.is_some() { Route::Hold } else { Route::Refuse(NO_PLAN.into()) };
        let latest_plan = stored.map(Arc::new);
        let mut status = Status { incarnation, latest_plan, ..Status::default() };
        status.report.epoch = status.epoch();
        Self { status: watch::Sender::new(status), route: watch::Sender::new(route) }
    }

    /// The latest plan.
    pub fn plan(&self) -> Option<Arc<Wiring>> {
        self.borrow().latest_plan.clone()
    }

    /// Waits for a plan that `is_wanted`.
    pub async fn plan_where(&self, is_wanted: impl Fn(&Wiring) -> bool) -> Arc<Wiring> {
        let mut changes = self.subscribe();
        loop {
            if let Some(wiring) = self.plan().filter(|it| is_wanted(it)) {
                return wiring;
            }
            let _ = changes.changed().await;
        }
    }

    /// This broker's replicas in the latest plan, or none for a lone broker.
    pub fn replicas(&self) -> Vec<PlannedReplica> {
        self.plan().map(|wiring| wiring.replicas().to_vec()).unwrap_or_default()
    }

    pub fn replica(&self, number: u32) -> Option<PlannedReplica> {
        self.plan()?.replicas().get(number as usize).cloned()
    }

    pub fn set_route(&self, route: Route) {
        self.route.send_if_modified(|old| replace(old, route.clone()) != route);
    }

    pub fn set_replica(&self, state: ReplicaState) {
        self.send_if_modified(|it| replace(&mut it.replica, state.clone()) != state);
    }
}

impl Status {
    /// Of the latest plan, or zero.
    pub fn epoch(&self) -> u64 {
        self.latest_plan.as_ref().map_or(0, |wiring| wiring.plan().epoch)
    }
}
