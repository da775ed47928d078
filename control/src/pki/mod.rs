//! Certificates: how they are made, renewed and rotated. No IO, and the time is an argument.
//!
//! [`Ca`] issues them. A network's CA rotates in [`RotationStep`]s, and [`Inventory::update`] says
//! what to write next so that the network's Secrets, or the files of `spanmq dev`, keep up.

mod authority;
mod ca;
mod ca_key;
mod inventory;
#[cfg(test)]
mod tests;

pub use self::{
    authority::{Files, RotationStep, Source},
    ca::{Ca, Error, PemPair, expiry},
    inventory::{DesiredCertificates, Inventory, Location, RotationWait, Update},
};
