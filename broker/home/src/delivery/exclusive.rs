//! Which exclusive consumer of a queue is the active one. The choice is logged, and stands until
//! that consumer has gone.

use spanmq_api::{
    checks::made_up_by,
    internal::v1::{Marked, record::Change},
};

use super::desk::ConsumerId;
use crate::{Home, Timer};

/// How long the active consumer's place is kept after a restart. Its way back may take a while.
const RESERVED_MS: u64 = 30_000;
/// But no longer than this once another consumer has found the way.
const HEAD_START_MS: u64 = 5_000;

impl Home {
    pub(crate) fn set_exclusive(&mut self, queue: u32, id: ConsumerId, exclusive: bool) {
        if !self.is_served(queue) {
            return;
        }
        let desk = &mut self.queue(queue).desk;
        if exclusive {
            desk.exclusive.insert(id);
        } else {
            desk.exclusive.remove(&id);
        }
        self.choose_exclusive(queue);
    }

    /// The one that has waited longest, unless the active one is still there.
    fn choose_exclusive(&mut self, id: u32) {
        let desk = &mut self.queue(id).desk;
        let stays = desk.active.filter(|active| desk.exclusive.contains(active));
        desk.active = stays.or(desk.exclusive.first().copied());
        let active = desk.active;
        let name = active.map(|active| self.consumer(active).name.clone()).unwrap_or_default();
        let queue = self.queue(id);
        if name != queue.exclusive {
            let marked = Marked { queue: id, below: queue.marked_below, exclusive: Some(name) };
            self.record(Change::Marked(marked));
        }
    }

    /// After a restart or a move, keeps the place of the consumer that the log names.
    pub(crate) fn reserve_exclusive(&mut self, queue: u32) {
        let name = self.queue(queue).exclusive.clone();
        let known = self.consumers.named(queue, &name);
        // One that was connected to this broker, and gave no ID, has ended with its connection.
        let can_return = known.is_some() || !name.starts_with(&made_up_by(self.policy.me));
        if !name.is_empty() && can_return {
            let id = known.unwrap_or_else(|| self.consumers.add(queue, name, 0));
            if known.is_none() {
                self.timers.set(Timer::Consumer(id), self.now_ms + RESERVED_MS);
            }
            let desk = &mut self.queue(queue).desk;
            desk.exclusive.insert(id);
            desk.active = Some(id);
        }
        self.choose_exclusive(queue);
    }

    /// Another consumer has declared itself.
    pub(crate) fn shorten_reservation(&mut self, queue: u32) {
        if let Some(active) = self.queue(queue).desk.active
            && self.consumer(active).link.is_none()
        {
            self.timers.advance(Timer::Consumer(active), self.now_ms + HEAD_START_MS);
        }
    }
}
