//! Keeps resend records up to date, and for as long as their senders may need them.

use spanmq_api::{
    internal::v1::{Appended, SeriesTaken, record::Change},
    limits::MAX_RESEND_MS,
};

use crate::{
    context::Context,
    offsets::{Span, saved_span},
    state::ResendRecord,
};

/// How often a series that is heard from, or that waits, has its record's time start again.
pub const RENEW_MS: u64 = MAX_RESEND_MS / 6;

/// Logs how far a series is taken, and so starts its record's time again.
pub fn log(cx: &mut Context, series: u64, next_sequence: u64, rest: SeriesTaken) {
    let first = cx.state.series.get(series).and_then(ResendRecord::first_duplicate);
    let (uptime_ms, known_below) = (cx.state.uptime_ms, first.map_or(0, |_| rest.known_below));
    let taken = SeriesTaken { series, next_sequence, uptime_ms, known_below, ..rest };
    cx.record(Change::Series(taken));
}

/// An outbox will resend nothing below `floor`, so its record may expire like a producer's.
pub fn release_outbox(cx: &mut Context, series: u64, floor: u64) {
    let record = cx.state.series.get(series);
    if let Some(record) = record.filter(|it| it.lasting && it.next_sequence <= floor) {
        log(cx, series, record.next_sequence, SeriesTaken::default());
    }
}

/// Keeps the record of a series that is in use, though none of it is being stored.
pub fn renew(cx: &mut Context, series: u64) {
    let is_old = |it: &&ResendRecord| it.uptime_ms.saturating_add(RENEW_MS) <= cx.state.uptime_ms;
    if let Some(record) = cx.state.series.get(series).filter(is_old) {
        let rest = SeriesTaken { lasting: record.lasting, ..SeriesTaken::default() };
        log(cx, series, record.next_sequence, rest);
    }
}

/// The answer that confirms these numbers. It is the same however often they are sent.
pub fn confirmation(cx: &Context, series: u64, numbers: Span) -> Appended {
    let mut appended = Appended { next_sequence: numbers.end, ..Appended::default() };
    if let Some(record) = cx.state.series.get(series) {
        if record.first_duplicate().is_some_and(|first| first < numbers.start) {
            appended.duplicates_from = numbers.start;
        }
        appended.duplicates = record.duplicates(numbers).filter_map(|it| saved_span(&it)).collect();
    }
    appended
}
