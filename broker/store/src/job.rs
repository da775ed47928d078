//! The writing and syncing, which runs off the engine's thread: on this disk, or on a group's.

use std::{collections::VecDeque, sync::Arc};

use bytes::Bytes;
use spanmq_api::internal::v1::{LogEdit, NewCheckpoint, StoreIndex, log_edit::Edit};

use crate::{
    disk::{Disk, Space},
    error::StoreResult,
    format::FRAME_HEADER_BYTES,
    open::Tail,
    position::Position,
    write::{self, Group, WriteError, WriteResult},
};

/// Writes for another thread to carry out. The result goes to [`crate::FileLog::finish`].
pub struct Job {
    pub(super) disk: Arc<dyn Disk>,
    pub(super) ops: VecDeque<Arc<DiskOp>>,
}

/// How far a [`Job`] got.
pub struct Finished {
    pub(super) ops_done: usize,
    /// The disk had no space for the next operation.
    pub(super) stuck: bool,
    pub(super) result: StoreResult<Space>,
}

impl Finished {
    /// For a log that must also fit on disks which have this much less free.
    pub fn with_less_space(mut self, bytes: u64) -> Self {
        self.result.iter_mut().for_each(|it| it.free_bytes = it.free_bytes.saturating_sub(bytes));
        self
    }

    pub fn checked(self) -> StoreResult<Self> {
        Ok(Self { result: Ok(self.result?), ..self })
    }
}

pub(super) enum DiskOp {
    /// Writes again the unsynced tail that opening the store found. The next `Roll` syncs it.
    Rewrite(Tail),
    /// Closes a segment and begins the index's last.
    Roll { closed: Option<(u64, u64)>, index: StoreIndex, checkpoint: Option<Bytes> },
    /// Writes and syncs a group, after which `appended` records are committed.
    Write { group: Group, appended: u64 },
}

impl Job {
    /// Blocks. Stops early, with no error, if the disk is full: the rest comes in a later job.
    pub fn run(self) -> Finished {
        let disk = &*self.disk;
        for (ops_done, op) in self.ops.iter().enumerate() {
            match write::with_ballast(disk, || op.run(disk)) {
                Ok(()) => {}
                Err(WriteError::NoSpace(_)) => return self.finished(ops_done),
                Err(WriteError::Fatal(error)) => {
                    return Finished { ops_done, stuck: true, result: Err(error) };
                }
            }
        }
        self.done()
    }

    /// The same work, for a group to agree on and each replica's [`crate::ReplicaLog`] to do.
    pub fn edits(&self) -> Vec<LogEdit> {
        let mut edits = Vec::new();
        let mut add =
            |segment, offset, edit| edits.push(LogEdit { segment, offset, edit: Some(edit) });
        for op in &self.ops {
            match &**op {
                // Each replica has rewritten its own tail.
                DiskOp::Rewrite(_) => {}
                DiskOp::Write { group: Group { segment, offset, frames, .. }, .. } => {
                    let sealed = frames.slice(..frames.len() - FRAME_HEADER_BYTES);
                    add(*segment, *offset, Edit::Frames(sealed));
                }
                DiskOp::Roll { closed, index, checkpoint } => {
                    let (segment, offset) = closed.unwrap_or_default();
                    add(segment, offset, Edit::Roll(index.store_id));
                    if let Some(state) = checkpoint.clone() {
                        let numbers = index.segments.iter().map(|file| file.number);
                        let kept = numbers.filter(|number| *number <= segment).collect();
                        let Position { segment, offset } = Position::start_of(segment + 1);
                        add(segment, offset, Edit::Checkpoint(NewCheckpoint { state, kept }));
                    }
                }
            }
        }
        edits
    }

    /// The result to give once all of [`Self::edits`] have committed and are on this disk.
    pub fn done(self) -> Finished {
        self.finished(self.ops.len())
    }

    fn finished(&self, ops_done: usize) -> Finished {
        Finished { ops_done, stuck: ops_done < self.ops.len(), result: write::space(&*self.disk) }
    }
}

impl DiskOp {
    fn run(&self, disk: &dyn Disk) -> WriteResult {
        match self {
            Self::Rewrite(tail) => write::rewrite(disk, tail),
            Self::Write { group, .. } => write::group(disk, group),
            Self::Roll { closed, index, checkpoint } => {
                if let Some(state) = checkpoint {
                    write::checkpoint(disk, index.checkpoint, state)?;
                }
                write::roll(disk, *closed, index)?;
                let swept = write::sweep(disk, index, &[index.checkpoint], usize::MAX);
                swept.map(drop).map_err(WriteError::Fatal)
            }
        }
    }
}
