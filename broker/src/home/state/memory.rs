//! Idempotency keys and the outcomes of commits, each remembered for a time.

use std::collections::BTreeMap;

use spanmq_api::{internal::v1::Remembered, v1::Refusal};

const MAX_ENTRIES: usize = 2_000_000;

#[derive(Default)]
pub struct Memory(BTreeMap<u128, (u64, Option<Box<Refusal>>)>);

/// The time is rounded up to a second, so that many share a record in a checkpoint.
pub fn remembered(
    hashes: impl IntoIterator<Item = u128>,
    until_ms: u64,
    refusal: Option<Refusal>,
) -> Remembered {
    let Refusal { reason, message } = refusal.unwrap_or_default();
    let hashes = hashes.into_iter().flat_map(u128::to_le_bytes).collect();
    Remembered { hashes, until_ms: until_ms.div_ceil(1000).saturating_mul(1000), reason, message }
}

impl Memory {
    /// The outcome, if it is still remembered.
    pub fn get(&self, hash: u128, uptime_ms: u64) -> Option<Result<(), &Refusal>> {
        let (_, refusal) = self.0.get(&hash).filter(|(until_ms, _)| uptime_ms < *until_ms)?;
        Some(refusal.as_deref().map_or(Ok(()), Err))
    }

    pub fn is_full(&self) -> bool {
        self.0.len() >= MAX_ENTRIES
    }

    pub fn is_crowded(&self) -> bool {
        self.0.len() >= MAX_ENTRIES / 2
    }

    pub fn insert(&mut self, Remembered { hashes, until_ms, reason, message }: Remembered) {
        let refusal = (!reason.is_empty()).then(|| Box::new(Refusal { reason, message }));
        for hash in hashes.as_chunks().0 {
            self.0.insert(u128::from_le_bytes(*hash), (until_ms, refusal.clone()));
        }
    }

    pub fn forget(&mut self, uptime_ms: u64) {
        self.0.retain(|_, (until_ms, _)| uptime_ms < *until_ms);
    }

    pub fn save(&self) -> Vec<Remembered> {
        self.save_some(0, usize::MAX).0
    }

    /// Up to `most` entries from this hash on, and the hash that the rest starts at.
    pub fn save_some(&self, from: u128, most: usize) -> (Vec<Remembered>, Option<u128>) {
        let (mut saved, mut by_time) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        let mut entries = self.0.range(from..);
        for (hash, (until_ms, refusal)) in entries.by_ref().take(most) {
            match refusal.as_deref() {
                Some(refusal) => saved.push(remembered([*hash], *until_ms, Some(refusal.clone()))),
                None => by_time.entry(*until_ms).or_default().push(*hash),
            }
        }
        saved.extend(by_time.into_iter().map(|(until_ms, all)| remembered(all, until_ms, None)));
        (saved, entries.next().map(|(hash, _)| *hash))
    }

    /// What is new in another home's record, in this home's uptime.
    pub fn news_in(&self, theirs: Remembered, (then_ms, now_ms): (u64, u64)) -> Option<Remembered> {
        let Remembered { hashes, until_ms, reason, message } = theirs;
        let left_ms = until_ms.checked_sub(then_ms)?;
        let hashes = hashes.as_chunks().0.iter().map(|hash| u128::from_le_bytes(*hash));
        let new = hashes.filter(|hash| self.get(*hash, now_ms).is_none());
        let new =
            remembered(new, now_ms.saturating_add(left_ms), Some(Refusal { reason, message }));
        (left_ms > 0 && !new.hashes.is_empty()).then_some(new)
    }
}
