//! Tests on real processes: each starts its own network with `spanmq dev`.

mod bad_folders;
mod bad_input;
mod clients;
mod commands;
mod consumers;
mod crashes;
mod dev;
mod failover;
mod flow;
mod harness;
mod limits;
mod options;
mod queue_commands;
mod rebuilding;
mod replicas;
mod rewiring;
mod routing;
mod sidecar;
mod sidecar_failover;
mod sidecar_flow;
mod silence;
mod stores;
mod stranding;
mod stubs;
mod transactions;
