//! Stopping a queue and starting it, at a restart or a move. Its consumers and what they hold pass
//! to the next home, and tokens stay good, so a move redelivers nothing.

use std::collections::BTreeMap;

use spanmq_api::{
    Lease,
    internal::v1::{Custody, HeldRange, Holder, Marked, record::Change},
    span_of,
};
use spanmq_store::StoreResult;

use super::{
    consumers::{Consumer, GRACE_MS, TOMBSTONE_MS},
    holds::{Hold, NEVER, NOBODY},
    queue::{DeliveryState, QueueDelivery},
};
use crate::{
    context::Timer,
    messages,
    offsets::{EVERYTHING, Offsets},
    state::{MAX_RUN, Queue},
};

impl QueueDelivery<'_> {
    /// After a replay, whatever is below the mark may be with a consumer.
    pub(super) fn start_after_replay(&mut self) {
        self.state.paused_until_ms = self.cx.now_ms + GRACE_MS;
        self.state.awaited = self.roster(1).cloned();
        let queue = self.cx.queue(self.id);
        if queue.is_consumable() {
            let Queue { backlog, marked_below, .. } = queue;
            // What is still delayed had come back before the restart, or had never gone out.
            let awake = backlog.delayed().gaps(0..*marked_below);
            self.state.unclaimed = awake.flat_map(|span| backlog.live.runs(span)).collect();
            self.state.unordered = backlog.failed_or_suspect();
        }
        self.hold_prepared();
        self.reserve_exclusive();
    }

    /// Logs exactly how far the queue has delivered, where its mark runs ahead of that.
    pub fn lower_mark(&mut self) {
        let below = self.backlog().seen.end().max(self.state.holds.offsets().end());
        if below < self.cx.queue(self.id).marked_below {
            self.cx.record(Change::Marked(Marked { queue: self.id, below, ..Marked::default() }));
        }
    }

    /// Sends the consumers on, and keeps how they stood for the next home.
    pub fn stop_serving(&mut self) -> StoreResult {
        let saved = self.save_consumers();
        self.dismiss_consumers();
        self.lower_mark();
        self.take_back(EVERYTHING)?;
        (self.cx.queue(self.id).stopped, self.state.active) = (Some(saved.into()), None);
        Ok(())
    }

    fn save_consumers(&mut self) -> Custody {
        let mut holders = BTreeMap::new();
        for id in self.consumers.of(self.id) {
            let Consumer { ref name, generation, gone, keeper, .. } = *self.consumers.get(id);
            let (name, exclusive) = (name.clone(), self.state.exclusive.contains(&id));
            let held = Vec::new();
            holders.insert(id, Holder { name, generation, gone, exclusive, held, keeper });
        }
        let (mut seen, mut unclaimed) = (self.backlog().seen.clone(), self.state.unclaimed.clone());
        let mut holds: Vec<_> = self.state.holds.overlapping(EVERYTHING).collect();
        holds.sort_by_key(|hold| hold.serial);
        for hold in holds {
            if hold.consumer == NOBODY {
                seen.insert(hold.span());
                unclaimed.insert(hold.span());
                continue;
            }
            let &Hold { timeout_ms, timed_in_turn, .. } = hold;
            let left_ms = hold.deadline_ms.saturating_sub(self.cx.now_ms).min(timeout_ms);
            let tokens = Some(hold.lease.range(&hold.span()));
            let held = HeldRange { tokens, left_ms, timeout_ms, timed_in_turn };
            holders.entry(hold.consumer).or_default().held.push(held);
        }
        Custody {
            seen: Some(seen.save()),
            unclaimed: Some(unclaimed.save()),
            holders: holders.into_values().collect(),
            ..Custody::default()
        }
    }

    /// Serves a queue that has arrived, or that has stayed after all.
    pub fn start_serving(&mut self) -> StoreResult {
        let (now_ms, queue) = (self.cx.now_ms, self.cx.queue(self.id));
        let Custody { seen, unclaimed, holders, .. } = *queue.stopped.take().unwrap_or_default();
        (queue.safe_below, queue.has_marked) = (0, false);
        (queue.used_at_ms, queue.has_selected) = (now_ms, None);
        queue.backlog.make_all_ready();
        let [seen, unclaimed] = [seen, unclaimed].map(|saved| {
            let listed = Offsets::restore(saved.unwrap_or_default());
            queue.backlog.live.intersection(&listed.unwrap_or_default())
        });
        queue.backlog.seen = seen;
        *self.state = DeliveryState {
            unclaimed,
            unordered: queue.backlog.failed_or_suspect(),
            paused_until_ms: now_ms + GRACE_MS,
            leases: std::mem::take(&mut self.state.leases),
            ..DeliveryState::default()
        };
        holders.into_iter().try_for_each(|holder| self.restore_consumer(holder))?;
        self.hold_prepared();
        self.reserve_exclusive();
        self.set_dirty();
        Ok(())
    }

    /// Has the keys wait anew, after older messages have been added. Nothing may be held.
    pub fn order_afresh(&mut self) {
        self.state.keys.forget_all();
        self.backlog().make_all_ready();
        self.state.unordered = self.backlog().failed_or_suspect();
        let live = &self.cx.state.queues[&self.id].backlog.live;
        self.state.unclaimed = live.intersection(&self.state.unclaimed);
        self.set_dirty();
    }

    /// Keeps a consumer's deliveries for it, as for one that has just lost its connection.
    fn restore_consumer(&mut self, holder: Holder) -> StoreResult {
        let Holder { name, generation, gone, exclusive, held, keeper } = holder;
        let consumer = if name.is_empty() {
            self.consumers.next_number()
        } else {
            let consumer = self.consumers.add(self.id, name, generation);
            let restored = self.consumers.get(consumer);
            (restored.gone, restored.keeper) = (gone, keeper);
            let grace_ms = GRACE_MS + 2 * self.cx.farthest_ms;
            self.cx.wake_in(Timer::Consumer(consumer), if gone { TOMBSTONE_MS } else { grace_ms });
            self.state.exclusive.extend(exclusive.then_some(consumer));
            consumer
        };
        let mut is_oldest = true;
        for HeldRange { tokens, left_ms, timeout_ms, timed_in_turn } in held {
            let tokens = tokens.unwrap_or_default();
            let (mut rest, due_ms) = (span_of(&tokens), self.cx.now_ms.saturating_add(left_ms));
            while let Some(run) = self.backlog().live.first_run(rest.clone(), MAX_RUN) {
                let (batch, run) = messages::read(self.cx, self.id, run)?;
                rest.start = run.end;
                let hold = Hold::new(self.cx, &batch, run, Lease(tokens.lease), consumer);
                let timeout_ms = if timeout_ms == 0 { hold.timeout_ms } else { timeout_ms };
                let is_running = std::mem::take(&mut is_oldest) || !timed_in_turn;
                let deadline_ms = if is_running { due_ms } else { NEVER };
                self.hold_again(Hold { timed_in_turn, timeout_ms, deadline_ms, ..hold });
            }
        }
        Ok(())
    }
}
