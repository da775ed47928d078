//! Brokers as child processes, and files for Secrets: the platform of `spanmq dev` and `spanmq join`.

mod brokers;
mod child;
mod folder;
mod ports;
mod replica;
mod secrets;

pub use self::{
    brokers::LocalBrokers,
    folder::{ADDRESS_FILE, Folder, Owner},
    secrets::Secrets,
};
