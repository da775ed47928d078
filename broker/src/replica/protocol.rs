//! The versions and limits that the replicas of a broker agree on.

use std::time::Duration;

/// What this replica stands for election and leads in. It rises with the log's format, so that a
/// replica of an earlier release refuses a leader whose records it could not read.
pub const PROTOCOL: u32 = 2;
/// It votes for and follows replicas back to this protocol, and probes in it so that they answer.
pub const OLDEST_PROTOCOL: u32 = 1;
/// An entry is a whole group of records, or a whole checkpoint.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// A snapshot that is being sent keeps its files from going, so it must not stall for ever.
pub const PART_WITHIN: Duration = Duration::from_secs(30);
/// A member that has been silent for this long is taken to be away.
pub const SILENCE: Duration = Duration::from_secs(1);
