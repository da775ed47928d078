//! A parsed selector.

use super::{field::Field, like::Like};

/// Chains are flat, so that only the nesting that the parser limits makes a tree deep.
#[derive(Clone, Debug)]
pub(super) enum Expr {
    Flag(bool),
    Integer(i64),
    Number(f64),
    Text(String),
    Header(String),
    Field(Field),
    Not(Box<Expr>),
    All(Vec<Expr>),
    Any(Vec<Expr>),
    Arithmetic(Box<Expr>, Vec<(char, Expr)>),
    Compare(Box<[Expr; 2]>, Comparison),
    In(Box<Expr>, Vec<Expr>),
    Like(Box<Expr>, Like),
    IsNull(Box<Expr>),
    /// Within it, a text that meets a number or a flag is read as one.
    Converting(Box<Expr>),
}

impl Expr {
    /// The text that a field must equal for this to be true, as far as is plain to see.
    pub fn required_text(&self, field: Field) -> Option<&str> {
        match self {
            Self::All(parts) => parts.iter().find_map(|part| part.required_text(field)),
            // A text that can be converted also equals a header of another type.
            Self::Converting(inner) => inner.required_text(field).filter(|text| {
                text.parse::<f64>().is_err() && text.to_ascii_lowercase().parse::<bool>().is_err()
            }),
            Self::Any(parts) if parts.len() == 1 => parts[0].required_text(field),
            Self::Compare(sides, Comparison::Equal) => match &**sides {
                [Self::Field(it), Self::Text(text)] | [Self::Text(text), Self::Field(it)] => {
                    (*it == field).then_some(text)
                }
                _ => None,
            },
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}
