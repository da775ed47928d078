//! Changes to a store's files, each in an order that survives a power loss. One that runs out of
//! space can be made again.

use std::{io, ops::Range};

use bytes::Bytes;
use prost::Message;
use spanmq_api::internal::v1::StoreIndex;

use crate::{
    disk::{Disk, Space},
    error::{StoreError, StoreResult},
    format::{self, BALLAST, FORMAT, FRAME_HEADER_BYTES, INDEX},
    open::Tail,
};

const MIN_SEGMENT_BYTES: u64 = 4 << 10;
const MAX_SEGMENT_BYTES: u64 = 32 << 20;
const MAX_BALLAST_BYTES: u64 = 8 << 20;

/// The size at which a segment is closed.
pub fn segment_bytes(space: Space) -> u64 {
    (space.total_bytes / 16).clamp(MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES)
}

/// Records that commit together.
pub struct Group {
    pub segment: u64,
    pub offset: u64,
    /// Ends in a seal and then the mark that is written after the sync.
    pub frames: Bytes,
    pub zeroed: Range<u64>,
}

/// Fills one segment with zeros ahead of its groups, so that their syncs need not change the
/// file's size or extents.
pub struct Zeroing {
    ahead: u64,
    done_to: u64,
}

impl Zeroing {
    pub fn new(space: Space) -> Self {
        Self { ahead: segment_bytes(space) / 32, done_to: 0 }
    }

    pub fn ahead_of(&mut self, group: Range<u64>) -> Range<u64> {
        if group.end <= self.done_to {
            return 0..0;
        }
        // A large group gains less from a quicker sync than writing twice would cost it.
        let is_small = group.end - group.start < self.ahead / 16;
        self.done_to = group.end + if is_small { self.ahead } else { 0 };
        group.end - FRAME_HEADER_BYTES as u64..self.done_to
    }
}

pub type WriteResult = Result<(), WriteError>;

pub enum WriteError {
    NoSpace(StoreError),
    Fatal(StoreError),
}

impl From<WriteError> for StoreError {
    fn from((WriteError::NoSpace(error) | WriteError::Fatal(error)): WriteError) -> Self {
        error
    }
}

/// Names the file in the error of a change, which can be tried again if it only lacked space.
pub fn change(disk: &dyn Disk, name: &str, result: io::Result<()>) -> WriteResult {
    let result = result.map_err(|cause| StoreError::io(disk, name, cause));
    result.map_err(|error| {
        if error.is_full() { WriteError::NoSpace(error) } else { WriteError::Fatal(error) }
    })
}

/// Any failure is fatal: the kernel may have dropped the data, and would report success next time.
pub fn sync(disk: &dyn Disk, name: &str) -> WriteResult {
    disk.sync(name).map_err(|cause| WriteError::Fatal(StoreError::io(disk, name, cause)))
}

pub fn sync_names(disk: &dyn Disk) -> WriteResult {
    disk.sync_names().map_err(|cause| WriteError::Fatal(StoreError::io(disk, "", cause)))
}

/// Gives up the ballast for a change that finds no space.
pub fn with_ballast(disk: &dyn Disk, write: impl Fn() -> WriteResult) -> WriteResult {
    match write() {
        Err(WriteError::NoSpace(_)) if disk.remove(BALLAST).is_ok() => write(),
        result => result,
    }
}

pub fn new_file(disk: &dyn Disk, name: &str, bytes: &[u8]) -> WriteResult {
    change(disk, name, disk.create(name).and_then(|()| disk.write(name, 0, bytes)))?;
    sync(disk, name)
}

/// Replaces a file whole, once the files that were made before it are durable.
pub fn replace(disk: &dyn Disk, name: &str, contents: &impl Message) -> WriteResult {
    sync_names(disk)?;
    replace_alone(disk, name, contents)
}

