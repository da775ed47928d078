//! The ways to get a [`ReplicaLog`]: to open one, to found a group on a store, and to join a group.

use std::sync::Arc;

use spanmq_api::internal::v1::{
    Entry, LogId, Membership, RaftFile, Snapshot, StoreIndex, Vote, Voters, entry::Payload,
};

use super::{
    log::ReplicaLog,
    slot::{Kind, Slot, id_of, position_of},
    snapshot,
};
use crate::{
    disk::Disk,
    error::{StoreError, StoreResult},
    format::{self, BALLAST, FILE_HEADER_BYTES, FRAME_HEADER_BYTES, Frame, INDEX, RAFT, SYNCED},
    log::FileLog,
    open::{Tail, check},
    position::Position,
    write::{self, Zeroing},
};

/// What a folder holds, by a look that checks nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    Nothing,
    /// A store that has never been replicated.
    Lone,
    Replica,
}

impl Contents {
    pub fn of(disk: &dyn Disk) -> StoreResult<Self> {
        let names = write::list(disk)?;
        // A first start that was cut short leaves an index and one empty segment.
        let first = format::segment_name(1);
        let is_begun = disk.size(&first).is_ok_and(|bytes| bytes <= FILE_HEADER_BYTES as u64);
        let is_store = |name: &String| match name == INDEX || *name == first {
            true => !is_begun,
            false => name.starts_with(format::SEGMENT_PREFIX),
        };
        Ok(match names.iter().any(|name| name == RAFT) {
            true => Self::Replica,
            false if names.iter().any(is_store) => Self::Lone,
            false => Self::Nothing,
        })
    }
}

impl ReplicaLog {
    fn new(disk: Arc<dyn Disk>, file: RaftFile, index: StoreIndex) -> StoreResult<Self> {
        let space = write::space(&*disk)?;
        let (zeroing, pins, disk_full_wait) = (Zeroing::new(space), Arc::default(), Arc::default());
        Ok(Self { disk, space, file, index, zeroing, pins, has_garbage: true, disk_full_wait })
    }

    /// Discards all that the folder holds, to be given the group's store as a new member.
    pub fn join(disk: Arc<dyn Disk>, group: u64, member: u64) -> StoreResult<Self> {
        Self::discard(&*disk)?;
        let file = RaftFile { group, member, ..RaftFile::default() };
        let log = Self::new(disk, file, StoreIndex::default())?;
        log.save()?;
        Ok(log)
    }

    /// Empties the folder. A crash on the way leaves a store that is seen to be damaged, or none.
    pub fn discard(disk: &dyn Disk) -> StoreResult {
        let mut names = write::list(disk)?;
        names.retain(|name| name != BALLAST);
        names.sort_by_key(|name| name == RAFT);
        for name in names {
            if name == RAFT {
                // Without it, what is left of the store would pass for a lone broker's.
                write::sync_names(disk)?;
            }
            write::remove(disk, &name)?;
        }
        Ok(write::sync_names(disk)?)
    }

    /// Makes a lone broker's store, or a new one with the ID `member`, a group of one.
    pub fn found(disk: Arc<dyn Disk>, member: u64, replica: u32) -> StoreResult<Self> {
        if Contents::of(&*disk)? != Contents::Lone {
            Self::discard(&*disk)?;
        }
        let mut log = FileLog::open(disk.clone(), member)?;
        if let Some(job) = log.take_job(0) {
            log.finish(job.run())?;
        }
        let (index, _) = check(&*disk, member)?;
        if !log.is_written() {
            return Err(StoreError::io(&*disk, "", std::io::ErrorKind::StorageFull.into()));
        }
        let group = index.store_id;
        Self::new(disk, RaftFile::default(), index)?.found_again(group, member, replica)
    }

    /// Makes all that this replica holds, committed or not, the start of another group.
    pub fn found_again(mut self, group: u64, member: u64, replica: u32) -> StoreResult<Self> {
        let id = LogId { term: 1, leader: member, index: 0 };
        let voters = vec![Voters { members: vec![member] }];
        let members = Membership { voters, replicas: [(member, replica)].into() };
        let checkpoint = self.index.checkpoint;
        let numbers = self.index.segments.iter().map(|file| file.number);
        let snapshot = Snapshot {
            last: Some(self.end().after(Some(id))),
            membership: Some(Entry { id: Some(id), payload: Some(Payload::Membership(members)) }),
            checkpoint,
            kept: numbers.filter(|number| *number < checkpoint).collect(),
        };
        self.file = RaftFile {
            group,
            member,
            vote: Some(Vote { term: 1, leader: member, committed: false }),
            purged: snapshot.last.clone(),
            snapshot: Some(snapshot),
            ..RaftFile::default()
        };
        self.save()?;
        Ok(self)
    }

