//! Checks a replica's files a part at a time, and repairs a part with another replica's copy.

use std::io::ErrorKind;

use bytes::Bytes;
use rustix::io::Errno;
use spanmq_api::internal::v1::{SegmentFile, StoreIndex, StorePart};

use super::{log::ReplicaLog, snapshot::View};
use crate::{
    disk::Disk,
    error::{StoreError, StoreResult},
    format::{self, BAD_CHECKSUM, ENDS_TOO_SOON, FILE_HEADER_BYTES, Framing, INDEX, RAFT},
    position::Position,
    write,
};

/// How much of a segment is read at once, unless one frame is larger.
const SLICE_BYTES: u64 = 1 << 20;

fn name_of(part: StorePart) -> String {
    match part.checkpoint {
        true => format::checkpoint_name(part.number),
        false => format::segment_name(part.number),
    }
}

fn has_part(index: &StoreIndex, part: StorePart) -> bool {
    let covers =
        |file: &SegmentFile| part.checkpoint || part.start < part.end && part.end <= file.bytes;
    index.segments.iter().any(|file| file.number == part.number && covers(file))
}

/// How many of `bytes`, which begin a part of a segment, are its header and whole frames.
fn valid_bytes(disk: &dyn Disk, store_id: u64, part: StorePart, bytes: &[u8]) -> usize {
    let header = match part.start {
        0 if format::check_file_header(disk, &name_of(part), bytes).is_err() => return 0,
        0 => FILE_HEADER_BYTES,
        _ => 0,
    };
    let framing = Framing::new(store_id, part.number);
    let frames = framing.frames(part.start + header as u64, &bytes[header..]);
    header + frames.map(|(_, frame)| frame.bytes()).sum::<usize>()
}

/// Reads from the disk itself and not the cache, which it leaves to the files that are in use.
fn read_uncached<T>(
    disk: &dyn Disk,
    name: &str,
    offset: u64,
    read: impl FnOnce() -> StoreResult<T>,
) -> StoreResult<T> {
    disk.evict(name);
    let result = read();
    disk.evict(name);
    result.map_err(|error| match error {
        StoreError::Io { cause, .. } if cause.kind() == ErrorKind::UnexpectedEof => {
            StoreError::damaged(disk, name, offset, ENDS_TOO_SOON)
        }
        // A bad sector.
        StoreError::Io { cause, .. } if Errno::from_io_error(&cause) == Some(Errno::IO) => {
            StoreError::damaged(disk, name, offset, cause)
        }
        other => other,
    })
}

impl View {
    /// The rest of the first file that reaches past `from`. The checkpoint comes before segment 1.
    pub fn part_from(&self, from: Position) -> Option<StorePart> {
        let StoreIndex { checkpoint, segments, .. } = &self.index;
        if from.segment == 0 && *checkpoint > 0 {
            return Some(StorePart { number: *checkpoint, checkpoint: true, start: 0, end: 0 });
        }
        let file =
            segments.iter().find(|it| (it.number, it.bytes) > (from.segment, from.offset))?;
        let start = if file.number == from.segment { from.offset } else { 0 };
        Some(StorePart { number: file.number, checkpoint: false, start, end: file.bytes })
    }

    pub fn has(&self, part: StorePart) -> bool {
        has_part(&self.index, part) && (!part.checkpoint || part.number == self.index.checkpoint)
    }

    /// Checks and gives a checkpoint's state, or the first frames of a part of a segment.
    pub fn read_part(&self, part: StorePart) -> StoreResult<Bytes> {
        let (disk, name) = (&*self.disk, &name_of(part));
        read_uncached(disk, name, part.start, || {
            // A file that is gone can still be read while it is open.
            disk.size(name).map_err(|cause| StoreError::io(disk, name, cause))?;
            match part.checkpoint {
                true => format::read_whole_file(disk, name),
                false => self.read_slice(name, part),
            }
        })
    }

    fn read_slice(&self, name: &str, part: StorePart) -> StoreResult<Bytes> {
        let (disk, rest, mut slice) = (&*self.disk, part.end - part.start, SLICE_BYTES);
        loop {
            let mut bytes = vec![0; slice.min(rest) as usize];
            let read = disk.read(name, part.start, &mut bytes);
            read.map_err(|cause| StoreError::io(disk, name, cause))?;
            match valid_bytes(disk, self.index.store_id, part, &bytes) {
                0 if slice < rest => slice *= 2,
                0 => return Err(StoreError::damaged(disk, name, part.start, BAD_CHECKSUM)),
                sound => return Ok(Bytes::from(bytes).slice(..sound)),
            }
        }
    }
}

impl ReplicaLog {
    /// Writes another replica's [`View::read_part`] over a committed part. Says whether it fitted.
    pub fn repair(&self, part: StorePart, bytes: &[u8]) -> StoreResult<bool> {
        let (disk, name) = (&*self.disk, &name_of(part));
        if !has_part(&self.index, part) {
            return Ok(false);
        }
        if part.checkpoint {
            self.persist(|disk| write::checkpoint(disk, part.number, bytes))?;
            write::sync_names(disk)?;
            return Ok(true);
        }
        let size = disk.size(name).ok();
        if part.number == self.end().segment && size < Some(self.end().offset) {
            // What it has lost may include entries that have yet to commit.
            return Err(StoreError::damaged(disk, name, size.unwrap_or(0), ENDS_TOO_SOON));
        }
        let sound = valid_bytes(disk, self.index.store_id, part, bytes);
        if sound == 0 || sound < bytes.len() || sound as u64 > part.end - part.start {
            return Ok(false);
        }
        if size.is_none() {
            self.persist(|disk| write::change(disk, name, disk.create(name)))?;
            write::sync_names(disk)?;
        }
        self.persist(|disk| write::change(disk, name, disk.write(name, part.start, bytes)))?;
        write::sync(disk, name)?;
        Ok(true)
    }

    /// Checks the two files that memory holds too, and saves them again if they are damaged.
    /// Gives the damage that it has repaired.
    pub fn scrub_own_files(&self) -> StoreResult<Vec<StoreError>> {
        let (disk, mut found) = (&*self.disk, Vec::new());
        let names = [RAFT].into_iter().chain((!self.index.segments.is_empty()).then_some(INDEX));
        for name in names {
            let read = read_uncached(disk, name, 0, || format::read_whole_file(disk, name));
            if let Some(damage) = read.err().filter(StoreError::is_damage) {
                if name == RAFT { self.save() } else { self.save_index() }?;
                found.push(damage);
            }
        }
        Ok(found)
    }
}
