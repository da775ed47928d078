//! The `BrokerNetwork` manifest: its fields, how it is read, and what makes one wrong.

mod check;
mod problem;
mod quantity;
mod read;
mod spec;
mod template;
#[cfg(test)]
mod tests;

pub use check::{Network, Rule};
pub use problem::Problem;
pub use quantity::Quantity;
pub use read::{MAX_FILE_BYTES, ReadError, read};
pub use spec::{Broker, DestinationRule, Limits, Link, Spec};
pub use template::{Resources, Storage, Template, WhenDeleted};

pub const GROUP: &str = "spanmq.io";
pub const VERSION: &str = "v1alpha1";
pub const API_VERSION: &str = "spanmq.io/v1alpha1";
pub const KIND: &str = "BrokerNetwork";
