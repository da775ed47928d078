//! A network's status and events. No IO. The fields' doc comments go into the CRD.

mod certificates;
mod conditions;
mod events;
mod moves;
mod network;
mod outcome;
mod replicas;
#[cfg(test)]
mod tests;

pub use self::{
    certificates::CertificateStatus,
    events::events,
    network::Status,
    outcome::{Cause, Outcome, Outstanding},
};
