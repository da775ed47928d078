//! One time for each key, with the earliest at hand.

use std::collections::{BTreeMap, BTreeSet};

pub struct Deadlines<K> {
    by_key: BTreeMap<K, u64>,
    by_time: BTreeSet<(u64, K)>,
}

impl<K> Default for Deadlines<K> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), by_time: BTreeSet::new() }
    }
}

impl<K: Copy + Ord> Deadlines<K> {
    pub fn set(&mut self, key: K, due_ms: u64) {
        match self.by_key.insert(key, due_ms) {
            Some(old) if old == due_ms => return,
            Some(old) => _ = self.by_time.remove(&(old, key)),
            None => {}
        }
        self.by_time.insert((due_ms, key));
    }

    /// Sets the time unless the key has an earlier one.
    pub fn advance(&mut self, key: K, due_ms: u64) {
        if self.by_key.get(&key).is_none_or(|old| due_ms < *old) {
            self.set(key, due_ms);
        }
    }

    pub fn remove(&mut self, key: K) {
        if let Some(old) = self.by_key.remove(&key) {
            self.by_time.remove(&(old, key));
        }
    }

    pub fn next(&self) -> Option<u64> {
        self.by_time.first().map(|(due_ms, _)| *due_ms)
    }

    pub fn pop_due(&mut self, now_ms: u64) -> Option<K> {
        let (_, key) = *self.by_time.first().filter(|(due_ms, _)| *due_ms <= now_ms)?;
        self.remove(key);
        Some(key)
    }

    pub fn all(&self) -> &BTreeMap<K, u64> {
        &self.by_key
    }
}
