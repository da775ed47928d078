//! Consumers as a home knows them: declared whole, attached through a relay, and kept a while.

use std::collections::BTreeMap;

use spanmq_api::{
    Error, Kind, Pattern, Reason, Selector,
    checks::{parse_selector, stored_name},
    internal::v1::{Declare, Demand, Done, Leave, Parting, QueueRole, Revoked, to_relay::Answer},
    limits::{DEFAULT_RESPONSE_BYTES, MAX_PREFETCH},
    v1::{DeliveryBatch, Subscribe, TokenRange},
};
use spanmq_store::StoreError;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    desk::ConsumerId,
    holds::Hold,
    settle::{Cause, Fate},
    timeouts::Stuck,
};
use crate::{
    Fault, GRACE_MS, Home, Route, Timer,
    effects::Effect,
    lease::{Lease, span_of},
    offsets::{EVERYTHING, Offsets},
    parcel::overhead_bytes,
    planted::Planted,
    state::ViewId,
};

const MAX_CONSUMERS: usize = 500_000;
/// How long a consumer that has gone is remembered, to turn away its older generations.
pub const TOMBSTONE_MS: u64 = 60_000;

#[derive(Default)]
pub struct Consumers {
    pub by_id: BTreeMap<ConsumerId, Consumer>,
    by_name: BTreeMap<(u32, String), ConsumerId>,
    by_route: BTreeMap<Route, ConsumerId>,
    /// Gives IDs and turns.
    pub clock: u64,
}

pub struct Consumer {
    pub queue: u32,
    pub name: String,
    pub generation: u64,
    pub held: Offsets,
    pub holds_suspect: bool,
    /// It is left to run empty, so that it can take a suspect.
    pub makes_room: bool,
    /// When it last settled or extended something.
    pub heard_at_ms: u64,
    pub stuck: Option<Stuck>,
    /// When it was last served.
    pub turn: u64,
    pub link: Option<Link>,
    /// Its grace is over.
    pub gone: bool,
}

/// One attachment of a consumer.
pub struct Link {
    pub route: Route,
    /// The relay has been told, so deliveries can follow.
    confirmed: bool,
    pub selector: Option<Selector>,
    pub view: ViewId,
    pub prefetch: u64,
    pub key_window: u32,
    pub settles_together: bool,
    pub max_response_bytes: u64,
    pub demand: Demand,
    pub sent_bytes: u64,
    pub sent_messages: u64,
}

/// What a batch counts against a consumer's byte limit: the most that it takes in a response.
pub fn batch_cost(batch: &DeliveryBatch) -> u64 {
    let count = batch.tokens.map_or(0, |tokens| u64::from(tokens.count));
    batch.packed.len() as u64 + count * overhead_bytes(&batch.destination)
}

impl Consumer {
    /// How many more messages it wants, if it reads them.
    pub fn wanted(&self) -> u64 {
        let Some(link) = self.link.as_ref().filter(|link| link.confirmed) else { return 0 };
        if self.holds_suspect && !link.settles_together {
            return 0;
        }
        let room = |limit: u64| limit.saturating_sub(self.held.len());
        match link.prefetch {
            0 => room(MAX_PREFETCH.into())
                .min(link.demand.message_limit.saturating_sub(link.sent_messages)),
            prefetch => room(prefetch),
        }
    }

    pub fn credit(&self) -> u64 {
        let reads = self.link.as_ref().is_some_and(|link| link.sent_bytes < link.demand.byte_limit);
        if reads { self.wanted() } else { 0 }
    }

    /// How many it takes before it has to be heard from.
    pub fn window(&self) -> u64 {
        self.link.as_ref().map_or(0, |link| link.prefetch).max(self.wanted())
    }
}

impl Consumers {
    pub fn at(&self, route: Route) -> Option<ConsumerId> {
        self.by_route.get(&route).copied()
    }

    pub fn named(&self, queue: u32, name: &str) -> Option<ConsumerId> {
        self.by_name.get(&(queue, name.to_owned())).copied()
    }

