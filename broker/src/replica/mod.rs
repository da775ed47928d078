//! One replica of a broker: Raft over its store. The leader runs the engine, and the others keep
//! the log and proxy their clients.

mod decide;
mod exit;
mod group;
mod journal;
mod lead;
mod member_planner;
mod membership;
mod peers;
mod probe;
mod protocol;
mod room;
mod run;
mod scrub;
mod service;
mod state_machine;
mod table;
#[cfg(test)]
mod tests;
mod transport;
mod upkeep;
mod wire;

pub use self::{
    decide::Transition,
    exit::Exit,
    membership::{Membership, SharedMembership},
    peers::Peers,
    probe::Prober,
    run::take_part,
    service::{ReplicaService, service},
};
