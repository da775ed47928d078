//! One queue's delivery state, and the handing of holds to and from its consumers.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::internal::v1::{Revoked, to_relay::Answer};

use super::{
    consumers::Consumers,
    correlation::CorrelationIndex,
    holds::{Hold, Holds},
    leases::LeaseCounter,
    ordering_keys::OrderingKeys,
};
use crate::{
    context::{Context, Timer},
    effects::Counted,
    offsets::{Offsets, Span, length},
    request::ConsumerId,
    state::{Backlog, FilterId, MAX_RUN},
};

/// The side of a queue that is not logged: who wants messages, and who holds which.
#[derive(Default)]
pub struct DeliveryState {
    pub holds: Holds,
    pub keys: OrderingKeys,
    pub correlations: CorrelationIndex,
    /// Messages that had come back before a restart or a move. Nothing goes out until each has been
    /// read, and set to wait under its ordering key.
    pub unordered: Offsets,
    /// Consumers with credit, by when they were last served.
    pub with_credit: BTreeMap<u64, ConsumerId>,
    /// Consumers whose pull may have begun or ceased to wait, and is to be remembered.
    pub changed_pulls: BTreeSet<ConsumerId>,
    pub exclusive: BTreeSet<ConsumerId>,
    /// The exclusive consumer that gets every message.
    pub active: Option<ConsumerId>,
    pub takeover: Option<Takeover>,
    /// When one more consumer may be left to run empty for a suspect.
    pub next_room_ms: u64,
    /// The latest message that a consumer was too small for.
    pub too_large: Option<TooLarge>,
    /// Consumers that wait to hear that nothing more is waiting.
    pub draining: BTreeSet<ConsumerId>,
    pub attached: u64,
    /// How many attached consumers have each filter.
    pub filters: BTreeMap<FilterId, u32>,
    /// Messages perhaps delivered before the restart, and not since. Their old tokens are good.
    pub unclaimed: Offsets,
    /// Nothing goes out before this, so that consumers can declare what they hold.
    pub paused_until_ms: u64,
    /// Those of the last boot's roster that have yet to. With none left, the pause is over.
    pub awaited: Option<BTreeSet<u64>>,
    /// When to see whether it can have a roster, if it has none.
    pub roster_due_ms: u64,
    pub leases: LeaseCounter,
    pub delivered_at_ms: u64,
    pub acknowledged_at_ms: u64,
}

/// An exclusive consumer that is to be the active one, as soon as that holds nothing.
#[derive(Clone, Copy)]
pub struct Takeover {
    pub by: ConsumerId,
    /// Since when the active one gets nothing new. Unset once it is served again.
    pub paused_since_ms: Option<u64>,
}

#[derive(Clone, Copy)]
pub struct TooLarge {
    pub offset: u64,
    pub bytes: u64,
    pub max_response_bytes: u64,
}

impl DeliveryState {
    /// Whether it knows nothing that a new one would not, given that the queue has no consumers.
    pub(super) fn is_idle(&self, backlog: &Backlog) -> bool {
        let knows_messages =
            !self.keys.is_empty() || !self.leases.is_unused() || self.correlations.end() > 0;
        self.inflight() == 0
            && self.active.is_none()
            && self.unclaimed.is_empty()
            && self.unordered.is_empty()
            && (backlog.live.is_empty() || !knows_messages && self.too_large.is_none())
    }

    /// The first messages within a span that no consumer holds.
    pub(super) fn first_unheld(&self, backlog: &Backlog, mut within: Span) -> Option<Span> {
        while let Some(run) = backlog.live.first_run(within.clone(), MAX_RUN) {
            let held = self.holds.offsets().first_run(run.clone(), MAX_RUN);
            let held = held.unwrap_or(run.end..run.end);
            if held.start > run.start {
                return Some(run.start..held.start);
            }
            within.start = held.end;
        }
        None
    }

    pub fn inflight(&self) -> u64 {
        self.holds.offsets().len()
    }
}

/// One queue, borrowed with all that delivering from it takes.
pub struct QueueDelivery<'a> {
    pub id: u32,
    pub cx: &'a mut Context,
    pub state: &'a mut DeliveryState,
    pub(super) consumers: &'a mut Consumers,
}

