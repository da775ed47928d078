//! The bytes of packets. It reads those that a client sends, and writes those that a server does.

pub mod codes;
mod packets;
pub mod properties;
mod reader;
mod replies;

pub use self::{
    codes::Violation,
    packets::{Connect, Filter, MAX_FILTERS, Packet, Publish, Step, Version, Will, size_of_next},
    properties::Properties,
    replies::{Outgoing, Replies},
};
