//! Why attempts on a connection fail, for its log and for the calls that give up on it.

use std::time::Duration;

use tokio::time::Instant;

const LOG_EVERY: Duration = Duration::from_secs(10);
/// A failover is over long before this.
const WARN_AFTER: Duration = Duration::from_secs(30);

/// The current outage of a connection, if there is one. It is logged at a bounded rate.
#[derive(Debug, Default)]
pub(crate) struct FailureLog {
    /// Since when no attempt has been answered, and why the last was not.
    failing: Option<(Instant, String)>,
    logged_at: Option<Instant>,
}

impl FailureLog {
    pub fn failed(&mut self, cause: &str) {
        match self.record(cause, Instant::now()) {
            Some(lasted) if lasted < WARN_AFTER => tracing::info!(cause, "trying again"),
            Some(lasted) => {
                tracing::warn!(cause, "no broker has served for {} s", lasted.as_secs())
            }
            None => {}
        }
    }

    /// For how long attempts have failed, if it is time to say so.
    fn record(&mut self, cause: &str, now: Instant) -> Option<Duration> {
        let since = self.failing.take().map_or(now, |(since, _)| since);
        self.failing = Some((since, cause.to_owned()));
        self.logged_at.take_if(|at| now >= *at + LOG_EVERY);
        self.logged_at.is_none().then(|| *self.logged_at.insert(now) - since)
    }

    pub fn answered(&mut self) {
        self.failing = None;
    }

    pub fn cause(&self) -> Option<String> {
        self.failing.as_ref().map(|(_, cause)| cause.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_are_logged_at_a_bounded_rate_with_how_long_they_have_lasted() {
        let (mut failures, start) = (FailureLog::default(), Instant::now());
        let mut fail_at = |second| failures.record("down", start + Duration::from_secs(second));
        let logged: Vec<_> = (0..25).filter_map(&mut fail_at).map(|it| it.as_secs()).collect();
        assert_eq!(logged, [0, 10, 20]);
        failures.answered();
        assert_eq!(failures.cause(), None);
        assert_eq!(failures.record("down", start + 3 * LOG_EVERY), Some(Duration::ZERO));
    }
}
