//! IDs that no other process makes.

use std::hash::{BuildHasher, RandomState};

/// Names a producer or consumer across its reconnects. The standard library seeds each
/// `RandomState` from the system; an application cannot reseed that, as it can `fastrand`.
pub fn unique_id() -> String {
    let random = RandomState::new();
    format!("{:016x}{:016x}", random.hash_one(0), random.hash_one(1))
}
