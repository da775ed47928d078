//! What can go wrong with a store.

use std::io::{self, ErrorKind};

use crate::disk::Disk;

pub type StoreResult<T = ()> = Result<T, StoreError>;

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
    #[error("{file} has format {format}, and this release reads up to {own}: run a newer release")]
    NewerFormat { file: String, format: u32, own: u32 },
    #[error("{folder} is too far behind, and has no room for a snapshot beside what it holds")]
    NoRoomForTwo { folder: String },
    #[error("{folder} is an older copy: it lacks what it had confirmed")]
    OlderCopy { folder: String },
    #[error("cannot use {file}: {cause}")]
    Io { file: String, cause: io::Error },
}

impl StoreError {
    /// Whether a replica can recover from this error by being rebuilt.
    pub fn is_damage(&self) -> bool {
        !matches!(self, Self::Unindexed { .. } | Self::NewerFormat { .. } | Self::Io { .. })
    }

    pub fn is_full(&self) -> bool {
        let Self::Io { cause, .. } = self else { return false };
        matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
    }

    pub(crate) fn damaged(disk: &dyn Disk, name: &str, offset: u64, why: impl ToString) -> Self {
        Self::Damaged { file: disk.path(name), offset, why: why.to_string() }
    }

    pub(crate) fn io(disk: &dyn Disk, name: &str, cause: io::Error) -> Self {
        match cause.kind() {
            ErrorKind::NotFound => Self::Missing { file: disk.path(name) },
            _ => Self::Io { file: disk.path(name), cause },
        }
    }
}
