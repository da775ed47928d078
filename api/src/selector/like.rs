//! `LIKE` patterns, matched in one pass over the text with a bit for each place in the pattern.

use std::collections::BTreeMap;

/// Bit `n` of a state means that the pattern's first `n` characters, `%` aside, have matched.
#[derive(Clone, Debug)]
pub(super) struct Like {
    /// The places that each character can step from.
    steps: BTreeMap<char, Vec<u64>>,
    /// The places that any character can step from.
    steps_any: Vec<u64>,
    /// The places that have a `%`, and so can stay.
    stays: Vec<u64>,
    last: usize,
}

impl Like {
    /// `None` if the pattern ends in its escape character.
    pub fn new(pattern: &str, escape: Option<char>) -> Option<Self> {
        let none = vec![0; pattern.chars().count() / 64 + 1];
        let mut like =
            Self { steps: BTreeMap::new(), steps_any: none.clone(), stays: none.clone(), last: 0 };
        let mut chars = pattern.chars();
        while let Some(c) = chars.next() {
            let (places, width) = match c {
                _ if Some(c) == escape => {
                    (like.steps.entry(chars.next()?).or_insert_with(|| none.clone()), 1)
                }
                '%' => (&mut like.stays, 0),
                '_' => (&mut like.steps_any, 1),
                _ => (like.steps.entry(c).or_insert_with(|| none.clone()), 1),
            };
            places[like.last / 64] |= 1 << (like.last % 64);
            like.last += width;
        }
        Some(like)
    }

    pub fn matches(&self, text: &str) -> bool {
        let mut state = vec![0_u64; self.stays.len()];
        state[0] = 1;
        for c in text.chars() {
            let steps = self.steps.get(&c).unwrap_or(&self.steps_any);
            let (mut carry, mut alive) = (0, 0);
            for (index, word) in state.iter_mut().enumerate() {
                let stepping = *word & (steps[index] | self.steps_any[index]);
                *word = stepping << 1 | carry | *word & self.stays[index];
                carry = stepping >> 63;
                alive |= *word;
            }
            if alive == 0 {
                return false;
            }
        }
        state[self.last / 64] >> (self.last % 64) & 1 == 1
    }
}
