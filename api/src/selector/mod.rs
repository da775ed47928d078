//! JMS selectors: a subset of SQL-92 over a message's typed headers and its JMS fields.

mod dialect;
mod eval;
mod expr;
mod field;
mod like;
mod number;
mod parse;
#[cfg(test)]
mod tests;
mod value;

use std::{fmt, str::FromStr, sync::Arc};

pub use self::field::Candidate;
use self::{dialect::Dialect, expr::Expr, field::Field};
use crate::{Error, Reason, limits::MAX_SELECTOR_BYTES};

/// A checked selector, such as `region = 'eu' AND total > 100`. Cheap to clone.
///
/// An empty text selects every message.
#[derive(Clone, Debug)]
pub struct Selector(Arc<Checked>);

#[derive(Debug)]
struct Checked {
    text: String,
    expr: Expr,
    dialect: Dialect,
    /// A field that it reads and that changes with each delivery.
    delivery_field: Option<Field>,
}

impl Selector {
    /// The version of the language, to be stored with a new selector's text.
    pub const VERSION: u32 = 1;
    /// How the selector begins of the live subscription that brings a durable subscriber its
    /// transient messages. It is no sign of a mistake if that matches nothing.
    pub const TRANSIENT_AND: &str = "JMSDeliveryMode = 'NON_PERSISTENT' AND";

    /// Before a condition, this has a text read as the number or the flag that it meets.
    pub const CONVERTING: &str = parse::CONVERTING;

    /// Reads a selector that was stored with this version.
    pub fn stored(text: &str, version: u32) -> Result<Self, Error> {
        match version {
            0 => Self::parse(text, Dialect::Original),
            Self::VERSION => text.parse(),
            _ => {
                Err(refusal(format!("the selector is of version {version}, from a later release")))
            }
        }
    }

    /// Checks a subscriber's text on its way to a broker. It passes if any version allows it,
    /// since it may be that of a durable subscription which exists.
    pub fn check_syntax(text: &str) -> Result<(), Error> {
        let original = |error| Self::parse(text, Dialect::Original).map_err(|_| error);
        text.parse().or_else(original).map(drop)
    }

    /// Checks the selector of a new durable subscription.
    pub fn check_durable(&self) -> Result<(), Error> {
        let Some(field) = self.0.delivery_field else { return Ok(()) };
        Err(refusal(format!(
            "a durable subscription cannot select on {}: it chooses its messages as they are \
             published, before any delivery",
            field.name()
        )))
    }

    /// Whether the selector is true for a message; false and unknown both reject it.
    pub fn matches<'a>(&self, message: impl Into<Candidate<'a>>) -> bool {
        let (message, dialect) = (&message.into(), self.0.dialect);
        let scope = eval::Scope { message, dialect, converts: false };
        scope.truth(&self.0.expr) == Some(true)
    }

    /// The correlation ID that every message which it selects must have, if there is one.
    pub fn correlation_id(&self) -> Option<&str> {
        self.0.expr.required_text(Field::CorrelationId)
    }

    pub fn as_str(&self) -> &str {
        &self.0.text
    }

    fn parse(text: &str, dialect: Dialect) -> Result<Self, Error> {
        if text.len() > MAX_SELECTOR_BYTES {
            let bytes = text.len();
            return Err(refusal(format!(
                "the selector has {bytes} bytes and the limit is {MAX_SELECTOR_BYTES}"
            )));
        }
        let (expr, delivery_field) = parse::selector(text, dialect).map_err(|fault| {
            let (before, rest) = text.split_at(text.len() - fault.bytes_left);
            let position = before.chars().count() + 1;
            let near = match &rest[..rest.floor_char_boundary(20)] {
                "" => "the end".to_owned(),
                near => format!("{near:?}"),
            };
            refusal(format!("bad selector at position {position} ({near}): {}", fault.why))
        })?;
        Ok(Self(Arc::new(Checked { text: text.to_owned(), expr, dialect, delivery_field })))
    }
}

fn refusal(why: String) -> Error {
    Error::new(Reason::InvalidSelector, why)
}

impl FromStr for Selector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text, Dialect::Jms)
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