pub fn replace_alone(disk: &dyn Disk, name: &str, contents: &impl Message) -> WriteResult {
    let draft = &format!("{name}.new");
    new_file(disk, draft, &format::whole_file(&contents.encode_to_vec()))?;
    change(disk, name, disk.rename(draft, name))?;
    sync_names(disk)
}

pub fn group(disk: &dyn Disk, group: &Group) -> WriteResult {
    let name = &format::segment_name(group.segment);
    let (records, mark) = group.frames.split_at(group.frames.len() - FRAME_HEADER_BYTES);
    let mark_offset = group.offset + records.len() as u64;
    change(disk, name, disk.write(name, group.offset, records))?;
    if !group.zeroed.is_empty() {
        let zeros = vec![0; (group.zeroed.end - group.zeroed.start) as usize];
        match change(disk, name, disk.write(name, group.zeroed.start, &zeros)) {
            // The zeros are only for speed.
            Ok(()) | Err(WriteError::NoSpace(_)) => {}
            fatal => return fatal,
        }
    }
    sync(disk, name)?;
    change(disk, name, disk.write(name, mark_offset, mark))
}

/// Writes a tail again, so that the segment's next sync covers it. Linux keeps the pages of a
/// failed sync readable and marks them clean, so a sync alone would succeed and write nothing.
pub fn rewrite(disk: &dyn Disk, tail: &Tail) -> WriteResult {
    if tail.frames.is_empty() {
        return Ok(());
    }
    let name = &format::segment_name(tail.segment);
    change(disk, name, disk.write(name, tail.offset, &tail.frames))
}

pub fn truncate(disk: &dyn Disk, segment: u64, bytes: u64) -> WriteResult {
    let name = &format::segment_name(segment);
    change(disk, name, disk.truncate(name, bytes))?;
    sync(disk, name)
}

pub fn checkpoint(disk: &dyn Disk, number: u64, state: &[u8]) -> WriteResult {
    new_file(disk, &format::checkpoint_name(number), &format::whole_file(state))
}

/// Closes a segment and begins the index's last.
pub fn roll(disk: &dyn Disk, closed: Option<(u64, u64)>, index: &StoreIndex) -> WriteResult {
    if let Some((segment, bytes)) = closed {
        truncate(disk, segment, bytes)?;
    }
    if let Some(newest) = index.segments.last() {
        new_file(disk, &format::segment_name(newest.number), &format::file_header(FORMAT))?;
    }
    replace(disk, INDEX, index)
}

pub fn space(disk: &dyn Disk) -> StoreResult<Space> {
    disk.space().map_err(|cause| StoreError::io(disk, "", cause))
}

pub fn list(disk: &dyn Disk) -> StoreResult<Vec<String>> {
    disk.list().map_err(|cause| StoreError::io(disk, "", cause))
}

pub fn remove(disk: &dyn Disk, name: &str) -> StoreResult {
    disk.remove(name).map_err(|cause| StoreError::io(disk, name, cause))
}

/// Removes at most `limit` of the segments that the index lacks and of the checkpoints not named.
/// Says whether any is left.
pub fn sweep(
    disk: &dyn Disk,
    index: &StoreIndex,
    checkpoints: &[u64],
    limit: usize,
) -> StoreResult<bool> {
    let segments: Vec<_> = index.segments.iter().map(|s| format::segment_name(s.number)).collect();
    let checkpoints: Vec<_> = checkpoints.iter().copied().map(format::checkpoint_name).collect();
    let names = list(disk)?;
    let mut garbage = names.iter().filter(|name| {
        name.starts_with(format::SEGMENT_PREFIX) && segments.binary_search(name).is_err()
            || name.starts_with(format::CHECKPOINT_PREFIX) && !checkpoints.contains(name)
    });
    garbage.by_ref().take(limit).try_for_each(|name| remove(disk, name))?;
    if !names.iter().any(|name| name == BALLAST) {
        // The store works without it, only less well on a disk that something else fills.
        _ = add_ballast(disk);
    }
    Ok(garbage.next().is_some())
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
