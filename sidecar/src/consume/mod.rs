//! Local Consume streams: live subscribers on one merged stream, and others on a stream each.

pub mod live;
mod merge;
pub mod stored;

pub use self::merge::MergedStream;
