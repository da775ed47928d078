//! What a home remembers, and the rules that it goes by. It decides nothing: `spanmq-home` does.
//!
//! Start at [`state`], which says what each record of the log does, live and in a replay.

pub mod access;
pub mod archive;
pub mod batch;
pub mod deadlines;
#[cfg(any(test, feature = "testing"))]
pub mod fuzzing;
pub mod leaf;
pub mod offsets;
pub mod planted;
pub mod policy;
pub mod retention_rules;
pub mod state;
