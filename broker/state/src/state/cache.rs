//! The chunks that have lately been read, with their messages indexed.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use bytes::Bytes;
use foldhash::HashMap;
use spanmq_api::internal::v1::{Record, record::Change};
use spanmq_store::{FileLog, Place, StoreResult};

use super::chunk::{Chunk, ChunkId};
use crate::batch::IndexedBatch;

/// How many readers can be known to go through their backlogs in order.
const FOLLOWED_READERS: usize = 8;

#[derive(Default)]
pub struct Cache {
    pages: HashMap<ChunkId, Page>,
    by_age: BTreeMap<u64, ChunkId>,
    clock: u64,
    pub bytes: usize,
    pub most_bytes: usize,
    /// Where the last few chunks that were read end.
    ends: VecDeque<ChunkId>,
}

/// The records of a chunk that have been read. The chunk may have grown since.
#[derive(Default)]
struct Page {
    batches: Vec<Arc<IndexedBatch>>,
    places_read: usize,
    places_end: u64,
    bytes: usize,
    age: u64,
}

impl Cache {
    pub fn remove(&mut self, id: ChunkId) {
        if let Some(page) = self.pages.remove(&id) {
            self.by_age.remove(&page.age);
            self.bytes -= page.bytes;
        }
    }

    pub fn trim(&mut self, most_bytes: usize, kept: Option<ChunkId>) {
        while self.bytes > most_bytes
            && let Some(oldest) = self.by_age.values().copied().find(|other| Some(*other) != kept)
        {
            self.remove(oldest);
        }
    }

    /// The records of a chunk that are not here.
    pub fn missing(&self, id: ChunkId, chunk: &Chunk) -> Vec<Place> {
        let (from, end) =
            self.pages.get(&id).map_or((0, 0), |page| (page.places_read, page.places_end));
        chunk.places(from, end).collect()
    }

    /// Whether the chunk before this one has just been read.
    pub fn is_next(&self, id: ChunkId) -> bool {
        self.ends.contains(&id)
    }

    /// Takes the record that a chunk has just been given, if all before it are here.
    pub fn keep(
        &mut self,
        id: ChunkId,
        chunk: &Chunk,
        places_before: usize,
        mut batch: IndexedBatch,
    ) {
        let is_next = self.pages.get(&id).map_or(0, |page| page.places_read) == places_before;
        if is_next && self.bytes < self.most_bytes {
            // They may be a small part of a frame.
            batch.record.packed = Bytes::copy_from_slice(&batch.record.packed);
            batch.record.destination = batch.destination.as_bytes().clone();
            self.bytes += batch.weight();
            let page = self.page(id, chunk);
            (page.places_read, page.places_end) = (chunk.places.len(), chunk.places_end);
            page.bytes += batch.weight();
            page.batches.push(Arc::new(batch));
        }
    }

    fn page(&mut self, id: ChunkId, chunk: &Chunk) -> &mut Page {
        self.pages.entry(id).or_insert_with(|| {
            self.clock += 1;
            self.by_age.insert(self.clock, id);
            self.ends.truncate(FOLLOWED_READERS - 1);
            self.ends.push_front((id.0, chunk.end));
            Page { age: self.clock, ..Page::default() }
        })
    }

    pub fn load(
        &mut self,
        log: &FileLog,
        id: ChunkId,
        chunk: &Chunk,
    ) -> StoreResult<&[Arc<IndexedBatch>]> {
        self.trim(self.most_bytes, Some(id));
        let (page, mut added) = (self.page(id, chunk), 0);
        if page.places_read < chunk.places.len() {
            let places: Vec<_> = chunk.places(page.places_read, page.places_end).collect();
            for record in log.read::<Record>(&places)? {
                let likely = page.batches.last().map(|last| &last.destination);
                if let Some(Change::Messages(record) | Change::Copied(record)) = record.change
                    && let Some(batch) = IndexedBatch::new(record, likely)
                {
                    added += batch.weight();
                    page.batches.push(Arc::new(batch));
                }
            }
            page.bytes += added;
            (page.places_read, page.places_end) = (chunk.places.len(), chunk.places_end);
        }
        self.bytes += added;
        Ok(&self.pages[&id].batches)
    }
}
