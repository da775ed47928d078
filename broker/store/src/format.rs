//! The bytes of a store's files, as docs/disk-format.md describes them.

use std::{io::ErrorKind, ops::Range};

use bytes::Bytes;
use crc32c::{crc32c, crc32c_append};

use crate::{
    disk::Disk,
    error::{StoreError, StoreResult},
};

/// The newest format that this build reads, and the one that it writes.
///
/// Raise it, and the replicas' protocol, when a record gains a kind or a field: an earlier release
/// would take the kind for damage, and drop the field.
pub const FORMAT: u32 = 2;

pub const INDEX: &str = "index";
/// The file of Raft's own state. Only a replica has one.
pub const RAFT: &str = "raft";
/// Comes before the name of each file of a snapshot, until all of them have arrived.
pub const INCOMING_PREFIX: &str = "incoming-";
/// Space that is given up when something else fills the disk, so that draining can go on.
pub const BALLAST: &str = "ballast";
pub const SEGMENT_PREFIX: &str = "segment-";
pub const CHECKPOINT_PREFIX: &str = "checkpoint-";

const MAGIC: &[u8; 8] = b"spanmq\r\n";
pub const FILE_HEADER_BYTES: usize = 16;
pub const FRAME_HEADER_BYTES: usize = 8;

/// Ends a group of records, which count only all together.
pub const SEAL: [u8; 4] = *b"SEAL";
/// Written after a sync. A fault before one of these is damage, and not a torn write.
pub const SYNCED: [u8; 4] = *b"SYNC";

pub fn segment_name(number: u64) -> String {
    format!("{SEGMENT_PREFIX}{number:012}")
}

pub fn checkpoint_name(number: u64) -> String {
    format!("{CHECKPOINT_PREFIX}{number:012}")
}

pub fn file_header(format: u32) -> Vec<u8> {
    let mut header = [&MAGIC[..], &format.to_le_bytes()].concat();
    header.extend(crc32c(&header).to_le_bytes());
    header
}

pub fn check_file_header(disk: &dyn Disk, name: &str, file: &[u8]) -> StoreResult {
    let format = file.get(MAGIC.len()..).and_then(<[u8]>::first_chunk).copied();
    match format.map(u32::from_le_bytes).filter(|format| file.starts_with(&file_header(*format))) {
        Some(1..=FORMAT) => Ok(()),
        Some(format) => Err(StoreError::NewerFormat { file: disk.path(name), format, own: FORMAT }),
        None => Err(StoreError::damaged(disk, name, 0, "the file's header is wrong")),
    }
}

/// A file that is written in one go: a header, the contents, and their checksum.
pub fn whole_file(contents: &[u8]) -> Vec<u8> {
    [&file_header(FORMAT), contents, &crc32c(contents).to_le_bytes()].concat()
}

pub fn read_whole_file(disk: &dyn Disk, name: &str) -> StoreResult<Bytes> {
    let mut file = Vec::new();
    read_file(disk, name, &mut file)?;
    match file[FILE_HEADER_BYTES..].split_last_chunk() {
        Some((contents, sum)) if crc32c(contents).to_le_bytes() == *sum => {
            let end = FILE_HEADER_BYTES + contents.len();
            Ok(Bytes::from(file).slice(FILE_HEADER_BYTES..end))
        }
        _ => Err(StoreError::damaged(disk, name, FILE_HEADER_BYTES as u64, BAD_CHECKSUM)),
    }
}

/// Reads a [`whole_file`] that holds one protobuf message.
pub fn read_message<M: prost::Message + Default>(disk: &dyn Disk, name: &str) -> StoreResult<M> {
    M::decode(read_whole_file(disk, name)?).map_err(|why| StoreError::damaged(disk, name, 0, why))
}

