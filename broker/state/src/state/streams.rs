//! Where stored messages lie in the log, and how many confirmations they await.
//!
//! A stream numbers its messages by offset. Memory holds a few bytes for each record, in chunks;
//! the messages themselves are read a chunk at a time, into a bounded cache.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
};

use prost::{Message, encoding};
use spanmq_api::internal::v1::{SavedChunk, SavedStream};
use spanmq_store::{FileLog, Place, StoreError, StoreResult};

use super::{
    cache::Cache,
    chunk::{Chunk, ChunkId, Sums},
    draft::{Draft, Encode, PAGE_ENTRIES},
    owners::Owners,
};
use crate::{
    batch::{BatchPart, IndexedBatch},
    offsets::{Span, length, overlap},
};

/// The stream of topics, but for subscriptions that have brought their own from another home.
/// Queues and outboxes have their own, under their number.
pub const TOPICS: u32 = 0;

const CHUNK_BYTES: u64 = 64 << 10;
/// Up to this size, reading a record back costs more than keeping it as it is logged.
const KEPT_BYTES: u64 = 4 << 10;
/// The field of a checkpoint that has the streams, and that of a stream that has its chunks.
const STREAMS_TAG: u32 = 5;
const CHUNKS_TAG: u32 = 3;

/// The most that is fetched ahead for a reader that goes through a backlog in order.
const READ_AHEAD_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Streams {
    ends: BTreeMap<u32, u64>,
    chunks: BTreeMap<ChunkId, Chunk>,
    sums: Sums,
    cache: Cache,
    /// Of a checkpoint that has begun. A stream's end counts as its last possible chunk.
    draft: Option<Draft<ChunkId>>,
}

/// Must come with each change to chunks, or to where a stream ends.
fn touch(draft: &mut Option<Draft<ChunkId>>, chunks: RangeInclusive<ChunkId>) {
    draft.iter_mut().for_each(|draft| draft.touch(chunks.clone()));
}

/// A long stream is saved in several parts.
fn encoder(ends: &BTreeMap<u32, u64>, chunks: &BTreeMap<ChunkId, Chunk>) -> impl Encode<ChunkId> {
    |first: ChunkId, end: Option<ChunkId>, page: &mut Vec<u8>| {
        let is_own = |id: &ChunkId| end.is_none_or(|end| *id < end);
        let (mut left, mut saved, mut part) = (PAGE_ENTRIES, SavedChunk::default(), Vec::new());
        for (&stream, &next_offset) in ends.range(first.0..) {
            let start = first.max((stream, 0));
            if left == 0 || !is_own(&start) {
                return Some(start).filter(is_own);
            }
            part.clear();
            SavedStream { stream, next_offset, chunks: Vec::new() }.encode_raw(&mut part);
            left -= 1;
            let mut own = chunks.range(start..=(stream, u64::MAX)).take_while(|it| is_own(it.0));
            for (id, chunk) in own.by_ref().take(left) {
                chunk.save(id.1, &mut saved);
                encoding::message::encode(CHUNKS_TAG, &saved, &mut part);
                left -= 1;
            }
            encoding::bytes::encode(STREAMS_TAG, &part, page);
            if let Some((next, _)) = own.next() {
                return Some(*next);
            }
        }
        None
    }
}

impl Streams {
    /// About what the index takes.
    pub fn memory_bytes(&self) -> usize {
        self.sums.memory_bytes
    }

    pub fn cached_bytes(&self) -> usize {
        self.cache.bytes
    }

    pub fn limit_cache(&mut self, bytes: usize) {
        self.cache.most_bytes = bytes;
        self.cache.trim(bytes, None);
    }

    pub fn drop_cache(&mut self) {
        self.cache.trim(0, None);
    }

    pub fn owners(&self) -> &Owners {
        &self.sums.owners
    }

    pub fn create(&mut self, stream: u32, first_offset: u64) {
        self.ends.entry(stream).or_insert(first_offset);
        touch(&mut self.draft, (stream, 0)..=(stream, u64::MAX));
    }

    pub fn skip_to(&mut self, offset: u64, but_for: &BTreeSet<u32>) {
        let ends = self.ends.iter_mut().filter(|(stream, _)| !but_for.contains(stream));
        ends.for_each(|(_, end)| *end = offset.max(*end));
        touch(&mut self.draft, (0, 0)..=(u32::MAX, u64::MAX));
    }

    pub fn skip(&mut self, stream: u32, offset: u64) {
        self.ends.entry(stream).and_modify(|end| *end = offset.max(*end));
        touch(&mut self.draft, (stream, u64::MAX)..=(stream, u64::MAX));
    }

