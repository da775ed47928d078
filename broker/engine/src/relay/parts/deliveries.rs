//! What the client has room for, and which of its parts' deliveries it therefore gets.

use spanmq_api::{
    Lease,
    internal::v1::Deliver,
    limits::{DEFAULT_RESPONSE_BYTES, MAX_PREFETCH},
    packed,
    v1::{DeliveryBatch, TokenRange},
};
use spanmq_home::batch_cost;

use super::{credit::Wanted, state::Parts};
use crate::relay::{
    consumer::{Consumer, WINDOW_BYTES},
    shared::{Caller, Shared},
};

impl Parts {
    pub(super) fn wanted(&self, consumer: &Consumer) -> Wanted {
        if !consumer.attached || consumer.has_quit || consumer.ending.is_some() || self.is_full {
            return Wanted::default();
        }
        let (pull, pulls) = (consumer.state.pull(), consumer.state.pulls());
        let (most, asked) = match pulls {
            true => (MAX_PREFETCH, pull.count),
            false => (consumer.state.subscribe.prefetch().min(MAX_PREFETCH), u32::MAX),
        };
        let most = if self.holds_suspect || self.has_suspect.is_some() { 1 } else { most };
        let messages = u64::from(most).saturating_sub(self.unsettled_count).min(asked.into());
        Wanted {
            messages,
            bytes: consumer.room_bytes(),
            listens: asked > 0,
            drain: pull.no_wait.then_some(consumer.pulls),
            waits_until_ms: pull.waits_until_ms,
            only_from: self.has_suspect,
        }
    }

    /// Lets go of what a unary receive has gathered. It goes back unseen when the receive ends.
    pub(super) fn drop_batches(&mut self, consumer: &mut Consumer) {
        for tokens in self.take_batches().iter().flat_map(|it| &it.tokens) {
            consumer.held.remove(tokens);
            self.count_off(tokens);
        }
    }

    /// How many messages of a part's delivery the client can be given.
    fn room_for(
        &mut self,
        (caller, consumer): (Caller, &mut Consumer),
        handle: u64,
        deliver: &Deliver,
    ) -> u64 {
        if let Caller::Call(_) = caller {
            if deliver.is_suspect {
                self.drop_batches(consumer);
            }
            let most_bytes = match consumer.state.subscribe.max_response_bytes {
                0 => DEFAULT_RESPONSE_BYTES as u64,
                bytes => bytes,
            };
            let bytes: u64 = self.batches.iter().chain(&deliver.batches).map(batch_cost).sum();
            self.is_full |= !self.batches.is_empty() && bytes > most_bytes.min(WINDOW_BYTES);
        }
        if deliver.is_suspect {
            self.has_suspect.get_or_insert(handle);
        }
        let is_held_back = self.has_suspect.is_some_and(|only| only != handle)
            || self.parts.get(&handle).is_none_or(|part| part.credit.releasing > 0)
            || consumer.unread_bytes > 2 * WINDOW_BYTES + consumer.most_extra_bytes;
        if is_held_back { 0 } else { self.wanted(consumer).messages }
    }

    /// Keeps the deliveries that the client has room for, and releases the rest.
    pub(super) fn accept(
        &mut self,
        cx: &mut Shared,
        (caller, consumer): (Caller, &mut Consumer),
        handle: u64,
        deliver: Deliver,
    ) {
        let mut room = self.room_for((caller, consumer), handle, &deliver);
        let (mut surplus, mut messages, mut bytes) = (Vec::new(), 0, 0);
        for mut batch in deliver.batches {
            let Some(all) = batch.tokens else { continue };
            (messages, bytes) = (messages + u64::from(all.count), bytes + batch_cost(&batch));
            let kept = TokenRange { count: u64::from(all.count).min(room) as u32, ..all };
            if kept.count < all.count {
                let first_offset = all.first_offset.saturating_add(kept.count.into());
                surplus.push(TokenRange { first_offset, count: all.count - kept.count, ..all });
                batch.packed = packed::split_to(&mut batch.packed, kept.count as usize);
            }
            if kept.count > 0 {
                room -= u64::from(kept.count);
                consumer.state.spend_pull(kept.count);
                consumer.held.insert(&kept);
                self.count_in(&kept);
                // A part that is being made was not surveyed. One that has moved must not take back
                // what its successor answers for.
                let origin = Lease(kept.lease).origin();
                if !self.origins.contains_key(&origin) {
                    self.adopt(cx, origin, handle);
                }
                self.batches.push(DeliveryBatch { tokens: Some(kept), ..batch });
                (self.holds_suspect, self.has_suspect) = (deliver.is_suspect, None);
            }
        }
        self.parts.entry(handle).and_modify(|part| part.credit.delivered(messages, bytes));
        if !surplus.is_empty() {
            self.release(cx, handle, surplus);
        }
    }
}
