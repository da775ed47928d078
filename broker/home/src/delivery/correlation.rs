//! Finds a queue's messages by correlation ID, which is how JMS programs pick out their replies.
//!
//! The first consumer that selects so reads the backlog, and the index spares the others that.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::xxh3_64;

use crate::{
    batch::IndexedBatch,
    offsets::{Offsets, Span},
};

/// An entry has a message's place in its block in its low bits, and a hash of its ID in the rest.
const BLOCK: u64 = 1024;
const PLACE: u32 = BLOCK as u32 - 1;

/// It takes four bytes for each message that has an ID, and is not logged.
#[derive(Default)]
pub struct CorrelationIndex {
    /// Each block's entries, sorted.
    blocks: BTreeMap<u64, Vec<u32>>,
    end: u64,
    /// At this many blocks, those that have no live message go.
    prune_at: usize,
}

fn hash(id: &str) -> u32 {
    xxh3_64(id.as_bytes()) as u32 & !PLACE
}

impl CorrelationIndex {
    /// Every live message below this offset is in the index.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// Adds the next of the `live` messages.
    pub fn add(&mut self, batch: &IndexedBatch, span: Span, live: &Offsets) {
        self.end = span.end;
        for offset in span {
            if let Some(id) = batch.open(offset).0.selected_correlation_id() {
                let entries = self.blocks.entry(offset / BLOCK).or_default();
                let entry = hash(id) | offset as u32 & PLACE;
                entries.insert(entries.partition_point(|it| *it < entry), entry);
            }
        }
        if self.blocks.len() > self.prune_at {
            self.blocks.retain(|block, _| live.first(block * BLOCK..(block + 1) * BLOCK).is_some());
            self.prune_at = 2 * self.blocks.len();
        }
    }

    /// The first offset from `start` on whose message may have this ID, or else [`Self::end`].
    pub fn next(&self, id: &str, start: u64, work: &mut u64) -> u64 {
        let hash = hash(id);
        let found = self.blocks.range(start / BLOCK..).find_map(|(block, entries)| {
            *work += 1;
            let least = hash | start.saturating_sub(block * BLOCK) as u32;
            let entry = entries.get(entries.partition_point(|it| *it < least))?;
            (entry & !PLACE == hash).then(|| block * BLOCK + u64::from(entry & PLACE))
        });
        found.unwrap_or(self.end)
    }
}
