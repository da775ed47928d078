//! What a home does for administrators and for metrics.

pub mod backup;
pub mod browse;
pub mod commands;
pub mod doctor;
mod edit;
pub mod gauges;
mod progress;
mod purge;
pub mod redrive;
pub mod scans;
