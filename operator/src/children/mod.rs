//! The objects that a network owns, other than its Secrets: what they should be, and applying that.

mod access;
mod builder;
mod endpoints;
mod expose;
mod owned;
mod placement;
mod rebuild;
mod rollout;
mod stateful_set;
#[cfg(test)]
mod tests;
mod volumes;
mod workload;

pub use self::{
    access::apply_access,
    builder::addresses,
    endpoints::drop_bad_pods,
    owned::ApplyCache,
    rebuild::note_lost_nodes,
    workload::{Scope, Workload, stop_brokers},
};
