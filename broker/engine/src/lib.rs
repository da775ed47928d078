//! The broker without IO: inputs and the time go in, packets and effects come out. It owns no
//! socket, clock, file or random source, so whole networks of it can run in a simulator.
//!
//! Start at [`Supervisor`]. A message enters by `receiver`, crosses to other brokers by `fan_out`
//! and `network`, and leaves by `sender`.

mod admin;
mod boundary;
mod client_info;
mod context;
pub mod doctor;
mod eviction;
mod fan_out;
mod grants;
mod io;
mod network;
mod plan;
mod receiver;
mod recent;
pub mod relay;
mod selectors;
mod sender;
mod supervision;
mod supervisor;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod throttle;
pub mod trace;
mod wills;

pub use self::{
    admin::status::Gauges,
    io::{Actor, ClientId, Effect, Failure, Fatal, Input, Question, Reply},
    network::{BridgeQueue, QueueCaps, greeting, slack_ms},
    plan::{BrokerId, PlanError, Wiring},
    sender::{Store, UNDRAINED_BYTES},
    supervisor::Supervisor,
};
