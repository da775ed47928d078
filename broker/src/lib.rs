//! The spanmq broker: the engine on tokio. Not for applications: any release may change it.

mod lock;
mod shell;
pub mod sidecar;

pub use shell::{Config, Meter, Readings, RunError, run};
pub use spanmq_engine::{Gauges, trace::DEFAULT_TRACE_STEPS};
pub use spanmq_home::QueueGauges;
