//! What the flags of several commands share.

use std::time::Duration;

/// Reads a flag such as `500ms`.
pub fn duration(text: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
    match humantime::parse_duration(text) {
        Ok(duration) if duration > LONGEST => Err("it must be a year at most".into()),
        Ok(duration) => Ok(duration),
        Err(_) => Err("a duration is a number and a unit, such as 500ms or 30s".into()),
    }
}

/// As [`duration`], where nothing could be done in no time.
pub fn positive_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|time| !time.is_zero()).ok_or("it must be more than zero".into())
}

/// Calls a builder's method for a flag that was given.
pub fn set<B, T>(builder: B, flag: Option<T>, method: impl FnOnce(B, T) -> B) -> B {
    match flag {
        Some(value) => method(builder, value),
        None => builder,
    }
}
