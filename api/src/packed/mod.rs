//! Many messages in one buffer, which crosses bridges without being taken apart.
//!
//! Each message is a varint length and that many bytes of encoded [`Properties`], then a varint
//! length and that many bytes of body.

mod format;
mod rewrite;
mod sender_id;

pub use self::{format::*, rewrite::push_changed, sender_id::*};
