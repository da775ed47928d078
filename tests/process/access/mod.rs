//! Tokens and access rules.

mod expiry;
mod metrics;
mod quotas;
mod reach;
mod rules;
mod teams;
mod tokens;
