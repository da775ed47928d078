//! Tests on real processes: each starts its own network with `spanmq dev`.

mod bad_input;
mod clients;
mod commands;
mod dev;
mod failover;
mod flow;
mod harness;
mod routing;
mod stores;
mod stranding;
mod stubs;
