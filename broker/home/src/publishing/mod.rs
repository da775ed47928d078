//! How messages get into a home: from producers, from outboxes and in commits.

pub mod commit;
pub mod intake;
pub mod resends;
mod storing;
