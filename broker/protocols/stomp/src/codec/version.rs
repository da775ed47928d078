//! The versions of STOMP, which differ in what a header can say.

use std::borrow::Cow;

/// Stands for a character that a version cannot have in a header.
const REPLACEMENT: &[u8] = "\u{fffd}".as_bytes();

/// Until they have agreed on another, both sides write as in 1.0.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Version {
    #[default]
    V10,
    V11,
    V12,
}

impl Version {
    pub const ALL: [Self; 3] = [Self::V10, Self::V11, Self::V12];

    pub fn as_str(self) -> &'static str {
        ["1.0", "1.1", "1.2"][self as usize]
    }

    /// The highest of those in an `accept-version` header.
    pub fn among(accepted: &str) -> Option<Self> {
        Self::ALL.into_iter().rfind(|ours| accepted.split(',').any(|it| it.trim() == ours.as_str()))
    }

    /// Appends a header's name or value, in which nothing then ends a name, a line or a frame.
    pub(super) fn escape(self, text: &str, is_name: bool, to: &mut Vec<u8>) {
        let mut rest = text.as_bytes();
        while let Some(at) = rest.iter().position(|it| b"\0\n\r:\\".contains(it)) {
            to.extend_from_slice(&rest[..at]);
            to.extend_from_slice(match (rest[at], self) {
                (b'\\', Self::V10) => b"\\",
                (b':', Self::V10) if !is_name => b":",
                (_, Self::V10) => REPLACEMENT,
                (b'\\', _) => b"\\\\",
                (b':', _) => b"\\c",
                (b'\n', _) => b"\\n",
                // 1.1 allows a bare one, but some clients end a line there.
                (b'\r', Self::V12) => b"\\r",
                _ => REPLACEMENT,
            });
            rest = &rest[at + 1..];
        }
        to.extend_from_slice(rest);
    }

    /// `None` for an escape that is not defined.
    pub(super) fn unescape(self, text: &str) -> Option<Cow<'_, str>> {
        if self == Self::V10 || !text.contains('\\') {
            return Some(text.into());
        }
        let (mut plain, mut letters) = (String::with_capacity(text.len()), text.chars());
        while let Some(letter) = letters.next() {
            plain.push(match (letter == '\\').then(|| letters.next()) {
                None => letter,
                Some(Some('\\')) => '\\',
                Some(Some('c')) => ':',
                Some(Some('n')) => '\n',
                Some(Some('r')) => '\r',
                Some(_) => return None,
            });
        }
        Some(plain.into())
    }
}
