//! Has the log read ahead what one step is about to look at, so that the step waits for no disk.
//!
//! A step waits for one such read. What it needs past [`MOST_BYTES`], or what has been crowded out
//! of memory by then, it reads by itself.

use std::collections::BTreeSet;

use spanmq_store::{FileLog, Place};

use crate::{
    offsets::Span,
    state::{ChunkId, State},
};

pub const MOST_BYTES: u64 = 4 << 20;

#[derive(Default)]
pub struct Prefetch {
    chunks: BTreeSet<ChunkId>,
    places: Vec<Place>,
    /// Of the live messages in those chunks, and of all.
    pub bytes: u64,
    read_bytes: u64,
}

impl Prefetch {
    /// The last messages of these queues, which the trace names when they all leave at once.
    pub fn newest(state: &State, queues: &[u32]) -> Self {
        let mut prefetch = Self::default();
        for queue in queues.iter().map(|id| &state.queues[id]) {
            let mut end = u64::MAX;
            while let Some(last) = queue.backlog.live.last_below(end)
                && let Some(chunk) = prefetch.add_chunk(state, queue.stream(), last)
            {
                end = chunk.start;
            }
        }
        prefetch
    }

    /// Adds the messages that a queue has within a span, as far as about `bytes` of them go.
    pub fn add(&mut self, state: &State, queue: u32, mut within: Span, bytes: u64) {
        let (queue, enough) = (&state.queues[&queue], self.bytes.saturating_add(bytes));
        while self.bytes < enough
            && let Some(first) = queue.backlog.live.first(within.clone())
            && let Some(chunk) = self.add_chunk(state, queue.stream(), first)
        {
            within.start = chunk.end;
        }
    }

    /// Adds the chunk that a message lies in, and gives its offsets. `None` if there is no room.
    fn add_chunk(&mut self, state: &State, stream: u32, offset: u64) -> Option<Span> {
        let (id, chunk) = state.streams.chunk_of(stream, offset).filter(|_| !self.is_full())?;
        if self.chunks.insert(id) {
            self.bytes += chunk.live_part(chunk.bytes);
            self.read_bytes += chunk.bytes;
            self.places.extend(state.streams.uncached(id, chunk));
        }
        Some(id.1..chunk.end)
    }

    /// Adds records that are no messages.
    pub fn with(mut self, places: &[Place]) -> Self {
        self.places.extend(places);
        self
    }

    pub fn is_full(&self) -> bool {
        self.read_bytes >= MOST_BYTES
    }

    /// Whether the step can go on. If not, ask again after the next read.
    pub fn is_ready(&self, log: &mut FileLog, has_fetched: &mut bool) -> bool {
        log.fetch_once(&self.places, has_fetched)
    }
}
