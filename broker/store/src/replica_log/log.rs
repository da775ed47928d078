//! Appending, reading, truncating and purging a replica's entries.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use bytes::BytesMut;
use spanmq_api::internal::v1::{
    Entry, Landmark, LogEdit, NewCheckpoint, RaftFile, SegmentFile, StoreIndex, Vote,
    entry::Payload, log_edit::Edit,
};

use super::slot::{self, Slot, checkpoint_of, index_of, position_of};
use crate::{
    disk::{Disk, Space},
    error::{StoreError, StoreResult},
    format::{self, FRAME_HEADER_BYTES, Frame, Framing, INDEX, RAFT, SEAL, SYNCED},
    position::Position,
    write::{self, Group, WriteError, WriteResult, Zeroing},
};

const SPACE_RETRY: Duration = Duration::from_millis(200);
/// Removing a large file takes long, and appends wait meanwhile.
const REMOVALS_AT_ONCE: usize = 4;

/// A replica's files. Every call blocks until its changes are on disk. Drop it after an error.
pub struct ReplicaLog {
    pub(super) disk: Arc<dyn Disk>,
    pub(super) space: Space,
    pub(super) file: RaftFile,
    /// The last segment has its size set.
    pub(super) index: StoreIndex,
    pub(super) zeroing: Zeroing,
    /// No file is removed while a `View` shares this.
    pub(super) pins: Arc<()>,
    pub(super) has_garbage: bool,
    pub(super) disk_full_wait: Arc<DiskFullWait>,
}

/// Whether a write may wait for space on a full disk, and does. Other threads set and read this.
#[derive(Default)]
pub struct DiskFullWait {
    pub may_wait: AtomicBool,
    pub is_waiting: AtomicBool,
}

impl ReplicaLog {
    pub fn file(&self) -> &RaftFile {
        &self.file
    }

    pub fn disk_full_wait(&self) -> Arc<DiskFullWait> {
        self.disk_full_wait.clone()
    }

    pub(super) fn end(&self) -> Position {
        Position::end_of(&self.index)
    }

    pub(super) fn persist(&self, write: impl Fn(&dyn Disk) -> WriteResult) -> StoreResult {
        loop {
            let result = write::with_ballast(&*self.disk, || write(&*self.disk));
            let waits = matches!(result, Err(WriteError::NoSpace(_)))
                && self.disk_full_wait.may_wait.load(Ordering::Relaxed);
            self.disk_full_wait.is_waiting.store(waits, Ordering::Relaxed);
            if !waits {
                return Ok(result?);
            }
            thread::sleep(SPACE_RETRY);
        }
    }

    pub(super) fn save(&self) -> StoreResult {
        self.persist(|disk| write::replace(disk, RAFT, &self.file))
    }

    pub(super) fn save_index(&self) -> StoreResult {
        self.persist(|disk| write::replace(disk, INDEX, &self.index))
    }

    pub fn save_vote(&mut self, vote: Vote) -> StoreResult {
        self.file.vote = Some(vote);
        self.persist(|disk| write::replace_alone(disk, RAFT, &self.file))
    }

    /// Appends entries. Groups that follow each other share one sync.
    pub fn append(&mut self, entries: &[Entry]) -> StoreResult {
        let mut groups = BytesMut::new();
        for entry in entries {
            let edit = match &entry.payload {
                Some(Payload::Edit(edit)) => self.check(edit, groups.len() as u64)?,
                _ => None,
            };
            if let Some(Edit::Frames(frames)) = edit {
                groups.reserve(frames.len() + FRAME_HEADER_BYTES);
                groups.extend_from_slice(frames);
                // A mark here would reach the disk before its sync. An empty group takes its place.
                groups.extend_from_slice(&self.header(groups.len(), SEAL));
                continue;
            }
            self.write(&mut groups)?;
            match edit {
                Some(Edit::Roll(_)) => self.roll()?,
                Some(Edit::Checkpoint(NewCheckpoint { state, .. })) => {
                    self.persist(|disk| write::checkpoint(disk, self.end().segment, state))?;
                    self.add_landmark(entry)?;
                }
                _ => self.add_landmark(entry)?,
            }
        }
        self.write(&mut groups)
    }