    /// The group that a replica's folder belongs to, which can be read when the rest is damaged.
    pub fn group_of(disk: &dyn Disk) -> Option<u64> {
        format::read_message::<RaftFile>(disk, RAFT).ok().map(|file| file.group)
    }

    /// Checks the store, and gives the entries that have not been purged.
    pub fn open(disk: Arc<dyn Disk>) -> StoreResult<(Self, Vec<Slot>)> {
        let mut file = format::read_message(&*disk, RAFT)?;
        // The last run may have ended between a renaming and its sync.
        write::sync_names(&*disk)?;
        snapshot::recover_incoming(&*disk, &mut file)?;
        let (index, tail) = check(&*disk, 0)?;
        let mut log = Self::new(disk, file, index)?;
        log.repair_tail(&tail)?;
        let slots = log.slots()?;
        log.drop_unneeded()?;
        Ok((log, slots))
    }

    /// Syncs the tail, since Raft will report it as stored, and ends it with a sync's mark.
    fn repair_tail(&mut self, tail: &Tail) -> StoreResult {
        let Position { segment, offset } = self.end();
        if segment == 0 {
            return Ok(());
        }
        let last_group = self.group_ends(Position::start_of(segment), offset)?.pop();
        self.persist(|disk| write::rewrite(disk, tail))?;
        self.persist(|disk| write::truncate(disk, segment, offset))?;
        if last_group.is_some_and(|end| end > offset) {
            let (name, mark) = (&format::segment_name(segment), self.header(0, SYNCED));
            self.persist(|disk| write::change(disk, name, disk.write(name, offset, &mark)))?;
            self.set_end(offset + FRAME_HEADER_BYTES as u64);
        }
        Ok(())
    }

    /// Where each group of one segment ends, with the frame that follows its seal.
    fn group_ends(&self, from: Position, to: u64) -> StoreResult<Vec<u64>> {
        let (mut ends, mut has_records) = (Vec::new(), false);
        let (disk, store_id) = (&*self.disk, self.index.store_id);
        format::read_frames(disk, store_id, from.segment, from.offset..to, |offset, frame, _| {
            if has_records && matches!(frame, Frame::Seal) {
                ends.push(offset + 2 * FRAME_HEADER_BYTES as u64);
            }
            has_records = matches!(frame, Frame::Record(_));
            Ok(())
        })?;
        Ok(ends)
    }

    fn slots(&mut self) -> StoreResult<Vec<Slot>> {
        let (start, end) = (position_of(&self.file.purged), self.end());
        let covered = self.file.snapshot.as_ref().map(|snapshot| position_of(&snapshot.last));
        if end < start.max(covered.unwrap_or_default()) {
            return Err(self.mismatch("the log ends before its snapshot does"));
        }
        // A crash while entries were taken back leaves their landmarks.
        if self.file.landmarks.last().is_some_and(|last| Position::from(last) > end) {
            self.file.landmarks.retain(|landmark| Position::from(landmark) <= end);
            self.save()?;
        }
        let mut found = Vec::new();
        for file in self.index.segments.iter().filter(|file| file.number >= start.segment) {
            let from = start.max(Position::start_of(file.number));
            found.extend((file.number > start.segment).then_some((Kind::Roll, from)));
            let ends = self.group_ends(from, file.bytes)?.into_iter();
            found.extend(ends.map(|offset| (Kind::Group, Position { offset, ..from })));
        }

        let (mut slots, mut at) = (Vec::new(), start);
        let mut last = self.file.purged.as_ref().and_then(id_of);
        let (mut found, mut landmarks) = (found.into_iter(), self.file.landmarks.iter().peekable());
        loop {
            let slot = match landmarks.next_if(|landmark| Position::from(*landmark) == at) {
                Some(landmark) => Slot::new(at, &landmark.entry.clone().unwrap_or_default()),
                None => match (found.next(), last) {
                    (Some((kind, end)), Some(id)) => {
                        Slot { id: LogId { index: id.index + 1, ..id }, end, kind }
                    }
                    (None, _) if landmarks.peek().is_none() => return Ok(slots),
                    _ => return Err(self.mismatch("it does not match the segments")),
                },
            };
            if last.is_some_and(|last| slot.id.index != last.index + 1) {
                return Err(self.mismatch("it counts other entries than the segments hold"));
            }
            (at, last) = (slot.end, Some(slot.id));
            slots.push(slot);
        }
    }

    fn mismatch(&self, why: &str) -> StoreError {
        StoreError::damaged(&*self.disk, RAFT, 0, why)
    }
}