    /// Drops a stream whose messages have all been confirmed.
    pub fn delete(&mut self, stream: u32) {
        self.ends.remove(&stream);
        touch(&mut self.draft, (stream, 0)..=(stream, u64::MAX));
        // Only a checkpoint with wrong counts leaves any.
        let left = self.chunks.extract_if((stream, 0)..=(stream, u64::MAX), |_, _| true);
        for (id, chunk) in left {
            self.sums.subtract(&chunk);
            self.cache.remove(id);
        }
    }

    /// The offset that the next message gets.
    pub fn end(&self, stream: u32) -> u64 {
        self.ends.get(&stream).copied().unwrap_or(0)
    }

    /// `is_next` if a queue has nothing else to deliver first.
    pub fn push(&mut self, batch: IndexedBatch, place: Place, unconfirmed: u64, is_next: bool) {
        let (stream, span, account) = (batch.record.stream, batch.span(), &batch.record.account);
        self.ends.insert(stream, span.end);
        touch(&mut self.draft, (stream, u64::MAX)..=(stream, u64::MAX));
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
        touch(&mut self.draft, (stream, first)..=(stream, first));
        let chunk = self.chunks.entry((stream, first)).or_insert_with(|| {
            let chunk = Chunk { segment: place.segment, ..Chunk::default() };
            self.sums.add(&chunk);
            chunk
        });
        let share = (!account.is_empty())
            .then(|| (self.sums.owners.number_of(account), batch.size() as u32));
        let places_before = chunk.places.len();
        self.sums.change(chunk, |chunk| {
            share.into_iter().for_each(|share| chunk.add_share(share));
            chunk.push(place, length(&span));
            chunk.end = span.end;
            chunk.unconfirmed = chunk.unconfirmed.saturating_add(unconfirmed);
        });
        if is_next && place.bytes <= KEPT_BYTES {
            self.cache.keep((stream, first), chunk, places_before, batch);
        }
    }

    /// One more queue has these messages, which another has yet to confirm.
    pub fn unconfirm(&mut self, stream: u32, mut span: Span) {
        while !span.is_empty()
            && let Some((&id, chunk)) =
                self.chunks.range_mut((stream, 0)..(stream, span.end)).next_back()
        {
            touch(&mut self.draft, id..=id);
            let added = length(&overlap(&span, &(id.1..chunk.end)));
            self.sums.change(chunk, |it| it.unconfirmed = it.unconfirmed.saturating_add(added));
            span.end = id.1;
        }
    }

    /// One queue is done with these messages.
    pub fn confirm(&mut self, stream: u32, mut span: Span) {
        while !span.is_empty()
            && let Some((&id, chunk)) =
                self.chunks.range_mut((stream, 0)..(stream, span.end)).next_back()
        {
            touch(&mut self.draft, id..=id);
            let confirmed = length(&overlap(&span, &(id.1..chunk.end)));
            self.sums.change(chunk, |it| it.unconfirmed = it.unconfirmed.saturating_sub(confirmed));
            if chunk.unconfirmed == 0 {
                self.sums.subtract(chunk);
                self.chunks.remove(&id);
                self.cache.remove(id);
            }
            span.end = id.1;
        }
    }

    /// Reads the batch that `span` starts in, which some queue has yet to confirm. Returns it with
    /// the start of the span, as far as the batch has that under consecutive numbers.
    pub fn read(&mut self, log: &FileLog, stream: u32, span: Span) -> StoreResult<BatchPart> {
        let offset = span.start;
        let chunk = self.chunks.range((stream, 0)..=(stream, offset)).next_back();
        let Some((&id, chunk)) = chunk.filter(|(_, chunk)| offset < chunk.end) else {
            return Err(StoreError::Unindexed { stream, offset });
        };
        let batches = self.cache.load(log, id, chunk)?;
        let found = batches.get(batches.partition_point(|batch| batch.span().end <= offset));
        let found = found.filter(|batch| batch.span().contains(&offset));
        // Every record of the chunk was read and passed its checksum, so the disk is sound.
        let found = found.ok_or(StoreError::Unindexed { stream, offset })?;
        Ok((found.clone(), found.consecutive(&span)))
    }

    pub fn chunk_of(&self, stream: u32, offset: u64) -> Option<(ChunkId, &Chunk)> {
        let (id, chunk) = self.chunks.range((stream, 0)..=(stream, offset)).next_back()?;
        (offset < chunk.end).then_some((*id, chunk))
    }

    fn chunks_from(&self, stream: u32, offset: u64) -> impl Iterator<Item = (&ChunkId, &Chunk)> {
        let before = self.chunks.range((stream, 0)..(stream, offset)).next_back();
        let rest = self.chunks.range((stream, offset)..=(stream, u64::MAX));
        before.filter(|(_, chunk)| chunk.end > offset).into_iter().chain(rest)
    }

