//! What the flags of several commands share.

use std::time::{Duration, SystemTime};

use spanmq_api::parse_message_id;
use spanmq_client::Start;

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

/// A point among retained messages.
pub fn start(text: &str) -> Result<Start, String> {
    let ago = |age| SystemTime::now().checked_sub(age).unwrap_or(SystemTime::UNIX_EPOCH);
    match text {
        "beginning" => Ok(Start::Beginning),
        "last" => Ok(Start::Last),
        _ if parse_message_id(text).is_ok() => Ok(Start::After(text.into())),
        _ => (text.parse::<jiff::Timestamp>().map(SystemTime::from).ok())
            .or_else(|| humantime::parse_duration(text).map(ago).ok())
            .map(Start::At)
            .ok_or_else(|| {
                "it must be beginning, last, a message's ID, a time such as 2030-01-31T12:00:00Z, \
                 or an age such as 10m"
                    .into()
            }),
    }
}
