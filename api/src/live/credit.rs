//! How much a live subscriber that pulls or confirms may be given.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::xxh3_64;

use crate::{
    Destination, Error, Token, check_tokens,
    checks::invalid,
    internal::v1::Ids,
    limits::DEFAULT_PREFETCH,
    v1::{Action, Drained, Pull, Settle, Settled, Subscribe, TokenRange},
};

const MAX_UNCONFIRMED: u32 = 65_536;

/// What has happened to some of a live subscriber's messages.
#[derive(Clone, Copy)]
pub enum DeliveryEvent {
    /// Handed to a subscriber that owes no confirmation.
    Delivered,
    /// Handed to one that owes a confirmation. One of the next two follows.
    Dispatched,
    Acknowledged,
    Returned,
}

/// Where deliveries are counted and traced. A sidecar passes `()`, which keeps nothing.
pub trait DeliveryStats {
    fn count(&mut self, _: &Destination, _: DeliveryEvent, _: Ids) {}
}

impl DeliveryStats for () {}

/// What a subscriber has pulled, and the deliveries that it has yet to confirm.
pub struct Credit {
    /// Set with prefetch 0: what is left of the last pull.
    pull: Option<Pull>,
    /// Set if it confirms.
    prefetch: Option<u32>,
    /// Its top 16 bits, where a stored delivery names its home, are zero.
    lease: u64,
    next_offset: u64,
    unconfirmed: BTreeMap<u64, (Destination, Ids)>,
}

impl Credit {
    pub fn new(subscribe: &Subscribe, stream_id: &str) -> Self {
        let prefetch = match subscribe.prefetch.unwrap_or(DEFAULT_PREFETCH) {
            0 => MAX_UNCONFIRMED,
            prefetch => prefetch.min(MAX_UNCONFIRMED),
        };
        Self {
            pull: (subscribe.prefetch == Some(0)).then(Pull::default),
            prefetch: subscribe.confirm.then_some(prefetch),
            lease: xxh3_64(stream_id.as_bytes()) >> 16,
            next_offset: 0,
            unconfirmed: BTreeMap::new(),
        }
    }

    #[inline]
    pub fn available(&self) -> u32 {
        let unpulled = self.pull.map_or(u32::MAX, |pull| pull.count);
        self.prefetch.map_or(unpulled, |most| unpulled.min(most - self.unconfirmed.len() as u32))
    }

    /// How many deliveries it holds, if it may hold no more.
    pub fn exhausted(&self) -> Option<u32> {
        self.prefetch.filter(|most| *most as usize == self.unconfirmed.len())
    }

    /// Counts deliveries, and returns their tokens if they are to be confirmed.
    pub fn spend(
        &mut self,
        stats: &mut impl DeliveryStats,
        to: &Destination,
        ids: Ids,
    ) -> Option<TokenRange> {
        let count = ids.count;
        if let Some(pull) = &mut self.pull {
            pull.count -= count;
        }
        if self.prefetch.is_none() {
            stats.count(to, DeliveryEvent::Delivered, ids);
            return None;
        }
        stats.count(to, DeliveryEvent::Dispatched, ids);
        let first_offset = self.next_offset;
        self.next_offset += u64::from(count);
        let one = |n| (to.clone(), Ids { first: ids.first.wrapping_add(n), count: 1, ..ids });
        self.unconfirmed.extend((0..count.into()).map(|n| (first_offset + n, one(n))));
        Some(TokenRange { lease: self.lease, first_offset, count })
    }

    pub fn pull(&mut self, pull: Pull) -> Result<(), Error> {
        *self.pull.as_mut().ok_or_else(|| invalid("a pull needs prefetch 0"))? = pull;
        Ok(())
    }

    /// Ends a pull that does not wait.
    pub fn take_drained(&mut self) -> Option<Drained> {
        let pull = self.pull.as_mut().filter(|pull| pull.no_wait)?;
        Some(Drained { id: std::mem::take(pull).id })
    }

    /// A live message is never delivered again, so a nack or a release only returns its credit.
    pub fn settle(
        &mut self,
        stats: &mut impl DeliveryStats,
        settle: Settle,
    ) -> Result<Option<Settled>, Error> {
        let (action, mut ranges) = (settle.action(), settle.ranges);
        for token in &settle.tokens {
            token.parse::<Token>()?.push_onto(&mut ranges);
        }
        check_tokens(&ranges)?;
        let mut stale = 0_u32;
        for range in ranges {
            let length = if range.lease == self.lease { range.count.into() } else { 0 };
            let offsets = range.first_offset..range.first_offset.saturating_add(length);
            let what = if action == Action::Ack {
                DeliveryEvent::Acknowledged
            } else {
                DeliveryEvent::Returned
            };
            let known = match action {
                Action::Extend => self.unconfirmed.range(offsets).count(),
                _ => (self.unconfirmed.extract_if(offsets, |_, _| true))
                    .inspect(|(_, (destination, ids))| stats.count(destination, what, *ids))
                    .count(),
            };
            stale = stale.saturating_add(range.count - known as u32);
        }
        Ok((settle.id != 0 || stale > 0).then_some(Settled { id: settle.id, stale }))
    }

    pub fn abandon(self, stats: &mut impl DeliveryStats) {
        self.unconfirmed
            .values()
            .for_each(|(destination, ids)| stats.count(destination, DeliveryEvent::Returned, *ids));
    }
}
