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

/// Whether a subscription stores nothing of its own. With a start, it is a reader.
pub fn is_live(pattern: &Pattern, to: &Subscribe) -> bool {
    pattern.kind() == Kind::Topic && to.durable.is_empty()
}
