//! A set of offsets that stays small whether it is one long run or every other offset.

use std::collections::VecDeque;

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

/// A bitmap that keeps only the blocks that have a member, and full ones that follow each other as
/// one. Queues change mostly at their ends, where that costs least.
#[derive(Clone, Debug, Default)]
pub struct Offsets {
    stretches: VecDeque<Stretch>,
    len: u64,
}

/// Blocks with the same bits. If there are several, they are full.
#[derive(Clone, Copy, Debug)]
struct Stretch {
    first: u64,
    end: u64,
    words: [u64; WORDS],
}

const FULL: [u64; WORDS] = [u64::MAX; WORDS];

impl Stretch {
    fn len(&self) -> u64 {
        (self.end - self.first)
            * self.words.iter().map(|word| u64::from(word.count_ones())).sum::<u64>()
    }

    /// Its members within a span of one block.
    fn bits(&self, block: u64, span: &Span) -> impl DoubleEndedIterator<Item = (u64, u64)> {
        let bits: [_; WORDS] = std::array::from_fn(|index| {
            (block * BLOCK + 64 * index as u64, self.words[index] & mask(block, index, span))
        });
        bits.into_iter().filter(|(_, bits)| *bits != 0)
    }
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

    /// The place of the first stretch that ends after this block.
    fn index(&self, block: u64) -> usize {
        match (self.stretches.front(), self.stretches.back()) {
            (Some(first), _) if block < first.end => 0,
            (_, Some(last)) if block >= last.first => {
                self.stretches.len() - usize::from(block < last.end)
            }
            _ => self.stretches.partition_point(|it| it.end <= block),
        }
    }

    fn stretch_of(&self, offset: u64) -> Option<&Stretch> {
        self.stretches.get(self.index(offset / BLOCK)).filter(|it| it.first <= offset / BLOCK)
    }

    pub fn contains(&self, offset: u64) -> bool {
        let word = |it: &Stretch| it.words[(offset % BLOCK / 64) as usize];
        self.stretch_of(offset).map_or(0, word) >> (offset % 64) & 1 == 1
    }

    /// Has no stretch reach over the start of this block, and gives the place of those from it on.
    fn cut_at(&mut self, block: u64) -> usize {
        let index = self.index(block);
        let Some(around) = self.stretches.get_mut(index).filter(|it| it.first < block) else {
            return index;
        };
        let before = Stretch { end: block, ..*around };
        around.first = block;
        self.stretches.insert(index, before);
        index + 1
    }

    /// Joins a stretch to the one before it, if both are full.
    fn join_at(&mut self, index: usize) {
        if let (Some(before), Some(&it)) =
            (self.stretches.get(index.wrapping_sub(1)), self.stretches.get(index))
            && before.end == it.first
            && [before.words, it.words] == [FULL; 2]
        {
            self.stretches[index - 1].end = it.end;
            self.stretches.remove(index);
        }
    }

    /// Adds or removes the part of a span that lies in one block.
    fn set_in_block(&mut self, block: u64, span: &Span, is_member: bool) {
        let mut index = self.index(block);
        let old = self.stretches.get(index).filter(|it| it.first <= block).copied();
        let mut words = old.map_or([0; WORDS], |it| it.words);
        let word_of =
            |offset: u64| (offset.saturating_sub(block * BLOCK).min(BLOCK - 1) / 64) as usize;
        let touched = word_of(span.start)..word_of(span.end - 1) + 1;
        for (at, word) in touched.clone().zip(&mut words[touched]) {
            let changed = mask(block, at, span) & if is_member { !*word } else { *word };
            let count = u64::from(changed.count_ones());
            *word ^= changed;
            self.len = if is_member { self.len + count } else { self.len - count };
        }
        match old {
            None if words == [0; WORDS] => return,
            None => {
                self.stretches.reserve_exact(usize::from(self.stretches.is_empty()));
                self.stretches.insert(index, Stretch { first: block, end: block + 1, words });
            }
            Some(old) if old.words == words => return,
            Some(old) => {
                if old.end - old.first > 1 {
                    self.cut_at(block + 1);
                    index = self.cut_at(block);
                }
                self.stretches[index].words = words;
            }
        }
        if words == [0; WORDS] {
            self.stretches.remove(index);
        } else if words == FULL {
            self.join_at(index + 1);
            self.join_at(index);
        }
    }

    fn set(&mut self, span: &Span, is_member: bool) {
        let (first, last) = (span.start / BLOCK, (span.end - 1) / BLOCK);
        self.set_in_block(first, span, is_member);
        if last > first + 1 {
            let (from, to) = (self.cut_at(first + 1), self.cut_at(last));
            self.len -= self.stretches.drain(from..to).map(|it| it.len()).sum::<u64>();
            if is_member {
                self.stretches.insert(from, Stretch { first: first + 1, end: last, words: FULL });
                self.len += (last - first - 1) * BLOCK;
                self.join_at(from + 1);
                self.join_at(from);
            }
        }
        if last > first {
            self.set_in_block(last, span, is_member);
        }
    }

