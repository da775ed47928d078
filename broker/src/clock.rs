//! The machine's two clocks, read for the engine.

use std::time::{Duration, Instant, UNIX_EPOCH};

use spanmq_home::clock_step::ClockStep;

/// Less than this is taken for the rounding of two readings.
const SMALLEST_STEP_MS: u64 = 5;

/// A monotonic clock, which also notices when the wall clock is set.
#[derive(Clone, Copy)]
pub struct Clock {
    started: Instant,
    /// Not rounded, or a message could seem to be published before it was sent.
    started_unix: Duration,
}

fn wall_ms() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

impl Clock {
    pub fn start() -> Self {
        Self { started: Instant::now(), started_unix: UNIX_EPOCH.elapsed().unwrap_or_default() }
    }

    /// The monotonic time: milliseconds since the Unix epoch, as the wall clock was at the start.
    pub fn now(&self) -> u64 {
        (self.started_unix + self.started.elapsed()).as_millis() as u64
    }

    /// The new step, if the wall clock has been set since `known`. `now` is a recent reading.
    pub fn new_step(&self, known: ClockStep, now: u64) -> Option<ClockStep> {
        let wall_ms = wall_ms();
        if wall_ms.abs_diff(known.wall_ms(now)) < SMALLEST_STEP_MS {
            return None;
        }
        // Unless the thread was paused between the readings. The next turn then looks again.
        let is_exact = self.now() - now <= 1;
        is_exact.then(|| ClockStep(wall_ms.wrapping_sub(now).cast_signed()))
    }
}
