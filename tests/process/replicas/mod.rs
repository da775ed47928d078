//! Brokers with several replicas.

mod failover;
mod rebuilding;
mod retained;
