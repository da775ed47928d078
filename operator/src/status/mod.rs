//! A network's status and events. No IO. The fields' doc comments go into the CRD.

mod certificates;
mod conditions;
mod events;
pub mod findings;
mod moves;
mod network;
mod outcome;
mod problems;
mod replicas;
mod site_status;
mod sites;
mod size;
#[cfg(test)]
mod tests;

pub use self::{
    certificates::CertificateStatus,
    conditions::next_condition,
    events::events,
    network::{Problem, Status},
    outcome::{Cause, Outcome, Outstanding},
    site_status::SiteState,
};
