//! A consumer's coming and going: it declares itself whole, is detached, and is kept for a while.

use spanmq_api::{
    Error, Lease, Reason, Selector,
    checks::{client_title, hold_ms, invalid},
    internal::v1::{Declare, Done, Leave, Parting, Revoked, to_relay::Answer},
    limits::{DEFAULT_RESPONSE_BYTES, MAX_KEEPERS, MAX_PREFETCH},
    span_of,
    v1::{Keeper, MessageHolder, Subscribe, TokenRange},
};
use spanmq_store::StoreResult;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    consumers::{Attachment, Consumer, GRACE_MS, TOMBSTONE_MS, number_of, turn},
    holds::{Hold, NEVER, NOBODY},
    queue::QueueDelivery,
    redelivery::Failure,
    settle::Outcome,
};
use crate::{
    context::{RECHECK_MS, Timer},
    effects::Effect,
    offsets::EVERYTHING,
    placement::queue_of,
    planted::Planted,
    prefetch::Prefetch,
    queues::log_keeper,
    request::{ConsumerId, RequestResult, Route, superseded},
};

const MAX_CONSUMERS: usize = 500_000;

impl QueueDelivery<'_> {
    /// Attaches a consumer, and gives it the deliveries that it says it holds.
    pub(super) fn attach(
        &mut self,
        route: Route,
        declare: Declare,
        selector: Option<Selector>,
    ) -> RequestResult<()> {
        let subscribe = declare.subscribe.unwrap_or_default();
        // A client that reconnects counts its generation up, so the same one is a new process.
        let earlier = self.consumers.named(self.id, &subscribe.consumer_id);
        let has_restarted = declare.is_first
            && earlier.is_some_and(|id| self.consumers.get(id).generation == subscribe.generation);
        let is_back = earlier.is_some_and(|id| self.consumers.get(id).attachment.is_some());
        if subscribe.sole && self.state.attached > u64::from(is_back) {
            let message = format!("{} has another consumer", self.cx.queue(self.id).pattern);
            return Err(Error::new(Reason::QueueInUse, message).into());
        }
        let hold_ms = hold_ms(subscribe.hold)?;
        let priority = i8::try_from(subscribe.priority)
            .map_err(|_| invalid("a consumer's priority is from -128 to 127"))?;
        let keeper = subscribe.keeper.filter(|_| !subscribe.durable.is_empty());
        keeper.map_or(Ok(()), |keeper| self.admit_keeper(keeper, earlier))?;
        let id = self.take_over(earlier, &subscribe)?;
        let consumer = self.consumers.get(id);
        consumer.keeper = keeper;
        (consumer.priority, consumer.hold_ms) = (priority, hold_ms);
        (consumer.is_part, consumer.seniority) = (declare.is_part, declare.seniority);
        consumer.is_stream = declare.is_stream;
        consumer.turn = turn(priority, number_of(consumer.turn));
        consumer.title = client_title(&subscribe.protocol, &subscribe.client_id);
        consumer.holder = Some(Box::new(MessageHolder {
            id: subscribe.listed_as.clone(),
            broker: self.cx.policy.name(route.peer).into(),
            name: subscribe.name.clone(),
            pod: subscribe.pod.clone(),
            protocol: subscribe.protocol.clone(),
            client_id: subscribe.client_id.clone(),
        }));
        consumer.has_sticky_keys = subscribe.sticky_keys;
        if has_restarted || !subscribe.sticky_keys {
            self.unstick_keys(id);
        }
        let max_response_bytes = match subscribe.max_response_bytes {
            0 => DEFAULT_RESPONSE_BYTES as u64,
            bytes => bytes,
        };
        let key_window = match subscribe.key_window {
            0 if subscribe.settles_together || Planted::NoKeyWindow.is_on() => MAX_PREFETCH,
            window => window.max(1),
        };
        let selecting = selector.as_ref().map_or("", Selector::as_str);
        let filter = xxh3_64_with_seed(selecting.as_bytes(), max_response_bytes);

        self.state.attached += 1;
        self.cx.queue(self.id).unused_since_ms = None;
        *self.state.filters.entry(filter).or_default() += 1;
        self.backlog().filter_used(filter);
        self.set_exclusive(id, subscribe.exclusive);
        let stale = self.adopt((id, key_window), &subscribe.held)?;
        let undeclared = self.take_undeclared(id, &subscribe.held);
        match has_restarted {
            true => self.lose(undeclared, Failure::Vanished)?,
            false => self.conclude_all(undeclared, Outcome::Returned)?,
        }
        if !stale.is_empty() {
            self.cx.effects.tell(route, Answer::Revoked(Revoked { ranges: stale }));
        }
        self.consumers.by_route.insert(route, id);
        self.consumers.get(id).attachment = Some(Attachment {
            route,
            confirmed: false,
            since_ms: self.cx.now_ms,
            selector,
            filter,
            prefetch: subscribe.prefetch().min(MAX_PREFETCH).into(),
            key_window,
            settles_together: subscribe.settles_together,
            max_response_bytes,
            demand: declare.demand.unwrap_or_default(),
            sent_bytes: 0,
            sent_messages: 0,
        });
        // A client that does not count its connections may hold what it has not declared.
        self.enlist(id, declare.is_stream && (!declare.is_first || subscribe.generation > 1));
        self.shorten_reservation();
        self.tell_wait(id, route);
        self.cx.after_commit(Effect::Attached(id, route));
        Ok(())
    }

    /// The consumer of this name, cut off from any earlier connection, or else a new one.
    fn take_over(&mut self, old: Option<ConsumerId>, by: &Subscribe) -> Result<ConsumerId, Error> {
        let Some(id) = old else {
            if self.consumers.by_id.len() >= MAX_CONSUMERS {
                let why = format!("has its limit of {MAX_CONSUMERS} consumers");
                return Err(self.cx.limit_reached(&why));
            }
            return Ok(self.consumers.add(self.id, by.consumer_id.clone(), by.generation));
        };
        let superseded = Error::new(Reason::Superseded, "this consumer has connected again since");
        if by.generation < self.consumers.get(id).generation {
            return Err(superseded);
        }
        if let Some(route) = self.detach(id) {
            self.cx.refuse(route, superseded);
        }
        self.cx.timers.remove(Timer::Consumer(id));
        let consumer = self.consumers.get(id);
        (consumer.generation, consumer.gone) = (by.generation, false);
        Ok(id)
    }

    /// Notes the keeper of a consumer that is attaching, and ends its consumers of earlier generations.
    fn admit_keeper(&mut self, keeper: Keeper, own: Option<ConsumerId>) -> RequestResult<()> {
        let queue = self.cx.queue(self.id);
        let known = queue.created.keepers.get(&keeper.id).copied();
        queue.keepers_away_since_ms.remove(&keeper.id);
        if known.is_some_and(|it| it.generation > keeper.generation) {
            return Err(superseded().into());
        }
        if known.is_none() && queue.created.keepers.len() >= MAX_KEEPERS {
            let why = format!("has its limit of {MAX_KEEPERS} keepers of one subscription");
            return Err(self.cx.limit_reached(&why).into());
        }
        if known != Some(keeper) {
            log_keeper(self.cx, self.id, keeper, false);
        }
        if known.is_some_and(|it| it.generation < keeper.generation) {
            self.supersede(|id, it| {
                Some(id) != own && it.keeper.is_some_and(|it| it.id == keeper.id)
            })?;
        }
        Ok(())
    }

    /// Ends the chosen consumers, since a later connection of their client has come.
    fn supersede(&mut self, is_chosen: impl Fn(ConsumerId, &Consumer) -> bool) -> StoreResult {
        for id in self.consumers.of(self.id) {
            if is_chosen(id, self.consumers.get(id)) {
                self.end_consumer(id, superseded())?;
            }
        }
        Ok(())
    }

    /// Ends a consumer from this side. What it holds goes back at no cost.
    pub(super) fn end_consumer(&mut self, id: ConsumerId, why: Error) -> StoreResult {
        if let Some(route) = self.detach(id) {
            self.cx.refuse(route, why);
        }
        let held = self.take_undeclared(id, &[]);
        self.conclude_all(held, Outcome::Returned)?;
        self.retire(id, false);
        Ok(())
    }

    /// Gives a consumer the deliveries that it declares, and returns those that are stale.
    fn adopt(
        &mut self,
        (id, key_window): (ConsumerId, u32),
        declared: &[TokenRange],
    ) -> StoreResult<Vec<TokenRange>> {
        let mut stale = Vec::new();
        for range in declared {
            if queue_of(self.cx, range) != Some(self.id) {
                stale.push(*range);
                continue;
            }
            self.claim(range)?;
            let (lease, mut rest) = (Lease(range.lease), span_of(range));
            for mut hold in self.unhold(rest.clone(), |hold| hold.lease == lease, Some(id)) {
                stale.push(lease.range(&(rest.start..hold.start)));
                rest.start = hold.span().end;
                if hold.consumer == NOBODY {
                    (hold.timed_in_turn, hold.deadline_ms) = (true, NEVER);
                }
                hold.consumer = id;
                hold.timeout_ms = self.consumers.get(id).hold_ms.unwrap_or(hold.timeout_ms);
                self.hand_over_keys(&hold, key_window);
                self.put_hold(hold);
            }
            stale.push(lease.range(&rest));
        }
        stale.retain(|range| range.count > 0);
        Ok(stale)
    }

    /// Takes from a consumer all that it holds here and does not list, in the order of delivery.
    fn take_undeclared(&mut self, id: ConsumerId, declared: &[TokenRange]) -> Vec<Hold> {
        let mut undeclared = self.consumers.get(id).held.clone();
        for (_, part) in declared.iter().flat_map(|range| self.state.holds.named_by(range)) {
            undeclared.remove(part);
        }
        let take = |run| self.unhold(run, |hold| hold.consumer == id, Some(id));
        let mut holds: Vec<_> = undeclared.runs(EVERYTHING).flat_map(take).collect();
        holds.sort_by_key(|hold| hold.serial);
        holds
    }

    /// Cuts a consumer off from its relay, and starts its grace.
    pub(super) fn detach(&mut self, id: ConsumerId) -> Option<Route> {
        let Attachment { route, filter, .. } = self.consumers.get(id).attachment.take()?;
        self.consumers.by_route.remove(&route);
        self.state.changed_pulls.remove(&id);
        let grace_ms = GRACE_MS + 2 * self.cx.farthest_ms;
        self.cx.timers.set(Timer::Consumer(id), self.cx.now_ms + grace_ms);
        self.credit_changed(id);
        self.state.attached -= 1;
        self.cx.queue(self.id).used_at_ms = self.cx.now_ms;
        if *self.state.filters.entry(filter).and_modify(|users| *users -= 1).or_default() == 0 {
            self.state.filters.remove(&filter);
            self.backlog().filter_left(filter);
        }
        Some(route)
    }

    /// Takes a relay's word that a consumer's stream or call has ended.
    pub(super) fn leave(&mut self, id: ConsumerId, leave: &Leave) -> StoreResult {
        self.detach(id);
        let unsent = self.take_undeclared(id, &leave.held);
        self.conclude_all(unsent, Outcome::ReturnedUnseen)?;
        match leave.parting() {
            Parting::Vanished => {}
            Parting::Quit => {
                let held = self.take_undeclared(id, &[]);
                self.conclude_all(held, Outcome::Returned)?;
                self.note_wait(id);
                self.retire(id, true);
            }
            Parting::Received => {
                self.time_from_now(id, leave.hold_ms);
                // It is remembered only for as long as a repeat would have something to requeue.
                let holds_any = !self.consumers.get(id).held.is_empty();
                self.retire(id, holds_any);
            }
        }
        Ok(())
    }

    /// Gives up on a consumer that has not come back, or removes its tombstone.
    pub fn end_grace(&mut self, id: ConsumerId) -> StoreResult {
        let mut reads = Prefetch::default();
        if let Some(first) = self.state.holds.of(id).next().filter(|it| self.is_last_try(it)) {
            reads.add(&self.cx.state, self.id, first.span(), 1);
        }
        if !reads.is_ready(&mut self.cx.log, &mut self.consumers.get(id).has_fetched) {
            self.cx.wake_in(Timer::Consumer(id), RECHECK_MS);
        } else if !self.consumers.get(id).gone {
            let held = self.take_undeclared(id, &[]);
            self.lose(held, Failure::Vanished)?;
            self.retire(id, true);
        } else {
            self.forget(id);
        }
        Ok(())
    }

    /// Ends a detached consumer. One with a generation can leave a tombstone.
    fn retire(&mut self, id: ConsumerId, leaves_tombstone: bool) {
        self.consumers.get(id).gone = true;
        self.delist(id);
        self.set_exclusive(id, false);
        self.unstick_keys(id);
        self.set_dirty();
        match self.consumers.get(id).generation > 0 && leaves_tombstone {
            false => self.forget(id),
            true => self.cx.timers.set(Timer::Consumer(id), self.cx.now_ms + TOMBSTONE_MS),
        }
    }

    fn forget(&mut self, id: ConsumerId) {
        self.cx.timers.remove(Timer::Consumer(id));
        self.consumers.sticky.remove_all_of(id);
        if let Some(consumer) = self.consumers.by_id.remove(&id) {
            self.consumers.by_name.remove(&(consumer.queue, consumer.name));
        }
    }

    /// Forgets every consumer. Those that are attached are told to look for the queue's new home.
    pub(super) fn dismiss_consumers(&mut self) {
        self.end_roster();
        if let Some(route) = self.consumers.owners.remove(self.id) {
            self.cx.answer(route, Answer::Moving(Done {}));
        }
        for id in self.consumers.of(self.id) {
            if let Some(route) = self.detach(id) {
                self.cx.answer(route, Answer::Moving(Done {}));
            }
            self.forget(id);
        }
    }
}
