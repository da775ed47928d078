//! Certificates: how they are made and checked. No IO, and the time is an argument.

mod ca;

pub use self::ca::{Ca, Error, Pair, expiry};
