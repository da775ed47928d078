//! Tests on real processes: each starts its own network with `spanmq dev`.

mod access;
mod bad_folders;
mod bad_input;
mod client_reconnects;
mod client_worker;
mod commands;
mod consumers;
mod crashes;
mod flow;
mod harness;
mod limits;
mod moving;
mod names;
mod observing;
mod options;
mod replicas;
mod rewiring;
mod routing;
mod selectors;
mod sidecar;
mod stalled_clients;
mod stores;
mod stubs;
mod tls;
mod transactions;
