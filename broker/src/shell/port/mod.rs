//! The client port, up to the services: who gets in, and how much each may hold.

pub mod connection;
pub mod door;
pub mod guard;
pub mod quota;
pub mod refusals;
pub mod stall;
pub mod tokens;
