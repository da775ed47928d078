//! The spanmq broker: the engine on tokio, with its sockets, files, clock and replicas. Not for
//! applications: any release may change it.

mod auth;
mod backend;
mod bridge;
mod clock;
mod config;
mod control;
mod credentials;
mod data_dir;
mod dial;
mod driver;
mod inbox;
mod lifecycle;
mod meter;
mod peer_port;
mod process;
mod replica;
mod run;
mod sites;
mod status;
mod timings;
mod volume;

pub use spanmq_engine::{Gauges, trace::DEFAULT_TRACE_STEPS};
pub use spanmq_home::QueueGauges;

pub use self::{
    config::{Config, RunError},
    meter::{Meter, Readings},
    run::run,
};
