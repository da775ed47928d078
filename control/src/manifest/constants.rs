//! The names and limits of the `BrokerNetwork` resource.

pub const GROUP: &str = "spanmq.io";
pub const VERSION: &str = "v1alpha1";
pub const API_VERSION: &str = "spanmq.io/v1alpha1";
pub const KIND: &str = "BrokerNetwork";
/// Lists brokers, with commas between, that may be removed whatever they hold.
pub const ABANDON_ANNOTATION: &str = "spanmq.io/abandon";
/// A site's copy of the plan, which stands in for a saved plan that has been lost.
pub const RECOVERED_PLAN_ANNOTATION: &str = "spanmq.io/recovered-plan";
/// While it is "true", the operator leaves the network's objects alone, and edits wait.
pub const PAUSED_ANNOTATION: &str = "spanmq.io/paused";

/// A network's name and a broker's together. With `-spanmq-` between them they name a
/// StatefulSet, to which Kubernetes adds 11 characters in a label of at most 63.
pub const MAX_NAMES_LENGTH: usize = 44;
pub const MAX_LINKS: usize = 1024;
pub const MAX_RULES: usize = 1024;
pub const MAX_COST: u32 = 1_000_000;
pub const MAX_REPLICAS: u32 = 5;
/// An even number would survive no more failures than one fewer.
pub const REPLICA_COUNTS: [u32; 3] = [1, 3, MAX_REPLICAS];
