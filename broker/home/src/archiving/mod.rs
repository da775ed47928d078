//! Moves entries into [the archive](crate::archive), and back out of it.

pub mod recall;
pub mod runs;
