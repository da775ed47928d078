//! The log as a home sees it: segments in a folder, with group commit.

mod reading;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use bytes::{Bytes, BytesMut};
use spanmq_api::internal::v1::{SegmentFile, StoreIndex};

use crate::{
    disk::{Disk, Space},
    error::StoreResult,
    format::{self, FILE_HEADER_BYTES, FRAME_HEADER_BYTES, Framing, SEAL, SYNCED},
    job::{DiskOp, Finished, Job},
    open::{self, Replayed},
    position::Place,
    reads::AtHand,
    write::{self, Group, Zeroing},
};

/// Past this, or what the budget allows, new messages wait for a commit.
const MAX_UNCOMMITTED_BYTES: u64 = 16 << 20;
/// How often a disk that is nearly full is looked at again.
const PROBE_MS: u64 = 500;

/// Tells a store from an empty or an older one in its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub store_id: u64,
    pub generation: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    Enough,
    /// Too much is waiting to commit: hold back until some has.
    Busy,
    /// The disk is nearly full.
    Full,
}

/// What a home needs to know to decide on compaction.
#[derive(Debug)]
pub struct Usage {
    /// The size of each segment.
    pub segments: BTreeMap<u64, u64>,
    /// The size at which a segment is closed.
    pub segment_bytes: u64,
    pub checkpoint_bytes: u64,
    /// What a restart would replay.
    pub replay_bytes: u64,
    pub space: Space,
}

/// Records in order. An append commits later, and nothing may be promised on it until then.
///
/// Appends gather in memory while one [`Job`] at a time writes and syncs those before them. All
/// that is appended between two jobs or checkpoints commits together or not at all.
pub struct FileLog {
    disk: Arc<dyn Disk>,
    identity: Identity,
    usage: Usage,
    checkpoint: u64,
    /// The segment that appends go to, and where in it `open_group` starts.
    segment: u64,
    offset: u64,
    framing: Framing,
    zeroing: Zeroing,
    open_group: BytesMut,
    /// Set while that waits for more records: until when.
    lingers_until_ms: Option<u64>,
    /// The operations that are not known to be on disk yet.
    ops: VecDeque<Arc<DiskOp>>,
    ops_bytes: u64,
    max_uncommitted_bytes: u64,
    appended: u64,
    committed: u64,
    committed_position: u64,
    job_out: bool,
    /// The last job ran out of space.
    stuck: bool,
    last_job_ms: u64,
    at_hand: AtHand,
}

impl FileLog {
    /// Checks the store, or begins one with the random `new_store_id`. Nothing is written before
    /// the first job runs, so a store that is refused is left as it was.
    pub fn open(disk: Arc<dyn Disk>, new_store_id: u64) -> StoreResult<Self> {
        let (index, tail) = open::check(&*disk, new_store_id)?;
        let mut log = Self::resume(disk, &index)?;
        log.ops.push_front(Arc::new(DiskOp::Rewrite(tail)));
        Ok(log)
    }

    /// Goes on from a store that has been checked.
    pub fn resume(disk: Arc<dyn Disk>, index: &StoreIndex) -> StoreResult<Self> {
        let space = write::space(&*disk)?;
        let last = index.segments.last().copied().unwrap_or_default();
        let replayed = index.segments.iter().filter(|segment| segment.number >= index.checkpoint);
        let usage = Usage {
            segments: index.segments.iter().map(|file| (file.number, file.bytes)).collect(),
            segment_bytes: write::segment_bytes(space),
            checkpoint_bytes: disk.size(&format::checkpoint_name(index.checkpoint)).unwrap_or(0),
            replay_bytes: replayed.map(|segment| segment.bytes).sum(),
            space,
        };
        let mut log = Self {
            disk,
            identity: Identity { store_id: index.store_id, generation: index.generation + 1 },
            usage,
            checkpoint: index.checkpoint,
            segment: last.number,
            offset: last.bytes,
            framing: Framing::new(index.store_id, last.number),
            zeroing: Zeroing::new(space),
            open_group: BytesMut::new(),
            lingers_until_ms: None,
            ops: VecDeque::new(),
            ops_bytes: 0,
            max_uncommitted_bytes: MAX_UNCOMMITTED_BYTES,
            appended: 0,
            committed: 0,
            committed_position: position(last.number, last.bytes),
            job_out: false,
            stuck: false,
            last_job_ms: 0,
            at_hand: AtHand::default(),
        };
        log.roll(None);
        Ok(log)
    }

