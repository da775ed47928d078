//! A broker's disk, and the home that has been replayed from it. A restart of the Ledger drops the
//! home, and keeps the rest.

use std::sync::Arc;

use spanmq_api::internal::v1::OpenStore;
use spanmq_home::{Home, policy::Policy};
use spanmq_store::{Disk, Fetched, FileLog, Finished, Job, ReadJob, StoreError};

use crate::io::Fatal;

pub struct Store {
    /// A replica has none: its files may lag its group's log, so it cannot start again from them.
    disk: Option<Arc<dyn Disk>>,
    /// What the operator is told. Nothing is committed until the first write of this opening is.
    state: OpenStore,
    /// There is none while a write of the Ledger's last run is under way, or after a failure.
    pub(crate) home: Option<Home>,
    pub(crate) is_writing: bool,
    is_reading: bool,
    pub(crate) last_work: u64,
    /// Why the broker must stop.
    failure: Option<Fatal>,
}

impl Store {
    /// Replays the log, which takes a while. `opening` is random, and becomes an empty disk's ID.
    pub fn open(disk: Arc<dyn Disk>, opening: u64, policy: Policy) -> Result<Self, StoreError> {
        let home = Home::recover(FileLog::open(disk.clone(), opening)?, policy)?;
        let (id, found) = (home.log().identity().store_id, home.log().committed_position());
        let state = OpenStore { id, opening, found, ..OpenStore::default() };
        Ok(Self::new(Some(disk), state, home))
    }

    fn new(disk: Option<Arc<dyn Disk>>, state: OpenStore, home: Home) -> Self {
        let (is_writing, is_reading, last_work, failure) = Default::default();
        Self { disk, state, home: Some(home), is_writing, is_reading, last_work, failure }
    }

    /// For the new leader of a group. `state` names the group, the opening and the leader's term.
    pub fn take_over(mut home: Home, state: OpenStore, now: u64) -> Self {
        let state = OpenStore { found: home.log().committed_position(), ..state };
        home.skip_ahead(now);
        Self::new(None, state, home)
    }

    pub fn id(&self) -> u64 {
        self.state.id
    }

    /// Makes the first write on this thread, so that the store can be reported before it serves.
    pub fn begin(mut self, now: u64) -> Result<Self, StoreError> {
        if let Some(home) = &mut self.home {
            home.skip_ahead(now);
            if let Some(job) = home.log_mut().take_job(now) {
                home.log_mut().finish(job.run())?;
                self.note_progress();
            }
        }
        Ok(self)
    }

    /// What to tell the operator. `None` while a crash could still undo the store's ID, or anything
    /// that was found in it.
    pub fn report(&self) -> Option<OpenStore> {
        (self.state.committed > 0).then_some(self.state)
    }

    /// Reports that a person has accepted the store's loss. The home serves once a plan says so.
    pub(crate) fn accept_loss(&mut self) {
        self.state.loss_accepted = true;
    }

    /// Replays the log if there is no home and no write is under way. Says whether it did.
    pub(super) fn recover(&mut self, policy: &Policy) -> bool {
        if self.home.is_some() || self.is_writing || self.failure.is_some() {
            return false;
        }
        let replay = |disk| Home::recover(FileLog::open(disk, self.state.opening)?, policy.clone());
        match self.disk.clone().ok_or(Fatal::LedgerOfReplica).and_then(|disk| Ok(replay(disk)?)) {
            Ok(home) => self.home = Some(home),
            Err(error) => self.failure = Some(error),
        }
        self.home.is_some()
    }

    /// Takes the result of a call to the home. After an error there is none, and the broker stops.
    pub(super) fn fail_on(&mut self, result: Option<Result<(), StoreError>>) {
        if let Some(Err(error)) = result {
            (self.home, self.failure) = (None, Some(error.into()));
        }
    }

    /// Gives the reason why the broker must stop, if there is one.
    pub(crate) fn check(&mut self) -> Result<(), Fatal> {
        self.failure.take().map_or(Ok(()), Err)
    }

    /// The log's next read, for another thread to run.
    pub(crate) fn take_read(&mut self) -> Option<ReadJob> {
        let job = self.home.as_mut().filter(|_| !self.is_reading)?.log_mut().take_read()?;
        self.is_reading = true;
        Some(job)
    }

    pub(crate) fn end_read(&mut self, fetched: Fetched) {
        self.is_reading = false;
        if let Some(home) = &mut self.home {
            home.fetched(fetched);
        }
    }

    /// Ends the home's turn, and gives the log's next write, for another thread to run.
    pub(crate) fn take_job(&mut self, now: u64) -> Option<Job> {
        self.last_work = self.home.as_mut()?.end_turn();
        let job = self.home.as_mut()?.log_mut().take_job(now)?;
        self.is_writing = true;
        Some(job)
    }

    /// A failed write stops the broker, even if the Ledger that began it has been restarted.
    pub(crate) fn end_write(&mut self, finished: Finished) -> Result<Finished, StoreError> {
        self.is_writing = false;
        finished.checked()
    }

    /// Tells the log that a write has succeeded.
    pub(super) fn commit(&mut self, finished: Finished) {
        let result = self.home.as_mut().map(|home| home.log_mut().finish(finished));
        self.fail_on(result);
        self.note_progress();
    }

    fn note_progress(&mut self) {
        if let Some(log) = self.home.as_ref().map(Home::log).filter(|log| log.committed() > 0) {
            self.state.committed = log.committed_position();
        }
    }
}
