//! A broker's disk, as it outlives each run of the Ledger.

use std::sync::Arc;

use spanmq_api::internal::v1::OpenStore;
use spanmq_home::{Home, policy::Policy};
use spanmq_store::{Disk, FileLog, Finished, StoreError};

use crate::Fatal;

pub struct Store {
    /// A replica has none: its files may lag its group's log, so it cannot start again from them.
    disk: Option<Arc<dyn Disk>>,
    /// Nothing is committed until the first write of this opening is.
    pub(super) state: OpenStore,
    /// For the Ledger's first run.
    pub(super) recovered: Option<Home>,
    pub(super) is_writing: bool,
    /// The broker must stop.
    pub(super) failure: Option<Fatal>,
}

impl Store {
    /// Replays the log, which takes a while. `opening` is random, and an empty disk gets it as its ID.
    pub fn open(disk: Arc<dyn Disk>, opening: u64, policy: Policy) -> Result<Self, StoreError> {
        let home = Home::recover(FileLog::open(disk.clone(), opening)?, policy)?;
        let (id, found) = (home.log().identity().store_id, home.log().committed_position());
        let state = OpenStore { id, opening, found, ..OpenStore::default() };
        Ok(Self {
            disk: Some(disk),
            state,
            recovered: Some(home),
            is_writing: false,
            failure: None,
        })
    }

    /// For the new leader of a group. `state` names the group, the opening and the tenure.
    pub fn take_over(mut home: Home, state: OpenStore, now: u64) -> Self {
        let state = OpenStore { found: home.log().committed_position(), ..state };
        home.skip_ahead(now);
        Self { disk: None, state, recovered: Some(home), is_writing: false, failure: None }
    }

    pub fn id(&self) -> u64 {
        self.state.id
    }

    /// The brokers that knew every topic that the last life fanned out to.
    pub fn informed(&self) -> &[u32] {
        self.recovered.as_ref().map_or(&[], Home::informed)
    }

    /// Makes the first write on this thread, so that the store can be reported before it serves.
    pub fn begin(mut self, now: u64) -> Result<Self, StoreError> {
        if let Some(home) = &mut self.recovered {
            home.skip_ahead(now);
            if let Some(job) = home.log_mut().take_job(now) {
                home.log_mut().finish(job.run())?;
                note_progress(&mut self.state, home.log());
            }
        }
        Ok(self)
    }

    /// `None` while a crash could still undo its ID, or anything that it found.
    pub fn report(&self) -> Option<OpenStore> {
        (self.state.committed > 0).then_some(self.state)
    }

    pub(super) fn recover(&self, policy: Policy) -> Result<Home, Fatal> {
        let disk = self.disk.clone().ok_or(Fatal::LedgerOfReplica)?;
        Ok(Home::recover(FileLog::open(disk, self.state.opening)?, policy)?)
    }

    /// A failed write stops the broker, even if the Ledger that began it has been restarted.
    pub fn end_write(&mut self, finished: Finished) -> Result<Finished, StoreError> {
        self.is_writing = false;
        finished.checked()
    }

    pub fn check(&mut self) -> Result<(), Fatal> {
        self.failure.take().map_or(Ok(()), Err)
    }

    pub fn is_writing(&self) -> bool {
        self.is_writing
    }
}

pub(super) fn note_progress(state: &mut OpenStore, log: &FileLog) {
    if log.committed() > 0 {
        state.committed = log.committed_position();
    }
}
