//! What a home does for administrators and for metrics.

pub mod backup;
pub mod examine;
pub mod gauges;
pub mod queues;
pub mod redrive;
pub mod snapshots;
