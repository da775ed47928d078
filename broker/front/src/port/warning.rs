//! Logs what is wrong with a client, but not so often that a stranger could fill the log.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use spanmq_api::{Error, Reason};

const PERIOD: Duration = Duration::from_secs(10);
/// For each reason, so that one hides no other.
const LINES: usize = 10;

pub fn warn_of(client: &str, error: &Error) {
    static LOGGED: Mutex<Vec<(Instant, Reason)>> = Mutex::new(Vec::new());
    let mut logged = LOGGED.lock();
    logged.retain(|(at, _)| at.elapsed() <= PERIOD);
    if logged.iter().filter(|(_, reason)| *reason == error.reason()).count() < LINES {
        logged.push((Instant::now(), error.reason()));
        tracing::warn!(client, "{error}");
    }
}
