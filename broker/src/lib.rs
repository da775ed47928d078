//! The spanmq broker: a core with no IO, and a shell that runs it on tokio. Not for
//! applications: any release may change it.

mod access;
mod checks;
mod clock_step;
mod core;
mod deadlines;
mod doctor;
mod home;
mod lock;
mod planted;
mod policy;
mod relay;
mod shell;
pub mod sidecar;
#[cfg(test)]
mod sim;
mod store;
mod trace;

#[cfg(any(test, feature = "fuzzing"))]
pub use home::fuzzing::check_log;
pub use shell::{Config, Meter, Readings, RunError, run};
pub use trace::DEFAULT_TRACE_STEPS;

pub use self::{core::Gauges, home::QueueGauges};