/// Reads all of a file and checks its header.
pub fn read_file(disk: &dyn Disk, name: &str, into: &mut Vec<u8>) -> StoreResult {
    let failed = |cause| StoreError::io(disk, name, cause);
    into.resize(disk.size(name).map_err(failed)? as usize, 0);
    disk.read(name, 0, into).map_err(failed)?;
    check_file_header(disk, name, into)
}

pub const BAD_CHECKSUM: &str = "the checksum does not match";
pub const ENDS_TOO_SOON: &str = "it ends too soon";

pub enum Frame<'a> {
    Record(&'a [u8]),
    Seal,
    Synced,
}

impl Frame<'_> {
    pub fn bytes(&self) -> usize {
        FRAME_HEADER_BYTES + if let Self::Record(record) = self { record.len() } else { 0 }
    }
}

/// Frames one segment. A checksum also covers the store, the segment and the offset, so a frame
/// is valid nowhere else, and a message's body cannot pass for one.
#[derive(Clone, Copy)]
pub struct Framing(u32);

impl Framing {
    pub fn new(store_id: u64, segment: u64) -> Self {
        Self(crc32c_append(crc32c(&store_id.to_le_bytes()), &segment.to_le_bytes()))
    }

    /// `tag` is [`SEAL`], [`SYNCED`], or the record's length.
    pub fn header(self, offset: u64, tag: [u8; 4], record: &[u8]) -> [u8; FRAME_HEADER_BYTES] {
        let tag = u64::from(u32::from_le_bytes(tag));
        let place = (u128::from(tag) << 64 | u128::from(offset)).to_le_bytes();
        let sum = crc32c_append(crc32c_append(self.0, &place), record);
        (u64::from(sum) << 32 | tag).to_le_bytes()
    }

    /// The frame that `bytes` starts with, if it is whole and belongs at `offset`.
    pub fn parse(self, offset: u64, bytes: &[u8]) -> Option<Frame<'_>> {
        let (header, rest) = bytes.split_first_chunk::<FRAME_HEADER_BYTES>()?;
        let tag = *header.first_chunk()?;
        let (frame, record) = match tag {
            [0, 0, 0, 0] => return None,
            SEAL => (Frame::Seal, &[][..]),
            SYNCED => (Frame::Synced, &[][..]),
            _ => {
                let record = rest.get(..u32::from_le_bytes(tag) as usize)?;
                (Frame::Record(record), record)
            }
        };
        (self.header(offset, tag, record) == *header).then_some(frame)
    }

    /// The valid frames at the start of `bytes`, which lie at `start`, with their offsets.
    pub fn frames(self, start: u64, bytes: &[u8]) -> impl Iterator<Item = (u64, Frame<'_>)> {
        let mut next = 0;
        std::iter::from_fn(move || {
            let offset = start + next as u64;
            let frame = self.parse(offset, bytes.get(next..)?)?;
            next += frame.bytes();
            Some((offset, frame))
        })
    }
}

/// Reads a part of a segment that must be whole frames, and gives each to `visit`.
pub fn read_frames(
    disk: &dyn Disk,
    store_id: u64,
    segment: u64,
    range: Range<u64>,
    mut visit: impl FnMut(u64, Frame, &Bytes) -> Result<(), String>,
) -> StoreResult<Bytes> {
    let name = &segment_name(segment);
    let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
    disk.read(name, range.start, &mut bytes).map_err(|cause| match cause.kind() {
        ErrorKind::UnexpectedEof => StoreError::damaged(disk, name, range.start, ENDS_TOO_SOON),
        _ => StoreError::io(disk, name, cause),
    })?;
    let (bytes, mut end) = (Bytes::from(bytes), range.start);
    for (offset, frame) in Framing::new(store_id, segment).frames(range.start, &bytes) {
        end = offset + frame.bytes() as u64;
        visit(offset, frame, &bytes).map_err(|why| StoreError::damaged(disk, name, offset, why))?;
    }
    if end < range.end {
        return Err(StoreError::damaged(disk, name, end, BAD_CHECKSUM));
    }
    Ok(bytes)
}
