//! The counters behind `spanmq stats`.

use spanmq_api::{Destination, Pattern, v1::Counters};

use crate::recent::Recent;

/// Destinations that are counted one by one. The totals cover all of them.
const COUNTED_DESTINATIONS: usize = 32_768;

/// What happened to some messages.
#[derive(Clone, Copy, Debug)]
pub enum Count {
    /// Taken in, from a producer or a bridge.
    Enqueued,
    /// Handed to a consumer that owes no confirmation.
    Delivered,
    /// Handed to a bridge.
    Forwarded,
    /// Handed to a consumer that owes a confirmation. One of the next two follows.
    Dispatched,
    Acknowledged,
    Returned,
    /// Of those dispatched, sent over a bridge.
    Relayed,
    /// A resent copy was dropped.
    Duplicate,
}

impl Count {
    fn apply(self, counters: &mut Counters, messages: u64) {
        match self {
            Self::Enqueued => counters.enqueue += messages,
            Self::Duplicate => counters.duplicates += messages,
            Self::Relayed => counters.forward += messages,
            Self::Dispatched => {
                counters.dispatch += messages;
                counters.inflight += messages;
            }
            Self::Returned => counters.inflight = counters.inflight.saturating_sub(messages),
            Self::Acknowledged => {
                counters.dequeue += messages;
                Self::Returned.apply(counters, messages);
            }
            Self::Delivered => {
                counters.dispatch += messages;
                counters.dequeue += messages;
            }
            Self::Forwarded => {
                counters.forward += messages;
                Self::Delivered.apply(counters, messages);
            }
        }
    }
}

#[derive(Default)]
pub struct Stats {
    /// Notices to live subscribers of what they may have missed.
    pub gaps: u64,
    pub total: Counters,
    by_destination: Recent<Destination, Counters, COUNTED_DESTINATIONS>,
}

impl Stats {
    pub fn add(&mut self, destination: &Destination, count: Count, messages: impl Into<u64>) {
        let messages = messages.into();
        count.apply(&mut self.total, messages);
        count.apply(self.by_destination.touch(destination), messages);
    }

    /// A restarted Ledger counts what it had dispatched again, as consumers claim it.
    pub fn forget_inflight(&mut self) {
        self.total.inflight = 0;
        self.by_destination.values_mut().for_each(|counters| counters.inflight = 0);
    }

    /// The counters of the destinations that match, or of all.
    pub fn read(&self, filter: Option<&Pattern>) -> Counters {
        let Some(filter) = filter else { return self.total };
        let mut sum = Counters::default();
        for (_, part) in self.by_destination.iter().filter(|(name, _)| filter.matches(name)) {
            sum.enqueue += part.enqueue;
            sum.dequeue += part.dequeue;
            sum.dispatch += part.dispatch;
            sum.forward += part.forward;
            sum.inflight += part.inflight;
            sum.duplicates += part.duplicates;
        }
        sum
    }
}
