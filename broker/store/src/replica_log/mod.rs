//! A replica's store, which is also its Raft log.
//!
//! Every replica has the same frames at the same places, so a body is written once, a checkpoint
//! means the same everywhere, and a snapshot is the files up to some point. Each group and each new
//! segment is one entry. The few other entries, the vote and the snapshot are in the file `raft`.

mod log;
mod open;
mod scrub;
mod slot;
mod snapshot;
#[cfg(test)]
mod tests;

pub use self::{
    log::{DiskFullWait, ReplicaLog},
    open::Contents,
    slot::Slot,
    snapshot::{Incoming, View},
};
