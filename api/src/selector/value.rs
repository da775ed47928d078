//! What a part of a selector evaluates to.

use std::rc::Rc;

#[derive(Clone)]
pub(super) enum Value<'a> {
    Flag(bool),
    Integer(i64),
    Number(f64),
    Text(&'a str),
    /// An ID or a destination, in both of its spellings. It is whichever a condition asks for.
    Name(Rc<[String; 2]>),
    /// Bytes, or the result of arithmetic on what is not a number. Every comparison with it is false.
    Mismatch,
}

impl Value<'_> {
    pub fn number(&self) -> Option<f64> {
        match self {
            Self::Integer(integer) => Some(*integer as f64),
            Self::Number(number) => Some(*number),
            _ => None,
        }
    }

    /// Whether some spelling passes. `None` if this is not text.
    pub fn any_text(&self, test: impl Fn(&str) -> bool) -> Option<bool> {
        match self {
            Self::Text(text) => Some(test(text)),
            Self::Name(spellings) => Some(spellings.iter().any(|text| test(text))),
            _ => None,
        }
    }
}
