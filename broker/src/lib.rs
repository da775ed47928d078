//! The spanmq broker: a core with no IO, and a shell that runs it on tokio.

mod access;
mod core;
mod home;
mod invalid;
mod planted;
mod relay;
mod shell;
pub mod sidecar;
#[cfg(test)]
mod sim;
mod store;

#[cfg(any(test, feature = "fuzzing"))]
pub use home::fuzzing::check_log;
pub use shell::{Config, RunError, run};