    /// Checks that an edit begins where the log ends. One that did not would spoil all after it.
    fn check<'a>(&self, edit: &'a LogEdit, waiting: u64) -> StoreResult<Option<&'a Edit>> {
        let (segment, offset) = (self.end().segment, self.end().offset + waiting);
        let fits = match &edit.edit {
            Some(Edit::Frames(frames)) => {
                let all = Framing::new(self.index.store_id, segment).frames(offset, frames);
                let mut rest = all.skip_while(|it| matches!(it.1, Frame::Record(_)));
                let sealed = (offset + frames.len() as u64).checked_sub(FRAME_HEADER_BYTES as u64);
                matches!(rest.next(), Some((at, Frame::Seal)) if at > offset && Some(at) == sealed)
            }
            Some(Edit::Roll(store_id)) => *store_id == self.index.store_id,
            Some(Edit::Checkpoint(_)) => offset == Position::start_of(segment).offset,
            None => false,
        };
        if fits && segment > 0 && (edit.segment, edit.offset) == (segment, offset) {
            return Ok(edit.edit.as_ref());
        }
        let why = "the leader's next entry does not fit here";
        Err(StoreError::damaged(&*self.disk, &format::segment_name(segment), offset, why))
    }

    /// A frame with no record, for this far past the end of the log.
    pub(super) fn header(&self, past: usize, tag: [u8; 4]) -> [u8; FRAME_HEADER_BYTES] {
        let Position { segment, offset } = self.end();
        Framing::new(self.index.store_id, segment).header(offset + past as u64, tag, &[])
    }

    fn write(&mut self, groups: &mut BytesMut) -> StoreResult {
        let Some(mark) = groups.len().checked_sub(FRAME_HEADER_BYTES) else { return Ok(()) };
        groups[mark..].copy_from_slice(&self.header(mark, SYNCED));
        let Position { segment, offset } = self.end();
        let end = offset + groups.len() as u64;
        let zeroed = self.zeroing.ahead_of(offset..end);
        let group = Group { segment, offset, frames: groups.split().freeze(), zeroed };
        self.persist(|disk| write::group(disk, &group))?;
        self.set_end(end);
        Ok(())
    }

    pub(super) fn set_end(&mut self, offset: u64) {
        if let Some(last) = self.index.segments.last_mut() {
            last.bytes = offset;
        }
    }

    fn roll(&mut self) -> StoreResult {
        let (closed, next) = (self.end(), Position::start_of(self.end().segment + 1));
        self.index.segments.push(SegmentFile { number: next.segment, bytes: next.offset });
        self.zeroing = Zeroing::new(self.space);
        self.persist(|disk| write::roll(disk, Some((closed.segment, closed.offset)), &self.index))
    }

    fn add_landmark(&mut self, entry: &Entry) -> StoreResult {
        let Position { segment, offset } = self.end();
        let entry = Some(slot::without_state(entry));
        self.file.landmarks.push(Landmark { entry, segment, offset });
        self.save()
    }

    /// The whole entry of a slot that begins at `start`.
    pub fn read(&self, start: Position, slot: &Slot) -> StoreResult<Entry> {
        let (disk, mut entry) = (&*self.disk, slot.entry(start));
        if let Some(Payload::Edit(LogEdit { edit: Some(edit), .. })) = &mut entry.payload {
            let (Position { segment, offset }, store_id) = (start, self.index.store_id);
            match edit {
                Edit::Frames(frames) => {
                    let range = offset..slot.end.offset - FRAME_HEADER_BYTES as u64;
                    *frames =
                        format::read_frames(disk, store_id, segment, range, |_, _, _| Ok(()))?;
                }
                Edit::Roll(id) => *id = store_id,
                Edit::Checkpoint(NewCheckpoint { state, .. }) => {
                    *state = format::read_whole_file(disk, &format::checkpoint_name(segment))?;
                }
            }
        }
        Ok(entry)
    }

    /// Takes back the entries from `first`, which begins at `start`. It works from the end, so a
    /// crash on the way leaves a shorter log and no hole.
    pub fn truncate(&mut self, first: u64, start: Position) -> StoreResult {
        let end = self.end();
        if start < end {
            self.index.segments.retain(|file| file.number <= start.segment);
            if start.segment < end.segment {
                self.save_index()?;
            }
            self.set_end(start.offset);
            self.zeroing = Zeroing::new(self.space);
            self.persist(|disk| write::truncate(disk, start.segment, start.offset))?;
        }
        self.file.landmarks.retain(|landmark| index_of(landmark) < first);
        self.has_garbage = true;
        self.save()
    }

    /// Forgets the entries up to `last`, which the snapshot covers.
    pub fn purge(&mut self, last: Landmark) -> StoreResult {
        self.file.landmarks.retain(|landmark| index_of(landmark) > index_of(&last));
        self.file.purged = Some(last);
        self.save()?;
        self.drop_unneeded()
    }

    /// Drops the segments that neither the snapshot nor an entry needs.
    pub(super) fn drop_unneeded(&mut self) -> StoreResult {
        let Some(snapshot) = &self.file.snapshot else { return Ok(()) };
        let needed_from = snapshot.checkpoint.min(position_of(&self.file.purged).segment);
        let before = self.index.clone();
        self.index.checkpoint = snapshot.checkpoint;
        self.index.segments.retain(|file| {
            file.number >= needed_from || snapshot.kept.binary_search(&file.number).is_ok()
        });
        self.has_garbage = true;
        if self.index != before && !before.segments.is_empty() {
            self.save_index()?;
        }
        Ok(())
    }

    /// Removes a few of the files that are no longer needed, and says how the disk stands.
    pub fn sweep(&mut self) -> StoreResult<Space> {
        if self.has_garbage && Arc::strong_count(&self.pins) == 1 {
            let logged = self.file.landmarks.iter().filter(|it| checkpoint_of(it).is_some());
            let checkpoints: Vec<_> =
                logged.map(|it| it.segment).chain([self.index.checkpoint]).collect();
            self.has_garbage =
                write::sweep(&*self.disk, &self.index, &checkpoints, REMOVALS_AT_ONCE)?;
        }
        write::space(&*self.disk)
    }
}