    pub fn insert(&mut self, span: Span) {
        if !span.is_empty() {
            self.set(&span, true);
        }
    }

    /// Removes the members within a span, and returns how many there were.
    pub fn remove(&mut self, span: Span) -> u64 {
        let before = self.len;
        if before > 0 && !span.is_empty() {
            self.set(&span, false);
            if self.stretches.len() < self.stretches.capacity().div_ceil(8) {
                self.stretches.shrink_to(2 * self.stretches.len());
            }
        }
        before - self.len
    }

    pub fn first(&self, within: Span) -> Option<u64> {
        let block = within.start / BLOCK;
        let stretches = self.stretches.range(self.index(block)..);
        stretches.take_while(|it| it.first * BLOCK < within.end).find_map(|it| {
            let (base, bits) = it.bits(it.first.max(block), &within).next()?;
            Some(base + u64::from(bits.trailing_zeros()))
        })
    }

    pub fn last_below(&self, end: u64) -> Option<u64> {
        let block = end.checked_sub(1)? / BLOCK;
        let stretches = self.stretches.range(..self.stretches.len().min(self.index(block) + 1));
        stretches.rev().filter(|it| it.first <= block).find_map(|it| {
            let (base, bits) = it.bits(block.min(it.end - 1), &(0..end)).next_back()?;
            Some(base + u64::from(bits.ilog2()))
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
        while let Some(it) = self.stretch_of(end).filter(|_| end < limit) {
            let ones = match it.words {
                FULL => it.end * BLOCK - end,
                words => (words[(end % BLOCK / 64) as usize] >> (end % 64)).trailing_ones().into(),
            };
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
        self.stretches.iter().map(|it| (it.end - it.first) as usize).sum::<usize>()
            * 8
            * (WORDS + 1)
    }

    /// Block by block, as every release reads it.
    pub fn save(&self) -> SavedOffsets {
        let blocks = || {
            self.stretches.iter().flat_map(|it| (it.first..it.end).map(|block| (block, it.words)))
        };
        let (blocks, words) =
            (blocks().map(|it| it.0).collect(), blocks().flat_map(|it| it.1).collect());
        SavedOffsets { blocks, words, repeats: Vec::new() }
    }

    /// For a checkpoint.
    pub fn save_short(&self) -> SavedOffsets {
        SavedOffsets {
            blocks: self.stretches.iter().map(|it| it.first).collect(),
            words: self.stretches.iter().flat_map(|it| it.words).collect(),
            repeats: self.stretches.iter().map(|it| it.end - it.first - 1).collect(),
        }
    }

    pub fn restore(saved: SavedOffsets) -> Result<Self, String> {
        let (mut offsets, malformed) =
            (Self::default(), || "a set of offsets is malformed".to_owned());
        (saved.words.len() == WORDS * saved.blocks.len()).then_some(()).ok_or_else(malformed)?;
        let (words, repeats) =
            (saved.words.as_chunks::<WORDS>().0, saved.repeats.iter().chain(std::iter::repeat(&0)));
        for ((first, &words), &repeats) in saved.blocks.into_iter().zip(words).zip(repeats) {
            let last = check_number(first.saturating_add(repeats).saturating_mul(BLOCK))? / BLOCK;
            if offsets.stretches.back().is_some_and(|it| it.end > first)
                || repeats > 0 && words != FULL
            {
                return Err(malformed());
            }
            let stretch = Stretch { first, end: last + 1, words };
            offsets.len += stretch.len();
            offsets.stretches.extend((stretch.len() > 0).then_some(stretch));
            offsets.join_at(offsets.stretches.len().saturating_sub(1));
        }
        offsets.stretches.shrink_to_fit();
        Ok(offsets)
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
                let (start, scale) = (random.u64(..3000), random.u32(..12));
                start..start + random.u64(..1 << scale)
            };
            let (added, removed, seen) = (span(), span(), span());
            offsets.insert(added.clone());
            plain.extend(added);
            let gone = removed.clone().filter(|offset| plain.remove(offset)).count();
            assert_eq!(offsets.remove(removed), gone as u64);

            let saved = if random.bool() { offsets.save() } else { offsets.save_short() };
            offsets = Offsets::restore(saved).unwrap();
            assert_eq!(offsets.contains(seen.start), plain.contains(&seen.start));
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
    fn a_long_run_takes_no_more_than_a_short_one_however_it_is_made() {
        let mut offsets = Offsets::default();
        (0..100_000).for_each(|batch| offsets.insert(7 + batch * 100..7 + (batch + 1) * 100));
        (0..5_000).for_each(|offset| _ = offsets.remove(offset..offset + 1));
        assert_eq!((offsets.stretches.len(), offsets.len()), (3, 10_000_007 - 5_000));
    }

    #[test]
    fn a_span_that_ends_before_it_starts_removes_nothing() {
        let mut offsets = Offsets::from_iter(std::iter::once(0..2_000));
        let (start, end) = (1_500, 10);
        assert_eq!((offsets.remove(start..end), offsets.len()), (0, 2_000));
    }
}
