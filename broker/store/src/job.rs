//! The writing and syncing, which runs off the core's thread: on this disk, or on a group's.

use std::{collections::VecDeque, sync::Arc};

use bytes::Bytes;
use spanmq_api::internal::v1::{LogEdit, NewCheckpoint, StoreIndex, log_edit::Edit};

use super::{
    Disk, Position, Space, StoreError,
    format::FRAME_HEADER_BYTES,
    open::Tail,
    write::{self, Group, Stop},
};

/// Work for the shell to see done. Its result goes to [`super::FileLog::finish`].
pub struct Job {
    pub(super) disk: Arc<dyn Disk>,
    pub(super) steps: VecDeque<Arc<Step>>,
}

pub struct Finished {
    pub(super) steps_done: usize,
    /// The disk had no space for the next step.
    pub(super) stuck: bool,
    pub(super) result: Result<Space, StoreError>,
}

impl Finished {
    pub fn checked(self) -> Result<Self, StoreError> {
        Ok(Self { result: Ok(self.result?), ..self })
    }
}

pub(super) enum Step {
    /// The roll that follows it syncs it.
    Rewrite(Tail),
    /// Closes a segment and begins the index's last.
    Roll { closed: Option<(u64, u64)>, index: StoreIndex, checkpoint: Option<Bytes> },
    /// Once it is done, `appended` records are committed.
    Write { group: Group, appended: u64 },
}

impl Job {
    /// Blocks. Stops early, with no error, if the disk is full: the rest comes again in a later job.
    pub fn run(self) -> Finished {
        let disk = &*self.disk;
        for (steps_done, step) in self.steps.iter().enumerate() {
            match write::with_ballast(disk, || step.run(disk)) {
                Ok(()) => {}
                Err(Stop::NoSpace(_)) => return self.finished(steps_done),
                Err(Stop::Fatal(error)) => {
                    return Finished { steps_done, stuck: true, result: Err(error) };
                }
            }
        }
        self.done()
    }

    /// The same work, for a group to agree on and each replica's [`super::ReplicaLog`] to do.
    pub fn edits(&self) -> Vec<LogEdit> {
        let mut edits = Vec::new();
        let mut add =
            |segment, offset, edit| edits.push(LogEdit { segment, offset, edit: Some(edit) });
        for step in &self.steps {
            match &**step {
                // Each replica has seen to its own.
                Step::Rewrite(_) => {}
                Step::Write { group: Group { segment, offset, frames, .. }, .. } => {
                    let sealed = frames.slice(..frames.len() - FRAME_HEADER_BYTES);
                    add(*segment, *offset, Edit::Frames(sealed));
                }
                Step::Roll { closed, index, checkpoint } => {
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

    /// For when all of [`Self::edits`] have committed and are on this disk.
    pub fn done(self) -> Finished {
        self.finished(self.steps.len())
    }

    fn finished(&self, steps_done: usize) -> Finished {
        let result = self.disk.space().map_err(|cause| StoreError::io(&*self.disk, "", cause));
        Finished { steps_done, stuck: steps_done < self.steps.len(), result }
    }
}

impl Step {
    fn run(&self, disk: &dyn Disk) -> Result<(), Stop> {
        match self {
            Self::Rewrite(tail) => write::rewrite(disk, tail),
            Self::Write { group, .. } => write::group(disk, group),
            Self::Roll { closed, index, checkpoint } => {
                if let Some(state) = checkpoint {
                    write::checkpoint(disk, index.checkpoint, state)?;
                }
                write::roll(disk, *closed, index)?;
                let swept = write::sweep(disk, index, &[index.checkpoint], usize::MAX);
                swept.map(drop).map_err(Stop::Fatal)
            }
        }
    }
}