    /// Oldest first.
    pub fn of(&self, queue: u32) -> Vec<ConsumerId> {
        let named = self.by_name.range((queue, String::new())..(queue + 1, String::new()));
        let mut ids: Vec<_> = named.map(|(_, id)| *id).collect();
        ids.sort_unstable();
        ids
    }

    pub fn add(&mut self, queue: u32, name: String, generation: u64) -> ConsumerId {
        self.clock += 1;
        let (id, held) = (self.clock, Offsets::default());
        self.by_name.insert((queue, name.clone()), id);
        let consumer = Consumer {
            queue,
            name,
            generation,
            held,
            holds_suspect: false,
            makes_room: false,
            heard_at_ms: 0,
            stuck: None,
            turn: id,
            link: None,
            gone: false,
        };
        self.by_id.insert(id, consumer);
        id
    }
}

impl Home {
    pub(crate) fn find_stored(&self, pattern: &Pattern, durable: &str) -> Option<u32> {
        self.state.find(role_of(pattern), pattern, durable)
    }

    /// Finds or makes what a consumer asks for. Only a queue's selector is the consumer's own.
    fn queue_for(&mut self, subscribe: &Subscribe) -> Result<(u32, Option<Selector>), Fault> {
        let (pattern, durable) =
            (stored_name(&subscribe.destination, &subscribe.durable)?, &subscribe.durable);
        let (kept, own) = match pattern.kind() {
            Kind::Queue => (("", 0), parse_selector(&subscribe.selector)?),
            Kind::Topic => ((subscribe.selector.trim(), Selector::VERSION), None),
        };
        // What exists can be read, though it could not be made today.
        if self.find_stored(&pattern, durable).is_none() {
            self.check_serves(&pattern)?;
            pattern.check_new()?;
            if pattern.kind() == Kind::Topic {
                subscribe.selector.parse::<Selector>()?.check_durable()?;
            }
        }
        Ok((self.open_stored(&pattern, durable, kept)?, own))
    }

    /// Finds or makes a queue, or a durable subscription that keeps what `selector` matches. That is
    /// a text, and the version of the language that it is in.
    pub(crate) fn open_stored(
        &mut self,
        pattern: &Pattern,
        durable: &str,
        selector: (&str, u32),
    ) -> Result<u32, Fault> {
        self.check_serves(pattern)?;
        let Some(queue) = self.find_stored(pattern, durable) else {
            if let Some(next) = &self.policy.next {
                self.policy.home_under(next, pattern)?;
            }
            self.check_queue_limit()?;
            return Ok(self.create(role_of(pattern), pattern, durable, selector));
        };
        let existing = &self.queue(queue).created.selector;
        if existing != selector.0 {
            let message = format!(
                "durable subscription {durable:?} to {pattern} has the selector {existing:?}; \
                 delete it to change that"
            );
            return Err(Error::new(Reason::SubscriptionConflict, message).into());
        }
        Ok(queue)
    }

    pub(crate) fn declare(&mut self, route: Route, declare: Declare) -> Result<(), Fault> {
        self.detach_route(route);
        let subscribe = declare.subscribe.unwrap_or_default();
        let (queue, selector) = self.queue_for(&subscribe)?;
        // A client that reconnects counts its generation up, so this is a new process.
        let earlier = self.consumers.named(queue, &subscribe.consumer_id);
        let has_restarted = declare.is_first
            && earlier.is_some_and(|id| self.consumer(id).generation == subscribe.generation);
        let id = self.take_over(queue, &subscribe)?;
        let max_response_bytes = match subscribe.max_response_bytes {
            0 => DEFAULT_RESPONSE_BYTES as u64,
            bytes => bytes,
        };
        let key_window = match subscribe.key_window {
            0 if subscribe.settles_together || Planted::NoKeyWindow.is_on() => MAX_PREFETCH,
            window => window.max(1),
        };
        let selecting = selector.as_ref().map_or("", Selector::as_str);
        let view = xxh3_64_with_seed(selecting.as_bytes(), max_response_bytes);

        let state = self.queue(queue);
        state.desk.attached += 1;
        *state.desk.viewers.entry(view).or_default() += 1;
        state.backlog.view_used(view);
        self.set_exclusive(queue, id, subscribe.exclusive);
        let stale = self.adopt(queue, (id, key_window), &subscribe.held)?;
        let undeclared = self.take_undeclared(id, &subscribe.held);
        match has_restarted {
            true => self.lose(queue, undeclared, Cause::Vanished)?,
            false => self.conclude_all(queue, undeclared, Fate::Returned { seen: true })?,
        }
        if !stale.is_empty() {
            self.effects.tell(route, Answer::Revoked(Revoked { ranges: stale }));
        }
        self.consumers.by_route.insert(route, id);
        self.consumer(id).link = Some(Link {
            route,
            confirmed: false,
            selector,
            view,
            prefetch: subscribe.prefetch().min(MAX_PREFETCH).into(),
            key_window,
            settles_together: subscribe.settles_together,
            max_response_bytes,
            demand: declare.demand.unwrap_or_default(),
            sent_bytes: 0,
            sent_messages: 0,
        });
        self.shorten_reservation(queue);
        self.after_commit(Effect::Attached(id, route));
        Ok(())
    }

