//! Tokens, passwords and access rules.

mod expiry;
mod metrics;
pub mod openwire;
mod passwords;
mod quotas;
mod reach;
mod rules;
mod teams;
mod tokens;
