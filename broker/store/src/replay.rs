//! Reads a store back in order.

use bytes::Bytes;
use spanmq_api::internal::v1::StoreIndex;

use crate::{
    disk::Disk,
    error::{StoreError, StoreResult},
    format::{self, Frame},
    position::{Place, Position},
};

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
