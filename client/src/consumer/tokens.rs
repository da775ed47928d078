//! Which deliveries of a batch the consumer still holds.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use spanmq_api::{Token, v1::TokenRange};

const SETTLED: u8 = 1;
/// The home has taken the delivery back.
const REVOKED: u8 = 2;

/// The tokens of one batch, each with flags that any task may set.
pub(super) struct BatchTokens {
    pub range: TokenRange,
    flags: Box<[AtomicU8]>,
}

impl BatchTokens {
    /// Every message takes some of the batch's bytes, whatever the range's count says.
    pub fn new(range: TokenRange, batch_bytes: usize) -> Self {
        let count = range.count.min(batch_bytes.try_into().unwrap_or(u32::MAX));
        Self {
            range: TokenRange { count, ..range },
            flags: (0..count).map(|_| AtomicU8::new(0)).collect(),
        }
    }

    pub fn get(&self, index: usize) -> Option<Token> {
        let offset = self.range.first_offset.wrapping_add(index as u64);
        (index < self.flags.len()).then_some(Token { lease: self.range.lease, offset })
    }

    pub fn mark_settled(&self, index: usize) {
        self.flags.get(index).map(|flags| flags.fetch_or(SETTLED, Relaxed));
    }

    /// Marks the delivery with this token, if it is one of these.
    pub fn revoke(&self, token: Token) {
        let index = usize::try_from(token.offset.wrapping_sub(self.range.first_offset)).ok();
        let flags =
            index.and_then(|it| self.flags.get(it)).filter(|_| token.lease == self.range.lease);
        flags.map(|flags| flags.fetch_or(REVOKED, Relaxed));
    }

    pub fn is_settled(&self, index: usize) -> bool {
        self.has(index, SETTLED)
    }

    #[inline]
    pub fn is_revoked(&self, index: usize) -> bool {
        self.has(index, REVOKED)
    }

    /// Whether the consumer still holds this delivery, as far as it knows.
    pub fn is_held(&self, index: usize) -> bool {
        index < self.flags.len() && !self.has(index, SETTLED | REVOKED)
    }

    #[inline]
    fn has(&self, index: usize, any_of: u8) -> bool {
        self.flags.get(index).is_some_and(|flags| flags.load(Relaxed) & any_of != 0)
    }

    pub fn held(&self) -> impl Iterator<Item = Token> {
        (0..self.flags.len()).filter(|it| self.is_held(*it)).filter_map(|it| self.get(it))
    }
}
