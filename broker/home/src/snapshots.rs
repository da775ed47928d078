//! Snapshots: a home's queues as they stood at one moment, kept while a backup reads them.
//!
//! Homes cannot all take theirs at the same moment, so there are two steps. From when a snapshot
//! begins it follows the log, but keeps what leaves the outboxes for other homes. Once it has begun
//! everywhere, each home seals its own. Take any moment between the two steps. A message that was
//! then in an outbox is in that home's snapshot. One that was in a queue is in its home's too, or
//! what a commit, a dead-lettering or a redrive made of it is.
//!
//! A commit across homes is in every snapshot or in none. A home says that its snapshot has begun
//! only once it has no such commit under way, and takes part in no new one until the seal.
//!
//! A snapshot is a copy of the index, and keeps the segments that it points to on the disk.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    Error, Reason,
    internal::v1::{QueueRole, Removed, record::Change},
};
use spanmq_store::Place;

use crate::{
    policy::Policy,
    state::{State, is_for_dedup},
};

/// A snapshot that nobody asks for goes after this.
const IDLE_MS: u64 = 300_000;
/// How long a snapshot that is not sealed holds up commits across homes.
const UNSEALED_MS: u64 = 10_000;
/// One more displaces the one that has been idle longest.
const MAX_SNAPSHOTS: usize = 4;

#[derive(Default)]
pub struct Snapshots(BTreeMap<String, Snapshot>);

pub struct Snapshot {
    pub state: State,
    /// Once it is sealed, the generation of the homes at that moment.
    pub sealed_in: Option<u64>,
    used_at_ms: u64,
}

/// Whether a change takes messages out of an outbox that leads to another home.
fn leaves_for_another_home(state: &State, change: &Change, policy: &Policy) -> bool {
    let (Change::Removed(Removed { queue, .. }) | Change::Deleted(queue)) = change else {
        return false;
    };
    let outbox = state.queues.get(queue).filter(|it| it.role() == QueueRole::Outbox);
    outbox.and_then(|it| it.pattern.literal()).is_some_and(|to| policy.home_of(to) != policy.me)
}

impl Snapshots {
    /// Sees each change that is logged. A snapshot that cannot take one is lost.
    pub fn follow(&mut self, change: &Change, place: Place, policy: &Policy) {
        if !self.0.is_empty() && !is_for_dedup(change) {
            self.0.retain(|_, Snapshot { state, sealed_in, .. }| {
                let skips = sealed_in.is_some() || leaves_for_another_home(state, change, policy);
                skips || state.apply(change.clone(), place).is_ok()
            });
        }
    }

    /// Begins a snapshot of `state`, unless one of this name has begun already.
    pub fn begin(&mut self, name: &str, state: &State, now_ms: u64) -> Result<(), String> {
        if self.0.contains_key(name) {
            return Ok(());
        }
        if self.0.len() == MAX_SNAPSHOTS {
            let idlest = self.0.iter().min_by_key(|(_, it)| it.used_at_ms).map(|it| it.0.clone());
            self.0.remove(&idlest.unwrap_or_default());
        }
        let state = state.copy_queues()?;
        self.0.insert(name.into(), Snapshot { state, sealed_in: None, used_at_ms: now_ms });
        Ok(())
    }

    /// Whether a commit across homes must wait for a seal. A snapshot that has held them up for too
    /// long is lost, as its backup has probably died.
    pub fn is_being_taken(&mut self, now_ms: u64) -> bool {
        self.0.retain(|_, it| it.sealed_in.is_some() || now_ms < it.used_at_ms + UNSEALED_MS);
        self.0.values().any(|it| it.sealed_in.is_none())
    }

    /// The segments that must stay readable.
    pub fn segments(&self) -> BTreeSet<u64> {
        self.0.values().flat_map(|it| it.state.streams.live_bytes().into_keys()).collect()
    }

    pub fn state_of(&self, name: &str) -> Option<&State> {
        self.0.get(name).map(|snapshot| &snapshot.state)
    }

    /// Finds a snapshot, and notes that it is in use. `broker` is this one's name, for the error.
    pub fn get(&mut self, name: &str, broker: &str, now_ms: u64) -> Result<&mut Snapshot, Error> {
        let snapshot = self.0.get_mut(name).ok_or_else(|| {
            let message = format!(
                "broker {broker} does not have this backup's snapshot: it has restarted, the backup \
                 has paused for too long, or over {MAX_SNAPSHOTS} backups are running"
            );
            Error::new(Reason::NotFound, message)
        })?;
        snapshot.used_at_ms = now_ms;
        Ok(snapshot)
    }

    pub fn release(&mut self, name: &str) {
        self.0.remove(name);
    }

    pub fn forget_idle(&mut self, now_ms: u64) {
        self.0.retain(|_, it| now_ms < it.used_at_ms + IDLE_MS);
    }
}
