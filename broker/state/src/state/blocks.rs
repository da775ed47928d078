//! The index of a store of retained messages, by time and by ID. It narrows a search down to a
//! block, which is then read.

use std::collections::VecDeque;

use spanmq_api::internal::v1::SavedBlock;

use crate::{batch::IndexedBatch, offsets::Span};

pub const BLOCK_BYTES: u64 = 128 << 10;
/// What a record counts as beside its messages, so that a block has no more than 512.
const RECORD_BYTES: u64 = 256;

/// A hash of a series, and its lowest and its highest number in a block.
type SeriesRange = [u32; 3];

struct Block {
    first_offset: u64,
    /// The newest time in this block or an earlier one, so that the blocks are in its order.
    newest_ms: u64,
    bytes: u64,
    /// In the order of their hashes.
    series: Vec<SeriesRange>,
    /// The lowest and the highest number over all of them. A search passes most blocks by this alone.
    numbers: (u32, u32),
}

#[derive(Default)]
pub struct Blocks {
    blocks: VecDeque<Block>,
    /// Over all blocks.
    ranges: usize,
}

fn hash(series: u64) -> u32 {
    (series ^ series >> 32) as u32
}

/// Higher numbers all count as one, which only makes a search read more.
fn narrow(sequence: u64) -> u32 {
    sequence.try_into().unwrap_or(u32::MAX)
}

impl Blocks {
    pub fn add(&mut self, batch: &IndexedBatch) {
        if self.blocks.back().is_none_or(|last| last.bytes >= BLOCK_BYTES) {
            self.blocks.back_mut().into_iter().for_each(|last| last.series.shrink_to_fit());
            let (first_offset, newest_ms) =
                (batch.span().start, self.blocks.back().map_or(0, |last| last.newest_ms));
            let (series, numbers) = (Vec::new(), (u32::MAX, 0));
            self.blocks.push_back(Block { first_offset, newest_ms, bytes: 0, series, numbers });
        }
        let Some(block) = self.blocks.back_mut() else { return };
        block.newest_ms = block.newest_ms.max(batch.record.published_at_ms);
        block.bytes += batch.size() + RECORD_BYTES;
        let ids = batch.ids(&batch.span());
        let (hash, low) = (hash(ids.series), narrow(ids.first));
        let high = narrow(ids.first + u64::from(ids.count) - 1);
        block.numbers = (block.numbers.0.min(low), block.numbers.1.max(high));
        match block.series.binary_search_by_key(&hash, |range| range[0]) {
            Ok(at) => {
                let [_, lowest, highest] = block.series[at];
                block.series[at] = [hash, lowest.min(low), highest.max(high)];
            }
            Err(at) => {
                block.series.insert(at, [hash, low, high]);
                self.ranges += 1;
            }
        }
    }

    /// Forgets the blocks that end at this offset or before.
    pub fn drop_below(&mut self, floor: u64) {
        while self.blocks.get(1).is_some_and(|next| next.first_offset <= floor) {
            self.ranges -= self.blocks.pop_front().map_or(0, |block| block.series.len());
        }
    }

    /// An offset below which all was published before this time. `None` if all was.
    pub fn first_since(&self, ms: u64) -> Option<u64> {
        let at = self.blocks.partition_point(|block| block.newest_ms < ms);
        self.blocks.get(at).map(|block| block.first_offset)
    }

    /// The blocks that may have the message with this ID.
    pub fn candidates(&self, (series, sequence): (u64, u64)) -> impl Iterator<Item = Span> {
        let (hash, sequence) = (hash(series), narrow(sequence));
        let is_near =
            move |(_, it): &(usize, &Block)| it.numbers.0 <= sequence && sequence <= it.numbers.1;
        self.blocks.iter().enumerate().filter(is_near).filter_map(move |(at, block)| {
            let found = block.series.binary_search_by_key(&hash, |range| range[0]).ok()?;
            let [_, lowest, highest] = block.series[found];
            let end = || self.blocks.get(at + 1).map_or(u64::MAX, |next| next.first_offset);
            (lowest..=highest).contains(&sequence).then(|| block.first_offset..end())
        })
    }

    /// With what a checkpoint takes.
    pub fn memory_bytes(&self) -> usize {
        2 * (self.blocks.len() * size_of::<Block>() + self.ranges * size_of::<SeriesRange>())
    }

    pub fn save(&self) -> Vec<SavedBlock> {
        let save = |&Block { first_offset, newest_ms, bytes, ref series, .. }| SavedBlock {
            first_offset,
            newest_ms,
            bytes,
            series: series.as_flattened().to_vec(),
        };
        self.blocks.iter().map(save).collect()
    }

    pub fn restore(saved: Vec<SavedBlock>) -> Self {
        let restore = |SavedBlock { first_offset, newest_ms, bytes, series }| {
            let series: Vec<SeriesRange> = series.as_chunks().0.to_vec();
            let widen =
                |(low, high): (u32, u32), it: &SeriesRange| (low.min(it[1]), high.max(it[2]));
            Block {
                first_offset,
                newest_ms,
                bytes,
                numbers: series.iter().fold((u32::MAX, 0), widen),
                series,
            }
        };
        let blocks: VecDeque<_> = saved.into_iter().map(restore).collect();
        Self { ranges: blocks.iter().map(|block| block.series.len()).sum(), blocks }
    }
}
