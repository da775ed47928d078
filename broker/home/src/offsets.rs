//! A set of offsets that stays small whether it is one long run or every other offset.

use std::collections::BTreeMap;

use spanmq_api::internal::v1::{self as proto, SavedOffsets};

pub type Span = std::ops::Range<u64>;

pub const EVERYTHING: Span = 0..u64::MAX;

const WORDS: usize = 4;
const BLOCK: u64 = 64 * WORDS as u64;

/// No count or offset that a home logs comes near this, so that sums of them cannot overflow.
const MAX_NUMBER: u64 = 1 << 63;

/// Checks that a number from the log is not too high.
pub fn check_number(number: u64) -> Result<u64, String> {
    (number < MAX_NUMBER).then_some(number).ok_or_else(|| format!("{number} is too high a number"))
}

pub fn length(span: &Span) -> u64 {
    span.end.saturating_sub(span.start)
}

/// What two spans have in common.
pub fn overlap(a: &Span, b: &Span) -> Span {
    a.start.max(b.start)..a.end.min(b.end)
}

pub fn saved_span(span: &Span) -> Option<proto::Span> {
    Some(proto::Span { start: span.start, count: length(span) })
}

pub fn span_from(saved: Option<proto::Span>) -> Span {
    saved.map_or(0..0, |span| span.start..span.start.saturating_add(span.count))
}

/// A bitmap that keeps only the blocks that have a member.
#[derive(Clone, Debug, Default)]
pub struct Offsets {
    blocks: BTreeMap<u64, [u64; WORDS]>,
    len: u64,
}

/// The bits of a block's word that lie in `span`.
fn mask(block: u64, word: usize, span: &Span) -> u64 {
    let base = block * BLOCK + 64 * word as u64;
    let below = |end: u64| match end.saturating_sub(base) {
        bits @ 0..64 => (1 << bits) - 1,
        _ => u64::MAX,
    };
    below(span.end) & !below(span.start)
}

impl Offsets {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn word(&self, offset: u64) -> u64 {
        self.blocks.get(&(offset / BLOCK)).map_or(0, |words| words[(offset % BLOCK / 64) as usize])
    }

    pub fn contains(&self, offset: u64) -> bool {
        self.word(offset) >> (offset % 64) & 1 == 1
    }

    pub fn insert(&mut self, span: Span) {
        if span.is_empty() {
            return;
        }
        for block in span.start / BLOCK..span.end.div_ceil(BLOCK) {
            for (index, word) in self.blocks.entry(block).or_default().iter_mut().enumerate() {
                let added = mask(block, index, &span) & !*word;
                self.len += u64::from(added.count_ones());
                *word |= added;
            }
        }
    }

    /// Removes the members within a span, and returns how many there were.
    pub fn remove(&mut self, span: Span) -> u64 {
        let (before, blocks) = (self.len, span.start / BLOCK..span.end.div_ceil(BLOCK));
        let clear = |block: &u64, words: &mut [u64; WORDS]| {
            for (index, word) in words.iter_mut().enumerate() {
                let removed = mask(*block, index, &span) & *word;
                self.len -= u64::from(removed.count_ones());
                *word &= !removed;
            }
            *words == [0; WORDS]
        };
        self.blocks.extract_if(blocks, clear).for_each(drop);
        before - self.len
    }

    pub fn first(&self, within: Span) -> Option<u64> {
        if within.is_empty() {
            return None;
        }
        let blocks = self.blocks.range(within.start / BLOCK..within.end.div_ceil(BLOCK));
        blocks.into_iter().find_map(|(&block, words)| {
            words.iter().enumerate().find_map(|(index, word)| {
                let bits = word & mask(block, index, &within);
                let bit = 64 * index as u64 + u64::from(bits.trailing_zeros());
                (bits != 0).then(|| block * BLOCK + bit)
            })
        })
    }

    pub fn last_below(&self, end: u64) -> Option<u64> {
        self.blocks.range(..end.div_ceil(BLOCK)).rev().find_map(|(&block, words)| {
            words.iter().enumerate().rev().find_map(|(index, word)| {
                let bit = (word & mask(block, index, &(0..end))).checked_ilog2()?;
                Some(block * BLOCK + 64 * index as u64 + u64::from(bit))
            })
        })
    }

    /// One past the highest member, or zero.
    pub fn end(&self) -> u64 {
        self.last_below(u64::MAX).map_or(0, |last| last + 1)
    }

