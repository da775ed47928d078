//! The store as far as some entry: to replay, to lead from, to send, and to take in.

use std::{collections::VecDeque, sync::Arc};

use bytes::Bytes;
use spanmq_api::internal::v1::{Entry, Landmark, RaftFile, SegmentFile, Snapshot, StoreIndex};

use super::{
    log::ReplicaLog,
    slot::{checkpoint_of, id_of, index_of, position_of},
};
use crate::{
    disk::Disk,
    error::StoreResult,
    format::{self, FORMAT, INCOMING_PREFIX, INDEX, RAFT},
    log::FileLog,
    open::{Replayed, replay},
    position::Position,
    write::{self, Zeroing},
};

/// The store up to one entry. It pins its files, unless a snapshot is installed over them.
#[derive(Clone)]
pub struct View {
    pub(super) disk: Arc<dyn Disk>,
    pub index: StoreIndex,
    _pin: Arc<()>,
}

impl View {
    pub fn end(&self) -> Position {
        Position::end_of(&self.index)
    }

    /// Gives what follows `from`. That is the checkpoint and all after it, if it is newer: only
    /// a checkpoint says where compaction has moved messages to.
    pub fn replay(
        &self,
        from: Option<(u64, Position)>,
        apply: impl FnMut(Replayed) -> Result<(), String>,
    ) -> StoreResult {
        let from = from.filter(|(checkpoint, _)| *checkpoint == self.index.checkpoint);
        replay(&*self.disk, &self.index, from.map(|(_, position)| position), apply)
    }

    /// The log for the leader's home, whose jobs the group carries out.
    pub fn lead(self) -> StoreResult<FileLog> {
        FileLog::resume(self.disk, &self.index)
    }

    /// Reads each file and checks it, so that damage does not spread.
    pub fn files(&self) -> impl Iterator<Item = StoreResult<(String, [Bytes; 2])>> {
        let (disk, StoreIndex { store_id, checkpoint, segments, .. }) = (&*self.disk, &self.index);
        let checkpoint = (*checkpoint > 0).then(|| format::checkpoint_name(*checkpoint));
        let checkpoint = checkpoint.into_iter().map(move |name| {
            let file = format::whole_file(&format::read_whole_file(disk, &name)?);
            Ok((name, [Bytes::new(), file.into()]))
        });
        checkpoint.chain(segments.iter().map(move |&SegmentFile { number, bytes }| {
            let range = Position::start_of(number).offset..bytes;
            let frames = format::read_frames(disk, *store_id, number, range, |_, _, _| Ok(()))?;
            Ok((format::segment_name(number), [format::file_header(FORMAT).into(), frames]))
        }))
    }
}

/// A snapshot that is arriving. It lies beside the store until it is installed.
pub struct Incoming {
    disk: Arc<dyn Disk>,
    /// The files still to come, in the order of [`View::files`], and the size of each segment.
    awaited: VecDeque<(String, Option<u64>)>,
    written: u64,
}

impl Incoming {
    /// Adds bytes to a file. False if that file is not the one that is due.
    pub fn write(&mut self, file: &str, bytes: &[u8]) -> StoreResult<bool> {
        let is_next = |this: &Self| this.awaited.front().is_some_and(|(name, _)| name == file);
        if !(is_next(self) || self.end_file()? && is_next(self)) {
            return Ok(false);
        }
        let (disk, name) = (&*self.disk, &format!("{INCOMING_PREFIX}{file}"));
        if self.written == 0 {
            write::change(disk, name, disk.create(name))?;
        }
        write::change(disk, name, disk.write(name, self.written, bytes))?;
        self.written += bytes.len() as u64;
        Ok(true)
    }