    /// The consumer of this name, cut off from any earlier connection, or a new one.
    fn take_over(&mut self, queue: u32, subscribe: &Subscribe) -> Result<ConsumerId, Error> {
        let (name, generation) = (subscribe.consumer_id.clone(), subscribe.generation);
        let superseded =
            || Error::new(Reason::Superseded, "this consumer has connected again since");
        if let Some(id) = self.consumers.named(queue, &name) {
            if generation < self.consumer(id).generation {
                return Err(superseded());
            }
            if let Some(old) = self.detach(id) {
                self.refuse(old, superseded());
            }
            self.timers.remove(Timer::Consumer(id));
            let consumer = self.consumer(id);
            (consumer.generation, consumer.gone) = (generation, false);
            return Ok(id);
        }
        if self.consumers.by_id.len() >= MAX_CONSUMERS {
            let message =
                format!("broker {} has its limit of {MAX_CONSUMERS} consumers", self.name());
            return Err(Error::new(Reason::LimitReached, message));
        }
        Ok(self.consumers.add(queue, name, generation))
    }

    pub(crate) fn consumer(&mut self, id: ConsumerId) -> &mut Consumer {
        self.consumers.by_id.get_mut(&id).expect("a consumer's ID is checked before it is used")
    }

    pub(crate) fn confirm_attached(&mut self, id: ConsumerId, route: Route) {
        if self.consumers.at(route) == Some(id)
            && let Some(link) = &mut self.consumer(id).link
        {
            link.confirmed = true;
            self.effects.tell(route, Answer::Done(Done {}));
            self.credit_changed(id);
        }
    }

    pub(crate) fn demand(&mut self, route: Route, demand: Demand) {
        if let Some(id) = self.consumers.at(route)
            && let Some(link) = &mut self.consumer(id).link
        {
            link.demand = demand;
            self.credit_changed(id);
        }
    }

    /// Brings the queue's lists of who wants what up to date.
    pub(crate) fn credit_changed(&mut self, id: ConsumerId) {
        let Some(consumer) = self.consumers.by_id.get(&id) else { return };
        let Some(queue) = self.state.queues.get_mut(&consumer.queue) else { return };
        if consumer.credit() > 0 {
            queue.desk.hungry.insert(consumer.turn, id);
        } else {
            queue.desk.hungry.remove(&consumer.turn);
        }
        if consumer.link.as_ref().is_some_and(|link| link.confirmed && link.demand.drain.is_some())
        {
            queue.desk.draining.insert(id);
        } else {
            queue.desk.draining.remove(&id);
        }
        self.stirred.insert(consumer.queue);
    }

    /// Cuts a consumer off from its relay, and starts its grace.
    pub(crate) fn detach(&mut self, id: ConsumerId) -> Option<Route> {
        let consumer = self.consumer(id);
        let (link, queue, now_ms) = (consumer.link.take()?, consumer.queue, self.now_ms);
        self.consumers.by_route.remove(&link.route);
        self.timers.set(Timer::Consumer(id), now_ms + GRACE_MS);
        self.credit_changed(id);
        let queue = self.queue(queue);
        queue.desk.attached -= 1;
        queue.desk.used_at_ms = now_ms;
        if let Some(viewers) = queue.desk.viewers.get_mut(&link.view) {
            *viewers -= 1;
            if *viewers == 0 {
                queue.desk.viewers.remove(&link.view);
                queue.backlog.view_left(link.view);
            }
        }
        Some(link.route)
    }

