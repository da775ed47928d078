//! How long the engine's turns and its log's commits take, and how many packets it sends.

use std::time::Duration;

const MINUTE_MS: u64 = 60_000;

#[derive(Clone, Copy, Debug, Default)]
pub struct Timings {
    /// How many writes of the log have ended, and how long they took.
    pub commits: u64,
    pub commit_time: Duration,
    pub packets: u64,
    minute: u64,
    /// In that minute, and in the one before.
    longest_turns_ms: [u64; 2],
}

impl Timings {
    pub(crate) fn note_commit(&mut self, took: Duration) {
        (self.commits, self.commit_time) = (self.commits + 1, self.commit_time + took);
    }

    pub(crate) fn note_turn(&mut self, began_ms: u64, ended_ms: u64) {
        let ([latest, before], minute) = (&mut self.longest_turns_ms, ended_ms / MINUTE_MS);
        if std::mem::replace(&mut self.minute, minute) != minute {
            *before = std::mem::take(latest);
        }
        *latest = ended_ms.saturating_sub(began_ms).max(*latest);
    }

    /// Of the last one to two minutes, so that a scrape each minute misses none.
    pub fn longest_turn(&self) -> Duration {
        Duration::from_millis(self.longest_turns_ms[0].max(self.longest_turns_ms[1]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_turn_shows_for_at_least_a_minute_and_then_goes() {
        let mut timings = Timings::default();
        let mut turn = |began_ms, ms| {
            timings.note_turn(began_ms, began_ms + ms);
            timings.longest_turn().as_millis()
        };
        assert_eq!([turn(59_000, 900), turn(60_000, 2), turn(119_900, 1)], [900; 3]);
        assert_eq!(turn(120_000, 1), 2);
    }
}
