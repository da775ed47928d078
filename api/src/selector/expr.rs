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
