//! A map that forgets what has not been used for longest.

use std::{borrow::Borrow, hash::Hash, mem};

use foldhash::HashMap;

/// Keeps at least the last `KEEP` keys used, and at most twice as many.
pub struct Recent<K, V, const KEEP: usize> {
    young: HashMap<K, V>,
    old: HashMap<K, V>,
}

impl<K, V, const KEEP: usize> Default for Recent<K, V, KEEP> {
    fn default() -> Self {
        Self { young: HashMap::default(), old: HashMap::default() }
    }
}

impl<K: Hash + Eq + Clone, V: Default, const KEEP: usize> Recent<K, V, KEEP> {
    /// The value of a key, or the default if it is new or forgotten.
    pub fn touch(&mut self, key: &K) -> &mut V {
        if !self.young.contains_key(key) {
            let kept = self.old.remove(key).unwrap_or_default();
            if self.young.len() >= KEEP {
                self.old = mem::take(&mut self.young);
            }
            self.young.insert(key.clone(), kept);
        }
        self.young.get_mut(key).expect("it was there, or has just been put there")
    }

    /// The value of a key, if that has been used so lately that it needs no touch.
    pub fn fresh<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        self.young.get_mut(key)
    }

    /// Looks a key up, which does not count as a use.
    pub fn get(&self, key: &K) -> Option<&V> {
        self.young.get(key).or_else(|| self.old.get(key))
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.young.values_mut().chain(self.old.values_mut())
    }

    /// In no fixed order.
    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.young.iter().chain(&self.old)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_in_use_outlives_a_flood_of_others() {
        let mut recent = Recent::<u32, u32, 4>::default();
        for other in 1..100 {
            *recent.touch(&0) += 1;
            *recent.touch(&other) = 1;
            assert!(recent.iter().count() <= 8);
        }
        assert_eq!(*recent.touch(&0), 99);
        assert_eq!(*recent.touch(&1), 0);
    }
}
