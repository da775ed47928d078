//! `spanmq backup` and `spanmq restore`.

mod file;
mod reading;
pub mod restore;
pub mod save;