impl QueueDelivery<'_> {
    pub fn backlog(&mut self) -> &mut Backlog {
        &mut self.cx.queue(self.id).backlog
    }

    /// Has the next flush look at this queue.
    pub(super) fn set_dirty(&mut self) {
        self.cx.dirty.insert(self.id);
    }

    /// Brings the lists of who wants what up to date.
    pub(super) fn credit_changed(&mut self, id: ConsumerId) {
        let consumer = self.consumers.get(id);
        match consumer.credit() {
            0 => self.state.with_credit.remove(&consumer.turn),
            _ => self.state.with_credit.insert(consumer.turn, id),
        };
        match &consumer.attachment {
            Some(it) if it.confirmed && it.demand.drain.is_some() => self.state.draining.insert(id),
            _ => self.state.draining.remove(&id),
        };
        self.set_dirty();
    }

    /// Has messages go out again at once, as redeliveries.
    pub(super) fn put_back(&mut self, span: Span) {
        self.backlog().make_ready(span.clone());
        self.backlog().seen.insert(span);
    }

    /// Notes a new delivery. The caller has told the ordering keys.
    pub(super) fn hold(&mut self, hold: Hold) {
        self.cx.effects.count(&hold.destination, Counted::Dispatched, length(&hold.span()));
        self.backlog().make_unready(hold.span());
        self.state.unclaimed.remove(hold.span());
        self.put_hold(hold);
    }

    /// Notes a delivery that an earlier run or another home has made.
    pub(super) fn hold_again(&mut self, hold: Hold) {
        hold.keys().for_each(|(at, key)| self.state.keys.take(key, at, (hold.consumer, 1)));
        self.hold(hold);
        self.set_dirty();
    }

    pub(super) fn put_hold(&mut self, hold: Hold) {
        let suspect = self.backlog().suspects().and_then(|all| all.first(hold.span()));
        if let Some(consumer) = self.consumers.by_id.get_mut(&hold.consumer) {
            consumer.held.insert(hold.span());
            consumer.holds_suspect |= suspect.is_some();
        }
        self.state.holds.insert(hold);
    }

    /// Takes the chosen holds within a span from their consumers, and tells all but `asker`.
    pub(super) fn unhold(
        &mut self,
        span: Span,
        chosen: impl Fn(&Hold) -> bool,
        asker: Option<ConsumerId>,
    ) -> Vec<Hold> {
        let holds = self.state.holds.cut(span, chosen);
        for hold in &holds {
            let Some(consumer) = self.consumers.by_id.get_mut(&hold.consumer) else { continue };
            consumer.held.remove(hold.span());
            consumer.holds_suspect &= !consumer.held.is_empty();
            if consumer.gone && consumer.held.is_empty() {
                self.cx.timers.set(Timer::Consumer(hold.consumer), self.cx.now_ms);
            }
            let attachment = consumer.attachment.as_ref();
            if let Some(it) = attachment.filter(|_| asker != Some(hold.consumer)) {
                let ranges = vec![hold.lease.range(&hold.span())];
                self.cx.effects.tell(it.route, Answer::Revoked(Revoked { ranges }));
            }
            self.credit_changed(hold.consumer);
        }
        self.set_dirty();
        holds
    }

    /// Takes all within a span from whoever holds it, and tells them.
    pub(super) fn revoke(&mut self, span: Span) -> Vec<Hold> {
        self.unhold(span, |_| true, None)
    }

    /// Frees all the keys of a consumer, and what has waited for it under them.
    pub(super) fn unstick_keys(&mut self, id: ConsumerId) {
        self.consumers.sticky.remove_all_of(id);
        self.state.keys.end_reservations(id..=id, &mut self.cx.queue(self.id).backlog);
        self.set_dirty();
    }

    /// Gives the keys of deliveries to the consumer that has declared them as held.
    pub(super) fn hand_over_keys(&mut self, hold: &Hold, key_window: u32) {
        let (to, is_sticky) = (hold.consumer, self.consumers.get(hold.consumer).has_sticky_keys);
        for (offset, it) in hold.span().zip(&hold.messages).filter(|(_, it)| it.key != 0) {
            self.state.keys.hand_over(it.key, (to, key_window));
            if is_sticky {
                self.consumers.sticky.assign((self.id, it.key), offset, it.is_last_of_key, to);
            }
        }
    }
}
