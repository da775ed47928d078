//! What brokers need to check ServiceAccount tokens: the cluster's keys, and its verdict on a
//! token whose key is not among them.

mod keys;
mod review;

pub use self::{keys::read_keys, review::TokenReviewer};
