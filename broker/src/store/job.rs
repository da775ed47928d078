//! The writing and syncing, which runs off the core's thread.

use std::{
    collections::VecDeque,
    io::{self, ErrorKind},
    ops::Range,
    sync::Arc,
};

use bytes::Bytes;
use prost::Message;
use spanmq_api::internal::v1::StoreIndex;

use super::{
    Disk, Space, StoreError,
    format::{self, BALLAST, FORMAT, FRAME_HEADER_BYTES, INDEX, NEW_INDEX},
};

const MAX_BALLAST_BYTES: u64 = 8 << 20;

/// Blocking work for the shell to run. Its result goes to [`super::FileLog::finish`].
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
    /// Closes a segment and begins the index's last.
    Roll {
        closed: Option<(u64, u64)>,
        index: StoreIndex,
        checkpoint: Option<Vec<u8>>,
    },
    Write(Group),
}

/// Records that commit together.
pub(super) struct Group {
    pub segment: u64,
    pub offset: u64,
    /// Ends in a seal and then the mark that is written after the sync.
    pub frames: Bytes,
    /// Filled with zeros, so that later syncs need not change the file's size or extents.
    pub zeroed: Range<u64>,
    /// How many records are committed once this is.
    pub appended: u64,
}

impl Job {
    /// Stops early, with no error, if the disk is full: the rest comes again in a later job.
    pub fn run(self) -> Finished {
        let disk = &*self.disk;
        let mut steps_done = 0;
        let mut run = || {
            for step in &self.steps {
                let done = step.run(disk)? || disk.remove(BALLAST).is_ok() && step.run(disk)?;
                if !done {
                    break;
                }
                steps_done += 1;
            }
            disk.space().map_err(|cause| StoreError::io(disk, "", cause))
        };
        let result = run();
        Finished { steps_done, stuck: steps_done < self.steps.len(), result }
    }
}

enum Stop {
    NoSpace,
    Fatal(StoreError),
}

/// A change that can be tried again when there is space.
fn change(disk: &dyn Disk, name: &str, result: io::Result<()>) -> Result<(), Stop> {
    result.map_err(|cause| match cause.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Stop::NoSpace,
        _ => Stop::Fatal(StoreError::io(disk, name, cause)),
    })
}

/// After a failed sync, the kernel may have dropped the data and still report success next time.
fn synced(disk: &dyn Disk, name: &str, result: io::Result<()>) -> Result<(), Stop> {
    result.map_err(|cause| Stop::Fatal(StoreError::io(disk, name, cause)))
}

fn write_new(disk: &dyn Disk, name: &str, bytes: &[u8]) -> Result<(), Stop> {
    change(disk, name, disk.create(name).and_then(|()| disk.write(name, 0, bytes)))?;
    synced(disk, name, disk.sync(name))
}

impl Step {
    /// False if there was no space.
    fn run(&self, disk: &dyn Disk) -> Result<bool, StoreError> {
        let result = match self {
            Self::Roll { closed, index, checkpoint } => {
                roll(disk, *closed, index, checkpoint.as_deref())
            }
            Self::Write(group) => write(disk, group),
        };
        match result {
            Ok(()) => Ok(true),
            Err(Stop::NoSpace) => Ok(false),
            Err(Stop::Fatal(error)) => Err(error),
        }
    }
}

fn write(disk: &dyn Disk, group: &Group) -> Result<(), Stop> {
    let name = &format::segment_name(group.segment);
    let (records, mark) = group.frames.split_at(group.frames.len() - FRAME_HEADER_BYTES);
    let mark_offset = group.offset + records.len() as u64;
    change(disk, name, disk.write(name, group.offset, records))?;
    if !group.zeroed.is_empty() {
        let zeros = vec![0; (group.zeroed.end - group.zeroed.start) as usize];
        match change(disk, name, disk.write(name, group.zeroed.start, &zeros)) {
            // They are only for speed.
            Ok(()) | Err(Stop::NoSpace) => {}
            fatal => return fatal,
        }
    }
    synced(disk, name, disk.sync(name))?;
    change(disk, name, disk.write(name, mark_offset, mark))
}

fn roll(
    disk: &dyn Disk,
    closed: Option<(u64, u64)>,
    index: &StoreIndex,
    checkpoint: Option<&[u8]>,
) -> Result<(), Stop> {
    if let Some((segment, bytes)) = closed {
        let name = &format::segment_name(segment);
        change(disk, name, disk.truncate(name, bytes))?;
        synced(disk, name, disk.sync(name))?;
    }
    let segments: Vec<_> = index.segments.iter().map(|s| format::segment_name(s.number)).collect();
    if let Some(newest) = segments.last() {
        write_new(disk, newest, &format::file_header(FORMAT))?;
    }
    let checkpoint_name = format::checkpoint_name(index.checkpoint);
    if let Some(state) = checkpoint {
        write_new(disk, &checkpoint_name, &format::whole_file(state))?;
    }
    write_new(disk, NEW_INDEX, &format::whole_file(&index.encode_to_vec()))?;
    synced(disk, "", disk.sync_names())?;
    change(disk, INDEX, disk.rename(NEW_INDEX, INDEX))?;
    synced(disk, "", disk.sync_names())?;

    let failed = |name: &str, cause| Stop::Fatal(StoreError::io(disk, name, cause));
    let names = disk.list().map_err(|cause| failed("", cause))?;
    for name in &names {
        if name.starts_with(format::SEGMENT_PREFIX) && segments.binary_search(name).is_err()
            || name.starts_with(format::CHECKPOINT_PREFIX) && *name != checkpoint_name
        {
            disk.remove(name).map_err(|cause| failed(name, cause))?;
        }
    }
    if !names.iter().any(|name| name == BALLAST) {
        // The store works without it, only less well on a disk that something else fills.
        _ = add_ballast(disk);
    }
    Ok(())
}

fn add_ballast(disk: &dyn Disk) -> io::Result<()> {
    let space = disk.space()?;
    let bytes = MAX_BALLAST_BYTES.min(space.total_bytes / 16);
    if space.free_bytes > 4 * bytes {
        disk.create(BALLAST)?;
        disk.allocate(BALLAST, bytes)?;
    }
    Ok(())
}
