//! Near a full disk, the queues that hold the most are refused first, so that the others go on.
//!
//! These are the dynamic thresholds of a switch's shared buffer: a queue may grow while it holds
//! less than a multiple of what is free.

use spanmq_api::{Error, Reason};
use spanmq_store::Room;

use crate::{context::Context, state::Queue};

/// So a queue alone can take 16 parts in 17.
const MULTIPLE: u64 = 16;
/// With this much free, no queue is refused.
const AMPLE_BYTES: u64 = 4 << 30;

/// How much a queue may hold and still take more.
pub fn limit_bytes(cx: &Context) -> u64 {
    match cx.log.room_bytes() {
        AMPLE_BYTES.. => u64::MAX,
        room_bytes => MULTIPLE * room_bytes,
    }
}

pub fn is_exceeded_by(cx: &Context, queue: &Queue) -> bool {
    queue.backlog.bytes > limit_bytes(cx)
}

pub fn refusal(cx: &Context, what: &str) -> Error {
    let message = format!(
        "{}, and {what} holds so much of it that it takes no more",
        cx.disk_full().message()
    );
    Error::new(Reason::DiskFull, message)
}

/// Whether the disk refuses a batch of the usual size, for some queue or for all.
pub fn refuses_any(cx: &Context) -> bool {
    let could_be_exceeded = || cx.log.usage().segments.values().sum::<u64>() > limit_bytes(cx);
    cx.log.room(128 << 10) == Room::Full
        || could_be_exceeded() && cx.state.queues.values().any(|queue| is_exceeded_by(cx, queue))
}
