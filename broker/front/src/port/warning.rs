//! Logs what is wrong with a client's bytes, but not so often that a stranger could fill the log.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use spanmq_api::Error;

const PERIOD: Duration = Duration::from_secs(10);
const LINES: u32 = 10;

pub fn warn_of(client: &str, error: &Error) {
    static LOGGED: Mutex<Option<(Instant, u32)>> = Mutex::new(None);
    let mut logged = LOGGED.lock();
    logged.take_if(|(since, _)| since.elapsed() > PERIOD);
    let (_, lines) = logged.get_or_insert((Instant::now(), 0));
    if *lines < LINES {
        *lines += 1;
        tracing::warn!(client, "{error}");
    }
}
