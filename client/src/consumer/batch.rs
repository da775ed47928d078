//! A batch in the application's hands, and how its deliveries are settled.

use std::sync::Arc;

use spanmq_api::{
    Token,
    v1::{Action, DeliveryBatch, TokenRange},
};

use super::{settles::Settlement, shared::Shared, tokens::BatchTokens};
use crate::{Error, Reason};

/// The deliveries of a batch share this. Once the last is dropped, nothing can settle them, and
/// the consumer stops declaring them as held.
#[derive(Default)]
pub(super) struct ReceivedBatch {
    pub wire: DeliveryBatch,
    /// Unset where there is nothing to settle.
    held: Option<(Arc<BatchTokens>, Arc<Shared>)>,
}

impl ReceivedBatch {
    pub fn new(wire: DeliveryBatch, consumer: &Arc<Shared>) -> Self {
        let tokens = wire.tokens.map(|range| BatchTokens::new(range, wire.packed.len()));
        Self { wire, held: tokens.map(|tokens| (Arc::new(tokens), consumer.clone())) }
    }

    pub fn without_tokens(wire: DeliveryBatch) -> Self {
        Self { wire, held: None }
    }

    #[inline]
    pub fn tokens(&self) -> Option<&Arc<BatchTokens>> {
        self.held.as_ref().map(|(tokens, _)| tokens)
    }

    /// The token of a message that a home stores.
    pub fn stored_token(&self, index: usize) -> Option<Token> {
        self.held.as_ref().filter(|(_, consumer)| consumer.is_stored)?.0.get(index)
    }

    /// `key` gives the message's ordering key. It is called only where that matters.
    pub fn settle(
        &self,
        index: usize,
        action: Action,
        key: impl FnOnce() -> Option<String>,
    ) -> Settlement {
        let Some((tokens, consumer)) = &self.held else { return Settlement::done(Ok(())) };
        let Some(token) = tokens.get(index) else { return Settlement::done(Ok(())) };
        let may_be_passed =
            consumer.has_wide_window && matches!(action, Action::Nack | Action::Release);
        let key = may_be_passed.then(key).flatten();
        // Under the lock, so that a declaration finds the token here or among the settles.
        consumer.change(|state| {
            if let Some(error) = &state.ended {
                return Settlement::done(Err(error.clone()));
            }
            if tokens.is_settled(index) {
                let error = Error::new(Reason::StaleToken, "this delivery is settled already");
                return Settlement::done(Err(error));
            }
            if action != Action::Extend {
                tokens.mark_settled(index);
            } else if state.requests.has_too_many_settles() {
                let error = Error::new(Reason::LimitReached, "too many settles have no answer");
                return Settlement::done(Err(error));
            }
            let outcome = state.requests.settle(action, token);
            if let Some(key) = key {
                state.returned.add(key, token.offset, state.requests.last_id);
            }
            Settlement::new(Some(outcome), consumer.timeout)
        })
    }

    /// Gives up the messages from this one on, which start at this byte.
    pub fn split_off(&self, index: usize, byte: usize) -> Option<DeliveryBatch> {
        let tokens = self.tokens()?;
        let (Token { lease, offset }, end) = (tokens.get(index)?, tokens.range.count as usize);
        (index..end).for_each(|index| tokens.mark_settled(index));
        Some(DeliveryBatch {
            first_sequence: self.wire.first_sequence.wrapping_add(index as u64),
            packed: self.wire.packed.slice(byte..),
            tokens: Some(TokenRange { lease, first_offset: offset, count: (end - index) as u32 }),
            ..self.wire.clone()
        })
    }
}