    /// Whether the first chunk from this offset on can be read with no wait. If not, it is fetched.
    pub fn fetch(&self, log: &mut FileLog, stream: u32, offset: u64) -> bool {
        let next = || self.chunks_from(stream, offset).next().map(|(id, chunk)| (*id, chunk));
        let Some((id, chunk)) = self.chunk_of(stream, offset).or_else(next) else { return true };
        if log.fetch(&self.cache.missing(id, chunk)) {
            return true;
        }
        if self.cache.is_next(id) {
            self.fetch_many(log, stream, chunk.end, u64::MAX);
        }
        false
    }

    /// The same for about this many messages, as far as a reader may read ahead.
    pub fn fetch_many(&self, log: &mut FileLog, stream: u32, offset: u64, mut count: u64) -> bool {
        let (mut left, mut is_at_hand) = (READ_AHEAD_BYTES.min(self.cache.most_bytes / 8), true);
        for (&id, chunk) in self.chunks_from(stream, offset) {
            let Some(rest) = left.checked_sub(chunk.bytes as usize).filter(|_| count > 0) else {
                break;
            };
            (left, count) = (rest, count.saturating_sub(chunk.unconfirmed.min(chunk.end - offset)));
            is_at_hand &= log.fetch(&self.cache.missing(id, chunk));
        }
        is_at_hand
    }

    /// The records of a chunk that are not in the cache.
    pub fn uncached(&self, id: ChunkId, chunk: &Chunk) -> Vec<Place> {
        self.cache.missing(id, chunk)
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
            let batches = self.cache.load(log, id, chunk)?;
            match batches.get(batches.partition_point(|batch| batch.span().end <= offset)) {
                Some(it) => return Ok(Some((it.clone(), overlap(&it.span(), &(from..u64::MAX))))),
                None => offset = chunk.end,
            }
        }
    }

    /// An estimate of what is unconfirmed from `offset` on.
    pub fn bytes_from(&self, stream: u32, offset: u64) -> u64 {
        self.chunks_from(stream, offset).map(|(_, chunk)| chunk.live_part(chunk.bytes)).sum()
    }

    /// An estimate of the unconfirmed bytes in each segment that holds any.
    pub fn live_bytes(&self) -> BTreeMap<u64, u64> {
        self.sums.live_bytes()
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
        touch(&mut self.draft, id..=id);
        let Some(chunk) = self.chunks.get_mut(&id) else { return };
        self.sums.change(chunk, |chunk| {
            let live =
                |&(account, bytes): &(u32, u32)| (account, chunk.live_part(bytes.into()) as u32);
            let owners = chunk.owners.iter().map(live).collect();
            *chunk = Chunk {
                end: chunk.end,
                unconfirmed: chunk.unconfirmed,
                owners,
                ..Chunk::default()
            };
            copies.iter().for_each(|(place, messages)| chunk.push(*place, *messages));
        });
    }

    pub fn begin_draft(&mut self) {
        self.draft.get_or_insert_default();
    }

    pub fn draft_page(&mut self) -> bool {
        self.draft.as_mut().is_some_and(|draft| draft.step(encoder(&self.ends, &self.chunks)))
    }

    pub fn finish_draft(&mut self, checkpoint: &mut Vec<u8>) -> u64 {
        self.draft.take().unwrap_or_default().finish(encoder(&self.ends, &self.chunks), checkpoint)
    }

    /// All at once, whether or not there is a draft.
    pub fn save(&self, checkpoint: &mut Vec<u8>) {
        Draft::default().finish(encoder(&self.ends, &self.chunks), checkpoint);
    }

    /// Before any stream is restored.
    pub fn restore_accounts(&mut self, accounts: &[String]) {
        accounts.iter().for_each(|account| _ = self.sums.owners.number_of(account));
    }

    pub fn restore(&mut self, saved: SavedStream) -> Result<(), String> {
        let malformed = || format!("stream {} is malformed", saved.stream);
        // Its parts may have been encoded at different times.
        let end = self.ends.entry(saved.stream).or_default();
        *end = saved.next_offset.max(*end);
        for chunk in saved.chunks {
            let (span, chunk) = Chunk::restore(chunk).ok_or_else(malformed)?;
            let is_known =
                |(account, _): &(u32, u32)| (*account as usize) < self.sums.owners.all().len();
            if span.is_empty() || span.end > saved.next_offset || !chunk.owners.iter().all(is_known)
            {
                return Err(malformed());
            }
            self.sums.add(&chunk);
            if self.chunks.insert((saved.stream, span.start), chunk).is_some() {
                return Err(malformed());
            }
        }
        Ok(())
    }
}
