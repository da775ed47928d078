//! The client port below any protocol: which connections get in, where they go, and when they
//! have stalled.

mod accept;
mod accounts;
mod admission;
mod connection;
mod gateway;
mod proxy;
pub mod quota;
mod setup;
mod spool;
mod spooling;
pub mod stall;
mod warning;

pub use self::{
    accept::accept,
    accounts::Accounts,
    connection::{Connection, ConnectionInfo},
    gateway::Gateway,
    setup::{Port, Route},
    spool::{SPOOL_AFTER, Spool, Spooled},
    spooling::Spooling,
    warning::warn_of,
};
