//! What a broker and a sidecar both keep for a live subscriber: its buffer, its credit, and the
//! replies that it has had.

mod buffer;
mod credit;
mod seen;

pub use self::{
    buffer::{BATCH_OVERHEAD_BYTES, LiveBatch, LiveBuffer, ReplySource},
    credit::{Credit, DeliveryEvent, DeliveryStats},
    seen::SeenReplies,
};
use crate::{Kind, Pattern, v1::Subscribe};

/// Whether a subscription gets only what is published while it lasts.
pub fn is_live(pattern: &Pattern, to: &Subscribe) -> bool {
    pattern.kind() == Kind::Topic && to.durable.is_empty()
}