    fn end_file(&mut self) -> StoreResult<bool> {
        let written = std::mem::take(&mut self.written);
        match self.awaited.pop_front() {
            Some((file, bytes)) if written > 0 && bytes.is_none_or(|bytes| bytes == written) => {
                write::sync(&*self.disk, &format!("{INCOMING_PREFIX}{file}"))?;
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    /// Says whether every file came whole.
    pub fn finish(mut self) -> StoreResult<bool> {
        Ok(self.end_file()? && self.awaited.is_empty())
    }
}

fn clear_incoming(disk: &dyn Disk) -> StoreResult {
    let mut names = write::list(disk)?.into_iter().filter(|it| it.starts_with(INCOMING_PREFIX));
    names.try_for_each(|name| write::remove(disk, &name))
}

/// Finishes an installation that has begun, or removes a snapshot that never got so far.
pub(super) fn recover_incoming(disk: &dyn Disk, file: &mut RaftFile) -> StoreResult {
    if !std::mem::take(&mut file.installing) {
        return clear_incoming(disk);
    }
    for from in write::list(disk)? {
        if let Some(name) = from.strip_prefix(INCOMING_PREFIX) {
            write::change(disk, name, disk.rename(&from, name))?;
        }
    }
    Ok(write::with_ballast(disk, || write::replace(disk, RAFT, file))?)
}

impl ReplicaLog {
    /// The last checkpoint up to an entry, and the earlier segments that it points into.
    fn checkpoint_at(&self, last: &Landmark) -> (u64, Vec<u64>) {
        let logged = self.file.landmarks.iter().rev().filter(|it| index_of(it) <= index_of(last));
        let logged = logged.filter_map(|it| Some((it.segment, &checkpoint_of(it)?.kept))).next();
        let saved = self.file.snapshot.as_ref().map(|it| (it.checkpoint, &it.kept));
        logged.max(saved).map(|(number, kept)| (number, kept.clone())).unwrap_or_default()
    }

    /// As far as a committed entry, or the snapshot if that is further.
    pub fn view(&self, last: &Landmark) -> View {
        let covered = self.file.snapshot.as_ref().map(|snapshot| position_of(&snapshot.last));
        let end = Position::from(last).max(covered.unwrap_or_default());
        let (checkpoint, kept) = self.checkpoint_at(last);
        let mut index = StoreIndex { checkpoint, ..self.index.clone() };
        index.segments.retain(|file| {
            (checkpoint..=end.segment).contains(&file.number)
                || kept.binary_search(&file.number).is_ok()
        });
        if let Some(file) = index.segments.last_mut() {
            file.bytes = end.offset;
        }
        View { disk: self.disk.clone(), index, _pin: self.pins.clone() }
    }

    /// Notes that the log is committed as far as `last`, which lets older files go.
    pub fn take_snapshot(&mut self, last: Landmark, membership: Option<Entry>) -> StoreResult {
        let index = |landmark: &Landmark| id_of(landmark).map(|id| id.index);
        let covered = self.file.snapshot.as_ref().and_then(|it| index(it.last.as_ref()?));
        if covered.is_some() && covered >= index(&last) {
            return Ok(());
        }
        let (checkpoint, kept) = self.checkpoint_at(&last);
        self.file.snapshot = Some(Snapshot { last: Some(last), membership, checkpoint, kept });
        self.save()?;
        self.drop_unneeded()
    }

    pub fn begin_incoming(&self, index: &StoreIndex) -> StoreResult<Incoming> {
        self.clear_incoming()?;
        let checkpoint = (index.checkpoint > 0).then(|| format::checkpoint_name(index.checkpoint));
        let segments =
            index.segments.iter().map(|it| (format::segment_name(it.number), Some(it.bytes)));
        let awaited = checkpoint.map(|name| (name, None)).into_iter().chain(segments).collect();
        Ok(Incoming { disk: self.disk.clone(), awaited, written: 0 })
    }

    pub fn clear_incoming(&self) -> StoreResult {
        clear_incoming(&*self.disk)
    }

    /// Puts an [`Incoming`] snapshot that has finished in the place of the store and the log.
    pub fn install(&mut self, snapshot: Snapshot, index: StoreIndex) -> StoreResult {
        let name = &format!("{INCOMING_PREFIX}{INDEX}");
        let contents = format::whole_file(&prost::Message::encode_to_vec(&index));
        self.persist(|disk| write::new_file(disk, name, &contents))?;
        (self.file.purged, self.file.landmarks) = (snapshot.last.clone(), Vec::new());
        (self.file.snapshot, self.file.installing) = (Some(snapshot), true);
        self.save()?;
        (self.index, self.zeroing, self.has_garbage) = (index, Zeroing::new(self.space), true);
        recover_incoming(&*self.disk, &mut self.file)
    }
}
