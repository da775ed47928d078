//! The side of a queue that is not logged: who wants messages, and who holds which.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::internal::v1::Custody;

use super::{holds::Holds, ordering_keys::Keys};
use crate::{lease::Returns, offsets::Offsets, publishing::outbox::Sending, state::ViewId};

/// Counts up, so a lower one is older. It may outlive its consumer, as after a unary receive.
pub type ConsumerId = u64;

/// Holds deliveries from before a restart whose consumer has not declared itself.
pub const NOBODY: ConsumerId = 0;

#[derive(Default)]
pub struct Desk {
    pub holds: Holds,
    pub keys: Keys,
    /// Messages that had come back before a restart or a move. Nothing goes out until each has been
    /// read, and put in its key's line.
    pub unlined: Offsets,
    /// Consumers with credit, by when they were last served.
    pub hungry: BTreeMap<u64, ConsumerId>,
    pub exclusive: BTreeSet<ConsumerId>,
    /// The one of those that gets every message.
    pub active: Option<ConsumerId>,
    /// When one more consumer may be left to run empty for a suspect.
    pub next_room_ms: u64,
    /// The latest message that a consumer was too small for.
    pub too_large: Option<TooLarge>,
    /// Consumers that wait to hear that nothing more is waiting.
    pub draining: BTreeSet<ConsumerId>,
    pub attached: u64,
    /// How many attached consumers have each view.
    pub viewers: BTreeMap<ViewId, u32>,
    /// Perhaps delivered before the restart, and not since: a token from then is still good.
    pub unclaimed: Offsets,
    /// Nothing goes out before this, so that consumers can declare what they hold.
    pub paused_until_ms: u64,
    /// The mark, as far as it is committed.
    pub safe_below: u64,
    pub has_marked: bool,
    pub returns: Returns,
    pub used_at_ms: u64,
    pub delivered_at_ms: u64,
    pub acknowledged_at_ms: u64,
    /// Whether a durable subscription's selector has kept anything, once it has had a choice.
    pub has_selected: Option<bool>,
    pub sending: Sending,
    /// The broker that is to have it, if that is another.
    pub bound_for: Option<u32>,
    /// Set while this home may not serve it: how it stood when it stopped, here or at its source.
    pub custody: Option<Box<Custody>>,
}

#[derive(Clone, Copy)]
pub struct TooLarge {
    pub offset: u64,
    pub bytes: u64,
    pub max_response_bytes: u64,
}
