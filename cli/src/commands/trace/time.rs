//! The times of a trace, and round trips.

use prost_types::{Duration, Timestamp};

/// The time as text, always with milliseconds, so that the texts sort as the times do.
pub fn rfc_3339(time: Timestamp) -> String {
    let seconds = Timestamp { nanos: 0, ..time }.to_string();
    format!("{}.{:03}Z", seconds.trim_end_matches('Z'), time.nanos / 1_000_000)
}

pub fn unix_ms(time: Timestamp) -> i64 {
    time.seconds.saturating_mul(1_000).saturating_add(i64::from(time.nanos) / 1_000_000)
}

pub fn in_ms(span: Duration) -> f64 {
    (span.seconds as f64 * 1e6 + f64::from(span.nanos / 1_000)) / 1e3
}

/// As in "0.4 ms" and "82 ms".
pub fn ms_text(ms: f64) -> String {
    format!("{ms:.*} ms", usize::from(ms < 10.0))
}
