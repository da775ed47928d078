//! This process's identity and folder. It saves each newer plan and incarnation, and shares them.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use spanmq_api::{budget::DEFAULT_BUDGET_BYTES, internal::v1::Plan};
use spanmq_engine::Wiring;
use spanmq_store::{Disk, Folder};
use tokio::{sync::Mutex, task::spawn_blocking};

use crate::{
    clock::Clock,
    config::{Config, RunError},
    data_dir::DataDir,
    inbox::{Command, EngineHandle},
    status::SharedStatus,
};

pub struct Process {
    pub config: Config,
    pub status: SharedStatus,
    pub clock: Clock,
    /// Where the store is.
    pub disk: Arc<dyn Disk>,
    engine: EngineHandle,
    /// Locked while a file is written, so that an older value never replaces a newer one.
    data: Arc<Mutex<DataDir>>,
    is_first_start: AtomicBool,
}

impl Process {
    /// Begins a new incarnation of the broker, on the plan that was stored.
    pub fn start(
        config: Config,
        data: DataDir,
        disk: Folder,
        stored: Option<Wiring>,
        engine: EngineHandle,
    ) -> Result<Self, RunError> {
        let (clock, last) = (Clock::start(), data.load_incarnation()?);
        // The clock orders incarnations even when the disk has been lost.
        let incarnation = clock.now().max(last.unwrap_or(0) + 1);
        data.save_incarnation(incarnation);
        set_budget(&config, stored.as_ref());
        let (status, is_first_start) =
            (SharedStatus::new(incarnation, stored), last.is_none().into());
        let (disk, data) = (Arc::new(disk), Arc::new(Mutex::new(data)));
        Ok(Self { config, status, clock, disk, engine, data, is_first_start })
    }

    /// Says once whether no earlier incarnation of the broker is known.
    pub fn take_first_start(&self) -> bool {
        self.is_first_start.swap(false, Ordering::Relaxed)
    }

    /// Takes a plan from the operator or another replica, if it is newer.
    pub async fn take_plan(self: &Arc<Self>, plan: Plan) {
        let (this, data, epoch) = (self.clone(), self.data.clone().lock_owned().await, plan.epoch);
        let is_old = self.status.plan().is_some_and(|it| !plan.is_after(it.plan()));
        if is_old || epoch == 0 || plan.network != self.config.network {
            return;
        }
        let wiring = match Wiring::new(plan, &self.config.name) {
            Ok(wiring) => wiring,
            Err(error) => return tracing::warn!(epoch, "a plan is not used: {error}"),
        };
        blocking(move || {
            data.save_plan(wiring.plan());
            set_budget(&this.config, Some(&wiring));
            this.status.send_modify(|status| status.latest_plan = Some(wiring.clone().into()));
            this.engine.notify(Command::Plan(wiring.into()));
        })
        .await;
    }

    pub fn raise_incarnation(self: &Arc<Self>, incarnation: u64) {
        if incarnation > self.status.borrow().incarnation {
            self.status.send_modify(|it| it.incarnation = incarnation.max(it.incarnation));
            let this = self.clone();
            spawn_blocking(move || {
                let (data, highest) = (this.data.blocking_lock(), this.status.borrow().incarnation);
                data.save_incarnation(highest);
            });
        }
    }
}

/// The cgroup's limit or the manifest's, whichever is lower.
fn set_budget(config: &Config, plan: Option<&Wiring>) {
    let limits = config.memory_limit.into_iter().chain(plan.and_then(Wiring::memory_bytes));
    config.budget.set_limit(limits.min().unwrap_or(DEFAULT_BUDGET_BYTES));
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
