//! Idempotency keys and the outcomes of commits, each remembered for a time.

use std::collections::{BTreeMap, btree_map};

use spanmq_api::{internal::v1::Remembered, v1::Refusal};

/// What an entry takes in memory, and in a checkpoint.
const ENTRY_BYTES: usize = 128;

/// Hashes of idempotency keys or of commit IDs, each with the uptime at which it expires.
#[derive(Default)]
pub struct DedupTable(BTreeMap<u128, Entry>);

/// Which of a commit's messages were duplicates, as the bits of a `Committed`; or why it failed.
pub type CommitOutcome = Result<Vec<u8>, Refusal>;

pub struct Entry {
    until_ms: u64,
    /// The digest of a commit's request. Zero if it is unknown.
    digest: u64,
    /// Unset for the usual outcome: a success with no duplicate.
    outcome: Option<Box<CommitOutcome>>,
}

impl Entry {
    /// Whether a request with this digest may be the one that was remembered.
    pub fn is_of(&self, digest: u64) -> bool {
        self.digest == 0 || self.digest == digest
    }

    pub fn outcome(&self) -> CommitOutcome {
        self.outcome.as_deref().cloned().unwrap_or(Ok(Vec::new()))
    }
}

/// The record of some idempotency keys.
pub fn remembered(keys: impl IntoIterator<Item = u128>, until_ms: u64) -> Remembered {
    grouped(keys.into_iter().map(|key| (key, 0)), until_ms)
}

pub fn remembered_commit(id: u128, digest: u64, until_ms: u64, was: CommitOutcome) -> Remembered {
    let plain = grouped([(id, digest)], until_ms);
    match was {
        Ok(duplicates) => Remembered { duplicates: duplicates.into(), ..plain },
        Err(Refusal { reason, message }) => Remembered { reason, message, ..plain },
    }
}

/// One record of hashes, each with its digest.
fn grouped(entries: impl IntoIterator<Item = (u128, u64)>, until_ms: u64) -> Remembered {
    let (hashes, mut digests): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
    if digests.iter().all(|digest| *digest == 0) {
        digests.clear();
    }
    let hashes = hashes.into_iter().flat_map(u128::to_le_bytes).collect();
    // Rounded up to a second, so that many entries share a record in a checkpoint.
    let until_ms = until_ms.div_ceil(1000).saturating_mul(1000);
    Remembered { hashes, digests, until_ms, ..Remembered::default() }
}

pub fn ungrouped(record: &Remembered) -> impl Iterator<Item = (u128, u64)> {
    let hashes = record.hashes.as_chunks().0.iter().map(|hash| u128::from_le_bytes(*hash));
    hashes.zip(record.digests.iter().copied().chain(std::iter::repeat(0)))
}

/// The part of a record that is about one hash.
pub fn only(record: &Remembered, hash: u128) -> Option<Remembered> {
    let Remembered { hashes, digests, .. } =
        grouped([ungrouped(record).find(|it| it.0 == hash)?], 0);
    Some(Remembered { hashes, digests, ..record.clone() })
}

fn save<'a>(entries: impl Iterator<Item = (&'a u128, &'a Entry)>) -> Vec<Remembered> {
    let (mut saved, mut by_time) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for (&hash, entry) in entries {
        let Entry { until_ms, digest, .. } = *entry;
        match entry.outcome {
            Some(_) => saved.push(remembered_commit(hash, digest, until_ms, entry.outcome())),
            None => by_time.entry(until_ms).or_default().push((hash, digest)),
        }
    }
    saved.extend(by_time.into_iter().map(|(until_ms, all)| grouped(all, until_ms)));
    saved
}

impl DedupTable {
    pub fn get(&self, hash: u128, uptime_ms: u64) -> Option<&Entry> {
        self.0.get(&hash).filter(|entry| uptime_ms < entry.until_ms)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn memory_bytes(&self) -> usize {
        self.0.len() * ENTRY_BYTES
    }

    /// Each hash, in order, with the time at which it expires.
    pub fn expiries(&self) -> impl Iterator<Item = (u128, u64)> {
        self.0.iter().map(|(hash, entry)| (*hash, entry.until_ms))
    }

    /// Forgets the entries that are in the archive now, unless they have changed since.
    pub fn archive(&mut self, records: &[Remembered]) {
        for record in records {
            for (hash, _) in ungrouped(record) {
                if let btree_map::Entry::Occupied(entry) = self.0.entry(hash)
                    && entry.get().until_ms <= record.until_ms
                {
                    entry.remove();
                }
            }
        }
    }

    pub fn insert(&mut self, record: Remembered) {
        let Remembered { until_ms, reason, message, duplicates, .. } = &record;
        let outcome = match reason.is_empty() {
            true => (!duplicates.is_empty()).then(|| Ok(duplicates.to_vec())),
            false => Some(Err(Refusal { reason: reason.clone(), message: message.clone() })),
        };
        for (hash, digest) in ungrouped(&record) {
            let outcome = outcome.clone().map(Box::new);
            self.0.insert(hash, Entry { until_ms: *until_ms, digest, outcome });
        }
    }

    pub fn forget(&mut self, uptime_ms: u64) {
        self.0.retain(|_, entry| uptime_ms < entry.until_ms);
    }

    pub fn save(&self) -> Vec<Remembered> {
        self.save_some(0, usize::MAX).0
    }

    /// Up to `most` entries from this hash on, and the hash that the rest starts at.
    pub fn save_some(&self, from: u128, most: usize) -> (Vec<Remembered>, Option<u128>) {
        let mut entries = self.0.range(from..);
        (save(entries.by_ref().take(most)), entries.next().map(|(hash, _)| *hash))
    }

    /// The entries of these hashes.
    pub fn save_these(&self, hashes: &[u128]) -> Vec<Remembered> {
        save(hashes.iter().filter_map(|hash| self.0.get_key_value(hash)))
    }

    /// What is new in another home's record, in this home's uptime.
    pub fn new_in(&self, theirs: Remembered, (then_ms, now_ms): (u64, u64)) -> Option<Remembered> {
        let left_ms = theirs.until_ms.checked_sub(then_ms)?;
        let new = ungrouped(&theirs).filter(|(hash, _)| self.get(*hash, now_ms).is_none());
        let new = grouped(new, now_ms.saturating_add(left_ms));
        let Remembered { hashes, digests, until_ms, .. } = new;
        let is_new = left_ms > 0 && !hashes.is_empty();
        is_new.then_some(Remembered { hashes, digests, until_ms, ..theirs })
    }
}
