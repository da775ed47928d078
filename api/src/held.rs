//! The deliveries that a consumer holds, as ranges of tokens.

use std::collections::BTreeMap;

use crate::{Lease, span_of, v1::TokenRange};

/// A set of tokens, as a map from a lease and the start of a span to its end.
/// No span is longer than a range can count.
#[derive(Default)]
pub struct HeldTokens(BTreeMap<(u64, u64), u64>);

impl HeldTokens {
    pub fn insert(&mut self, range: &TokenRange) {
        self.remove(range);
        let span = span_of(range);
        if !span.is_empty() {
            self.0.insert((range.lease, span.start), span.end);
        }
    }

    pub fn remove(&mut self, range: &TokenRange) {
        self.take(range);
    }

    /// Removes tokens, and says how many of them it had.
    pub fn take(&mut self, range: &TokenRange) -> u64 {
        let (lease, span, mut count) = (range.lease, span_of(range), 0);
        while !span.is_empty()
            && let Some((&(_, start), &end)) =
                self.0.range((lease, 0)..(lease, span.end)).next_back()
            && end > span.start
        {
            self.0.remove(&(lease, start));
            count += end.min(span.end) - start.max(span.start);
            if start < span.start {
                self.0.insert((lease, start), span.start);
            }
            if end > span.end {
                self.0.insert((lease, span.end), end);
            }
        }
        count
    }

    /// Forgets the lowest ranges, which are mostly the oldest, until no more than these are left.
    pub fn trim(&mut self, most_ranges: usize) {
        while self.0.len() > most_ranges {
            self.0.pop_first();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The ranges of one [`Lease::origin`].
    pub fn ranges_from(&self, origin: u64) -> impl Iterator<Item = TokenRange> {
        let from = self.0.range((origin << 24, 0)..);
        let ranges = from.map(|(&(lease, start), &end)| Lease(lease).range(&(start..end)));
        ranges.take_while(move |range| Lease(range.lease).origin() == origin)
    }

    pub fn ranges(&self) -> Vec<TokenRange> {
        self.0.iter().map(|(&(lease, start), &end)| Lease(lease).range(&(start..end))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removing_cuts_only_ranges_of_the_same_lease() {
        let mut held = HeldTokens::default();
        for (lease, span) in [(1, 0..10), (1, 10..20), (2, 0..20), (1, 8..12)] {
            held.insert(&Lease(lease).range(&span));
        }
        assert_eq!(held.take(&Lease(1).range(&(3..15))), 12);
        let left = [(1, 0..3), (1, 15..20), (2, 0..20)];
        assert_eq!(held.ranges(), left.map(|(lease, span)| Lease(lease).range(&span)));
    }
}
