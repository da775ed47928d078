//! Which queues have something to do, and how much a home does in one turn of its engine.

use std::collections::{BTreeSet, VecDeque};

use crate::offsets::Span;

/// The work that one queue, or one redrive, does before others have their turn. Handing a message
/// on is one unit.
pub const SLICE: u64 = 4_096;
/// Going on to the next batch.
pub const STEP: u64 = 3;
/// Decoding a message's headers, or writing a record for it.
pub const CLOSE_LOOK: u64 = 8;
/// Looking at a queue or a consumer at all.
pub const VISIT: u64 = 16;
/// Past this, a turn starts on no further queue.
pub const TURN: u64 = 16 * SLICE;

#[derive(Default)]
pub struct Work {
    /// In this turn.
    done: u64,
    slice_ends_at: u64,
    /// Queues that have used their slice, or have had none, in the order that they go on in. They
    /// come after those that have news, so a scan delays no other queue by more than one slice.
    unfinished: VecDeque<u32>,
    is_unfinished: BTreeSet<u32>,
    /// Queues that wait for the log to read.
    pub waiting_for_disk: BTreeSet<u32>,
}

impl Work {
    pub fn add(&mut self, units: u64) {
        self.done += units;
    }

    pub fn begin_slice(&mut self) {
        self.slice_ends_at = self.done + SLICE;
    }

    /// What is left of the slice.
    pub fn left(&self) -> u64 {
        self.slice_ends_at.saturating_sub(self.done)
    }

    /// As much of a span as is left of the slice, at so many units for a message, and at least one.
    pub fn within_slice(&self, span: Span, each: u64) -> Span {
        span.start..span.end.min(span.start.saturating_add(self.left().div_ceil(each).max(1)))
    }

    pub fn is_turn_over(&self) -> bool {
        self.done >= TURN
    }

    /// Whether this turn has time for what nobody waits for.
    pub fn has_spare_time(&self) -> bool {
        self.done < SLICE
    }

    pub fn go_on_later(&mut self, queue: u32) {
        self.unfinished.extend(self.is_unfinished.insert(queue).then_some(queue));
    }

    pub fn has_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    pub fn next_unfinished(&mut self) -> Option<u32> {
        self.unfinished.pop_front().inspect(|queue| _ = self.is_unfinished.remove(queue))
    }

    /// Gives the work that was done in it.
    pub fn end_turn(&mut self) -> u64 {
        self.slice_ends_at = 0;
        std::mem::take(&mut self.done)
    }
}
