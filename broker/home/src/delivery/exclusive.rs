//! Which exclusive consumer of a queue is the active one. The choice is logged, and stands until
//! that consumer has gone, or has made way for one with a higher priority.

use std::cmp::Reverse;

use spanmq_api::{
    checks::made_up_by,
    internal::v1::{Marked, record::Change},
};

use super::{
    consumers::Consumer,
    queue::{DeliveryState, QueueDelivery, Takeover},
};
use crate::{context::Timer, request::ConsumerId};

/// How long the active consumer's place is kept after a restart. Its way back may take a while.
const RESERVED_MS: u64 = 30_000;
/// But no longer than this once another consumer has found the way.
const HEAD_START_MS: u64 = 5_000;
/// How long a takeover waits for a consumer that settles together, and settles nothing. It may be
/// waiting for more messages before it does.
const COLLECTING_MS: u64 = 30_000;

impl QueueDelivery<'_> {
    pub(super) fn set_exclusive(&mut self, id: ConsumerId, exclusive: bool) {
        match exclusive {
            true => self.state.exclusive.insert(id),
            false => self.state.exclusive.remove(&id),
        };
        self.choose_exclusive();
    }

    /// Whether the queue may deliver. It may not while a takeover waits for the active consumer to
    /// settle what it holds: later messages would pass those.
    pub(super) fn advance_takeover(&mut self) -> bool {
        let (Some(active), Some(takeover)) = (self.state.active, &mut self.state.takeover) else {
            return true;
        };
        // After a restart, the priority of one that has yet to come back is not known.
        let is_there = self.consumers.get(takeover.by).attachment.is_some();
        let consumer = self.consumers.get(active);
        let Some(attachment) = consumer.attachment.as_ref().filter(|_| is_there) else {
            return true;
        };
        if consumer.held.is_empty() {
            self.state.active = Some(takeover.by);
            self.choose_exclusive();
            return true;
        }
        let Some(since_ms) = takeover.paused_since_ms else { return true };
        let until_ms = since_ms.max(consumer.heard_at_ms) + COLLECTING_MS;
        if attachment.settles_together && until_ms <= self.cx.now_ms {
            takeover.paused_since_ms = None;
            return true;
        } else if attachment.settles_together {
            self.cx.timers.advance(Timer::Queue(self.id), until_ms);
        }
        false
    }

    /// Chooses the consumer that has waited longest, of those with the highest priority. An active
    /// one stays, and is to make way only for a higher priority. As in ActiveMQ, the highest that
    /// there is takes over even from its equal.
    fn choose_exclusive(&mut self) {
        let DeliveryState { active, exclusive, takeover, keys, .. } = self.state;
        // Partitions see consumers come in different orders, and must all choose the same one.
        let is_partition = self.cx.queue(self.id).pattern.partition().is_some();
        let mut rank = |id: ConsumerId| {
            let Consumer { priority, seniority, .. } = *self.consumers.get(id);
            match (priority, is_partition) {
                (i8::MAX, true) => (priority, seniority),
                (i8::MAX, false) => (priority, id),
                (_, true) => (priority, u64::MAX - seniority),
                (_, false) => (priority, 0),
            }
        };
        let best = exclusive.iter().copied().max_by_key(|id| (rank(*id), Reverse(*id)));
        *active = active.filter(|it| exclusive.contains(it)).or(best);
        let by = best.filter(|best| active.is_some_and(|it| rank(*best) > rank(it)));
        let paused_since_ms = takeover.map_or(Some(self.cx.now_ms), |it| it.paused_since_ms);
        *takeover = by.map(|by| Takeover { by, paused_since_ms });
        if active.is_some() {
            keys.end_reservations(0..=ConsumerId::MAX, &mut self.cx.queue(self.id).backlog);
        }
        let name = active.map(|it| self.consumers.get(it).name.clone()).unwrap_or_default();
        let (id, queue) = (self.id, self.cx.queue(self.id));
        if name != queue.exclusive {
            let marked = Marked {
                queue: id,
                below: queue.marked_below,
                exclusive: Some(name),
                ..Marked::default()
            };
            self.cx.record(Change::Marked(marked));
        }
    }

    /// After a restart or a move, keeps the place of the consumer that the log names.
    pub(super) fn reserve_exclusive(&mut self) {
        let name = self.cx.queue(self.id).exclusive.clone();
        let known = self.consumers.named(self.id, &name);
        // A consumer that was connected to this broker, and gave no ID, ended with its connection.
        let can_return = known.is_some() || !name.starts_with(&made_up_by(self.cx.policy.me));
        if !name.is_empty() && can_return {
            let id = known.unwrap_or_else(|| self.consumers.add(self.id, name, 0));
            if known.is_none() {
                self.cx.wake_in(Timer::Consumer(id), RESERVED_MS);
            }
            self.state.exclusive.insert(id);
            self.state.active = Some(id);
        }
        self.choose_exclusive();
    }

    /// Another consumer has declared itself, so an active one that is away gets less time.
    pub(super) fn shorten_reservation(&mut self) {
        let is_away = |id: &ConsumerId| self.consumers.get(*id).attachment.is_none();
        if let Some(away) = self.state.active.filter(is_away) {
            self.cx.wake_in(Timer::Consumer(away), HEAD_START_MS);
        }
    }
}
