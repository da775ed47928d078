//! How messages get into a home: from producers, from outboxes and in commits.

pub mod commit;
pub mod incoming;
pub mod intake;
pub mod ordered_commits;
pub mod resends;
pub mod storing;
