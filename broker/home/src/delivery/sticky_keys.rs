//! Keys that stay with their consumer while it holds none of their messages, as JMS message groups do.
//!
//! This only chooses the consumer. Order is kept by the ordering keys, whatever is forgotten here.

use std::collections::{BTreeMap, BTreeSet};

use crate::request::ConsumerId;

/// For a whole home. Past it, the consumer with the most keys loses the one that it has had no
/// message of for longest, so that one queue's flood of keys costs the others none of theirs.
const MAX_KEYS: usize = 1 << 16;
/// About what one takes.
const KEY_BYTES: usize = 144;

/// A queue, and the hash of a key.
type QueueKey = (u32, u64);

#[derive(Clone, Copy)]
struct Assignment {
    owner: ConsumerId,
    /// Counts up with each delivery.
    used: u64,
    /// The offset of the message that brought the key to its owner.
    first: u64,
    /// That of the message with `last_of_key`, once it has gone out. Until then `u64::MAX`.
    last: u64,
}

#[derive(Default)]
pub struct StickyKeys {
    by_key: BTreeMap<QueueKey, Assignment>,
    by_use: BTreeMap<(ConsumerId, u64), QueueKey>,
    counts: BTreeMap<ConsumerId, usize>,
    by_count: BTreeSet<(usize, ConsumerId)>,
    last_used: u64,
}

impl StickyKeys {
    /// The consumer that this message is to go to, if there is one.
    pub fn owner(&self, key: QueueKey, offset: u64) -> Option<ConsumerId> {
        self.by_key.get(&key).filter(|it| offset <= it.last).map(|it| it.owner)
    }

    /// A message goes out to a consumer that keeps its keys. True if it brings the key there.
    pub fn assign(&mut self, key: QueueKey, offset: u64, is_last: bool, to: ConsumerId) -> bool {
        self.last_used += 1;
        let used = self.last_used;
        let mut assignment = match self.by_key.get(&key).copied() {
            Some(it) if it.owner == to && offset <= it.last => {
                self.by_use.remove(&(to, it.used));
                Assignment { used, ..it }
            }
            _ => {
                self.remove(key);
                self.make_room();
                self.recount(to, |count| count + 1);
                Assignment { owner: to, used, first: offset, last: u64::MAX }
            }
        };
        if is_last && offset >= assignment.first {
            assignment.last = offset;
        }
        self.by_key.insert(key, assignment);
        self.by_use.insert((to, used), key);
        assignment.first == offset
    }

    /// A message that was out has left its queue.
    pub fn removed(&mut self, key: QueueKey, offset: u64) {
        if self.by_key.get(&key).is_some_and(|it| it.last == offset) {
            self.remove(key);
        }
    }

    /// A consumer that never saw a key's first message has no claim to the key.
    pub fn returned_unseen(&mut self, key: QueueKey, offset: u64) {
        if self.by_key.get(&key).is_some_and(|it| it.first == offset) {
            self.remove(key);
        }
    }

    pub fn remove(&mut self, key: QueueKey) {
        if let Some(Assignment { owner, used, .. }) = self.by_key.remove(&key) {
            self.by_use.remove(&(owner, used));
            self.recount(owner, |count| count - 1);
        }
    }

    pub fn remove_all_of(&mut self, owner: ConsumerId) {
        for (_, key) in self.by_use.extract_if((owner, 0)..=(owner, u64::MAX), |_, _| true) {
            self.by_key.remove(&key);
        }
        self.recount(owner, |_| 0);
    }

    fn make_room(&mut self) {
        if self.by_key.len() >= MAX_KEYS
            && let Some(&(_, owner)) = self.by_count.last()
            && let Some((_, &oldest)) = self.by_use.range((owner, 0)..).next()
        {
            self.remove(oldest);
        }
    }

    fn recount(&mut self, owner: ConsumerId, change: impl FnOnce(usize) -> usize) {
        let before = self.counts.remove(&owner).unwrap_or(0);
        self.by_count.remove(&(before, owner));
        if let count @ 1.. = change(before) {
            self.counts.insert(owner, count);
            self.by_count.insert((count, owner));
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.by_key.len() * KEY_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_keys_costs_only_its_own_consumer_and_not_the_keys_that_are_in_use() {
        let (mut keys, quiet, busy) = (StickyKeys::default(), (1, 1), (2, 1));
        keys.assign(quiet, 0, false, 10);
        let flood = 2..3 * MAX_KEYS as u64;
        for key in flood.clone() {
            keys.assign((2, key), key, false, 20);
            if key % 1_000 == 2 {
                assert_eq!(keys.assign(busy, key, false, 20), key == 2);
            }
        }
        assert_eq!([keys.by_key.len(), keys.by_use.len()], [MAX_KEYS; 2]);
        let owners =
            [quiet, busy, (2, flood.start), (2, flood.end - 1)].map(|it| keys.owner(it, 0));
        assert_eq!(owners, [Some(10), Some(20), None, Some(20)]);

        keys.remove_all_of(20);
        keys.assign(quiet, 1, true, 10);
        keys.removed(quiet, 1);
        assert_eq!([keys.memory_bytes(), keys.by_use.len(), keys.by_count.len()], [0; 3]);
    }
}
