//! A batch in the application's hands.

use std::sync::{
    Arc,
    atomic::{AtomicU8, Ordering::Relaxed},
};

use spanmq_api::{
    Token,
    v1::{Action, DeliveryBatch, TokenRange},
};

use super::{Settlement, Shared};
use crate::{Error, Reason};

const SETTLED: u8 = 1;
/// The home has taken it back.
const REVOKED: u8 = 2;

/// The deliveries of a batch share this. Once the last is dropped, nothing can settle them, and
/// the consumer stops declaring them as held.
#[derive(Default)]
pub(crate) struct Lot {
    pub batch: DeliveryBatch,
    /// Unset where there is nothing to settle.
    consumer: Option<Arc<Shared>>,
    /// For each message that has a token.
    flags: Box<[AtomicU8]>,
}

impl Lot {
    pub(super) fn new(batch: DeliveryBatch, consumer: &Arc<Shared>) -> Self {
        let Some(tokens) = batch.tokens else { return Self::without_tokens(batch) };
        // Every message takes some bytes, whatever the count says.
        let count = batch.packed.len().min(tokens.count as usize);
        let flags = (0..count).map(|_| AtomicU8::new(0)).collect();
        Self { batch, consumer: Some(consumer.clone()), flags }
    }

    pub fn without_tokens(batch: DeliveryBatch) -> Self {
        Self { batch, ..Self::default() }
    }

    fn token(&self, index: usize) -> Option<Token> {
        let tokens = self.batch.tokens.filter(|_| index < self.flags.len())?;
        Some(Token { lease: tokens.lease, offset: tokens.first_offset.wrapping_add(index as u64) })
    }

    /// The token of a message that a home stores.
    pub fn stored_token(&self, index: usize) -> Option<Token> {
        let is_stored = self.consumer.as_ref()?.is_stored;
        self.token(index).filter(|_| is_stored)
    }

    /// `key` gives the message's ordering key. It is called only where that matters.
    pub fn settle(
        &self,
        index: usize,
        action: Action,
        key: impl FnOnce() -> Option<String>,
    ) -> Settlement {
        let (Some(consumer), Some(token)) = (&self.consumer, self.token(index)) else {
            return Settlement::done(Ok(()));
        };
        let may_be_passed =
            consumer.has_wide_window && matches!(action, Action::Nack | Action::Release);
        let key = may_be_passed.then(key).flatten();
        // Under the lock, so that a declaration finds the token here or among the settles.
        consumer.change(|state| {
            if let Some(error) = &state.ended {
                return Settlement::done(Err(error.clone()));
            }
            if self.has(index, SETTLED) {
                let error = Error::new(Reason::StaleToken, "this delivery is settled already");
                return Settlement::done(Err(error));
            }
            if action == Action::Extend && state.settles.is_crowded() {
                let error = Error::new(Reason::LimitReached, "too many settles have no answer");
                return Settlement::done(Err(error));
            }
            if action != Action::Extend {
                self.disown(index);
            }
            let verdict = state.settles.push(action, token);
            if let Some(key) = key {
                state.returned.add(key, token.offset, state.settles.last_id());
            }
            Settlement::new(Some(verdict), consumer.timeout)
        })
    }

    /// For a delivery that needs no settle of its own.
    pub fn disown(&self, index: usize) {
        if let Some(flags) = self.flags.get(index) {
            flags.fetch_or(SETTLED, Relaxed);
        }
    }

    /// Marks the message with this token, if it is one of these.
    pub(super) fn revoke(&self, token: Token) {
        let Some(first) = self.token(0).filter(|first| first.lease == token.lease) else { return };
        let index = usize::try_from(token.offset.wrapping_sub(first.offset)).ok();
        if let Some(flags) = index.and_then(|index| self.flags.get(index)) {
            flags.fetch_or(REVOKED, Relaxed);
        }
    }

    #[inline]
    pub fn is_revoked(&self, index: usize) -> bool {
        self.has(index, REVOKED)
    }

    /// Whether the consumer still holds this message, as far as it knows.
    pub fn is_held(&self, index: usize) -> bool {
        index < self.flags.len() && !self.has(index, SETTLED | REVOKED)
    }

    #[inline]
    fn has(&self, index: usize, any_of: u8) -> bool {
        self.flags.get(index).is_some_and(|flags| flags.load(Relaxed) & any_of != 0)
    }

    pub(super) fn unsettled(&self) -> impl Iterator<Item = Token> {
        let open = (0..self.flags.len()).filter(|index| self.is_held(*index));
        open.filter_map(|index| self.token(index))
    }

    /// Gives up the messages from this one on, which start at this byte.
    pub fn split_off(&self, index: usize, byte: usize) -> Option<DeliveryBatch> {
        let Token { lease, offset } = self.token(index)?;
        (index..self.flags.len()).for_each(|index| self.disown(index));
        let count = (self.flags.len() - index) as u32;
        Some(DeliveryBatch {
            first_sequence: self.batch.first_sequence.wrapping_add(index as u64),
            packed: self.batch.packed.slice(byte..),
            tokens: Some(TokenRange { lease, first_offset: offset, count }),
            ..self.batch.clone()
        })
    }
}
