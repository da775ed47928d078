//! An entry of the index of a backlog, and the sums over all entries.

use std::collections::BTreeMap;

use prost::encoding::{decode_varint, encode_varint};
use spanmq_api::internal::v1::SavedChunk;
use spanmq_store::Place;

use super::owners::{Owners, Share};
use crate::offsets::{Span, check_number, saved_span, span_from};

/// What a chunk takes in the index and in a checkpoint, beside its places.
const CHUNK_MEMORY_BYTES: usize = 256;

/// A stream, and the first offset of a chunk in it.
pub type ChunkId = (u32, u64);

/// Where neighbouring records of one stream lie in one segment. It is dropped when none of their
/// messages is unconfirmed.
#[derive(Default)]
pub struct Chunk {
    pub end: u64,
    pub segment: u64,
    /// As in `SavedChunk`.
    pub places: Vec<u8>,
    pub places_end: u64,
    pub bytes: u64,
    pub messages: u64,
    pub unconfirmed: u64,
    pub owners: Box<[Share]>,
}

impl Chunk {
    pub fn push(&mut self, place: Place, messages: u64) {
        encode_varint(place.offset - self.places_end, &mut self.places);
        encode_varint(place.bytes, &mut self.places);
        (self.segment, self.places_end) = (place.segment, place.end());
        self.bytes += place.bytes;
        self.messages = self.messages.saturating_add(messages);
    }

    pub fn add_share(&mut self, (account, bytes): Share) {
        match self.owners.iter_mut().find(|it| it.0 == account) {
            Some((_, own)) => *own = own.saturating_add(bytes),
            None => self.owners = [&self.owners[..], &[(account, bytes)]].concat().into(),
        }
    }

    /// An estimate of how much of these bytes is unconfirmed, which takes the messages to be alike.
    pub fn live_part(&self, bytes: u64) -> u64 {
        bytes.saturating_mul(self.unconfirmed.min(self.messages)).div_ceil(self.messages.max(1))
    }

    pub fn places(&self, from: usize, mut end: u64) -> impl Iterator<Item = Place> {
        let mut rest = &self.places[from..];
        std::iter::from_fn(move || {
            let mut next = || (!rest.is_empty()).then(|| decode_varint(&mut rest).ok())?;
            let place = Place { segment: self.segment, offset: end + next()?, bytes: next()? };
            end = place.end();
            Some(place)
        })
    }

    /// Into one that is used again and again, so that a checkpoint allocates little.
    pub fn save(&self, first: u64, into: &mut SavedChunk) {
        (into.span, into.segment) = (saved_span(&(first..self.end)), self.segment);
        (into.messages, into.unconfirmed) = (self.messages, self.unconfirmed);
        into.places = self.places.clone().into();
        into.owners.clear();
        into.owners.extend(self.owners.iter().flat_map(|&(account, bytes)| [account, bytes]));
    }

    /// `None` if it is malformed.
    pub fn restore(saved: SavedChunk) -> Option<(Span, Self)> {
        let SavedChunk { span, segment, places, messages, unconfirmed, owners } = saved;
        let (span, mut bytes, mut places_end, mut rest) = (span_from(span), 0, 0, &places[..]);
        while !rest.is_empty() {
            let (gap, size) = (decode_varint(&mut rest).ok()?, decode_varint(&mut rest).ok()?);
            places_end = check_number(gap.saturating_add(size).saturating_add(places_end)).ok()?;
            bytes += size;
        }
        let (end, places) = (span.end, places.to_vec());
        let owners =
            owners.as_chunks().0.iter().map(|&[account, bytes]| (account, bytes)).collect();
        Some((
            span,
            Self { end, segment, places, places_end, bytes, messages, unconfirmed, owners },
        ))
    }
}

/// What the chunks add up to.
#[derive(Default)]
pub struct Sums {
    /// The count of chunks in each segment that has any, and the sum of their live bytes.
    segments: BTreeMap<u64, (u64, u64)>,
    pub owners: Owners,
    pub memory_bytes: usize,
}

impl Sums {
    pub fn add(&mut self, chunk: &Chunk) {
        self.count(chunk, u64::wrapping_add);
    }

    pub fn subtract(&mut self, chunk: &Chunk) {
        self.count(chunk, u64::wrapping_sub);
        self.forget_if_empty(chunk.segment);
    }

    /// Keeps the sums right while a chunk changes.
    pub fn change(&mut self, chunk: &mut Chunk, change: impl FnOnce(&mut Chunk)) {
        let before = chunk.segment;
        self.count(chunk, u64::wrapping_sub);
        change(chunk);
        self.add(chunk);
        if chunk.segment != before {
            self.forget_if_empty(before);
        }
    }

    #[inline]
    fn count(&mut self, chunk: &Chunk, with: impl Fn(u64, u64) -> u64) {
        let (chunks, bytes) = self.segments.entry(chunk.segment).or_default();
        (*chunks, *bytes) = (with(*chunks, 1), with(*bytes, chunk.live_part(chunk.bytes)));
        let memory_bytes = CHUNK_MEMORY_BYTES + 2 * chunk.places.len();
        self.memory_bytes = with(self.memory_bytes as u64, memory_bytes as u64) as usize;
        for &(account, bytes) in &chunk.owners {
            self.owners.change(account, |sum| with(sum, chunk.live_part(bytes.into())));
        }
    }

    fn forget_if_empty(&mut self, segment: u64) {
        if self.segments.get(&segment).is_some_and(|(chunks, _)| *chunks == 0) {
            self.segments.remove(&segment);
        }
    }

    pub fn live_bytes(&self) -> BTreeMap<u64, u64> {
        self.segments.iter().map(|(segment, (_, bytes))| (*segment, *bytes)).collect()
    }
}
