//! Admin calls, and what a broker says of itself.

mod memory;
mod merge;
pub mod queries;
mod sites;
pub mod status;
mod topology;
mod trace;
