//! Where stored messages lie in the log, and how many confirmations they await.
//!
//! A stream numbers its messages by offset. Memory holds a few bytes for each record, in chunks;
//! the messages themselves are read a chunk at a time, into a bounded cache.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use prost::encoding::{decode_varint, encode_varint};
use spanmq_api::internal::v1::{Record, SavedChunk, SavedStream, record::Change};
use spanmq_store::{FileLog, Place, StoreError, StoreResult};

use crate::{
    batch::{BatchPart, IndexedBatch},
    offsets::{Span, check_number, length, overlap, saved_span, span_from},
};

/// The stream of topics, but for subscriptions that have brought their own from another home.
/// Queues and outboxes have their own, under their number.
pub const TOPICS: u32 = 0;

const CHUNK_BYTES: u64 = 64 << 10;
const CACHE_BYTES: usize = 32 << 20;

/// A stream, and the first offset of a chunk in it.
pub type ChunkId = (u32, u64);

#[derive(Default)]
pub struct Streams {
    ends: BTreeMap<u32, u64>,
    chunks: BTreeMap<ChunkId, Chunk>,
    segments: SegmentSums,
    cache: Cache,
}

/// The count of chunks in each segment that has any, and the sum of their live bytes.
#[derive(Default)]
struct SegmentSums(BTreeMap<u64, (u64, u64)>);

impl SegmentSums {
    fn add(&mut self, chunk: &Chunk) {
        let (chunks, bytes) = self.0.entry(chunk.segment).or_default();
        (*chunks, *bytes) = (*chunks + 1, bytes.wrapping_add(chunk.live_bytes()));
    }

    fn subtract(&mut self, chunk: &Chunk) {
        let Some((chunks, bytes)) = self.0.get_mut(&chunk.segment) else { return };
        (*chunks, *bytes) = (*chunks - 1, bytes.wrapping_sub(chunk.live_bytes()));
        if *chunks == 0 {
            self.0.remove(&chunk.segment);
        }
    }

    /// Keeps the sums right while a chunk changes.
    fn change(&mut self, chunk: &mut Chunk, change: impl FnOnce(&mut Chunk)) {
        let before = Chunk { places: Vec::new(), ..*chunk };
        change(chunk);
        self.add(chunk);
        self.subtract(&before);
    }
}

/// An entry of the index: where neighbouring records of one stream lie in one segment. It is
/// dropped when none of their messages is unconfirmed.
#[derive(Default)]
struct Chunk {
    end: u64,
    segment: u64,
    /// As in `SavedChunk`.
    places: Vec<u8>,
    places_end: u64,
    bytes: u64,
    messages: u64,
    unconfirmed: u64,
}

#[derive(Default)]
struct Cache {
    pages: BTreeMap<ChunkId, Page>,
    by_age: BTreeMap<u64, ChunkId>,
    clock: u64,
    bytes: usize,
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

impl Chunk {
    fn push(&mut self, place: Place, messages: u64) {
        encode_varint(place.offset - self.places_end, &mut self.places);
        encode_varint(place.bytes, &mut self.places);
        (self.segment, self.places_end) = (place.segment, place.end());
        self.bytes += place.bytes;
        self.messages = self.messages.saturating_add(messages);
    }

    /// An estimate, which takes the messages to be all of one size.
    fn live_bytes(&self) -> u64 {
        let share = self.bytes.saturating_mul(self.unconfirmed.min(self.messages));
        share.div_ceil(self.messages.max(1))
    }

    fn places(&self, from: usize, mut end: u64) -> impl Iterator<Item = Place> {
        let mut rest = &self.places[from..];
        std::iter::from_fn(move || {
            let mut next = || (!rest.is_empty()).then(|| decode_varint(&mut rest).ok())?;
            let place = Place { segment: self.segment, offset: end + next()?, bytes: next()? };
            end = place.end();
            Some(place)
        })
    }
}

impl Cache {
    fn remove(&mut self, id: ChunkId) {
        if let Some(page) = self.pages.remove(&id) {
            self.by_age.remove(&page.age);
            self.bytes -= page.bytes;
        }
    }

