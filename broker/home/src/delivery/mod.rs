//! How messages leave a queue: to consumers, as dead letters, or by expiry.
//!
//! [`Delivery`] finds the queue that an input is for. A [`QueueDelivery`] then does the work, and
//! each file here gives it one job.

mod attach;
mod consumers;
mod correlation;
mod dispatch;
mod exclusive;
mod expiry;
mod holds;
mod keepers;
mod leases;
mod lookahead;
mod ordering_keys;
mod owners;
mod prepared;
mod queue;
mod redelivery;
mod removal;
mod roster;
mod settle;
mod sticky_keys;
mod stop_start;
mod taking;
mod timeouts;
mod verdict;
mod waits;

use std::{collections::hash_map::Entry, ops::RangeInclusive};

use foldhash::HashMap;
use spanmq_api::{
    internal::v1::{Declare, Demand, Done, Leave, Parting, record::Change, to_relay::Answer},
    span_of,
    v1::{Settle, Settled},
};
use spanmq_store::StoreResult;

use self::{consumers::Consumers, owners::Owners};
pub use self::{
    consumers::{Consumer, TOMBSTONE_MS, batch_cost},
    queue::{DeliveryState, QueueDelivery, TooLarge},
    removal::TRACED_BYTES,
    settle::{Outcome, Settlement},
};
use crate::{
    context::{Context, Timer},
    leaf::Leaf,
    offsets::{EVERYTHING, length},
    outbox::Outboxes,
    placement::{check_may_settle, has_left, queue_of, was_divided},
    queues,
    request::{ConsumerId, RequestError, RequestResult, Route},
    state::Queue,
    trace_step::TraceStep,
};

/// The dead letters of expired messages may take one part in this many of the disk.
const DISK_PARTS: u64 = 10;

/// A home's consumers, and what each queue has delivered to them. None of this is logged.
#[derive(Default)]
pub struct Delivery {
    /// By queue number, from a queue's first use until it is idle.
    queues: HashMap<u32, Box<DeliveryState>>,
    /// Stands for the state of a queue before its first use.
    unused: DeliveryState,
    consumers: Consumers,
}

impl Delivery {
    pub fn queue<'a>(&'a mut self, cx: &'a mut Context, id: u32) -> QueueDelivery<'a> {
        let state = self.queues.entry(id).or_default();
        QueueDelivery { id, cx, state, consumers: &mut self.consumers }
    }

    pub fn queue_for<'a>(&'a mut self, cx: &'a mut Context, id: ConsumerId) -> QueueDelivery<'a> {
        let queue = self.consumers.get(id).queue;
        self.queue(cx, queue)
    }

    pub fn of(&self, queue: &Queue) -> &DeliveryState {
        self.queues.get(&queue.id()).map_or(&self.unused, |state| state)
    }

    /// How many of a queue's messages wait, and are not held by a consumer.
    pub fn depth(&self, queue: &Queue) -> u64 {
        queue.backlog.live.len() - self.of(queue).inflight()
    }

    pub fn consumer(&self, id: ConsumerId) -> Option<&Consumer> {
        self.consumers.by_id.get(&id).map(Box::as_ref)
    }

    pub fn owners(&mut self) -> &mut Owners {
        &mut self.consumers.owners
    }

    /// How many consumers a queue has, with the one that has its session.
    pub fn attached(&self, queue: &Queue) -> u64 {
        self.of(queue).attached + u64::from(self.consumers.owners.of(queue.id()).is_some())
    }

    /// That of one of a queue's attached consumers.
    pub fn any_title(&self, queue: &Queue) -> Option<&String> {
        let consumers =
            self.consumers.of(queue.id()).into_iter().filter_map(|id| self.consumer(id));
        consumers.filter(|it| it.attachment.is_some()).find_map(|it| it.title.as_ref())
    }

    /// What the keys take that stick to consumers.
    pub fn sticky_bytes(&self) -> usize {
        self.consumers.sticky.memory_bytes()
    }

    /// Readies the queues of a log that has just been replayed.
    pub fn start(&mut self, cx: &mut Context) {
        let wall_ms = cx.wall_ms();
        cx.state.queues.values_mut().for_each(|queue| queue.start(cx.now_ms, wall_ms));
        for id in cx.state.ids_where(Queue::is_named) {
            self.queue(cx, id).start_after_replay();
            self.rest(cx, id);
        }
    }

