//! A map that finds a key at once, and goes through its keys in order. The way of each message looks
//! its queue up dozens of times.

use std::{
    collections::BTreeSet,
    ops::{Index, RangeBounds},
};

use foldhash::HashMap;

pub struct IdMap<V> {
    by_id: HashMap<u32, V>,
    ids: BTreeSet<u32>,
}

impl<V> Default for IdMap<V> {
    fn default() -> Self {
        Self { by_id: HashMap::default(), ids: BTreeSet::new() }
    }
}

impl<V> IdMap<V> {
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn contains_key(&self, id: &u32) -> bool {
        self.by_id.contains_key(id)
    }

    #[inline]
    pub fn get(&self, id: &u32) -> Option<&V> {
        self.by_id.get(id)
    }

    #[inline]
    pub fn get_mut(&mut self, id: &u32) -> Option<&mut V> {
        self.by_id.get_mut(id)
    }

    pub fn insert(&mut self, id: u32, value: V) {
        self.ids.insert(id);
        self.by_id.insert(id, value);
    }

    pub fn remove(&mut self, id: &u32) -> Option<V> {
        self.ids.remove(id);
        self.by_id.remove(id)
    }

    pub fn keys(&self) -> impl Iterator<Item = &u32> {
        self.ids.iter()
    }

    pub fn range(&self, ids: impl RangeBounds<u32>) -> impl Iterator<Item = (&u32, &V)> {
        self.ids.range(ids).map(|id| (id, &self.by_id[id]))
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.ids.iter().map(|id| &self.by_id[id])
    }

    /// In no fixed order.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.by_id.values_mut()
    }
}

impl<V> Index<&u32> for IdMap<V> {
    type Output = V;

    #[inline]
    fn index(&self, id: &u32) -> &V {
        &self.by_id[id]
    }
}
