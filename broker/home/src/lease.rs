//! What the lease of a token says.

use std::collections::BTreeMap;

use spanmq_api::v1::TokenRange;

use super::offsets::{Offsets, Span};

/// From the top: the home (16 bits), the queue (24), the home's boot (8), and the queue's
/// [`Returns`] (16). So a message's next delivery has another lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease(pub u64);

impl Lease {
    pub const MAX_QUEUE: u32 = (1 << 24) - 1;

    pub fn new(home: u32, queue: u32, boot: u64, returns: u16) -> Self {
        Self(
            u64::from(home) << 48
                | u64::from(queue) << 24
                | (boot & 0xff) << 16
                | u64::from(returns),
        )
    }

    pub fn home(self) -> u32 {
        (self.0 >> 48) as u32
    }

    /// No queue has the number zero.
    pub fn queue(self) -> u32 {
        (self.0 >> 24) as u32 & Self::MAX_QUEUE
    }

    /// The home and the queue together.
    pub fn origin(self) -> u64 {
        self.0 >> 24
    }

    pub fn is_from(self, boot: u64) -> bool {
        self.0 >> 16 & 0xff == boot & 0xff
    }

    pub fn range(self, span: &Span) -> TokenRange {
        TokenRange {
            lease: self.0,
            first_offset: span.start,
            count: (span.end - span.start) as u32,
        }
    }
}

pub fn span_of(range: &TokenRange) -> Span {
    range.first_offset..range.first_offset.saturating_add(range.count.into())
}

/// A count that moves on whenever a queue takes deliveries back. It wraps, so for each message it
/// skips the values that the message has been out under. They are kept by their high byte, an era.
#[derive(Default)]
pub struct Returns {
    count: u16,
    returned: Offsets,
    by_era: BTreeMap<u8, Offsets>,
}

impl Returns {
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

    pub fn forget(&mut self, span: &Span) {
        if self.returned.remove(span.clone()) > 0 {
            self.by_era.retain(|_, used| used.remove(span.clone()) == 0 || !used.is_empty());
        }
    }
}
