//! The log that a home keeps its state in, and its files: a lone broker's, and a replica's.

mod disk;
#[cfg(any(test, feature = "testing"))]
mod fake;
mod format;
#[cfg(any(test, feature = "testing"))]
mod fuzzing;
mod job;
mod log;
mod open;
mod replay;
mod replica_log;
#[cfg(test)]
mod tests;
mod write;

use std::{collections::BTreeMap, collections::BTreeSet, io};

use bytes::Bytes;
use spanmq_api::internal::v1::StoreIndex;

pub use disk::{Disk, Folder, Space};
#[cfg(any(test, feature = "testing"))]
pub use fake::FakeDisk;
#[cfg(any(test, feature = "testing"))]
pub use fuzzing::replay_arbitrary;
pub use job::{Finished, Job};
pub use log::FileLog;
pub use replica_log::{Contents, Incoming, Patience, ReplicaLog, Slot, View};

/// Records in order. An append commits later, and nothing may be promised on it until then.
///
/// All that is appended between two calls into the home commits together or not at all.
pub trait Log {
    fn identity(&self) -> Identity;

    /// Gives the last checkpoint, if there is one, and then each record after it.
    /// An `Err` from `apply` says why the record makes no sense, and counts as damage.
    fn replay(&self, apply: impl FnMut(Replayed) -> Result<(), String>) -> Result<(), StoreError>;

    fn append(&mut self, record: &impl prost::Message) -> Place;

    /// How many records have been appended since the log was opened.
    fn appended(&self) -> u64;

    /// How many of those are committed.
    fn committed(&self) -> u64;

    /// Reads records back, committed or not. The places are in the order of the log.
    fn read<R: prost::Message + Default>(&self, places: &[Place]) -> Result<Vec<R>, StoreError>;

    /// Whether this many bytes of new messages may be appended. Other records always may.
    fn room(&self, bytes: u64) -> Room;

    fn usage(&self) -> &Usage;

    /// Replaces every record so far by `state`. Only those in the `kept` segments stay readable.
    fn checkpoint(&mut self, state: Vec<u8>, kept: &BTreeSet<u64>);
}

/// Tells a store from an empty or an older one in its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub store_id: u64,
    pub generation: u64,
}

/// Where a record lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub segment: u64,
    pub offset: u64,
    pub bytes: u64,
}

impl Place {
    pub fn end(self) -> u64 {
        self.offset + self.bytes
    }
}

/// A point between two frames of the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub segment: u64,
    pub offset: u64,
}

impl Position {
    fn start_of(segment: u64) -> Self {
        Self { segment, offset: format::FILE_HEADER_BYTES as u64 }
    }

    /// Whether a log that ends here has never been served from. Each opening begins a segment.
    pub fn is_unused(self) -> bool {
        self <= Self::start_of(1)
    }

    /// For an index whose last segment has its size set.
    fn end_of(index: &StoreIndex) -> Self {
        let last = index.segments.last().copied().unwrap_or_default();
        Self { segment: last.number, offset: last.bytes }
    }
}

pub enum Replayed {
    Checkpoint(Bytes),
    Record(Place, Bytes),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    Enough,
    /// Too much is waiting to commit: hold back until some has.
    Busy,
    /// The disk is nearly full.
    Full,
}

/// What a home needs to know to decide on compaction.
#[derive(Debug, Default)]
pub struct Usage {
    /// The size of each segment.
    pub segments: BTreeMap<u64, u64>,
    /// The size at which a segment is closed.
    pub segment_bytes: u64,
    pub checkpoint_bytes: u64,
    /// What a restart would replay.
    pub replay_bytes: u64,
    pub free_bytes: u64,
    pub total_bytes: u64,
}

/// The broker must stop on any of these, unless it is damage and a replica can be rebuilt.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the store is damaged: {file} at offset {offset}: {why}")]
    Damaged { file: String, offset: u64, why: String },
    #[error("the store is damaged: {file} is missing")]
    Missing { file: String },
    #[error(
        "the index in memory has no place for message {offset} of stream {stream}. The disk shows \
         no damage; this is a fault in spanmq"
    )]
    Unindexed { stream: u32, offset: u64 },
    #[error(
        "{file} has format {format}, and this release reads up to {}: run a newer release",
        format::FORMAT
    )]
    NewerFormat { file: String, format: u32 },
    #[error("{folder} is too far behind, and has no room for a snapshot beside what it holds")]
    NoRoomForTwo { folder: String },
    #[error("{folder} is an older copy: it lacks what it had confirmed")]
    OlderCopy { folder: String },
    #[error("cannot use {file}: {cause}")]
    Io { file: String, cause: io::Error },
}

impl StoreError {
    /// Whether a replica can get over it by being rebuilt.
    pub fn is_damage(&self) -> bool {
        !matches!(self, Self::Unindexed { .. } | Self::NewerFormat { .. } | Self::Io { .. })
    }

    pub fn is_full(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if write::is_full(cause))
    }

    fn damaged(disk: &dyn Disk, name: &str, offset: u64, why: impl ToString) -> Self {
        Self::Damaged { file: disk.path(name), offset, why: why.to_string() }
    }

    fn io(disk: &dyn Disk, name: &str, cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::NotFound => Self::Missing { file: disk.path(name) },
            _ => Self::Io { file: disk.path(name), cause },
        }
    }
}
