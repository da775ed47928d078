//! Brokers with several replicas.

mod disks;
mod failover;
mod quorum;
mod rebuilding;
mod retained;
mod reverted;
mod scrubbing;
