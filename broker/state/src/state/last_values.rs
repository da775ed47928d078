//! Where the last message of each retained topic is. Memory has a hash of the name, and no more.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::xxh3_128;

use super::draft::{Draft, Encode, PAGE_ENTRIES};

/// The field of a checkpoint that has them, and the size of one there.
const TAG: u32 = 20;
const SAVED_BYTES: usize = 28;
/// What one takes in the tree.
const ENTRY_BYTES: usize = 48;
const HASH_BITS: u32 = 96;

/// A store's number, above the hash of a topic.
type Key = u128;

#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
pub struct LastValue {
    pub offset: u64,
    pub bytes: u32,
}

#[derive(Default)]
pub struct LastValues {
    by_key: BTreeMap<Key, LastValue>,
    /// Of a checkpoint that has begun.
    draft: Option<Draft<Key>>,
}

fn key(store: u32, topic: &[u8]) -> Key {
    Key::from(store) << HASH_BITS | xxh3_128(topic) >> (Key::BITS - HASH_BITS)
}

fn encoder(by_key: &BTreeMap<Key, LastValue>) -> impl Encode<Key> {
    |first, end: Option<Key>, page: &mut Vec<u8>| {
        let mut own =
            by_key.range(first..).take_while(|(key, _)| end.is_none_or(|end| **key < end));
        let mut saved = Vec::new();
        for (key, &LastValue { offset, bytes }) in own.by_ref().take(4 * PAGE_ENTRIES) {
            saved.extend(key.to_le_bytes());
            saved.extend(offset.to_le_bytes());
            saved.extend(bytes.to_le_bytes());
        }
        if !saved.is_empty() {
            prost::encoding::bytes::encode(TAG, &saved, page);
        }
        own.next().map(|(key, _)| *key)
    }
}

impl LastValues {
    pub fn get(&self, store: u32, topic: &[u8]) -> Option<LastValue> {
        self.by_key.get(&key(store, topic)).copied()
    }

    /// Returns the one before.
    pub(super) fn set(
        &mut self,
        store: u32,
        topic: &[u8],
        to: Option<LastValue>,
    ) -> Option<LastValue> {
        let key = key(store, topic);
        self.draft.iter_mut().for_each(|draft| draft.touch(key..=key));
        match to {
            Some(value) => self.by_key.insert(key, value),
            None => self.by_key.remove(&key),
        }
    }

    pub(super) fn delete(&mut self, store: u32) {
        let first = Key::from(store) << HASH_BITS;
        let all = first..=first + ((1 << HASH_BITS) - 1);
        self.draft.iter_mut().for_each(|draft| draft.touch(all.clone()));
        self.by_key.extract_if(all, |_, _| true).for_each(drop);
    }

    pub fn memory_bytes(&self) -> usize {
        self.by_key.len() * ENTRY_BYTES
    }

    pub(super) fn begin_draft(&mut self) {
        if !self.by_key.is_empty() {
            self.draft.get_or_insert_default();
        }
    }

    pub(super) fn draft_page(&mut self) -> bool {
        self.draft.as_mut().is_some_and(|draft| draft.step(encoder(&self.by_key)))
    }

    pub(super) fn finish_draft(&mut self, checkpoint: &mut Vec<u8>) -> u64 {
        let draft = self.draft.take().filter(|_| !self.by_key.is_empty());
        let draft = draft.or_else(|| (!self.by_key.is_empty()).then(Draft::default));
        draft.map_or(0, |draft| draft.finish(encoder(&self.by_key), checkpoint))
    }

    pub(super) fn restore(pages: &[bytes::Bytes]) -> Self {
        let entries = pages.iter().flat_map(|page| page.as_chunks::<SAVED_BYTES>().0);
        let mut by_key = BTreeMap::new();
        // One at a time, since collecting them would first make a copy of all.
        for mut saved in entries.map(|it| &it[..]) {
            use bytes::Buf;
            let key = saved.get_u128_le();
            by_key.insert(key, LastValue { offset: saved.get_u64_le(), bytes: saved.get_u32_le() });
        }
        Self { by_key, draft: None }
    }
}