    /// The next job, unless one is out or there is nothing to do. Call it after each flush of the
    /// home, never from within one.
    pub fn take_job(&mut self, now_ms: u64) -> Option<Job> {
        self.lingers_until_ms.take_if(|until_ms| *until_ms <= now_ms);
        let has_work = !self.stuck && (self.is_hurried() || !self.ops.is_empty());
        if self.job_out || !has_work && self.next_deadline().is_none_or(|due| now_ms < due) {
            return None;
        }
        // While stuck, later records stay in one group, so that the operations do not pile up.
        if !self.stuck {
            self.close_group();
        }
        if self.offset >= self.usage.segment_bytes && self.open_group.is_empty() {
            self.roll(None);
        }
        (self.job_out, self.last_job_ms, self.lingers_until_ms) = (true, now_ms, None);
        Some(Job { disk: self.disk.clone(), ops: self.ops.clone() })
    }

    /// Takes a job's result. The home hears of new commits at its next flush.
    pub fn finish(&mut self, finished: Finished) -> StoreResult {
        // After an error the job stays out, so that nothing more is written.
        self.usage.space = finished.result?;
        (self.job_out, self.stuck) = (false, finished.stuck);
        for op in self.ops.drain(..finished.ops_done) {
            if let DiskOp::Write { group, appended } = &*op {
                self.committed = *appended;
                // The mark at a group's end is not synced, and a power loss may take it.
                let sealed = group.offset + (group.frames.len() - FRAME_HEADER_BYTES) as u64;
                self.committed_position = position(group.segment, sealed);
                self.ops_bytes -= group.frames.len() as u64;
                self.at_hand.keep_written(group);
            }
        }
        Ok(())
    }

    /// Where the log ended when it was opened, and then where its last commit does. Once there has
    /// been one, no later opening finds less, whatever the crash.
    pub fn committed_position(&self) -> u64 {
        self.committed_position
    }

    /// Whether all that its jobs were given is on disk.
    pub fn is_written(&self) -> bool {
        self.ops.is_empty()
    }

    /// When to call [`Self::take_job`] even if nothing has happened.
    pub fn next_deadline(&self) -> Option<u64> {
        let tight = self.room(self.reserve_bytes()) == Room::Full;
        let probe_ms = tight.then_some(self.last_job_ms + PROBE_MS);
        probe_ms.into_iter().chain(self.lingers_until_ms).min().filter(|_| !self.job_out)
    }

    /// Whether it has records for the next job that are not to wait for others.
    pub fn is_hurried(&self) -> bool {
        !self.open_group.is_empty() && self.lingers_until_ms.is_none()
    }

    /// Has the records that no job has taken wait until then, or until one more is appended.
    pub fn linger(&mut self, until_ms: Option<u64>) {
        self.lingers_until_ms = until_ms.filter(|_| !self.open_group.is_empty());
    }

    pub fn identity(&self) -> Identity {
        self.identity
    }

    /// Gives the last checkpoint, if there is one, and then each record after it.
    /// An `Err` from `apply` says why the record makes no sense, and counts as damage.
    pub fn replay(&self, apply: impl FnMut(Replayed) -> Result<(), String>) -> StoreResult {
        let mut index = self.index();
        index.segments.pop();
        open::replay(&*self.disk, &index, None, apply)
    }

    pub fn append(&mut self, record: &impl prost::Message) -> Place {
        let (offset, start, length) = (self.end(), self.open_group.len(), record.encoded_len());
        self.open_group.reserve(3 * FRAME_HEADER_BYTES + length);
        self.open_group.extend_from_slice(&[0; FRAME_HEADER_BYTES]);
        record.encode_raw(&mut self.open_group);
        let framing = self.framing(self.segment);
        let (header, record) = self.open_group[start..].split_at_mut(FRAME_HEADER_BYTES);
        header.copy_from_slice(&framing.header(offset, (length as u32).to_le_bytes(), record));

        let place = Place { segment: self.segment, offset, bytes: self.end() - offset };
        (self.appended, self.lingers_until_ms) = (self.appended + 1, None);
        self.usage.replay_bytes += place.bytes;
        place
    }

