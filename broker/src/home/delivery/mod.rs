//! How messages leave a home: to consumers, as dead letters, or by expiry.

pub mod commit;
pub mod consumers;
pub mod dead_letters;
pub mod desk;
pub mod dispatch;
pub mod expiry;
pub mod ordering_keys;
pub mod settle;