    /// Gives up the memory of a queue that has no consumers, as far as that forgets nothing.
    pub fn rest(&mut self, cx: &mut Context, id: u32) {
        if let Entry::Occupied(state) = self.queues.entry(id)
            && state.get().attached == 0
            && !self.consumers.has_any(id)
            && let Some(queue) = cx.state.queues.get_mut(&id).filter(|it| it.is_served())
            && state.get().is_idle(&queue.backlog)
        {
            state.remove();
            queue.backlog.rest();
        }
    }

    /// A consumer's grace, or its time as a tombstone, is over.
    pub fn end_grace(&mut self, cx: &mut Context, id: ConsumerId) -> StoreResult {
        let queue = self.consumers.get(id).queue;
        self.queue(cx, queue).end_grace(id)?;
        self.rest(cx, queue);
        Ok(())
    }

    /// Deletes a queue, and forgets its consumers.
    pub fn delete(&mut self, cx: &mut Context, id: u32) {
        self.queue(cx, id).dismiss_consumers();
        self.queues.remove(&id);
        cx.timers.remove(Timer::Session(id));
        cx.record(Change::Deleted(id));
    }

    /// The same, and counts and traces the messages that it had. Returns how many those were.
    pub fn delete_with_messages(
        &mut self,
        cx: &mut Context,
        id: u32,
        traced_bytes: &mut usize,
    ) -> StoreResult<u64> {
        let mut queue = self.queue(cx, id);
        queue.take_back(EVERYTHING)?;
        queue.trace_unheld(TraceStep::Deleted, traced_bytes);
        let purged = queue.backlog().live.len();
        self.delete(cx, id);
        Ok(purged)
    }

    pub fn declare(&mut self, cx: &mut Context, at: Route, mut it: Declare) -> RequestResult<()> {
        self.detach(cx, at..=at);
        let count = cx.state.queues.len();
        let (queue, selector) = queues::subscribed(cx, it.subscribe.get_or_insert_default())?;
        if it.is_tentative && cx.state.queues.len() > count {
            queues::set_tentative(cx, queue, true);
        }
        self.queue(cx, queue).attach(at, it, selector)
    }

    /// Tells a consumer's relay that it is attached, unless it has been detached since.
    pub fn confirm_attached(&mut self, cx: &mut Context, id: ConsumerId, route: Route) {
        if let Some((_, attachment)) = self.consumers.attached_at(route).filter(|it| it.0 == id) {
            attachment.confirmed = true;
            cx.effects.tell(route, Answer::Done(Done {}));
            self.queue_for(cx, id).credit_changed(id);
        }
    }

    /// Takes a relay's word that all parts of its consumer's subscription have been made.
    pub fn confirm_whole(&mut self, cx: &mut Context, route: Route) {
        if let Some((id, _)) = self.consumers.attached_at(route) {
            queues::set_tentative(cx, self.consumers.get(id).queue, false);
        }
    }

    pub fn demand(&mut self, cx: &mut Context, route: Route, demand: Demand) {
        if let Some((id, attachment)) = self.consumers.attached_at(route) {
            let before = std::mem::replace(&mut attachment.demand, demand);
            let mut queue = self.queue_for(cx, id);
            if before.waits_until_ms != 0 || demand.waits_until_ms != 0 {
                queue.state.changed_pulls.insert(id);
                queue.set_dirty();
            }
            queue.credit_changed(id);
        }
    }

    pub fn detach(&mut self, cx: &mut Context, routes: RangeInclusive<Route>) {
        self.consumers.owners.detach(cx, routes.clone());
        while let Some((_, &id)) = self.consumers.by_route.range(routes.clone()).next() {
            self.queue_for(cx, id).detach(id);
        }
    }

    /// Ends the consumers at leaves that have lost their grants. A leaf may not do that by itself.
    pub fn revoke_at_leaves(&mut self, cx: &mut Context) -> StoreResult {
        let revoked = self.consumers.by_route.iter().filter_map(|(route, id)| {
            let leaf = Leaf::other(&cx.policy, route.peer)?;
            let Queue { pattern, created, .. } =
                &**cx.state.queues.get(&self.consumer(*id)?.queue)?;
            let what = || format!("consume {} any more", pattern.whole());
            Some((*id, leaf.require(leaf.may_consume(pattern, &created.durable), what).err()?))
        });
        for (id, why) in revoked.collect::<Vec<_>>() {
            self.queue_for(cx, id).end_consumer(id, why)?;
        }
        Ok(())
    }