    fn load(&mut self, log: &FileLog, id: ChunkId, chunk: &Chunk) -> StoreResult<&Page> {
        while self.bytes > CACHE_BYTES
            && let Some(oldest) = self.by_age.values().copied().find(|other| *other != id)
        {
            self.remove(oldest);
        }
        let page = self.pages.entry(id).or_insert_with(|| {
            self.clock += 1;
            self.by_age.insert(self.clock, id);
            Page { age: self.clock, ..Page::default() }
        });
        if page.places_read < chunk.places.len() {
            let places: Vec<_> = chunk.places(page.places_read, page.places_end).collect();
            for record in log.read::<Record>(&places)? {
                let likely = page.batches.last().map(|last| &last.destination);
                if let Some(Change::Messages(record) | Change::Copied(record)) = record.change
                    && let Some(batch) = IndexedBatch::new(record, likely)
                {
                    page.bytes += batch.weight();
                    self.bytes += batch.weight();
                    page.batches.push(Arc::new(batch));
                }
            }
            (page.places_read, page.places_end) = (chunk.places.len(), chunk.places_end);
        }
        Ok(page)
    }
}

impl Streams {
    pub fn create(&mut self, stream: u32, first_offset: u64) {
        self.ends.entry(stream).or_insert(first_offset);
    }

    pub fn skip_to(&mut self, offset: u64, but_for: &BTreeSet<u32>) {
        let ends = self.ends.iter_mut().filter(|(stream, _)| !but_for.contains(stream));
        ends.for_each(|(_, end)| *end = offset.max(*end));
    }

    pub fn skip(&mut self, stream: u32, offset: u64) {
        self.ends.entry(stream).and_modify(|end| *end = offset.max(*end));
    }

    /// Drops a stream whose messages have all been confirmed.
    pub fn delete(&mut self, stream: u32) {
        self.ends.remove(&stream);
        // Only a checkpoint with wrong counts leaves any.
        let left = self.chunks.extract_if((stream, 0)..=(stream, u64::MAX), |_, _| true);
        for (id, chunk) in left {
            self.segments.subtract(&chunk);
            self.cache.remove(id);
        }
    }

    /// The offset that the next message gets.
    pub fn end(&self, stream: u32) -> u64 {
        self.ends.get(&stream).copied().unwrap_or(0)
    }

    pub fn push(&mut self, stream: u32, span: Span, place: Place, unconfirmed: u64) {
        self.ends.insert(stream, span.end);
        if unconfirmed == 0 {
            return;
        }
        let mut first = span.start;
        if let Some((id, last)) = self.chunks.range_mut((stream, 0)..(stream, first)).next_back() {
            if last.end == span.start
                && last.segment == place.segment
                && last.places_end <= place.offset
                && last.bytes + place.bytes <= CHUNK_BYTES
            {
                first = id.1;
            } else {
                last.places.shrink_to_fit();
            }
        }
        let chunk = self.chunks.entry((stream, first)).or_insert_with(|| {
            let chunk = Chunk { segment: place.segment, ..Chunk::default() };
            self.segments.add(&chunk);
            chunk
        });
        self.segments.change(chunk, |chunk| {
            chunk.push(place, length(&span));
            chunk.end = span.end;
            chunk.unconfirmed = chunk.unconfirmed.saturating_add(unconfirmed);
        });
    }

    /// One queue is done with these messages.
    pub fn confirm(&mut self, stream: u32, mut span: Span) {
        while !span.is_empty()
            && let Some((&id, chunk)) =
                self.chunks.range_mut((stream, 0)..(stream, span.end)).next_back()
        {
            let confirmed = length(&overlap(&span, &(id.1..chunk.end)));
            self.segments
                .change(chunk, |it| it.unconfirmed = it.unconfirmed.saturating_sub(confirmed));
            if chunk.unconfirmed == 0 {
                self.segments.subtract(chunk);
                self.chunks.remove(&id);
                self.cache.remove(id);
            }
            span.end = id.1;
        }
    }

    /// Reads the batch that `span` starts in, which some queue has yet to confirm. Returns it with
    /// the part of the span that it covers.
    pub fn read(&mut self, log: &FileLog, stream: u32, span: Span) -> StoreResult<BatchPart> {
        let offset = span.start;
        let chunk = self.chunks.range((stream, 0)..=(stream, offset)).next_back();
        let Some((&id, chunk)) = chunk.filter(|(_, chunk)| offset < chunk.end) else {
            return Err(StoreError::Unindexed { stream, offset });
        };
        let batches = &self.cache.load(log, id, chunk)?.batches;
        let found = batches.get(batches.partition_point(|batch| batch.span().end <= offset));
        let found = found.filter(|batch| batch.span().contains(&offset));
        // Every record of the chunk was read and passed its checksum, so the disk is sound.
        let found = found.ok_or(StoreError::Unindexed { stream, offset })?;
        Ok((found.clone(), overlap(&span, &found.span())))
    }

