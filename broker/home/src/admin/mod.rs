//! What a home does for administrators and for metrics.

pub mod backup;
pub mod commands;
pub mod doctor;
pub mod gauges;
pub mod redrive;
