//! Tokens and access rules.

mod reach;
mod rules;
mod tokens;
