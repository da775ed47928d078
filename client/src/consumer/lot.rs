//! A batch in the application's hands.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use spanmq_api::{
    Token,
    v1::{Action, DeliveryBatch, TokenRange},
};

use super::{Settlement, Shared};
use crate::{Error, Reason, lock::lock};

/// The deliveries of a batch share this. Once the last is dropped, nothing can settle them, and
/// the consumer stops declaring them as held.
#[derive(Default)]
pub(crate) struct Lot {
    pub batch: DeliveryBatch,
    /// Unset where there is nothing to settle.
    consumer: Option<Arc<Shared>>,
    settled: Box<[AtomicBool]>,
}

impl Lot {
    pub(super) fn new(batch: DeliveryBatch, consumer: &Arc<Shared>) -> Self {
        let Some(tokens) = batch.tokens else { return Self::without_tokens(batch) };
        // Every message takes some bytes, whatever the count says.
        let count = batch.packed.len().min(tokens.count as usize);
        let settled = (0..count).map(|_| AtomicBool::new(false)).collect();
        Self { batch, consumer: Some(consumer.clone()), settled }
    }

    pub fn without_tokens(batch: DeliveryBatch) -> Self {
        Self { batch, ..Self::default() }
    }

    fn token(&self, index: usize) -> Option<Token> {
        let tokens = self.batch.tokens.filter(|_| index < self.settled.len())?;
        Some(Token { lease: tokens.lease, offset: tokens.first_offset.wrapping_add(index as u64) })
    }

    /// The token of a message that a home stores.
    pub fn stored_token(&self, index: usize) -> Option<Token> {
        let is_stored = lock(&self.consumer.as_ref()?.state).is_stored;
        self.token(index).filter(|_| is_stored)
    }

    pub fn settle(&self, index: usize, action: Action) -> Settlement {
        let (Some(consumer), Some(token)) = (&self.consumer, self.token(index)) else {
            return Settlement::done(Ok(()));
        };
        // Under the lock, so that a declaration finds the token here or among the settles.
        consumer.change(|state| {
            if let Some(error) = &state.ended {
                return Settlement::done(Err(error.clone()));
            }
            if self.settled[index].load(Relaxed) {
                let error = Error::new(Reason::StaleToken, "this delivery is settled already");
                return Settlement::done(Err(error));
            }
            if action == Action::Extend && state.settles.is_crowded() {
                let error = Error::new(Reason::LimitReached, "too many settles have no answer");
                return Settlement::done(Err(error));
            }
            self.settled[index].store(action != Action::Extend, Relaxed);
            Settlement::new(Some(state.settles.push(action, token)), consumer.timeout)
        })
    }

    /// For a delivery that needs no settle of its own.
    pub fn disown(&self, index: usize) {
        if let Some(settled) = self.settled.get(index) {
            settled.store(true, Relaxed);
        }
    }

    pub(super) fn unsettled(&self) -> impl Iterator<Item = Token> {
        let open = self.settled.iter().enumerate().filter(|(_, settled)| !settled.load(Relaxed));
        open.filter_map(|(index, _)| self.token(index))
    }

    /// Gives up the messages from this one on, which start at this byte.
    pub fn split_off(&self, index: usize, byte: usize) -> Option<DeliveryBatch> {
        let Token { lease, offset } = self.token(index)?;
        (index..self.settled.len()).for_each(|index| self.disown(index));
        let count = (self.settled.len() - index) as u32;
        Some(DeliveryBatch {
            first_sequence: self.batch.first_sequence.wrapping_add(index as u64),
            packed: self.batch.packed.slice(byte..),
            tokens: Some(TokenRange { lease, first_offset: offset, count }),
            ..self.batch.clone()
        })
    }
}