    fn chunks_from(&self, stream: u32, offset: u64) -> impl Iterator<Item = (&ChunkId, &Chunk)> {
        let before = self.chunks.range((stream, 0)..(stream, offset)).next_back();
        let rest = self.chunks.range((stream, offset)..=(stream, u64::MAX));
        before.filter(|(_, chunk)| chunk.end > offset).into_iter().chain(rest)
    }

    /// Reads the first batch that ends after `from`, of those that may be unconfirmed.
    pub fn scan(
        &mut self,
        log: &FileLog,
        stream: u32,
        from: u64,
    ) -> StoreResult<Option<BatchPart>> {
        let mut offset = from;
        loop {
            let Some((&id, _)) = self.chunks_from(stream, offset).next() else { return Ok(None) };
            let chunk = &self.chunks[&id];
            let batches = &self.cache.load(log, id, chunk)?.batches;
            match batches.get(batches.partition_point(|batch| batch.span().end <= offset)) {
                Some(it) => return Ok(Some((it.clone(), overlap(&it.span(), &(from..u64::MAX))))),
                None => offset = chunk.end,
            }
        }
    }

    /// An estimate of what is unconfirmed from `offset` on.
    pub fn bytes_from(&self, stream: u32, offset: u64) -> u64 {
        self.chunks_from(stream, offset).map(|(_, chunk)| chunk.live_bytes()).sum()
    }

    /// An estimate of the unconfirmed bytes in each segment that holds any.
    pub fn live_bytes(&self) -> BTreeMap<u64, u64> {
        self.segments.0.iter().map(|(segment, (_, bytes))| (*segment, *bytes)).collect()
    }

    pub fn chunks_in(&self, segments: &BTreeSet<u64>) -> Vec<ChunkId> {
        let chosen = self.chunks.iter().filter(|(_, chunk)| segments.contains(&chunk.segment));
        chosen.map(|(id, _)| *id).collect()
    }

    /// The offsets of a chunk, unless it has gone.
    pub fn span_of(&self, id: ChunkId) -> Option<Span> {
        Some(id.1..self.chunks.get(&id)?.end)
    }

    /// Points a chunk at copies of its unconfirmed messages, given with the count in each.
    pub fn relocate(&mut self, id: ChunkId, copies: &[(Place, u64)]) {
        self.cache.remove(id);
        let Some(chunk) = self.chunks.get_mut(&id) else { return };
        self.segments.change(chunk, |chunk| {
            *chunk = Chunk { end: chunk.end, unconfirmed: chunk.unconfirmed, ..Chunk::default() };
            copies.iter().for_each(|(place, messages)| chunk.push(*place, *messages));
        });
    }

    pub fn save(&self) -> Vec<SavedStream> {
        let save = |(&stream, &next_offset): (&u32, &u64)| {
            let chunks = self.chunks.range((stream, 0)..=(stream, u64::MAX));
            let chunks = chunks.map(|(id, chunk)| SavedChunk {
                span: saved_span(&(id.1..chunk.end)),
                segment: chunk.segment,
                places: chunk.places.clone().into(),
                messages: chunk.messages,
                unconfirmed: chunk.unconfirmed,
            });
            SavedStream { stream, next_offset, chunks: chunks.collect() }
        };
        self.ends.iter().map(save).collect()
    }

    pub fn restore(&mut self, saved: SavedStream) -> Result<(), String> {
        let malformed = || format!("stream {} is malformed", saved.stream);
        if self.ends.insert(saved.stream, saved.next_offset).is_some() {
            return Err(malformed());
        }
        for SavedChunk { span, segment, places, messages, unconfirmed } in saved.chunks {
            let span = span_from(span);
            if span.is_empty() || span.end > saved.next_offset {
                return Err(malformed());
            }
            let (mut bytes, mut places_end, mut rest) = (0, 0, &places[..]);
            while !rest.is_empty() {
                let mut next = || decode_varint(&mut rest).map_err(|_| malformed());
                let (gap, size) = (next()?, next()?);
                places_end = check_number(gap.saturating_add(size).saturating_add(places_end))?;
                bytes += size;
            }
            let (end, places) = (span.end, places.to_vec());
            let chunk = Chunk { end, segment, places, places_end, bytes, messages, unconfirmed };
            self.segments.add(&chunk);
            if self.chunks.insert((saved.stream, span.start), chunk).is_some() {
                return Err(malformed());
            }
        }
        Ok(())
    }
}
