//! Resend records: how far each series has been taken, and which of its messages were duplicates.

use std::collections::{BTreeMap, VecDeque, btree_map::Entry};

use spanmq_api::internal::v1::SeriesTaken;

use crate::offsets::{Span, overlap, saved_span, span_from};

/// How long resend records and commits' outcomes are kept: twice the longest that anyone resends.
pub const RESEND_MS: u64 = 2 * spanmq_api::limits::MAX_RESEND_MS;
/// What a record takes in memory, and in a checkpoint.
const RECORD_BYTES: usize = 160;
/// Runs of duplicates. One series has this many only if its producer does not raise its floor, and
/// the oldest then go.
const MAX_RUNS_EACH: usize = 1 << 16;

#[derive(Default)]
pub struct ResendRecords {
    by_series: BTreeMap<u64, ResendRecord>,
    lasting: usize,
    runs: usize,
}

/// How far one series has been taken, as in [`SeriesTaken`].
#[derive(Default)]
pub struct ResendRecord {
    pub next_sequence: u64,
    pub uptime_ms: u64,
    pub lasting: bool,
    /// The numbers whose idempotency keys were taken, in order.
    duplicates: VecDeque<Span>,
}

impl ResendRecord {
    pub fn first_duplicate(&self) -> Option<u64> {
        self.duplicates.front().map(|run| run.start)
    }

    pub fn duplicates(&self, within: Span) -> impl Iterator<Item = Span> {
        let first = self.duplicates.partition_point(|run| run.end <= within.start);
        let runs = self.duplicates.range(first..).take_while(move |run| run.start < within.end);
        runs.map(move |run| overlap(run, &within))
    }

    pub fn save(&self, series: u64) -> SeriesTaken {
        let Self { next_sequence, uptime_ms, lasting, .. } = *self;
        let duplicates = self.duplicates.iter().filter_map(saved_span).collect();
        SeriesTaken { series, next_sequence, uptime_ms, lasting, duplicates, known_below: 0 }
    }
}

impl ResendRecords {
    pub fn get(&self, series: u64) -> Option<&ResendRecord> {
        self.by_series.get(&series)
    }

    /// How many are of producers. Those of outboxes stay in memory.
    pub fn producers(&self) -> usize {
        self.by_series.len() - self.lasting
    }

    pub fn memory_bytes(&self) -> usize {
        self.by_series.len() * RECORD_BYTES + self.runs * 2 * size_of::<Span>()
    }

    /// Each producer's series, in order, with the time at which its record expires.
    pub fn expiries(&self) -> impl Iterator<Item = (u64, u64)> {
        let producers = self.by_series.iter().filter(|(_, record)| !record.lasting);
        producers.map(|(series, record)| (*series, record.uptime_ms.saturating_add(RESEND_MS)))
    }

    /// Forgets a record that is in the archive now, unless it has changed since.
    pub fn archive(&mut self, taken: &SeriesTaken) {
        if let Entry::Occupied(entry) = self.by_series.entry(taken.series)
            && !entry.get().lasting
            && (entry.get().next_sequence, entry.get().uptime_ms)
                == (taken.next_sequence, taken.uptime_ms)
        {
            self.runs -= entry.remove().duplicates.len();
        }
    }

    pub fn insert(&mut self, taken: SeriesTaken) {
        let record = self.by_series.entry(taken.series).or_default();
        self.lasting = self.lasting + usize::from(taken.lasting) - usize::from(record.lasting);
        (record.next_sequence, record.uptime_ms, record.lasting) =
            (taken.next_sequence, taken.uptime_ms, taken.lasting);
        let runs = &mut record.duplicates;
        self.runs -= runs.len();
        for run in taken.duplicates.into_iter().map(|run| span_from(Some(run))) {
            match runs.back_mut() {
                // Another home's record repeats what is known here.
                Some(last) if run.start <= last.end => last.end = last.end.max(run.end),
                _ => runs.push_back(run),
            }
        }
        let known = runs.partition_point(|run| run.end <= taken.known_below);
        runs.drain(..known.max(runs.len().saturating_sub(MAX_RUNS_EACH)));
        runs.shrink_to(4 * runs.len());
        self.runs += runs.len();
    }

    pub fn forget(&mut self, is_old: impl Fn(&ResendRecord) -> bool) {
        for (_, record) in self.by_series.extract_if(.., |_, record| is_old(record)) {
            self.lasting -= usize::from(record.lasting);
            self.runs -= record.duplicates.len();
        }
    }

    /// The records from this series on.
    pub fn save(&self, from: u64) -> impl Iterator<Item = SeriesTaken> {
        self.by_series.range(from..).map(|(series, record)| record.save(*series))
    }
}
