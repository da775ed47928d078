//! How messages leave a home: to consumers, as dead letters, or by expiry.

pub mod commit;
pub mod consumers;
pub mod dead_letters;
pub mod desk;
pub mod dispatch;
pub mod exclusive;
pub mod expiry;
pub mod holds;
pub mod messages;
pub mod ordering_keys;
pub mod settle;
pub mod timeouts;
