//! `spanmq backup` and `spanmq restore`.

mod file;
pub mod restore;
pub mod save;
mod snapshot;
