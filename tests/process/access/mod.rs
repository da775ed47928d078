//! Tokens and access rules.

mod expiry;
mod metrics;
mod reach;
mod rules;
mod teams;
mod tokens;
