//! Reading the log off the engine's thread, and the parts of it that are at hand in memory.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use bytes::Bytes;

use crate::{
    disk::Disk,
    format,
    position::{Place, Position},
    write::Group,
};

/// What an extent takes beside its bytes.
const EXTENT_BYTES: usize = 128;

/// Reads for another thread to carry out. The result goes to [`crate::FileLog::finish_read`].
pub struct ReadJob {
    pub(super) disk: Arc<dyn Disk>,
    pub(super) places: Vec<Place>,
}

/// What a [`ReadJob`] has read. A part that failed is empty, and its reader then finds out why.
pub struct Fetched(pub(super) Vec<(Place, Bytes)>);

impl ReadJob {
    /// Blocks.
    pub fn run(self) -> Fetched {
        let read = |place: Place| {
            let mut bytes = vec![0; place.bytes as usize];
            let read =
                self.disk.read(&format::segment_name(place.segment), place.offset, &mut bytes);
            (place, read.map(|()| bytes.into()).unwrap_or_default())
        };
        Fetched(self.places.iter().copied().map(read).collect())
    }
}

/// Parts of the log, of which the oldest go first.
#[derive(Default)]
pub(super) struct Extents {
    /// Each with where it ends.
    by_start: BTreeMap<Position, (u64, Bytes)>,
    order: VecDeque<(Position, usize)>,
    bytes: usize,
}

impl Extents {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn insert(&mut self, place: Place, bytes: Bytes) {
        let (start, cost) = (place.start(), place.bytes as usize + EXTENT_BYTES);
        if !self.covers(place) {
            // What it has in it would hide the rest of it.
            let end = Position { offset: place.end(), ..start };
            self.by_start.extract_if(start..end, |_, (end, _)| *end <= place.end()).for_each(drop);
            self.by_start.insert(start, (place.end(), bytes));
            self.order.push_back((start, cost));
            self.bytes += cost;
        }
    }

    fn around(&self, place: Place) -> Option<(u64, &Bytes)> {
        let (start, (end, bytes)) = self.by_start.range(..=place.start()).next_back()?;
        (start.segment == place.segment && place.end() <= *end).then_some((start.offset, bytes))
    }

    pub fn covers(&self, place: Place) -> bool {
        self.around(place).is_some()
    }

    /// The bytes of a place, and those that follow it.
    pub fn get(&self, place: Place) -> Option<Bytes> {
        let (start, bytes) = self.around(place).filter(|(_, bytes)| !bytes.is_empty())?;
        Some(bytes.slice((place.offset - start) as usize..))
    }

    pub fn trim(&mut self, most_bytes: usize) {
        while let Some((start, cost)) = self.order.pop_front_if(|_| self.bytes > most_bytes) {
            self.by_start.remove(&start);
            self.bytes -= cost;
        }
    }
}

/// Enough for consumers that keep up with their producers.
const MAX_WRITTEN_BYTES: usize = 8 << 20;

/// What can be read with no wait, and what is on its way to that.
#[derive(Default)]
pub(super) struct AtHand {
    pub written: Extents,
    pub fetched: Extents,
    /// With no bytes: what the next job is to read, and what the one that is out does.
    pub wanted: (Vec<Place>, Extents),
    pub reading: Extents,
    /// For each of `written` and `fetched`.
    pub most_bytes: usize,
}

impl AtHand {
    pub fn keep_written(&mut self, group: &Group) {
        let Group { segment, offset, ref frames, .. } = *group;
        self.written.insert(Place { segment, offset, bytes: frames.len() as u64 }, frames.clone());
        self.written.trim(self.most_bytes.min(MAX_WRITTEN_BYTES));
    }
}
