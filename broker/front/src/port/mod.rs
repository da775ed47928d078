//! The client port below any protocol: which connections get in, where they go, and when they
//! have stalled.

mod accept;
mod connection;
mod proxy;
pub mod quota;
pub mod stall;

pub use self::{
    accept::{Route, accept},
    connection::{Connection, ConnectionInfo},
};