    /// The first consecutive members within a span, and at most `max` of them.
    pub fn first_run(&self, within: Span, max: u64) -> Option<Span> {
        let start = self.first(within.clone())?;
        let (mut end, limit) = (start, within.end.min(start.saturating_add(max)));
        while end < limit {
            let ones = u64::from((self.word(end) >> (end % 64)).trailing_ones());
            end += ones;
            if ones == 0 || end % 64 != 0 {
                break;
            }
        }
        Some(start..end.min(limit))
    }

    pub fn runs(&self, mut within: Span) -> impl Iterator<Item = Span> {
        std::iter::from_fn(move || {
            let run = self.first_run(within.clone(), u64::MAX)?;
            within.start = run.end;
            Some(run)
        })
    }

    /// What lies before, between and after the runs. The first and the last may be empty.
    pub fn gaps(&self, within: Span) -> impl Iterator<Item = Span> {
        let (mut from, end) = (within.start, within.end);
        let runs = self.runs(within).chain(std::iter::once(end..end));
        runs.map(move |run| std::mem::replace(&mut from, run.end)..run.start)
    }

    /// The members that `other` has too.
    pub fn intersection(&self, other: &Self) -> Self {
        other.runs(EVERYTHING).flat_map(|run| self.runs(run)).collect()
    }

    /// The most that [`Self::save`] takes, encoded.
    pub fn saved_bytes(&self) -> usize {
        self.blocks.len() * 8 * (WORDS + 1)
    }

    pub fn save(&self) -> SavedOffsets {
        SavedOffsets {
            blocks: self.blocks.keys().copied().collect(),
            words: self.blocks.values().flatten().copied().collect(),
        }
    }

    pub fn restore(saved: SavedOffsets) -> Result<Self, String> {
        if saved.words.len() != WORDS * saved.blocks.len()
            || !saved.blocks.is_sorted_by(|a, b| a < b)
        {
            return Err("a set of offsets is malformed".into());
        }
        check_number(saved.blocks.last().map_or(0, |block| block.saturating_mul(BLOCK)))?;
        let len = saved.words.iter().map(|word| u64::from(word.count_ones())).sum();
        let words = saved.words.as_chunks::<WORDS>().0.iter().copied();
        Ok(Self { blocks: saved.blocks.into_iter().zip(words).collect(), len })
    }
}

impl FromIterator<Span> for Offsets {
    fn from_iter<I: IntoIterator<Item = Span>>(spans: I) -> Self {
        let mut offsets = Self::default();
        spans.into_iter().for_each(|span| offsets.insert(span));
        offsets
    }
}

/// Cuts a span wherever `class` changes.
pub fn runs_by<T: PartialEq>(
    span: Span,
    mut class: impl FnMut(u64) -> T,
) -> impl Iterator<Item = (Span, T)> {
    let mut classes = span.map(move |offset| (offset, class(offset))).peekable();
    std::iter::from_fn(move || {
        let (start, class) = classes.next()?;
        let mut end = start + 1;
        while classes.next_if(|(_, next)| *next == class).is_some() {
            end += 1;
        }
        Some((start..end, class))
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut offsets, mut plain) = (Offsets::default(), BTreeSet::new());
        for _ in 0..3000 {
            let mut span = || {
                let (start, scale) = (random.u64(..1500), random.u32(..10));
                start..start + random.u64(..1 << scale)
            };
            let (added, removed, seen) = (span(), span(), span());
            offsets.insert(added.clone());
            plain.extend(added);
            let gone = removed.clone().filter(|offset| plain.remove(offset)).count();
            assert_eq!(offsets.remove(removed), gone as u64);

            offsets = Offsets::restore(offsets.save()).unwrap();
            assert!(offsets.runs(seen.clone()).flatten().eq(plain.range(seen.clone()).copied()));
            assert!(
                offsets.runs(seen.clone()).all(|r| r.end == seen.end || !plain.contains(&r.end))
            );
            let absent = seen.clone().filter(|offset| !plain.contains(offset));
            assert!(offsets.gaps(seen.clone()).flatten().eq(absent));
            assert_eq!(offsets.last_below(seen.end), plain.range(..seen.end).next_back().copied());
            assert_eq!(offsets.len(), plain.len() as u64);
            assert_eq!(offsets.end(), plain.last().map_or(0, |last| last + 1));
        }
        assert_eq!(offsets.remove(EVERYTHING), plain.len() as u64);
    }

    #[test]
    fn a_span_that_ends_before_it_starts_removes_nothing() {
        let mut offsets = Offsets::from_iter(std::iter::once(0..2_000));
        let (start, end) = (1_500, 10);
        assert_eq!((offsets.remove(start..end), offsets.len()), (0, 2_000));
    }
}
