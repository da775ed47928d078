//! The Bloom filters of an archive's runs, laid side by side, so that one look tests 64 of them.

/// With these, a run that lacks an entry seems to have it once in 39,000 looks.
const BITS_PER_ENTRY: usize = 22;
const PROBES: u64 = 15;
/// How many entries a run has. It and the two above are part of the log's format.
pub const RUN_ENTRIES: usize = 1 << 15;
const BITS: usize = RUN_ENTRIES * BITS_PER_ENTRY;
const SLOTS: usize = u64::BITS as usize;

#[derive(Default)]
pub struct Filters(Vec<Group>);

/// Bit `n` of each word belongs to the run in slot `n`.
struct Group {
    words: Box<[u64]>,
    runs: [u64; SLOTS],
    used: u64,
}

fn probes(hash: u128) -> impl Iterator<Item = usize> {
    let mixed = xxhash_rust::xxh3::xxh3_128(&hash.to_le_bytes());
    let (start, step) = (mixed as u64, (mixed >> 64) as u64);
    (0..PROBES).map(move |n| {
        ((u128::from(start.wrapping_add(n.wrapping_mul(step))) * BITS as u128) >> 64) as usize
    })
}

/// The filter of one run, as the log has it.
pub fn filter_of(hashes: &[u128]) -> Vec<u8> {
    let mut filter = vec![0; BITS / 8];
    hashes.iter().copied().flat_map(probes).for_each(|bit| filter[bit / 8] |= 1 << (bit % 8));
    filter
}

impl Filters {
    pub fn memory_bytes(&self) -> usize {
        self.0.len() * BITS * size_of::<u64>()
    }

    /// A filter of the wrong size matches everything, and so hides nothing.
    pub fn insert(&mut self, run: u64, filter: &[u8]) {
        let at = self.0.iter().position(|group| group.used != u64::MAX).unwrap_or_else(|| {
            self.0.push(Group { words: vec![0; BITS].into(), runs: [0; SLOTS], used: 0 });
            self.0.len() - 1
        });
        let group = &mut self.0[at];
        let slot = group.used.trailing_ones();
        (group.runs[slot as usize], group.used) = (run, group.used | 1 << slot);
        let bytes =
            filter.iter().filter(|_| filter.len() == BITS / 8).chain(std::iter::repeat(&u8::MAX));
        for (words, byte) in group.words.as_chunks_mut::<8>().0.iter_mut().zip(bytes) {
            for (bit, word) in words.iter_mut().enumerate() {
                *word = *word & !(1 << slot) | u64::from(byte >> bit & 1) << slot;
            }
        }
    }

    pub fn retain(&mut self, is_kept: impl Fn(u64) -> bool) {
        self.0.retain_mut(|group| {
            for slot in (0..SLOTS).filter(|slot| !is_kept(group.runs[*slot])) {
                group.used &= !(1 << slot);
            }
            group.used != 0
        });
    }

    /// The runs that may have this entry.
    pub fn matches(&self, hash: u128) -> impl Iterator<Item = u64> {
        let mut bits = probes(hash);
        let bits: [usize; PROBES as usize] = std::array::from_fn(|_| bits.next().unwrap_or(0));
        self.0.iter().flat_map(move |group| {
            // Several at a time, so that the waits for memory overlap.
            let narrow = |left: u64, bits: &[usize]| {
                Some(bits.iter().fold(left, |left, bit| left & group.words[*bit]))
                    .filter(|left| *left != 0)
            };
            let mut left = bits.chunks(8).try_fold(group.used, narrow).unwrap_or(0);
            std::iter::from_fn(move || {
                let run = *group.runs.get(left.trailing_zeros() as usize)?;
                left &= left - 1;
                Some(run)
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Logs hold these bytes, so they must never change.
    #[test]
    fn a_filter_is_that_of_log_format_2() {
        let filter = filter_of(&[1, crate::archive::hash_of_series(7), u128::MAX]);
        assert_eq!(
            (filter.len(), xxhash_rust::xxh3::xxh3_64(&filter)),
            (90_112, 13_394_898_372_915_283_813)
        );
    }

    #[test]
    fn it_finds_every_entry_and_few_others_also_in_a_slot_that_is_used_again() {
        let entries =
            |run: u64| Vec::from_iter((0..RUN_ENTRIES as u128).map(|n| n << 64 | u128::from(run)));
        let mut filters = Filters::default();
        (0..3).for_each(|run| filters.insert(run, &filter_of(&entries(run))));
        filters.retain(|run| run != 1);
        filters.insert(3, &filter_of(&entries(3)));
        for run in [0, 2, 3] {
            assert!(entries(run).into_iter().all(|hash| filters.matches(hash).any(|it| it == run)));
        }
        let wrong = entries(1).into_iter().flat_map(|hash| filters.matches(hash)).count();
        assert!(wrong < 10, "{wrong}");
        filters.retain(|_| false);
        assert_eq!(filters.memory_bytes(), 0);
    }
}
