//! How messages get into a home, and from its outbox to another.

pub mod intake;
pub mod outbox;
mod resends;
pub mod storing;
