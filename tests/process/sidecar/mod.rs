//! The sidecar.

mod api;
mod failover;
mod flow;
