//! The versions of the selector language.

/// The rules that a selector is read by. A replay of the log applies a durable subscription's
/// selector again and must choose the same messages, so a stored one keeps its dialect for good.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Dialect {
    /// Version 0. It has three JMS fields, no octal, and its own results on unlike types.
    Original,
    Jms,
}
