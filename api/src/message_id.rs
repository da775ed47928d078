//! A message's ID is its series and its number there.

use crate::{Error, Reason, internal::v1::Ids, limits::MAX_NAME_BYTES};

/// The ID of the message with this number in this series.
pub fn message_id(series: u64, sequence: u64) -> String {
    format!("{series:016x}-{sequence}")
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
    pub fn contains(&self, series: u64, sequence: u64) -> bool {
        self.series == series && sequence.wrapping_sub(self.first) < self.count.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_printed_as_an_id_is_read_as_one() {
        assert_eq!(parse_message_id(&message_id(10, u64::MAX)).unwrap(), (10, u64::MAX));
        for bad in ["", "a-1", "000000000000000a", "000000000000000a-+1", "000000000000000a-1-2"] {
            assert_eq!(parse_message_id(bad).unwrap_err().reason(), Reason::InvalidName, "{bad}");
        }
    }
}
