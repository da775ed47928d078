//! Whether a consumer whose turn it is may take a message.

use spanmq_api::{Selector, v1::DeliveryBatch};

use super::queue::{DeliveryState, QueueDelivery};
use crate::{
    batch::{IndexedBatch, overhead_bytes},
    context::RECHECK_MS,
    offsets::Span,
    request::ConsumerId,
    state::Queue,
};

/// A consumer that holds this many has work enough. While its deliveries flow, it waits at a key
/// that is out, which will soon be free: looking past the key means reading messages twice.
const PLENTY: u64 = 256;

/// The response that one consumer's turn is filling.
#[derive(Default)]
pub struct Response {
    pub consumer: ConsumerId,
    pub messages_left: u64,
    /// Other consumers have credit too.
    pub shared: bool,
    pub key_window: u32,
    pub settles_together: bool,
    pub has_sticky_keys: bool,
    /// The offsets of the messages that bring their keys to the consumer, until they are delivered.
    pub firsts: Vec<u64>,
    /// How many messages the consumer holds, with those of this response.
    pub held: u64,
    pub max_bytes: u64,
    pub max_response_bytes: u64,
    pub bytes: u64,
    pub batches: Vec<DeliveryBatch>,
    /// As in `Deliver`, if the queue is a partition.
    pub positions: Vec<u32>,
    pub end: Option<End>,
}

/// Why a consumer's turn has ended.
#[derive(Clone, Copy, PartialEq)]
pub enum End {
    /// It has had its share.
    Served,
    /// Nothing more is waiting for it.
    Empty,
    /// More is waiting, and can go once the mark has committed or at a later flush.
    Later,
}

/// What to do with a candidate message.
#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Take,
    Expired,
    Unselected,
    /// It takes this many bytes, which is more than the consumer can read.
    TooLarge(u64),
    /// A suspect, and the consumer holds something.
    Crowded,
    /// It must wait behind others of its key.
    Waits,
    /// The same, but the queue does not look past it yet.
    Pauses,
    Stop(End),
}

impl QueueDelivery<'_> {
    /// The verdict on the first candidate, and the run that it holds for. Tells the ordering keys.
    pub(super) fn judge(
        &mut self,
        response: &mut Response,
        batch: &IndexedBatch,
        span: Span,
        selector: Option<&Selector>,
    ) -> (Span, Verdict) {
        let (now_ms, wall_ms) = (self.cx.now_ms, self.cx.wall_ms());
        let overhead = overhead_bytes(batch.destination.as_str());
        let Queue { backlog, safe_below, .. } = self.cx.queue(self.id);
        let DeliveryState { keys, delivered_at_ms, active, .. } = self.state;
        let (me, sticky) = (response.consumer, &mut self.consumers.sticky);
        let suspects = backlog.suspects().filter(|_| !response.settles_together);
        let (mut end, mut first) = (span.start, None);
        for offset in span.clone() {
            let info = batch.info(offset);
            let cost = u64::from(info.bytes) + overhead;
            let goes_alone = suspects.is_some_and(|all| all.contains(offset));
            let is_next = info.key == 0 || keys.may_take(info.key, offset, me);
            // An exclusive consumer gets every key.
            let is_free = info.key != 0 && is_next && active.is_none() && keys.is_free(info.key);
            let owner = is_free.then(|| sticky.owner((self.id, info.key), offset)).flatten();
            let other_owner = owner.filter(|owner| *owner != me);
            let verdict = if info.expires_ms <= wall_ms {
                Verdict::Expired
            } else if !backlog.selects(selector, batch, offset) {
                Verdict::Unselected
            } else if !is_next || other_owner.is_some() {
                if response.held >= PLENTY && now_ms < *delivered_at_ms + RECHECK_MS {
                    Verdict::Pauses
                } else if keys.can_wait(info.key, offset) {
                    Verdict::Waits
                } else {
                    Verdict::Stop(End::Empty)
                }
            } else if cost > response.max_response_bytes {
                if info.key == 0 || keys.can_wait(info.key, offset) {
                    Verdict::TooLarge(cost)
                } else {
                    Verdict::Stop(End::Empty)
                }
            } else if goes_alone && response.held > 0 {
                Verdict::Crowded
            } else if offset >= *safe_below {
                Verdict::Stop(End::Later)
            } else if response.bytes > 0 && response.bytes + cost > response.max_bytes {
                Verdict::Stop(End::Served)
            } else {
                Verdict::Take
            };
            let stops = matches!(verdict, Verdict::Stop(_) | Verdict::Crowded | Verdict::Pauses);
            if *first.get_or_insert(verdict) != verdict || stops {
                break;
            }
            end += 1;
            if let (Verdict::Waits, Some(owner)) = (verdict, other_owner) {
                keys.reserve(info.key, offset, owner);
            } else if info.key != 0 && matches!(verdict, Verdict::Waits | Verdict::TooLarge(_)) {
                keys.wait(info.key, offset);
            } else if verdict == Verdict::Take {
                response.bytes += cost;
                response.messages_left -= 1;
                response.held += 1;
                *delivered_at_ms = now_ms;
                // New keys go round where they would stay, or the first consumer would own them all.
                let keeps_keys = response.key_window > 1 || response.has_sticky_keys;
                let new_key = response.shared && keeps_keys && is_free && owner.is_none();
                if info.key != 0 {
                    keys.take(info.key, offset, (me, response.key_window));
                    if !response.has_sticky_keys {
                        sticky.remove((self.id, info.key));
                    } else if sticky.assign((self.id, info.key), offset, info.is_last_of_key, me) {
                        response.firsts.push(offset);
                    }
                }
                if response.messages_left == 0 || new_key || goes_alone {
                    response.end = Some(End::Served);
                    break;
                }
            }
        }
        (span.start..end, first.unwrap_or(Verdict::Stop(End::Empty)))
    }
}
