//! Retained topics. `retained` puts their messages into stores, and the parts here take them out.
//!
//! A reader is a cursor on the stores, for old messages and new ones alike, so there is no passing
//! from one to the other. The home keeps nothing of it that its broker cannot declare again.

mod by_id;
pub mod listing;
pub mod locate;
pub mod readers;
pub mod rewind;
mod scan;
pub mod trimming;