    pub(crate) fn detach_route(&mut self, route: Route) {
        if let Some(id) = self.consumers.at(route) {
            self.detach(id);
        }
    }

    pub(crate) fn detach_peer(&mut self, peer: u32) {
        let routes = Route { peer, handle: 0 }..=Route { peer, handle: u64::MAX };
        for id in self.consumers.by_route.range(routes).map(|(_, id)| *id).collect::<Vec<_>>() {
            self.detach(id);
        }
    }

    pub(crate) fn leave(&mut self, route: Route, leave: &Leave) -> Result<Answer, StoreError> {
        if let Some(id) = self.consumers.at(route) {
            self.detach(id);
            let (queue, unsent) = (self.consumer(id).queue, self.take_undeclared(id, &leave.held));
            self.conclude_all(queue, unsent, Fate::Returned { seen: false })?;
            match leave.parting() {
                Parting::Vanished => {}
                Parting::Quit => {
                    let held = self.take_undeclared(id, &[]);
                    self.conclude_all(queue, held, Fate::Returned { seen: true })?;
                    self.bury(id, true);
                }
                Parting::Received => {
                    self.time_from_now(id, leave.hold_ms);
                    // It is remembered only for as long as a repeat would have something to requeue.
                    let holds_any = !self.consumer(id).held.is_empty();
                    self.bury(id, holds_any);
                }
            }
        }
        Ok(Answer::Left(Done {}))
    }

    pub(crate) fn consumer_timed_out(&mut self, id: ConsumerId) -> Result<(), StoreError> {
        if self.consumer(id).gone {
            self.forget_consumer(id);
            return Ok(());
        }
        let (queue, held) = (self.consumer(id).queue, self.take_undeclared(id, &[]));
        self.lose(queue, held, Cause::Vanished)?;
        self.bury(id, true);
        Ok(())
    }

    /// Ends a detached consumer. One with a generation can leave a tombstone.
    fn bury(&mut self, id: ConsumerId, leaves_tombstone: bool) {
        let consumer = self.consumer(id);
        consumer.gone = true;
        let (queue, is_remembered) = (consumer.queue, consumer.generation > 0 && leaves_tombstone);
        self.set_exclusive(queue, id, false);
        self.stirred.insert(queue);
        match is_remembered {
            false => self.forget_consumer(id),
            true => self.timers.set(Timer::Consumer(id), self.now_ms + TOMBSTONE_MS),
        }
    }

    pub(crate) fn forget_consumer(&mut self, id: ConsumerId) {
        self.timers.remove(Timer::Consumer(id));
        if let Some(consumer) = self.consumers.by_id.remove(&id) {
            self.consumers.by_name.remove(&(consumer.queue, consumer.name));
        }
    }

    /// Takes from a consumer all that it holds here and does not list, in the order of delivery.
    fn take_undeclared(&mut self, id: ConsumerId, declared: &[TokenRange]) -> Vec<Hold> {
        let consumer = self.consumer(id);
        let (queue, mut undeclared) = (consumer.queue, consumer.held.clone());
        let Some(state) = self.state.queues.get(&queue) else { return Vec::new() };
        for range in declared {
            let (span, holds) = (span_of(range), &state.desk.holds);
            for hold in holds.overlapping(span.clone()).filter(|it| it.lease == Lease(range.lease))
            {
                undeclared.remove(hold.start.max(span.start)..hold.span().end.min(span.end));
            }
        }
        let take = |run| self.unhold(queue, run, |hold| hold.consumer == id, Some(id));
        let mut holds: Vec<_> = undeclared.runs(EVERYTHING).flat_map(take).collect();
        holds.sort_by_key(|hold| hold.serial);
        holds
    }
}

fn role_of(pattern: &Pattern) -> QueueRole {
    match pattern.kind() {
        Kind::Queue => QueueRole::Queue,
        Kind::Topic => QueueRole::Durable,
    }
}
