//! What is measured of the way to a broker of another site: its round trip, and how much each lane
//! carries in one.

use spanmq_api::internal::v1::Target;

/// A longer round trip is a queue, not a distance.
const LONGEST_ROUND_TRIP_MS: u32 = 2_000;
/// The round trip is the least of one to two such periods.
const PERIOD_MS: u64 = 60_000;
/// An older stamp is not echoed, since clocks drift.
const ECHO_WITHIN_MS: u64 = 10_000;
/// TCP doubles its wait each time that it loses a segment again. This outlasts three in a row.
const SLACK_ROUND_TRIPS: u64 = 12;
pub const MOST_SLACK_MS: u64 = 8_000;
/// A pace is forgotten over this many round trips.
const FADE_ROUND_TRIPS: u64 = 32;

/// How much longer than a local one a path with this round trip may be silent, and yet work.
pub fn slack_ms(round_trip_ms: u64) -> u64 {
    round_trip_ms.saturating_mul(SLACK_ROUND_TRIPS).min(MOST_SLACK_MS)
}

/// The most that one half of a lane has lately carried in a round trip.
#[derive(Default)]
pub struct Pace {
    peak_bytes: usize,
    /// The round trip that is being counted.
    bytes: usize,
    since: u64,
}

impl Pace {
    pub fn add(&mut self, bytes: usize, round_trip_ms: u64, now: u64) {
        if now >= self.since + round_trip_ms {
            *self = Self { peak_bytes: self.bytes(round_trip_ms, now), bytes: 0, since: now };
        }
        self.bytes += bytes;
    }

    pub fn bytes(&self, round_trip_ms: u64, now: u64) -> usize {
        let Some(rounds) = now.saturating_sub(self.since).checked_div(round_trip_ms) else {
            return 0;
        };
        let left = FADE_ROUND_TRIPS.saturating_sub(rounds) as usize;
        self.peak_bytes.max(self.bytes) / FADE_ROUND_TRIPS as usize * left
    }

    /// After a loss, which may mean that a broker on the way had no room.
    pub fn halve(&mut self) {
        (self.peak_bytes, self.bytes) = (self.peak_bytes / 2, self.bytes / 2);
    }
}

/// It outlasts the resets of its channel.
#[derive(Default)]
pub struct Path {
    /// The least round trip of this period, and of the one before.
    least_ms: [Option<u32>; 2],
    period_ends_at: u64,
    /// The peer's last stamp, and when it came.
    stamp: Option<(u32, u64)>,
    /// As the peer has last said.
    pub credit_bytes: usize,
}

impl Path {
    /// Zero until it has been measured.
    pub fn round_trip_ms(&self) -> u64 {
        self.least_ms.into_iter().flatten().min().unwrap_or(0).into()
    }

    /// Makes a keepalive measure the path.
    pub fn stamp(&self, target: Target, now: u64) -> Target {
        let fresh = self.stamp.filter(|(_, at)| now < at + ECHO_WITHIN_MS);
        let echo_ms = fresh.map_or(0, |(stamp, at)| stamp.wrapping_add((now - at) as u32));
        Target { stamp_ms: (now as u32).max(1), echo_ms, ..target }
    }

    /// Takes a keepalive. Its echo counts only if it `is_current`, and so is of this broker's clock.
    pub fn hear(&mut self, target: &Target, is_current: bool, now: u64) {
        (self.stamp, self.credit_bytes) = (
            (target.stamp_ms != 0).then_some((target.stamp_ms, now)),
            target.credit_bytes as usize,
        );
        // Rounding can put an echo just ahead of the clock.
        let sample_ms = ((now as u32).wrapping_sub(target.echo_ms) as i32).max(1) as u32;
        if target.echo_ms == 0 || !is_current {
            return;
        }
        if now >= self.period_ends_at {
            (self.least_ms, self.period_ends_at) = ([None, self.least_ms[0]], now + PERIOD_MS);
        }
        self.least_ms[0] = Some(self.least_ms[0].unwrap_or(LONGEST_ROUND_TRIP_MS).min(sample_ms));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_trip_leaves_out_the_wait_at_the_far_end_and_in_queues() {
        let (mut near, mut far) = (Path::default(), Path::default());
        // The far clock is 7 s ahead, and wraps around.
        let mut exchange = |at: u64, way_ms: u64| {
            let at = at + u64::from(u32::MAX) - 7_500;
            far.hear(&near.stamp(Target::default(), at), true, at + 7_000 + way_ms);
            let answer = far.stamp(Target::default(), at + 7_900 + way_ms);
            near.hear(&answer, true, at + 900 + 2 * way_ms);
            near.round_trip_ms()
        };
        assert_eq!([exchange(0, 50), exchange(5_000, 400)], [100, 100]);
        assert_eq!([exchange(70_000, 150), exchange(140_000, 150)], [100, 300]);
    }

    #[test]
    fn a_pace_is_what_one_round_trip_has_carried_and_fades() {
        let mut pace = Pace::default();
        (0..50).for_each(|step| pace.add(3_200, 100, 1_000 + step * 10));
        assert_eq!(pace.bytes(100, 1_490), 32_000);
        assert_eq!([3_000, 5_000].map(|now| pace.bytes(100, now)), [16_000, 0]);
    }
}
