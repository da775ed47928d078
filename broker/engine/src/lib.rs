//! The broker without IO: inputs and the time go in, packets and effects come out. It owns no
//! socket, clock, file or random source, so whole networks of it can run in a simulator.

mod client_info;
mod context;
pub mod doctor;
mod fan_out;
mod farewell;
mod gauges;
mod inquiry;
mod io;
mod network;
mod pattern_index;
mod plan;
mod receiver;
mod recent;
pub mod relay;
mod sender;
#[cfg(test)]
mod sim;
mod stats;
mod supervision;
mod supervisor;
pub mod trace;
mod warden;

pub use self::{
    gauges::Gauges,
    io::{Actor, ClientId, Effect, Failure, Fatal, Input, Question, Reply},
    network::{BridgeQueue, greeting},
    plan::{BrokerId, PlanError, Wiring},
    recent::Recent,
    sender::{Store, UNDRAINED_BYTES},
    supervisor::Supervisor,
};
