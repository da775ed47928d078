//! What the lease of a token says.

use std::ops::Range;

use crate::v1::TokenRange;

/// From the top: the home (16 bits), the queue (24), the home's boot (8), and a count of the times
/// that the queue has taken deliveries back (16). So a message's next delivery has another lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease(pub u64);

impl Lease {
    pub const MAX_QUEUE: u32 = (1 << 24) - 1;

    #[inline]
    pub fn new(home: u32, queue: u32, boot: u64, returns: u16) -> Self {
        Self(
            u64::from(home) << 48
                | u64::from(queue) << 24
                | (boot & 0xff) << 16
                | u64::from(returns),
        )
    }

    #[inline]
    pub fn home(self) -> u32 {
        (self.0 >> 48) as u32
    }

    /// No queue has the number zero.
    #[inline]
    pub fn queue(self) -> u32 {
        (self.0 >> 24) as u32 & Self::MAX_QUEUE
    }

    /// The home and the queue together.
    #[inline]
    pub fn origin(self) -> u64 {
        self.0 >> 24
    }

    #[inline]
    pub fn is_from(self, boot: u64) -> bool {
        self.0 >> 16 & 0xff == boot & 0xff
    }

    #[inline]
    pub fn range(self, span: &Range<u64>) -> TokenRange {
        TokenRange {
            lease: self.0,
            first_offset: span.start,
            count: (span.end - span.start) as u32,
        }
    }
}

/// The offsets of a range's tokens.
#[inline]
pub fn span_of(range: &TokenRange) -> Range<u64> {
    range.first_offset..range.first_offset.saturating_add(range.count.into())
}
