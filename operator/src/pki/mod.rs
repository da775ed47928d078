//! Certificates: how they are made, renewed and rotated. No IO, and the time is an argument.
//!
//! [`Ca`] issues them. A network's CA rotates in [`Step`]s, and [`Stock::review`] says what to
//! write next so that the network's Secrets, or the files of `spanmq dev`, keep up.

mod authority;
mod ca;
mod stock;
#[cfg(test)]
mod tests;

pub use self::{
    authority::Step,
    ca::{Ca, Error, Pair, expiry},
    stock::{Files, Place, Review, Stock, Wait, Wish},
};
