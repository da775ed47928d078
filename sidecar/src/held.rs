//! The deliveries that each local consumer holds, to declare after a failover. They are kept in one
//! place because a unary call can settle them too, and its consumer's stream never hears of that.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;
use spanmq_api::{HeldTokens, Lease, limits::MAX_PREFETCH, parse_tokens, v1::TokenRange};

/// No consumer holds more. The rest timed out, or were settled without this sidecar.
const MAX_RANGES: usize = MAX_PREFETCH as usize;

/// A home and a queue there, as [`Lease::origin`] gives them.
type Queue = u64;

fn queue_of(range: &TokenRange) -> Queue {
    Lease(range.lease).origin()
}

/// By queue, so that a call looks only at the consumers that may have its tokens.
#[derive(Default)]
pub struct HeldByConsumers {
    held: Mutex<BTreeMap<(Queue, u64), HeldTokens>>,
    consumers: AtomicU64,
}

impl HeldByConsumers {
    pub fn add_consumer(&self) -> HeldByConsumer<'_> {
        HeldByConsumer { all: self, key: (Queue::default(), self.consumers.fetch_add(1, Relaxed)) }
    }

    /// A unary call has settled these.
    pub fn forget(&self, tokens: &[String]) {
        let (ranges, mut all) = (parse_tokens(tokens).unwrap_or_default(), self.held.lock());
        for range in &ranges {
            let consumers = (queue_of(range), 0)..=(queue_of(range), u64::MAX);
            all.range_mut(consumers).for_each(|(_, held)| held.remove(range));
        }
    }
}

/// One consumer's entry, which goes when this is dropped.
pub struct HeldByConsumer<'a> {
    all: &'a HeldByConsumers,
    key: (Queue, u64),
}

impl HeldByConsumer<'_> {
    pub fn insert(&mut self, range: &TokenRange) {
        let mut all = self.all.held.lock();
        if self.key.0 != queue_of(range) {
            let held = all.remove(&self.key).unwrap_or_default();
            self.key.0 = queue_of(range);
            all.insert(self.key, held);
        }
        let held = all.entry(self.key).or_default();
        held.insert(range);
        held.trim(MAX_RANGES);
    }

    pub fn remove(&mut self, ranges: &[TokenRange]) {
        if let Some(held) = self.all.held.lock().get_mut(&self.key) {
            ranges.iter().for_each(|range| held.remove(range));
        }
    }

    pub fn ranges(&self) -> Vec<TokenRange> {
        self.all.held.lock().get(&self.key).map(HeldTokens::ranges).unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.all.held.lock().get(&self.key).is_none_or(HeldTokens::is_empty)
    }
}

impl Drop for HeldByConsumer<'_> {
    fn drop(&mut self) {
        self.all.held.lock().remove(&self.key);
    }
}

#[cfg(test)]
mod tests {
    use spanmq_api::Token;

    use super::*;

    #[test]
    fn a_unary_call_takes_its_tokens_from_their_consumer_alone() {
        let all = HeldByConsumers::default();
        let [one, other] = [1, 2].map(|queue| Lease::new(1, queue, 0, 0));
        let (mut first, mut second) = (all.add_consumer(), all.add_consumer());
        first.insert(&one.range(&(0..3)));
        second.insert(&other.range(&(0..3)));
        all.forget(&[Token { lease: one.0, offset: 1 }.to_string()]);
        assert_eq!(first.ranges(), [one.range(&(0..1)), one.range(&(2..3))]);
        assert_eq!(second.ranges(), [other.range(&(0..3))]);
        drop((first, second));
        assert!(all.held.lock().is_empty());
    }

    #[test]
    fn tokens_that_are_never_settled_here_do_not_pile_up() {
        let (all, lease) = (HeldByConsumers::default(), Lease::new(1, 1, 0, 0));
        let mut held = all.add_consumer();
        (0..MAX_RANGES as u64 + 9).for_each(|n| held.insert(&lease.range(&(n..n + 1))));
        let ranges = held.ranges();
        assert_eq!((ranges.len(), ranges[0].first_offset), (MAX_RANGES, 9));
    }
}
