//! A message's ID is its series and its number there.

use std::fmt::Write;

use crate::{Error, Reason, internal::v1::Ids, limits::MAX_NAME_BYTES};

/// The ID of the message with this number in this series.
pub fn message_id(series: u64, sequence: u64) -> String {
    let mut id = String::with_capacity(32);
    id.extend(
        (0..16).rev().filter_map(|at| char::from_digit((series >> (4 * at)) as u32 & 15, 16)),
    );
    let _ = write!(id, "-{sequence}");
    id
}

/// The series and the number.
pub fn parse_message_id(text: &str) -> Result<(u64, u64), Error> {
    let parse = || {
        let (series, sequence) = text.split_once('-')?;
        let parts = (u64::from_str_radix(series, 16).ok()?, sequence.parse().ok()?);
        message_id(parts.0, parts.1).eq_ignore_ascii_case(text).then_some(parts)
    };
    parse().ok_or_else(|| {
        let shown = &text[..text.floor_char_boundary(MAX_NAME_BYTES)];
        let message = format!("{shown:?} is not a message ID, which looks like 5f0c3a9e71d2b846-1");
        Error::new(Reason::InvalidName, message)
    })
}

impl Ids {
    pub fn consecutive(series: u64, first: u64, count: u32) -> Self {
        Self { series, first, count, members: 0 }
    }

    /// Names messages with these ascending numbers, in few pieces however often the numbers skip.
    pub fn of(series: u64, numbers: impl IntoIterator<Item = u64>) -> impl Iterator<Item = Self> {
        let mut numbers = numbers.into_iter().peekable();
        std::iter::from_fn(move || {
            let mut ids = Self::consecutive(series, numbers.next()?, 1);
            while let Some(at) = numbers.peek().map(|next| next.wrapping_sub(ids.first)) {
                if ids.members != 0 || at != u64::from(ids.count) {
                    if at >= u32::BITS.into() || at < ids.reach().into() {
                        break;
                    }
                    ids.members = ids.members.max((1 << ids.count) - 1) | 1 << at;
                }
                ids.count += 1;
                numbers.next();
            }
            Some(ids)
        })
    }

    /// How many numbers there are from its first to its last.
    pub fn reach(&self) -> u32 {
        self.members.checked_ilog2().map_or(self.count, |last| last + 1)
    }

    pub fn contains(&self, series: u64, sequence: u64) -> bool {
        let at = sequence.wrapping_sub(self.first);
        self.series == series
            && at < self.reach().into()
            && (self.members == 0 || self.members >> at & 1 == 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_that_skip_are_named_exactly_and_in_few_pieces() {
        for step in 1..40 {
            let is_in = |number: &u64| number.is_multiple_of(step) || (100..150).contains(number);
            let pieces = Vec::from_iter(Ids::of(7, (1..320).filter(is_in)));
            for number in 1..320 {
                let found = pieces.iter().filter(|it| it.contains(7, number)).count();
                assert_eq!(found, usize::from(is_in(&number)), "{number} in steps of {step}");
            }
            let counted: u32 = pieces.iter().map(|it| it.count).sum();
            assert_eq!(counted as usize, (1..320).filter(is_in).count());
            assert!(pieces.len() <= 11);
        }
    }

    #[test]
    fn only_what_is_printed_as_an_id_is_read_as_one() {
        assert_eq!(parse_message_id(&message_id(10, u64::MAX)).unwrap(), (10, u64::MAX));
        for bad in ["", "a-1", "000000000000000a", "000000000000000a-+1", "000000000000000a-1-2"] {
            assert_eq!(parse_message_id(bad).unwrap_err().reason(), Reason::InvalidName, "{bad}");
        }
    }
}
