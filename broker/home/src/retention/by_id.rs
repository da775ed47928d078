//! Finds messages by their IDs, however they are batched.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{
    batch::IndexedBatch,
    offsets::{Span, length, overlap},
};

/// What is added beyond this is not found.
const MAX_RUNS: usize = 1 << 18;

/// A place for each ID. Neighbours whose places follow each other share a run.
#[derive(Default)]
pub struct ById {
    /// From a hash of a series and its topic, and the first number, to the places. No two overlap.
    runs: BTreeMap<(u64, u64), Span>,
}

fn series_of(batch: &IndexedBatch) -> u64 {
    xxh3_64_with_seed(batch.destination.as_bytes(), batch.record.series)
}

/// In each method, `run` is some offsets of `batch` that have consecutive numbers.
impl ById {
    /// The parts of `run` that it has, the last first, each with its places.
    pub fn find(&self, batch: &IndexedBatch, run: &Span) -> Vec<(Span, Span)> {
        let (series, first) = (series_of(batch), batch.sequence(run.start));
        let numbers = first..first + length(run);
        let earlier = self.runs.range((series, 0)..(series, numbers.end)).rev();
        let found = earlier.map_while(|(&(_, number), places)| {
            let both = overlap(&numbers, &(number..number + length(places)));
            let from = |start: u64| start..start + length(&both);
            (!both.is_empty()).then(|| {
                (from(run.start + (both.start - first)), from(places.start + (both.start - number)))
            })
        });
        found.collect()
    }

    /// Adds the parts of `run` that it lacks, and returns them. `place` is that of the run's first.
    pub fn add(&mut self, batch: &IndexedBatch, run: &Span, place: u64) -> Vec<Span> {
        let (series, mut new, mut start) = (series_of(batch), Vec::new(), run.start);
        for (known, _) in self.find(batch, run).into_iter().rev() {
            new.push(std::mem::replace(&mut start, known.end)..known.start);
        }
        new.push(start..run.end);
        new.retain(|part| !part.is_empty());
        for part in &new {
            let (number, place) = (batch.sequence(part.start), place + (part.start - run.start));
            let before = self.runs.range_mut((series, 0)..(series, number)).next_back();
            if let Some((_, places)) =
                before.filter(|(key, it)| (key.1 + length(it), it.end) == (number, place))
            {
                places.end += length(part);
            } else if self.runs.len() < MAX_RUNS {
                self.runs.insert((series, number), place..place + length(part));
            }
        }
        new
    }
}
