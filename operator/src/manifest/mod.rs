//! The `BrokerNetwork` manifest: its fields, how it is read, and what makes one wrong.

mod access;
mod check;
mod problem;
mod quantity;
mod read;
mod rule;
mod spec;
mod template;
#[cfg(test)]
mod tests;

pub use access::{Access, AccessRule, Admission, administrator};
pub use check::{Network, is_dns_label};
pub use problem::Problem;
pub(crate) use problem::printable;
pub use quantity::Quantity;
pub use read::{MAX_FILE_BYTES, ReadError, read};
pub use rule::{DestinationRule, Redelivery, Rule, WhenExpired, WhenFull};
pub use spec::{Broker, Limits, Link, Spec, StoreAndForward};
pub(crate) use spec::{MAX_NAMES_LENGTH, MAX_REPLICAS, REPLICA_COUNTS};
pub use template::{Resources, Storage, Template, WhenDeleted};

pub const GROUP: &str = "spanmq.io";
pub const VERSION: &str = "v1alpha1";
pub const API_VERSION: &str = "spanmq.io/v1alpha1";
/// Lists brokers, with commas between, that may be removed whatever they hold.
pub const ABANDON_ANNOTATION: &str = "spanmq.io/abandon";
/// While it is "true", the operator leaves the network's objects alone, and edits wait.
pub const PAUSED_ANNOTATION: &str = "spanmq.io/paused";
pub const KIND: &str = "BrokerNetwork";
