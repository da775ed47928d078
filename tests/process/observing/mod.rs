//! Seeing into a network.

mod console;
mod doctor;
mod metrics;
mod trace;
