//! Ordering keys: one consumer at a time for each, in order, and within that consumer's key window.
//!
//! Only keys that have messages out, or messages waiting behind those, take any memory.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
};

use foldhash::HashMap;

use crate::{
    offsets::Span,
    request::ConsumerId,
    state::{Backlog, MAX_RUN},
};

/// How many messages a queue passes over, for their keys' sake, to reach others.
const MAX_WAITING: usize = 1 << 18;

#[derive(Default)]
pub struct OrderingKeys {
    keys: HashMap<u64, Key>,
    /// Keys whose first waiting message their owner may be able to take, by that owner and offset.
    offers: BTreeMap<(ConsumerId, u64), u64>,
    /// The keys that are reserved, each after its owner.
    reserved: BTreeSet<(ConsumerId, u64)>,
    waiting: usize,
}

/// One key's consumer, and its messages that wait. While none is out, the first that waits is also
/// ready or delayed in the backlog, unless the key is reserved.
#[derive(Default)]
struct Key {
    owner: ConsumerId,
    /// The owner's key window.
    window: u32,
    out: u32,
    /// None is out, but the key sticks to its owner, and other consumers have gone past it.
    is_reserved: bool,
    waiting: BTreeSet<u64>,
}

impl Key {
    /// Its owner and the next message, if the owner may have that.
    fn offer(&self) -> Option<(ConsumerId, u64)> {
        let may_have = self.is_reserved || (1..self.window).contains(&self.out);
        may_have.then(|| Some((self.owner, *self.waiting.first()?)))?
    }

    fn reserved_for(&self) -> Option<ConsumerId> {
        self.is_reserved.then_some(self.owner)
    }
}

impl OrderingKeys {
    pub fn may_take(&self, key: u64, offset: u64, consumer: ConsumerId) -> bool {
        self.keys.get(&key).is_none_or(|key| {
            (key.out == 0 || key.owner == consumer && key.out < key.window)
                && key.waiting.first().is_none_or(|first| offset <= *first)
        })
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub fn is_free(&self, key: u64) -> bool {
        self.keys.get(&key).is_none_or(|key| key.out == 0)
    }

    /// Changes a key, and keeps the lists in step with it.
    fn change(&mut self, id: u64, change: impl FnOnce(&mut Key)) -> &Key {
        let key = self.keys.entry(id).or_default();
        let (offer, reserved_for, waiting) = (key.offer(), key.reserved_for(), key.waiting.len());
        change(key);
        if let Some(old) = offer.filter(|old| key.offer() != Some(*old)) {
            self.offers.remove(&old);
        }
        self.offers.extend(key.offer().map(|offer| (offer, id)));
        if reserved_for != key.reserved_for() {
            reserved_for.inspect(|owner| _ = self.reserved.remove(&(*owner, id)));
            self.reserved.extend(key.reserved_for().map(|owner| (owner, id)));
        }
        self.waiting = self.waiting + key.waiting.len() - waiting;
        key
    }

    /// The same, and then the next message is anybody's to take if none is out.
    fn change_and_promote(
        &mut self,
        id: u64,
        backlog: &mut Backlog,
        change: impl FnOnce(&mut Key),
    ) {
        let key = self.change(id, |key| {
            key.is_reserved = false;
            change(key);
        });
        match key.waiting.first() {
            _ if key.out > 0 => {}
            Some(&first) if backlog.delayed().contains(first) => {}
            Some(&first) => backlog.make_ready(first..first + 1),
            None => _ = self.keys.remove(&id),
        }
    }

    /// A message goes out to a consumer, which then owns its key.
    pub fn take(&mut self, id: u64, offset: u64, (consumer, window): (ConsumerId, u32)) {
        self.change(id, |key| {
            (key.owner, key.window, key.is_reserved) = (consumer, window, false);
            key.out += 1;
            key.waiting.remove(&offset);
        });
    }

    pub fn hand_over(&mut self, id: u64, (consumer, window): (ConsumerId, u32)) {
        if self.keys.contains_key(&id) {
            self.change(id, |key| (key.owner, key.window) = (consumer, window));
        }
    }

    pub fn can_wait(&self, id: u64, offset: u64) -> bool {
        self.waiting < MAX_WAITING
            || self.keys.get(&id).is_some_and(|key| key.waiting.contains(&offset))
    }

    /// Has a message wait behind the earlier ones of its key.
    pub fn wait(&mut self, id: u64, offset: u64) {
        self.change(id, |key| _ = key.waiting.insert(offset));
    }

    /// Has the first message of a key with none out wait for the consumer that the key sticks to.
    pub fn reserve(&mut self, id: u64, offset: u64, owner: ConsumerId) {
        self.change(id, |key| {
            (key.owner, key.is_reserved) = (owner, true);
            key.waiting.insert(offset);
        });
    }

    /// Makes what waits for these consumers anybody's to take.
    pub fn end_reservations(&mut self, of: RangeInclusive<ConsumerId>, backlog: &mut Backlog) {
        let within = (*of.start(), 0)..=(*of.end(), u64::MAX);
        while let Some(&(_, id)) = self.reserved.range(within.clone()).next() {
            self.change_and_promote(id, backlog, |_| {});
        }
    }

    /// A consumer for which a key is reserved.
    pub fn awaited(&self) -> Option<ConsumerId> {
        self.reserved.first().map(|(owner, _)| *owner)
    }

    /// A message is no longer out.
    pub fn release(&mut self, id: u64, backlog: &mut Backlog) {
        self.change_and_promote(id, backlog, |key| key.out = key.out.saturating_sub(1));
    }

    /// A message that was not out has been removed.
    pub fn forget(&mut self, id: u64, offset: u64, backlog: &mut Backlog) {
        if self.keys.get(&id).is_some_and(|key| key.waiting.contains(&offset)) {
            self.change_and_promote(id, backlog, |key| _ = key.waiting.remove(&offset));
        }
    }

    /// Every message that was not out has been removed.
    pub fn forget_all(&mut self) {
        self.keys.retain(|_, key| {
            key.waiting.clear();
            key.out > 0
        });
        self.offers.clear();
        self.reserved.clear();
        self.waiting = 0;
    }

    pub fn has_offers(&self) -> bool {
        !self.offers.is_empty()
    }

    /// Of this consumer's keys the one that has waited longest, and its next consecutive messages.
    pub fn offer(&mut self, consumer: ConsumerId, backlog: &Backlog) -> Option<(u64, Span)> {
        loop {
            let (&offer, &id) = self.offers.range((consumer, 0)..=(consumer, u64::MAX)).next()?;
            let waiting = self.keys.get(&id).into_iter().flat_map(|key| &key.waiting);
            let mut awake = waiting.take_while(|offset| !backlog.delayed().contains(**offset));
            if let Some(&first) = awake.next() {
                let next =
                    awake.zip(first + 1..first + MAX_RUN).take_while(|(a, b)| *a == b).count();
                return Some((id, first..first + 1 + next as u64));
            }
            self.offers.remove(&offer);
        }
    }

    /// A consumer cannot take the message at this offset, which it was offered. True if the key was
    /// reserved for it, and is now free.
    pub fn decline(
        &mut self,
        id: u64,
        (consumer, offset): (ConsumerId, u64),
        backlog: &mut Backlog,
    ) -> bool {
        self.offers.remove(&(consumer, offset));
        let was_reserved = self.reserved.contains(&(consumer, id));
        if was_reserved {
            self.change_and_promote(id, backlog, |_| {});
        }
        was_reserved
    }
}
