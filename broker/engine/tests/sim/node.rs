//! One simulated machine: an engine while it is up, and a disk that loses what was not synced.

use std::sync::Arc;

use spanmq_api::internal::v1::Plan;
use spanmq_engine::{BrokerId, Store, Supervisor, Wiring};
use spanmq_store::{FakeDisk, Job, ReadJob};

use super::distance::Work;

const DISK_BYTES: u64 = 128 << 20;

pub struct Node {
    id: BrokerId,
    pub engine: Option<Supervisor>,
    pub plan: Plan,
    pub has_input: bool,
    /// The write that is under way, and when it ends.
    pub job: Option<(u64, Job)>,
    pub read: Option<(u64, ReadJob)>,
    pub disk: FakeDisk,
    pub work: Work,
    incarnation: u64,
}

impl Node {
    pub fn new(id: BrokerId, plan: Plan) -> Self {
        Self {
            id,
            engine: None,
            plan,
            has_input: false,
            job: None,
            read: None,
            disk: FakeDisk::new(DISK_BYTES),
            work: Work::default(),
            incarnation: 0,
        }
    }

    pub fn wiring(&self) -> Wiring {
        Wiring::new(self.plan.clone(), &format!("b{}", self.id)).unwrap()
    }

    pub fn start(&mut self, now: u64) {
        if self.engine.is_none() {
            let policy = self.wiring().policy().clone();
            let store = Store::open(Arc::new(self.disk.clone()), self.id.into(), policy).unwrap();
            let store = store.begin(now).unwrap();
            let (first_life, incarnation) = (self.incarnation == 0, now.max(self.incarnation + 1));
            self.engine = Some(Supervisor::new(self.wiring(), store, incarnation, first_life, now));
            self.has_input = true;
        }
    }

    /// Cuts the power, somewhere in the write that is under way. False if it was off.
    pub fn crash(&mut self, rng: &mut fastrand::Rng) -> bool {
        let Some(engine) = self.engine.take() else { return false };
        (self.incarnation, self.read) = (engine.incarnation(), None);
        if let Some((_, job)) = self.job.take() {
            self.disk.fail_after(rng.u32(..6));
            job.run();
        }
        self.disk.crash(rng);
        true
    }
}
