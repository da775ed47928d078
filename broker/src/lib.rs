//! The spanmq broker: a core with no IO, and a shell that runs it on tokio.

mod core;
mod shell;
#[cfg(test)]
mod sim;

pub use shell::{Config, RunError, run};
