//! Which exclusive consumer of a queue is the active one. The choice is logged, and stands until
//! that consumer has gone.

use spanmq_api::{
    checks::made_up_by,
    internal::v1::{Marked, record::Change},
};

use super::queue::{DeliveryState, QueueDelivery};
use crate::{context::Timer, request::ConsumerId};

/// How long the active consumer's place is kept after a restart. Its way back may take a while.
const RESERVED_MS: u64 = 30_000;
/// But no longer than this once another consumer has found the way.
const HEAD_START_MS: u64 = 5_000;

impl QueueDelivery<'_> {
    pub(super) fn set_exclusive(&mut self, id: ConsumerId, exclusive: bool) {
        match exclusive {
            true => self.state.exclusive.insert(id),
            false => self.state.exclusive.remove(&id),
        };
        self.choose_exclusive();
    }

    /// Chooses the consumer that has waited longest, of those with the highest priority, unless the
    /// active one is still there.
    fn choose_exclusive(&mut self) {
        let DeliveryState { active, exclusive, .. } = self.state;
        *active = active.filter(|it| exclusive.contains(it)).or_else(|| {
            exclusive.iter().rev().copied().max_by_key(|it| self.consumers.get(*it).priority)
        });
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
