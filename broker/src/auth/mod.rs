//! Finds whose a client is, by its ServiceAccount token or its password. What it may do is the
//! engine's to check.

mod authenticator;
mod jwt;
mod passwords;
mod refusals;
mod renewal;
mod review;

pub use self::{
    authenticator::Authenticator,
    refusals::Refusals,
    renewal::{EXPIRED, GRACE, StreamToken},
};
