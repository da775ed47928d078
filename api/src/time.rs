//! Times as Protobuf has them, and as milliseconds.

/// A time in milliseconds since the Unix epoch, as Protobuf has it.
#[inline]
pub fn timestamp(unix_ms: u64) -> prost_types::Timestamp {
    let (seconds, nanos) = ((unix_ms / 1_000) as i64, (unix_ms % 1_000) as i32 * 1_000_000);
    prost_types::Timestamp { seconds, nanos }
}

/// The reverse of [`timestamp`].
pub fn unix_ms(time: prost_types::Timestamp) -> i64 {
    time.seconds.saturating_mul(1_000).saturating_add((time.nanos / 1_000_000).into())
}
