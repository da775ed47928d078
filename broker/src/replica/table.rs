//! The Raft log as memory holds it: where each entry lies, and the bodies of the newest.

use std::{collections::VecDeque, ops::Range};

use prost::Message;
use spanmq_api::internal::v1::{Entry, Landmark, LogId, RaftFile, Vote};
use spanmq_store::{Position, Slot};

use super::wire::count;

/// Bodies that are on disk are kept up to this, for followers that are a little behind.
const CACHED_BYTES: u64 = 4 << 20;
/// What entries weigh beside their bodies, so that a bound on weight bounds their number too.
const ENTRY_WEIGHT: u64 = 1 << 10;
const LANDMARK_WEIGHT: u64 = 256 << 10;

/// A row for each entry that the log holds.
pub struct EntryTable {
    pub vote: Option<Vote>,
    purged: Option<LogId>,
    /// Where the first row begins, and the weight of all before it.
    start: (Position, u64),
    /// Each with the weight of all up to it.
    rows: VecDeque<(Slot, u64)>,
    /// The whole entries of the last rows. All that are not yet on disk are here.
    bodies: VecDeque<Entry>,
    bodies_bytes: u64,
}

impl EntryTable {
    pub fn new(file: &RaftFile, slots: Vec<Slot>) -> Self {
        let (rows, bodies) = Default::default();
        let mut table = Self {
            vote: file.vote,
            purged: None,
            start: Default::default(),
            rows,
            bodies,
            bodies_bytes: 0,
        };
        file.purged.iter().for_each(|purged| table.restart_after(purged));
        slots.into_iter().for_each(|slot| table.push_slot(slot));
        table
    }

    pub fn restart_after(&mut self, last: &Landmark) {
        (self.rows, self.bodies, self.bodies_bytes) = Default::default();
        (self.purged, self.start) = (last.entry.as_ref().and_then(|it| it.id), (last.into(), 0));
    }

    pub fn purged(&self) -> Option<LogId> {
        self.purged
    }

    pub fn last(&self) -> Option<LogId> {
        self.rows.back().map(|(slot, _)| slot.id).or(self.purged)
    }

    /// Whether no leader has yet served from this log.
    pub fn is_unused(&self) -> bool {
        self.start_of(u64::MAX).is_unused()
    }

    /// The indexes of the entries that it has.
    pub fn held(&self) -> Range<u64> {
        let end = count(self.last());
        end - self.rows.len() as u64..end
    }

    /// How many rows lie before this index.
    fn row(&self, index: u64) -> usize {
        (index.saturating_sub(self.held().start) as usize).min(self.rows.len())
    }

    /// Where an entry begins or would begin, and the weight of all before it.
    fn before(&self, index: u64) -> (Position, u64) {
        let previous = self.row(index).checked_sub(1).map(|row| &self.rows[row]);
        previous.map_or(self.start, |(slot, weight)| (slot.end, *weight))
    }

    pub fn start_of(&self, index: u64) -> Position {
        self.before(index).0
    }

    pub fn landmark(&self, id: Option<LogId>) -> Landmark {
        self.start_of(count(id)).after(id)
    }

    /// About the bytes of the entries with these indexes.
    pub fn weight(&self, range: Range<u64>) -> u64 {
        self.before(range.end).1.saturating_sub(self.before(range.start).1)
    }

    /// The first index from which the rest weighs no more than this.
    pub fn newest(&self, weight: u64) -> u64 {
        let least = self.before(u64::MAX).1.saturating_sub(weight);
        let dropped = self.rows.partition_point(|(_, through)| *through <= least);
        self.held().start + dropped as u64
    }

    pub fn slot(&self, index: u64) -> Option<&Slot> {
        self.held().contains(&index).then(|| &self.rows[self.row(index)].0)
    }

    pub fn body(&self, index: u64) -> Option<&Entry> {
        let first = self.held().end - self.bodies.len() as u64;
        self.bodies.get(index.checked_sub(first)? as usize)
    }

    fn push_slot(&mut self, slot: Slot) {
        let (start, weight) = self.before(u64::MAX);
        let own = match slot.is_landmark() {
            true => LANDMARK_WEIGHT,
            false => ENTRY_WEIGHT + slot.end.offset.saturating_sub(start.offset),
        };
        self.rows.push_back((slot, weight + own));
    }

    /// `written` is how many entries are on disk.
    pub fn push(&mut self, entry: Entry, written: u64) {
        self.push_slot(Slot::new(self.start_of(u64::MAX), &entry));
        self.bodies_bytes += entry.encoded_len() as u64;
        self.bodies.push_back(entry);
        self.forget_bodies(written);
    }

    pub fn forget_bodies(&mut self, written: u64) {
        while (self.bodies.len() > self.rows.len()
            || self.bodies_bytes > CACHED_BYTES
                && self.bodies.front().is_some_and(|oldest| count(oldest.id) <= written))
            && let Some(oldest) = self.bodies.pop_front()
        {
            self.bodies_bytes -= oldest.encoded_len() as u64;
        }
    }

    /// Drops the entries from `first` on.
    pub fn truncate(&mut self, first: u64) {
        self.rows.truncate(self.row(first));
        while let Some(newest) = self.bodies.pop_back_if(|newest| count(newest.id) > first) {
            self.bodies_bytes -= newest.encoded_len() as u64;
        }
    }

    pub fn purge(&mut self, last: LogId) {
        self.start = self.before(count(Some(last)));
        self.rows.drain(..self.row(count(Some(last))));
        self.purged = Some(last);
        self.forget_bodies(0);
    }
}