    pub fn leave(&mut self, cx: &mut Context, route: Route, leave: &Leave) -> StoreResult<Answer> {
        if let Some(&id) = self.consumers.by_route.get(&route) {
            let Consumer { queue, keeper, .. } = *self.consumers.get(id);
            self.queue(cx, queue).leave(id, leave)?;
            if let Some(keeper) =
                keeper.filter(|it| it.keep_ms == 0 && leave.parting() == Parting::Quit)
            {
                self.release_keeper(cx, queue, keeper.id, &mut { TRACED_BYTES })?;
            }
        }
        Ok(Answer::Left(Done {}))
    }

    /// The subscription goes with its last keeper, who therefore stays while others consume it.
    fn release_keeper(
        &mut self,
        cx: &mut Context,
        queue: u32,
        id: u64,
        traced_bytes: &mut usize,
    ) -> StoreResult {
        let keepers = &cx.state.queues[&queue].created.keepers;
        let Some(&keeper) = keepers.get(&id) else { return Ok(()) };
        if keepers.len() > 1 {
            queues::log_keeper(cx, queue, keeper, true);
        } else if self.of(&cx.state.queues[&queue]).attached == 0
            && cx.state.in_doubt.offsets(queue).is_none()
        {
            self.delete_with_messages(cx, queue, traced_bytes)?;
        }
        Ok(())
    }

    /// Settles the tokens of a consumer's stream, or of a unary call.
    pub fn settle(
        &mut self,
        cx: &mut Context,
        route: Route,
        settle: &Settle,
        account: &str,
    ) -> RequestResult {
        let (asker, mut only) = (self.consumers.by_route.get(&route).copied(), None);
        if let Some(asker) = asker {
            // A stream has shown its grant for its own queue, and for no other.
            only = cx.policy.access.is_some().then(|| self.consumers.get(asker).queue);
            self.consumers.heard_from(asker, cx.now_ms);
        } else if settle.ranges.iter().any(|range| has_left(cx, range)) {
            return Err(RequestError::Moving);
        } else if let Some(grants) = cx.grants_of(account)? {
            check_may_settle(cx, &grants, &settle.ranges)?;
        }
        let (settlement, mut stale) = (Settlement::new(settle, asker.is_none()), 0);
        let was_hurried = cx.log.is_hurried();
        for range in &settle.ranges {
            let Some(id) = queue_of(cx, range).filter(|id| only.is_none_or(|it| it == *id)) else {
                stale += u64::from(range.count);
                continue;
            };
            let settled = self.queue(cx, id).settle(range, settlement, asker)?;
            stale += match settlement {
                // A message that is not here may be at another home, which will deliver it again.
                _ if settle.resent && was_divided(cx, id) => u64::from(range.count) - settled,
                // The first try may have done it. Only a message still here shows otherwise.
                Settlement::End(Outcome::Acknowledged) if settle.resent => {
                    cx.queue(id).backlog.live.runs(span_of(range)).map(|run| length(&run)).sum()
                }
                Settlement::End(_) if settle.resent => 0,
                _ => u64::from(range.count) - settled,
            };
        }
        // A consumer with nothing left to do loses nothing by a later answer.
        if let Some(asker) = asker.filter(|_| !was_hurried)
            && cx.queue(self.consumers.get(asker).queue).backlog.live.is_empty()
        {
            cx.log.linger(cx.lingering.wait(cx.now_ms));
        }
        Ok(Answer::Settled(Settled { id: settle.id, stale: stale.try_into().unwrap_or(u32::MAX) }))
    }

    /// Keeps the dead letters of expired messages within their part of the disk, so that they do
    /// not fill what the time to live was to protect. The queue with most gives up its oldest.
    pub fn trim_expired_letters(&mut self, cx: &mut Context, outboxes: &Outboxes) -> StoreResult {
        let shares = cx.state.queues.values().map(|it| (it.backlog.expired_letter_bytes, it.id()));
        let mut shares: Vec<_> = shares.filter(|(bytes, _)| *bytes > 0).collect();
        let total: u64 = shares.iter().map(|(bytes, _)| bytes).sum();
        let mut excess = total.saturating_sub(cx.log.usage().space.total_bytes / DISK_PARTS);
        shares.retain(|(_, id)| excess > 0 && cx.state.is_served(*id));
        shares.sort_unstable();
        cx.work.begin_slice();
        for (_, id) in shares.into_iter().rev() {
            // An outbox keeps what is on its way.
            self.queue(cx, id).trim(outboxes.sent_below(id), &mut excess)?;
        }
        Ok(())
    }
}
