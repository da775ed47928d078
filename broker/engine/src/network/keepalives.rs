//! When keepalives are due, and how long a channel may go without one.

use std::collections::BTreeMap;

use super::channel::Channel;
use crate::plan::Wiring;

const KEEPALIVE_MS: u64 = 1_000;
/// Keepalives cost the square of a site's size, and link states that of the network's. So larger
/// ones send them less often.
const BROKERS_PER_STEP: usize = 32;
const FIRST_RETRY_MS: u64 = 20;
pub const UNREACHABLE_AFTER_KEEPALIVES: u64 = 3;

/// The period of what each of this many brokers tells all the others.
pub fn period_ms(brokers: usize) -> u64 {
    KEEPALIVE_MS * (brokers.saturating_sub(1) / BROKERS_PER_STEP).max(1) as u64
}

#[derive(Default)]
pub struct Keepalives {
    pub period_ms: u64,
    pub due_at: u64,
    /// When the channels that are not open get their next. They get them more often at first.
    pub retry_at: u64,
    pub retry_ms: u64,
    /// When a neighbour may have come or gone, which others wait to be told.
    pub review_at: u64,
}

impl Keepalives {
    pub fn follow(&mut self, wiring: &Wiring) {
        let mut sizes = BTreeMap::<_, usize>::new();
        wiring.plan().brokers.iter().for_each(|it| *sizes.entry(&it.site).or_default() += 1);
        self.period_ms = period_ms(sizes.into_values().max().unwrap_or(0));
    }

    pub fn hurry(&mut self, now: u64) {
        (self.due_at, self.retry_at, self.retry_ms) = (now, now, FIRST_RETRY_MS);
    }

    pub fn review_soon(&mut self) {
        self.review_at = 0;
    }

    pub fn next_at(&self) -> u64 {
        self.due_at.min(self.retry_at).min(self.review_at)
    }

    /// When a channel that hears no more is out of reach.
    pub fn lost_at(&self, channel: &Channel) -> u64 {
        channel.heard_at + UNREACHABLE_AFTER_KEEPALIVES * self.period_ms + channel.slack_ms()
    }
}
