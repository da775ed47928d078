//! Measures a bridge's round trip, by stamps that ride on its frames.

use std::{collections::VecDeque, time::Duration};

use spanmq_api::internal::v1::Frame;
use tokio::time::Instant;

/// A little under a heartbeat, so that each has one.
const STAMP_EVERY: Duration = Duration::from_millis(900);
/// The round trip is the least of this many, since a frame may wait behind others.
const SAMPLES: usize = 16;

pub struct Stopwatch {
    started: Instant,
    stamp_at: Instant,
    /// The other side's last stamp, and when it came.
    theirs: Option<(u64, Instant)>,
    /// The first is echoed at once.
    pub owes_echo: bool,
    samples_us: VecDeque<u32>,
}

impl Stopwatch {
    pub fn new(now: Instant) -> Self {
        let (theirs, owes_echo, samples_us) = Default::default();
        Self { started: now, stamp_at: now, theirs, owes_echo, samples_us }
    }

    fn clock_us(&self, now: Instant) -> u64 {
        (now - self.started).as_micros() as u64 + 1
    }

    /// Stamps a frame that is about to be written, if that is due.
    pub fn stamp(&mut self, frame: &mut Frame, now: Instant) {
        if std::mem::take(&mut self.owes_echo) || now >= self.stamp_at {
            let echo =
                |(stamp, at): (u64, Instant)| stamp.wrapping_add((now - at).as_micros() as u64);
            (frame.stamp_us, frame.echo_us) = (self.clock_us(now), self.theirs.map_or(0, echo));
            self.stamp_at = now + STAMP_EVERY;
        }
    }

    /// Takes a stamped frame, and gives the round trip once there is one.
    pub fn hear(&mut self, frame: &Frame, now: Instant) -> Option<u32> {
        self.owes_echo |= self.theirs.replace((frame.stamp_us, now)).is_none();
        let sample_us = self.clock_us(now).checked_sub(frame.echo_us).filter(|_| frame.echo_us > 0);
        self.samples_us.truncate(SAMPLES - 1);
        self.samples_us.push_front(u32::try_from(sample_us?).ok()?.max(1));
        self.samples_us.iter().copied().min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_that_a_stamp_waits_for_its_echo_does_not_count() {
        let (start, ms) = (Instant::now(), Duration::from_millis);
        let (mut near, mut far) = (Stopwatch::new(start), Stopwatch::new(start));
        let (mut out, mut back) = (Frame::default(), Frame::default());
        near.stamp(&mut out, start);
        assert_eq!(far.hear(&out, start + ms(50)), None);
        far.stamp(&mut back, start + ms(700));
        assert_eq!(near.hear(&back, start + ms(750)), Some(100_000));
        back.echo_us = u64::MAX;
        assert_eq!(near.hear(&back, start + ms(800)), None);
    }
}
