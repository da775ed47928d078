//! Counts the calls and messages that are refused access, and logs some of them.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use spanmq_api::Error;

const PERIOD: Duration = Duration::from_secs(10);
const LINES_PER_PERIOD: u32 = 20;

#[derive(Default)]
pub struct Refusals {
    total: AtomicU64,
    log: Mutex<LogBudget>,
}

#[derive(Default)]
struct LogBudget {
    period_began: Option<Instant>,
    lines: u32,
    unlogged: u64,
}

impl Refusals {
    pub fn total(&self) -> u64 {
        self.total.load(Relaxed)
    }

    /// `from` is the client's address, for a refusal that names no account.
    pub fn record(&self, error: &Error, from: Option<&str>) {
        self.total.fetch_add(1, Relaxed);
        let line = self.log.lock().take_line(Instant::now());
        if let Some(unlogged) = line {
            let (reason, unlogged) = (error.reason().as_str(), Some(unlogged).filter(|it| *it > 0));
            tracing::warn!(reason, from, unlogged, "refused: {error}");
        }
    }
}

impl LogBudget {
    /// If there is room for a line, how many have been left out since the last.
    fn take_line(&mut self, now: Instant) -> Option<u64> {
        if self.period_began.is_none_or(|began| now >= began + PERIOD) {
            (self.period_began, self.lines) = (Some(now), 0);
        }
        if self.lines == LINES_PER_PERIOD {
            self.unlogged += 1;
            return None;
        }
        self.lines += 1;
        Some(std::mem::take(&mut self.unlogged))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_line_says_how_many_were_left_out() {
        let (mut log, now) = (LogBudget::default(), Instant::now());
        assert_eq!((0..25).filter_map(|_| log.take_line(now)).count(), 20);
        assert_eq!([log.take_line(now + PERIOD), log.take_line(now + PERIOD)], [Some(5), Some(0)]);
    }
}
