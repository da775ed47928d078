//! The log that a home keeps its state in, and its files: a lone broker's, and a replica's.

mod disk;
mod error;
#[cfg(any(test, feature = "testing"))]
mod fake;
mod folder;
mod format;
#[cfg(any(test, feature = "testing"))]
mod fuzzing;
mod job;
mod log;
mod open;
mod position;
mod reads;
mod replica_log;
#[cfg(test)]
mod tests;
mod write;

pub use self::{
    disk::{Disk, Space},
    error::{StoreError, StoreResult},
    folder::Folder,
    job::{Finished, Job},
    log::{FileLog, Identity, Room, Usage},
    open::Replayed,
    position::{Place, Position},
    reads::{Fetched, ReadJob},
    replica_log::{Contents, DiskFullWait, Incoming, ReplicaLog, Slot, View},
};
#[cfg(any(test, feature = "testing"))]
pub use self::{fake::FakeDisk, fuzzing::replay_arbitrary};
