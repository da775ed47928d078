//! Admin calls, and what a broker says of itself.

mod memory;
mod merge;
pub mod queries;
pub mod status;
mod topology;
mod trace;
