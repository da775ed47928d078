//! Opening a store: checking its files, and replaying its records. Nothing here writes.

use std::ops::Range;

use bytes::Bytes;
use spanmq_api::internal::v1::{SegmentFile, StoreIndex};

use crate::{
    disk::Disk,
    error::{StoreError, StoreResult},
    format::{self, BAD_CHECKSUM, FILE_HEADER_BYTES, Frame, Framing, INDEX, SYNCED},
    position::{Place, Position},
};

/// How much from before the checkpoint is checked at a start, newest first. The rest is checked
/// as it is read, so that the time to start does not grow with the backlog.
const CHECKED_BYTES: u64 = 512 << 20;

/// The end of the last segment, from its last sync's mark on. It may be in the cache alone.
#[derive(Default)]
pub struct Tail {
    pub segment: u64,
    pub offset: u64,
    pub frames: Vec<u8>,
}

/// Returns the index, with the last segment's size set to where its torn end begins, and the tail.
pub fn check(disk: &dyn Disk, new_store_id: u64) -> StoreResult<(StoreIndex, Tail)> {
    let names = disk.list().map_err(|cause| StoreError::io(disk, "", cause))?;
    if !names.iter().any(|name| name == INDEX) {
        // A crash in the first start may leave a segment, but none with a record.
        let has_records = |name: &String| {
            name.starts_with(format::SEGMENT_PREFIX)
                && !disk.size(name).is_ok_and(|bytes| bytes <= FILE_HEADER_BYTES as u64)
        };
        if names.iter().any(has_records) {
            return Err(StoreError::Missing { file: disk.path(INDEX) });
        }
        let index = StoreIndex { store_id: new_store_id, ..StoreIndex::default() };
        return Ok((index, Tail::default()));
    }
    let mut index: StoreIndex = format::read_message(disk, INDEX)?;
    let is_last = |segment: &SegmentFile| segment.number == u64::MAX;
    if index.generation == u64::MAX || index.segments.iter().any(is_last) {
        return Err(StoreError::damaged(disk, INDEX, 0, "it has a number with no next"));
    }

    let (mut file, mut checked_bytes, mut tail) = (Vec::new(), 0, Tail::default());
    for (age, segment) in index.segments.iter_mut().rev().enumerate() {
        let name = format::segment_name(segment.number);
        if age == 0 {
            format::read_file(disk, &name, &mut file)?;
            let range = find_tail(Framing::new(index.store_id, segment.number), &file)
                .map_err(|offset| StoreError::damaged(disk, &name, offset, BAD_CHECKSUM))?;
            segment.bytes = range.end as u64;
            let (offset, frames) = (range.start as u64, file[range].to_vec());
            tail = Tail { segment: segment.number, offset, frames };
            continue;
        }
        let bytes = disk.size(&name).map_err(|cause| StoreError::io(disk, &name, cause))?;
        if bytes < segment.bytes {
            let why = format!("the file ends there, and should have {} bytes", segment.bytes);
            return Err(StoreError::damaged(disk, &name, bytes, why));
        }
        let mut header = [0; FILE_HEADER_BYTES];
        disk.read(&name, 0, &mut header).map_err(|cause| StoreError::io(disk, &name, cause))?;
        format::check_file_header(disk, &name, &header)?;
        // Replay checks the segments from the checkpoint on.
        if segment.number < index.checkpoint && checked_bytes < CHECKED_BYTES {
            checked_bytes += segment.bytes;
            let frames = FILE_HEADER_BYTES as u64..segment.bytes;
            format::read_frames(disk, index.store_id, segment.number, frames, |_, _, _| Ok(()))?;
        }
    }
    Ok((index, tail))
}

/// From the last sync's mark to the end of the last whole group, or else the offset of a fault in
/// what had been synced.
fn find_tail(framing: Framing, file: &[u8]) -> Result<Range<usize>, u64> {
    let [mut synced, mut sealed, mut valid] = [FILE_HEADER_BYTES; 3];
    for (offset, frame) in framing.frames(valid as u64, &file[valid..]) {
        valid = offset as usize + frame.bytes();
        match frame {
            Frame::Record(_) => {}
            Frame::Seal => sealed = valid,
            Frame::Synced => (synced, sealed) = (offset as usize, valid),
        }
    }
    let synced_later = (valid..file.len()).any(|offset| {
        file[offset..].starts_with(&SYNCED)
            && framing.parse(offset as u64, &file[offset..]).is_some()
    });
    if synced_later { Err(valid as u64) } else { Ok(synced..sealed) }
}

pub enum Replayed {
    Checkpoint(Bytes),
    Record(Place, Bytes),
}

/// Gives each record after `from`; or, with none, the checkpoint and each record after that.
/// All of the index's segments have their sizes set.
pub fn replay(
    disk: &dyn Disk,
    index: &StoreIndex,
    from: Option<Position>,
    mut apply: impl FnMut(Replayed) -> Result<(), String>,
) -> StoreResult {
    if from.is_none() && index.checkpoint > 0 {
        let name = &format::checkpoint_name(index.checkpoint);
        apply(Replayed::Checkpoint(format::read_whole_file(disk, name)?))
            .map_err(|why| StoreError::damaged(disk, name, 0, why))?;
    }
    let from = from.unwrap_or(Position::start_of(index.checkpoint));
    for file in index.segments.iter().filter(|file| file.number >= from.segment) {
        let Position { segment, offset } = from.max(Position::start_of(file.number));
        let range = offset..file.bytes;
        format::read_frames(disk, index.store_id, segment, range, |at, frame, read| {
            let Frame::Record(record) = frame else { return Ok(()) };
            let place = Place { segment, offset: at, bytes: frame.bytes() as u64 };
            apply(Replayed::Record(place, read.slice_ref(record)))
        })?;
    }
    Ok(())
}
