//! Gives each delivery of a message another lease.

use std::collections::BTreeMap;

use spanmq_api::Lease;

use crate::offsets::{Offsets, Span};

/// A count that moves on whenever a queue takes deliveries back. It wraps, so for each message it
/// skips the values that the message has been out under. They are kept by their high byte, an era.
#[derive(Default)]
pub struct LeaseCounter {
    count: u16,
    returned: Offsets,
    by_era: BTreeMap<u8, Offsets>,
}

impl LeaseCounter {
    /// Notes that messages have come back from a delivery under this lease.
    pub fn note(&mut self, lease: Lease, span: Span) {
        self.count = self.count.wrapping_add(1);
        self.returned.insert(span.clone());
        self.by_era.entry((lease.0 >> 8) as u8).or_default().insert(span);
    }

    /// The value for a delivery of these messages.
    pub fn next_for(&mut self, span: &Span) -> u16 {
        if self.returned.first(span.clone()).is_some() {
            let is_unused = |count: &u16| {
                let used = self.by_era.get(&((count >> 8) as u8));
                used.is_none_or(|used| used.first(span.clone()).is_none())
            };
            match (0..256).map(|eras| self.count.wrapping_add(eras << 8)).find(is_unused) {
                Some(count) => self.count = count,
                // They have come back at least 256 times, so their oldest tokens are long spent.
                None => self.forget(span),
            }
        }
        self.count
    }

    pub fn is_unused(&self) -> bool {
        self.returned.is_empty()
    }

    pub fn forget(&mut self, span: &Span) {
        if self.returned.remove(span.clone()) > 0 {
            self.by_era.retain(|_, used| used.remove(span.clone()) == 0 || !used.is_empty());
        }
    }
}
