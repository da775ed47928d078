//! Certificates: how they are made, renewed and rotated. No IO, and the time is an argument.
//!
//! [`Ca`] issues them. A network's CA rotates in [`RotationStep`]s, and [`Inventory::update`] says
//! what to write next so that the network's Secrets, or the files of `spanmq dev`, keep up.

mod authority;
mod ca;
mod ca_key;
mod inventory;
mod keys;
mod names;
mod stored_digest;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    authority::{Authority, will_do},
    keys::{NewKey, self_signed},
    names::{exposed_host, names_of},
    stored_digest::StoredDigest,
};
pub use self::{
    authority::{Files, RotationStep, Source},
    ca::{Ca, Error, PemPair, expiry},
    inventory::{DesiredCertificates, Inventory, Location, RotationWait, Update},
    names::{Holders, holders},
};
