//! The two times of the engine and the home.
//!
//! Timeouts, leases and uptime use the monotonic time, `now`. It starts at the wall clock's
//! reading, and never jumps. What is shown, logged or judged by another broker uses the wall
//! clock: timestamps, and the ends of a time to live, a delay and a backoff.

/// How far the wall clock has been set since the broker started, in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClockStep(pub i64);

impl ClockStep {
    /// The wall clock's reading at a monotonic time.
    pub fn wall_ms(self, now_ms: u64) -> u64 {
        now_ms.saturating_add_signed(self.0)
    }

    /// The monotonic time at which the wall clock will read this, unless it is set again.
    pub fn monotonic_ms(self, wall_ms: u64) -> u64 {
        wall_ms.saturating_sub_signed(self.0)
    }
}
