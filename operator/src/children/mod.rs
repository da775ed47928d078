//! The objects that a network owns, other than its Secrets: what they should be, and applying that.

mod access;
mod builder;
mod owned;
mod rollout;
mod stateful_set;
#[cfg(test)]
mod tests;
mod volumes;
mod workload;

pub use self::{
    access::apply_access,
    builder::addresses,
    owned::ApplyCache,
    workload::{Scope, Workload},
};
