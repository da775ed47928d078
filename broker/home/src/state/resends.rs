//! Resend records: how far each series has been taken, and which of its messages were duplicates.

use std::collections::{BTreeMap, VecDeque};

use spanmq_api::internal::v1::SeriesTaken;

use crate::offsets::{Span, overlap, saved_span, span_from};

/// How long resend records and commits' outcomes are kept: twice the longest that anyone resends.
pub const RESEND_MS: u64 = 2 * spanmq_api::limits::MAX_RESEND_MS;
/// Records of producers. Those of outboxes do not count, since nothing can be refused to them.
pub const MAX_PRODUCERS: usize = 1_000_000;
/// Runs of duplicates. One series has this many only if its producer does not raise its floor, and
/// the oldest then go.
const MAX_RUNS_EACH: usize = 1 << 16;
const MAX_RUNS: usize = 1_000_000;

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

    pub fn has_room_for_producer(&self, series: u64) -> bool {
        self.by_series.len() - self.lasting < MAX_PRODUCERS || self.by_series.contains_key(&series)
    }

    pub fn has_room_for_duplicates(&self) -> bool {
        self.runs < MAX_RUNS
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
