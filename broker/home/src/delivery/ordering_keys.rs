//! Ordering keys: one consumer at a time for each, in order, and within that consumer's key window.
//!
//! Only keys that have messages out, or messages waiting behind those, take any memory.

use std::collections::BTreeSet;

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
    /// Keys whose first waiting message their owner may be able to take.
    offers: BTreeSet<(ConsumerId, u64)>,
    waiting: usize,
}

/// One key's consumer, and its messages that wait. While none is out, the first that waits is also
/// ready or delayed in the backlog.
#[derive(Default)]
struct Key {
    owner: ConsumerId,
    /// The owner's key window.
    window: u32,
    out: u32,
    waiting: BTreeSet<u64>,
}

impl Key {
    /// Whether its owner may have the next one too.
    fn has_offer(&self) -> bool {
        (1..self.window).contains(&self.out) && !self.waiting.is_empty()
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

    /// A message goes out to a consumer, which then owns its key.
    pub fn take(&mut self, id: u64, offset: u64, (consumer, window): (ConsumerId, u32)) {
        let key = self.keys.entry(id).or_default();
        self.offers.remove(&(key.owner, id));
        (key.owner, key.window) = (consumer, window);
        key.out += 1;
        self.waiting -= usize::from(key.waiting.remove(&offset));
        self.offers.extend(key.has_offer().then_some((consumer, id)));
    }

    pub fn hand_over(&mut self, id: u64, (consumer, window): (ConsumerId, u32)) {
        if let Some(key) = self.keys.get_mut(&id) {
            self.offers.remove(&(key.owner, id));
            (key.owner, key.window) = (consumer, window);
            self.offers.extend(key.has_offer().then_some((consumer, id)));
        }
    }

    pub fn can_wait(&self, id: u64, offset: u64) -> bool {
        self.waiting < MAX_WAITING
            || self.keys.get(&id).is_some_and(|key| key.waiting.contains(&offset))
    }

    /// Has a message wait behind the earlier ones of its key.
    pub fn wait(&mut self, id: u64, offset: u64) {
        let key = self.keys.entry(id).or_default();
        self.waiting += usize::from(key.waiting.insert(offset));
        self.offers.extend(key.has_offer().then_some((key.owner, id)));
    }

    /// A message is no longer out.
    pub fn release(&mut self, id: u64, backlog: &mut Backlog) {
        if let Some(key) = self.keys.get_mut(&id) {
            key.out = key.out.saturating_sub(1);
            self.promote_next(id, backlog);
        }
    }

    /// A message that was not out has been removed.
    pub fn forget(&mut self, id: u64, offset: u64, backlog: &mut Backlog) {
        if self.keys.get_mut(&id).is_some_and(|key| key.waiting.remove(&offset)) {
            self.waiting -= 1;
            self.promote_next(id, backlog);
        }
    }

    /// Every message that was not out has been removed.
    pub fn forget_all(&mut self) {
        self.keys.retain(|_, key| {
            key.waiting.clear();
            key.out > 0
        });
        self.offers.clear();
        self.waiting = 0;
    }

    fn promote_next(&mut self, id: u64, backlog: &mut Backlog) {
        let Some(key) = self.keys.get(&id) else { return };
        if key.out > 0 {
            return self.offers.extend(key.has_offer().then_some((key.owner, id)));
        }
        self.offers.remove(&(key.owner, id));
        match key.waiting.first() {
            Some(&first) if !backlog.delayed().contains(first) => {
                backlog.make_ready(first..first + 1)
            }
            Some(_) => {}
            None => _ = self.keys.remove(&id),
        }
    }

    pub fn has_offers(&self) -> bool {
        !self.offers.is_empty()
    }

    /// A key that this consumer owns, and its next consecutive messages.
    pub fn offer(&mut self, consumer: ConsumerId, backlog: &Backlog) -> Option<(u64, Span)> {
        loop {
            let (_, id) = *self.offers.range((consumer, 0)..=(consumer, u64::MAX)).next()?;
            let waiting = self.keys.get(&id).into_iter().flat_map(|key| &key.waiting);
            let mut awake = waiting.take_while(|offset| !backlog.delayed().contains(**offset));
            if let Some(&first) = awake.next() {
                let next =
                    awake.zip(first + 1..first + MAX_RUN).take_while(|(a, b)| *a == b).count();
                return Some((id, first..first + 1 + next as u64));
            }
            self.decline(consumer, id);
        }
    }

    pub fn decline(&mut self, consumer: ConsumerId, id: u64) {
        self.offers.remove(&(consumer, id));
    }
}