    /// How many records have been appended since the log was opened.
    #[inline]
    pub fn appended(&self) -> u64 {
        self.appended
    }

    /// How many of the appended records are committed.
    #[inline]
    pub fn committed(&self) -> u64 {
        self.committed
    }

    /// Whether this many bytes of new messages may be appended. Other records always may.
    #[inline]
    pub fn room(&self, bytes: u64) -> Room {
        let uncommitted = self.uncommitted_bytes();
        if self.stuck || self.usage.space.free_bytes < self.reserve_bytes() + uncommitted + bytes {
            Room::Full
        } else if uncommitted > self.max_uncommitted_bytes {
            Room::Busy
        } else {
            Room::Enough
        }
    }

    /// How many bytes of new messages the disk has room for.
    pub fn room_bytes(&self) -> u64 {
        self.usage.space.free_bytes.saturating_sub(self.reserve_bytes() + self.uncommitted_bytes())
    }

    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    /// Replaces every record so far by `state`. Only those in the `kept` segments stay readable.
    pub fn checkpoint(&mut self, state: Vec<u8>, kept: &BTreeSet<u64>) {
        self.close_group();
        self.usage.segments.retain(|segment, _| kept.contains(segment));
        (self.usage.checkpoint_bytes, self.usage.replay_bytes) = (state.len() as u64, 0);
        self.roll(Some(state.into()));
    }

    pub fn limit_uncommitted(&mut self, bytes: u64) {
        self.max_uncommitted_bytes = bytes.min(MAX_UNCOMMITTED_BYTES);
    }

    pub fn uncommitted_bytes(&self) -> u64 {
        self.ops_bytes + self.open_group.len() as u64
    }

    fn reserve_bytes(&self) -> u64 {
        self.usage.space.reserve_bytes() + 2 * self.usage.checkpoint_bytes
    }

    fn framing(&self, segment: u64) -> Framing {
        if segment == self.segment {
            self.framing
        } else {
            Framing::new(self.identity.store_id, segment)
        }
    }

    fn end(&self) -> u64 {
        self.offset + self.open_group.len() as u64
    }

    fn close_group(&mut self) {
        if self.open_group.is_empty() {
            return;
        }
        for tag in [SEAL, SYNCED] {
            let header = self.framing(self.segment).header(self.end(), tag, &[]);
            self.open_group.extend_from_slice(&header);
        }
        let (segment, offset, end) = (self.segment, self.offset, self.end());
        // The buffer is not kept, or an idle log would hold as much as its largest group.
        let frames = std::mem::take(&mut self.open_group).freeze();
        let group = Group { segment, offset, frames, zeroed: self.zeroing.ahead_of(offset..end) };
        self.ops.push_back(Arc::new(DiskOp::Write { group, appended: self.appended }));
        self.ops_bytes += end - offset;
        self.offset = end;
        self.usage.segments.insert(self.segment, end);
    }

    fn roll(&mut self, checkpoint: Option<Bytes>) {
        let closed = (self.segment > 0).then_some((self.segment, self.offset));
        self.segment += 1;
        self.framing = Framing::new(self.identity.store_id, self.segment);
        (self.offset, self.zeroing) = (FILE_HEADER_BYTES as u64, Zeroing::new(self.usage.space));
        if checkpoint.is_some() {
            self.checkpoint = self.segment;
        }
        // An index gives no size for the segment that is being written.
        self.usage.segments.insert(self.segment, 0);
        self.ops.push_back(Arc::new(DiskOp::Roll { closed, index: self.index(), checkpoint }));
        self.usage.segments.insert(self.segment, self.offset);
    }

    fn index(&self) -> StoreIndex {
        let Identity { store_id, generation } = self.identity;
        let files =
            self.usage.segments.iter().map(|(&number, &bytes)| SegmentFile { number, bytes });
        StoreIndex { store_id, generation, segments: files.collect(), checkpoint: self.checkpoint }
    }
}

/// A position as one number. The plan remembers these, so their order must hold in every release.
fn position(segment: u64, offset: u64) -> u64 {
    segment << 32 | offset.min(u32::MAX.into())
}
