//! Delivery tokens.

use std::{fmt, str::FromStr};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

use crate::{
    Error, Reason,
    limits::{MAX_PREFETCH, MAX_SETTLED_TOKENS},
    v1::TokenRange,
};

/// Settles one delivery. Applications see only its text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Token {
    /// As in [`TokenRange`].
    pub lease: u64,
    pub offset: u64,
}

impl Token {
    /// Adds this token to the last range if it follows that, and else as a range of its own.
    pub fn push_onto(self, ranges: &mut Vec<TokenRange>) {
        match ranges.last_mut() {
            Some(last)
                if last.lease == self.lease
                    && last.count < u32::MAX
                    && last.first_offset.checked_add(last.count.into()) == Some(self.offset) =>
            {
                last.count += 1;
            }
            _ => ranges.push(TokenRange { lease: self.lease, first_offset: self.offset, count: 1 }),
        }
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = u128::from(self.lease) << 64 | u128::from(self.offset);
        f.write_str(&URL_SAFE_NO_PAD.encode(number.to_be_bytes()))
    }
}

impl FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut bytes = [0; 16];
        if URL_SAFE_NO_PAD.decode_slice(text, &mut bytes) != Ok(bytes.len()) {
            let shown = &text[..text.floor_char_boundary(40)];
            return Err(Error::new(Reason::InvalidToken, format!("{shown:?} is not a token")));
        }
        let number = u128::from_be_bytes(bytes);
        Ok(Self { lease: (number >> 64) as u64, offset: number as u64 })
    }
}

/// The tokens of a request, as ranges in order and with no repeats.
pub fn parse_tokens(tokens: &[String]) -> Result<Vec<TokenRange>, Error> {
    if tokens.len() > MAX_PREFETCH as usize {
        let message = format!("one request settles at most {MAX_PREFETCH} tokens");
        return Err(Error::new(Reason::LimitReached, message));
    }
    let mut tokens = tokens.iter().map(|text| text.parse()).collect::<Result<Vec<Token>, _>>()?;
    tokens.sort_unstable();
    tokens.dedup();
    let mut ranges = Vec::new();
    tokens.into_iter().for_each(|token| token.push_onto(&mut ranges));
    Ok(ranges)
}

/// Refuses a settle that names too many tokens.
pub fn check_tokens(ranges: &[TokenRange]) -> Result<(), Error> {
    if ranges.iter().map(|range| u64::from(range.count)).sum::<u64>() <= MAX_SETTLED_TOKENS {
        return Ok(());
    }
    let message = format!("the limit of {MAX_SETTLED_TOKENS} tokens in one settle is reached");
    Err(Error::new(Reason::LimitReached, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_survives_its_text() {
        let token = Token { lease: 0x0002_0000_0701_0000, offset: u64::MAX };
        assert_eq!(token.to_string(), "AAIAAAcBAAD__________w");
        assert_eq!(token.to_string().parse(), Ok(token));
        for text in ["", "AAIA", "AAIAAAcBAAD__________wAAAA", "é"] {
            assert_eq!(text.parse::<Token>().unwrap_err().reason(), Reason::InvalidToken);
        }
    }

    #[test]
    fn neighbours_share_a_range() {
        let mut ranges = Vec::new();
        for (lease, offset) in [(1, 5), (1, 6), (2, 7), (2, u64::MAX), (2, 0)] {
            Token { lease, offset }.push_onto(&mut ranges);
        }
        assert_eq!(ranges.iter().map(|range| range.count).collect::<Vec<_>>(), [2, 1, 1, 1]);
    }
}
