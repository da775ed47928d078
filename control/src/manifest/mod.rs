//! The `BrokerNetwork` manifest: its fields, how it is read, and what makes one wrong.

mod access;
mod constants;
pub mod destination;
mod expose;
mod join;
mod label;
mod network;
mod problem;
mod quantity;
mod read;
mod rule;
mod site_spec;
mod sites;
mod spec;
mod template;
#[cfg(test)]
mod tests;

pub use self::{
    access::{AccessPolicy, SecretKeyRef, administrator},
    constants::{
        ABANDON_ANNOTATION, API_VERSION, GROUP, KIND, MAX_NAMES_LENGTH, MAX_REPLICAS,
        PAUSED_ANNOTATION, RECOVERED_PLAN_ANNOTATION, REPLICA_COUNTS, VERSION,
    },
    expose::{Expose, ExposeType},
    join::{JOINING_FIELDS, Join, JoiningSpec},
    label::is_dns_label,
    network::Network,
    problem::{Problem, printable},
    quantity::Quantity,
    read::{MAX_FILE_BYTES, ReadError, read},
    rule::DestinationRule,
    sites::{AllowedLink, Site},
    spec::{Broker, Spec},
    template::{Resources, Template, WhenDeleted, merge_pods},
};
