//! Keeps resend records up to date, and for as long as their senders may need them.

use spanmq_api::{
    internal::v1::{Appended, SeriesTaken, record::Change},
    limits::MAX_RESEND_MS,
};

use crate::{
    Home,
    offsets::Span,
    state::{ResendRecord, saved_span},
};

/// How often a series that is heard from, or that waits, has its record's time start again.
pub const RENEW_MS: u64 = MAX_RESEND_MS / 6;

impl Home {
    /// Logs how far a producer's series is taken, and the duplicates among what is new.
    pub(super) fn record_producer(
        &mut self,
        series: u64,
        next_sequence: u64,
        duplicates: &[Span],
        known_below: u64,
    ) {
        let first = self.state.series.get(series).and_then(ResendRecord::first_duplicate);
        self.record(Change::Series(SeriesTaken {
            duplicates: duplicates.iter().filter_map(saved_span).collect(),
            known_below: if first.is_some() { known_below } else { 0 },
            ..self.taken(series, next_sequence, false)
        }));
    }

    pub(super) fn record_outbox(&mut self, series: u64, next_sequence: u64) {
        self.record(Change::Series(self.taken(series, next_sequence, true)));
    }

    /// An outbox will resend nothing below `floor`, so its record may expire like a producer's.
    pub(super) fn release_outbox(&mut self, series: u64, floor: u64) {
        let record = self.state.series.get(series);
        if let Some(record) = record.filter(|it| it.lasting && it.next_sequence <= floor) {
            self.record(Change::Series(self.taken(series, record.next_sequence, false)));
        }
    }

    /// Keeps the record of a series that is in use, though none of it is being stored.
    pub(super) fn renew(&mut self, series: u64) {
        let is_old =
            |it: &&ResendRecord| it.uptime_ms.saturating_add(RENEW_MS) <= self.state.uptime_ms;
        if let Some(record) = self.state.series.get(series).filter(is_old) {
            self.record(Change::Series(self.taken(series, record.next_sequence, record.lasting)));
        }
    }

    /// The answer that confirms these numbers. It is the same however often they are sent.
    pub(super) fn confirmation(&self, series: u64, numbers: Span) -> Appended {
        let mut appended = Appended { next_sequence: numbers.end, ..Appended::default() };
        if let Some(record) = self.state.series.get(series) {
            if record.first_duplicate().is_some_and(|first| first < numbers.start) {
                appended.duplicates_from = numbers.start;
            }
            appended.duplicates =
                record.duplicates(numbers).filter_map(|it| saved_span(&it)).collect();
        }
        appended
    }

    fn taken(&self, series: u64, next_sequence: u64, lasting: bool) -> SeriesTaken {
        let uptime_ms = self.state.uptime_ms;
        SeriesTaken { series, next_sequence, uptime_ms, lasting, ..SeriesTaken::default() }
    }
}
