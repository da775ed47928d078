//! What the tasks of one broker process share, for as long as it runs.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use spanmq_api::internal::v1::{Plan, PlannedReplica};
use spanmq_engine::Wiring;
use spanmq_store::{Disk, Folder};
use tokio::{
    sync::{Mutex, mpsc, watch},
    task::spawn_blocking,
};

use super::{
    Config,
    data_dir::DataDir,
    handle::{Command, Handle},
    replica::{self, Standing},
    tenure::Offer,
};

pub struct Process {
    pub config: Config,
    pub handle: Handle,
    pub disk: Arc<dyn Disk>,
    /// What the other replicas find when they ask. There is none until the folder has been read.
    pub standing: watch::Sender<Option<Standing>>,
    /// The connections on which the other replicas last answered, by their addresses.
    pub answering: watch::Sender<BTreeMap<String, replica::Client>>,
    pub tenures: mpsc::Sender<Offer>,
    /// Locked while a file is written, so that an older value never replaces a newer one.
    data: Arc<Mutex<DataDir>>,
    first_life: AtomicBool,
}

impl Process {
    pub fn new(
        config: Config,
        handle: Handle,
        data: DataDir,
        disk: Folder,
        tenures: mpsc::Sender<Offer>,
        first_life: bool,
    ) -> Self {
        let (disk, data) = (Arc::new(disk), Arc::new(Mutex::new(data)));
        let (standing, first_life) = (watch::Sender::new(None), first_life.into());
        let answering = watch::Sender::default();
        Self { config, handle, disk, standing, answering, tenures, data, first_life }
    }

    /// Says once whether no earlier incarnation of the broker is known.
    pub fn take_first_life(&self) -> bool {
        self.first_life.swap(false, Ordering::Relaxed)
    }

    pub fn wiring(&self) -> Option<Arc<Wiring>> {
        self.handle.status.borrow().offered.clone()
    }

    /// Waits for a plan that `is_wanted`.
    pub async fn wiring_with(&self, is_wanted: impl Fn(&Wiring) -> bool) -> Arc<Wiring> {
        let mut status = self.handle.status.subscribe();
        loop {
            if let Some(wiring) =
                status.borrow_and_update().offered.clone().filter(|it| is_wanted(it))
            {
                return wiring;
            }
            let _ = status.changed().await;
        }
    }

    /// This broker's replicas in the latest plan, or none for a lone broker.
    pub fn replicas(&self) -> Vec<PlannedReplica> {
        self.wiring().map(|wiring| wiring.replicas().to_vec()).unwrap_or_default()
    }

    /// Takes a plan from the operator or another replica, if it is newer.
    pub async fn take_plan(self: &Arc<Self>, plan: Plan) {
        let (this, data) = (self.clone(), self.data.clone().lock_owned().await);
        let epoch = plan.epoch;
        let is_newer = epoch > self.wiring().map_or(0, |wiring| wiring.plan().epoch);
        if !is_newer || plan.network != self.config.network {
            return;
        }
        let wiring = match Wiring::new(plan, &self.config.name) {
            Ok(wiring) => wiring,
            Err(error) => return tracing::warn!(epoch, "a plan is not used: {error}"),
        };
        blocking(move || {
            data.save_plan(wiring.plan());
            this.handle.status.send_modify(|status| status.offered = Some(wiring.clone().into()));
            this.handle.notify(Command::Plan(wiring.into()));
        })
        .await;
    }

    pub fn incarnation(&self) -> u64 {
        self.handle.status.borrow().incarnation
    }

    pub fn raise_incarnation(self: &Arc<Self>, incarnation: u64) {
        if incarnation > self.incarnation() {
            self.handle.status.send_modify(|it| it.incarnation = incarnation.max(it.incarnation));
            let this = self.clone();
            spawn_blocking(move || this.data.blocking_lock().save_incarnation(this.incarnation()));
        }
    }
}

/// Runs work that blocks on another thread. It goes on if the caller is dropped.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match spawn_blocking(work).await.map_err(|failed| failed.try_into_panic()) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down.
        Err(Err(_)) => std::future::pending().await,
    }
}
