//! The deliveries that each local consumer holds, to declare after a failover. They are kept in one
//! place because a unary call can settle them too, and its consumer's stream never hears of that.

use std::{
    collections::BTreeMap,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use spanmq_api::{HeldTokens, Lease, limits::MAX_PREFETCH, parse_tokens, v1::TokenRange};

use super::lock;

/// No consumer holds more. The rest timed out, or were settled without this sidecar.
const MAX_RANGES: usize = MAX_PREFETCH as usize;

/// A home, and a queue there.
type Queue = (u32, u32);

fn queue_of(range: &TokenRange) -> Queue {
    (Lease(range.lease).home(), Lease(range.lease).queue())
}

/// By queue, so that a call looks only at the consumers that may have its tokens.
#[derive(Default)]
pub struct Holdings {
    held: Mutex<BTreeMap<(Queue, u64), HeldTokens>>,
    consumers: AtomicU64,
}

impl Holdings {
    pub fn add_consumer(&self) -> Holding<'_> {
        Holding { all: self, key: (Queue::default(), self.consumers.fetch_add(1, Relaxed)) }
    }

    /// A unary call has settled these.
    pub fn forget(&self, tokens: &[String]) {
        let (ranges, mut all) = (parse_tokens(tokens).unwrap_or_default(), lock(&self.held));
        for range in &ranges {
            let consumers = (queue_of(range), 0)..=(queue_of(range), u64::MAX);
            all.range_mut(consumers).for_each(|(_, held)| held.remove(range));
        }
    }
}

/// One consumer's.
pub struct Holding<'a> {
    all: &'a Holdings,
    key: (Queue, u64),
}

impl Holding<'_> {
    pub fn insert(&mut self, range: &TokenRange) {
        let mut all = lock(&self.all.held);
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
        if let Some(held) = lock(&self.all.held).get_mut(&self.key) {
            ranges.iter().for_each(|range| held.remove(range));
        }
    }

    pub fn ranges(&self) -> Vec<TokenRange> {
        lock(&self.all.held).get(&self.key).map(HeldTokens::ranges).unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.all.held).get(&self.key).is_none_or(HeldTokens::is_empty)
    }
}

impl Drop for Holding<'_> {
    fn drop(&mut self) {
        lock(&self.all.held).remove(&self.key);
    }
}

#[cfg(test)]
mod tests {
    use spanmq_api::Token;

    use super::*;

    #[test]
    fn a_unary_call_takes_its_tokens_from_their_consumer_alone() {
        let holdings = Holdings::default();
        let [one, other] = [1, 2].map(|queue| Lease::new(1, queue, 0, 0));
        let (mut first, mut second) = (holdings.add_consumer(), holdings.add_consumer());
        first.insert(&one.range(&(0..3)));
        second.insert(&other.range(&(0..3)));
        holdings.forget(&[Token { lease: one.0, offset: 1 }.to_string()]);
        assert_eq!(first.ranges(), [one.range(&(0..1)), one.range(&(2..3))]);
        assert_eq!(second.ranges(), [other.range(&(0..3))]);
        drop((first, second));
        assert!(lock(&holdings.held).is_empty());
    }

    #[test]
    fn tokens_that_are_never_settled_here_do_not_pile_up() {
        let (holdings, lease) = (Holdings::default(), Lease::new(1, 1, 0, 0));
        let mut holding = holdings.add_consumer();
        (0..MAX_RANGES as u64 + 9).for_each(|n| holding.insert(&lease.range(&(n..n + 1))));
        let ranges = holding.ranges();
        assert_eq!((ranges.len(), ranges[0].first_offset), (MAX_RANGES, 9));
    }
}
