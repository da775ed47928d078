//! Counts the calls and messages that are refused access, and logs some of them.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use spanmq_api::Error;

use crate::lock::lock;

const PERIOD: Duration = Duration::from_secs(10);
const LINES_PER_PERIOD: u32 = 20;

#[derive(Default)]
pub struct Refusals {
    total: AtomicU64,
    log: Mutex<Log>,
}

#[derive(Default)]
struct Log {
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
        let turn = lock(&self.log).turn(Instant::now());
        if let Some(unlogged) = turn {
            let (reason, unlogged) = (error.reason().as_str(), Some(unlogged).filter(|it| *it > 0));
            tracing::warn!(reason, from, unlogged, "refused: {error}");
        }
    }
}

impl Log {
    /// If there is room for a line, how many have been left out since the last.
    fn turn(&mut self, now: Instant) -> Option<u64> {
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
        let (mut log, now) = (Log::default(), Instant::now());
        assert_eq!((0..25).filter_map(|_| log.turn(now)).count(), 20);
        assert_eq!([log.turn(now + PERIOD), log.turn(now + PERIOD)], [Some(5), Some(0)]);
    }
}
