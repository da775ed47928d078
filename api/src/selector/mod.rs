//! JMS selectors: a subset of SQL-92 over a message's typed headers.

mod eval;
mod like;
mod parse;
#[cfg(test)]
mod tests;

use std::{fmt, str::FromStr, sync::Arc};

use crate::{Error, Reason, limits::MAX_SELECTOR_BYTES, v1::Properties};

/// A checked selector, such as `region = 'eu' AND total > 100`. Cheap to clone.
///
/// An empty text selects every message.
#[derive(Clone, Debug)]
pub struct Selector(Arc<(String, Expr)>);

impl Selector {
    /// Whether the selector is true for a message; false and unknown both reject it.
    pub fn matches(&self, properties: &Properties) -> bool {
        eval::truth(&self.0.1, properties) == Some(true)
    }

    pub fn as_str(&self) -> &str {
        &self.0.0
    }
}

impl FromStr for Selector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let refuse = |why| Error::new(Reason::InvalidSelector, why);
        if text.len() > MAX_SELECTOR_BYTES {
            let bytes = text.len();
            return Err(refuse(format!(
                "the selector has {bytes} bytes and the limit is {MAX_SELECTOR_BYTES}"
            )));
        }
        let expr = parse::selector(text).map_err(|fault| {
            let (before, rest) = text.split_at(text.len() - fault.bytes_left);
            let position = before.chars().count() + 1;
            let near = match &rest[..rest.floor_char_boundary(20)] {
                "" => "the end".to_owned(),
                near => format!("{near:?}"),
            };
            refuse(format!("bad selector at position {position} ({near}): {}", fault.why))
        })?;
        Ok(Self(Arc::new((text.to_owned(), expr))))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// Chains are flat, so that only the nesting that the parser limits makes a tree deep.
#[derive(Clone, Debug)]
enum Expr {
    Flag(bool),
    Integer(i64),
    Number(f64),
    Text(String),
    Header(String),
    Not(Box<Expr>),
    All(Vec<Expr>),
    Any(Vec<Expr>),
    Arithmetic(Box<Expr>, Vec<(char, Expr)>),
    Compare(Box<[Expr; 2]>, Comparison),
    Between(Box<[Expr; 3]>),
    In(Box<Expr>, Vec<Expr>),
    Like(Box<Expr>, like::Like),
    IsNull(Box<Expr>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}
