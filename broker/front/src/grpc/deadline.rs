//! Reads a call's deadline from its headers.

use std::time::Duration;

use tokio::time::Instant;
use tonic::codegen::http::HeaderMap;

/// The most that an answer is given to reach its caller before the caller's deadline.
const WAY_BACK: Duration = Duration::from_millis(100);

/// When an answer must leave, to come before the deadline of a call whose headers arrive now.
pub fn of(headers: &HeaderMap) -> Option<Instant> {
    let timeout = parse_timeout(headers.get("grpc-timeout")?.to_str().ok()?)?;
    Instant::now().checked_add(timeout - WAY_BACK.min(timeout / 10))
}

/// tonic enforces this header, and does not say what it read.
fn parse_timeout(text: &str) -> Option<Duration> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let count = u64::from(digits.parse::<u32>().ok()?);
    match unit {
        "H" => Some(Duration::from_hours(count)),
        "M" => Some(Duration::from_mins(count)),
        "S" => Some(Duration::from_secs(count)),
        "m" => Some(Duration::from_millis(count)),
        "u" => Some(Duration::from_micros(count)),
        "n" => Some(Duration::from_nanos(count)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_read_in_each_unit() {
        let millis = |text| parse_timeout(text).map(|timeout| timeout.as_millis());
        let read = ["1H", "2M", "3S", "4m", "5000u", "6000000n"].map(millis);
        assert_eq!(read, [3_600_000, 120_000, 3_000, 4, 5, 6].map(Some));
        assert_eq!(["", "S", "5", "5x", "-5S", "5é"].map(millis), [None; 6]);
    }
}
