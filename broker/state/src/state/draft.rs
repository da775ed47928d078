//! A part of a checkpoint that is encoded a page at a time, while the state goes on changing.
//!
//! A change marks its page as stale. After two passes over the stale pages few are left, and the
//! checkpoint is finished in one turn.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
};

/// How many streams and chunks, or queues, a page has.
pub const PAGE_ENTRIES: usize = 128;
const PASSES: u8 = 2;

/// Encodes the entries from a key on, and below another if there is one. If they are more than a
/// page, it stops there and gives the key of the next.
pub trait Encode<K>: Fn(K, Option<K>, &mut Vec<u8>) -> Option<K> {}
impl<K, F: Fn(K, Option<K>, &mut Vec<u8>) -> Option<K>> Encode<K> for F {}

pub struct Draft<K> {
    /// Each by its first key. It reaches to the next.
    pages: BTreeMap<K, Vec<u8>>,
    stale: BTreeSet<K>,
    /// Where the pass has got to.
    next: K,
    passes: u8,
}

impl<K: Copy + Default + Ord> Default for Draft<K> {
    fn default() -> Self {
        let least = K::default();
        Self { pages: [(least, Vec::new())].into(), stale: [least].into(), next: least, passes: 0 }
    }
}

impl<K: Copy + Default + Ord> Draft<K> {
    /// Notes a change to the entries with these keys.
    pub fn touch(&mut self, keys: RangeInclusive<K>) {
        for (&first, _) in self.pages.range(..=keys.end()).rev() {
            self.stale.insert(first);
            if first <= *keys.start() {
                break;
            }
        }
    }

    /// Encodes one page. False once the passes are over.
    pub fn step(&mut self, encode: impl Encode<K>) -> bool {
        while self.passes < PASSES {
            if let Some(&first) = self.stale.range(self.next..).next() {
                match self.encode_page(first, &encode) {
                    Some(next) => self.next = next,
                    None => (self.next, self.passes) = (K::default(), self.passes + 1),
                }
                return true;
            }
            (self.next, self.passes) = (K::default(), self.passes + 1);
        }
        false
    }

    /// Encodes what is stale, and appends all pages. Says how many it encoded.
    pub fn finish(mut self, encode: impl Encode<K>, into: &mut Vec<u8>) -> u64 {
        let mut encoded = 0;
        while let Some(&first) = self.stale.first() {
            self.encode_page(first, &encode);
            encoded += 1;
        }
        into.reserve(self.pages.values().map(Vec::len).sum());
        self.pages.into_values().for_each(|page| into.extend(page));
        encoded
    }

    /// Gives the first key of the next page.
    fn encode_page(&mut self, first: K, encode: &impl Encode<K>) -> Option<K> {
        let (end, mut page) = (self.pages.range(first..).nth(1).map(|it| *it.0), Vec::new());
        let rest = encode(first, end, &mut page);
        page.shrink_to_fit();
        self.pages.insert(first, page);
        self.stale.remove(&first);
        self.pages.extend(rest.map(|rest| (rest, Vec::new())));
        self.stale.extend(rest);
        rest.or(end)
    }
}
