//! Consumers as a home knows them: declared whole, attached through a relay, and kept a while.

use std::collections::BTreeMap;

use spanmq_api::{
    Error, Kind, Pattern, Reason, Selector,
    internal::v1::{Declare, Demand, Done, Leave, Parting, QueueRole, Revoked, to_relay::Answer},
    limits::{DEFAULT_RESPONSE_BYTES, MAX_PREFETCH},
    v1::{DeliveryBatch, Subscribe, TokenRange},
};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    desk::ConsumerId,
    settle::{Cause, Fate},
};
use crate::{
    checks::{parse_selector, stored_name},
    home::{
        Fault, GRACE_MS, Home, Route, Timer,
        effects::Effect,
        lease::{Lease, span_of},
        offsets::{EVERYTHING, Offsets},
        parcel::overhead_bytes,
        state::ViewId,
    },
    store::{Log, StoreError},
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
    pub selector: Option<(ViewId, Selector)>,
    prefetch: u64,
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
        let consumer =
            Consumer { queue, name, generation, held, turn: id, link: None, gone: false };
        self.by_id.insert(id, consumer);
        id
    }
}

impl<L: Log> Home<L> {
    pub(in crate::home) fn find_stored(&self, pattern: &Pattern, durable: &str) -> Option<u32> {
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
    pub(in crate::home) fn open_stored(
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

    pub(in crate::home) fn declare(&mut self, route: Route, declare: Declare) -> Result<(), Fault> {
        self.detach_route(route);
        let subscribe = declare.subscribe.unwrap_or_default();
        let (queue, selector) = self.queue_for(&subscribe)?;
        let id = self.take_over(queue, &subscribe)?;
        let selector = selector.map(|selector| (xxh3_64(selector.as_str().as_bytes()), selector));

        let state = self.queue(queue);
        state.desk.attached += 1;
        if let Some((view, _)) = &selector {
            *state.desk.viewers.entry(*view).or_default() += 1;
            state.backlog.view_used(*view);
        }
        if subscribe.exclusive {
            state.desk.exclusive.insert(id);
        } else {
            state.desk.exclusive.remove(&id);
        }
        let stale = self.adopt(queue, id, &subscribe.held)?;
        self.return_undeclared(id, &subscribe.held, Fate::Returned { seen: true })?;
        if !stale.is_empty() {
            self.effects.tell(route, Answer::Revoked(Revoked { ranges: stale }));
        }
        self.consumers.by_route.insert(route, id);
        self.consumer(id).link = Some(Link {
            route,
            confirmed: false,
            selector,
            prefetch: subscribe.prefetch().min(MAX_PREFETCH).into(),
            max_response_bytes: match subscribe.max_response_bytes {
                0 => DEFAULT_RESPONSE_BYTES as u64,
                bytes => bytes,
            },
            demand: declare.demand.unwrap_or_default(),
            sent_bytes: 0,
            sent_messages: 0,
        });
        self.after_commit(Effect::Attached(id, route));
        Ok(())
    }

    /// The consumer of this name, cut off from any earlier connection, or a new one.
    fn take_over(&mut self, queue: u32, subscribe: &Subscribe) -> Result<ConsumerId, Error> {
        let (name, generation) = (subscribe.consumer_id.clone(), subscribe.generation);
        let superseded =
            || Error::new(Reason::Superseded, "this consumer has connected again since");
        if let Some(&id) = self.consumers.by_name.get(&(queue, name.clone())) {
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

    pub(in crate::home) fn consumer(&mut self, id: ConsumerId) -> &mut Consumer {
        self.consumers.by_id.get_mut(&id).expect("a consumer's ID is checked before it is used")
    }

    pub(in crate::home) fn confirm_attached(&mut self, id: ConsumerId, route: Route) {
        if self.consumers.at(route) == Some(id)
            && let Some(link) = &mut self.consumer(id).link
        {
            link.confirmed = true;
            self.effects.tell(route, Answer::Done(Done {}));
            self.credit_changed(id);
        }
    }

    pub(in crate::home) fn demand(&mut self, route: Route, demand: Demand) {
        if let Some(id) = self.consumers.at(route)
            && let Some(link) = &mut self.consumer(id).link
        {
            link.demand = demand;
            self.credit_changed(id);
        }
    }

    /// Brings the queue's lists of who wants what up to date.
    pub(in crate::home) fn credit_changed(&mut self, id: ConsumerId) {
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
    pub(in crate::home) fn detach(&mut self, id: ConsumerId) -> Option<Route> {
        let consumer = self.consumer(id);
        let (link, queue, now_ms) = (consumer.link.take()?, consumer.queue, self.now_ms);
        self.consumers.by_route.remove(&link.route);
        self.timers.set(Timer::Consumer(id), now_ms + GRACE_MS);
        self.credit_changed(id);
        let queue = self.queue(queue);
        queue.desk.attached -= 1;
        queue.desk.used_at_ms = now_ms;
        if let Some((view, _)) = link.selector
            && let Some(viewers) = queue.desk.viewers.get_mut(&view)
        {
            *viewers -= 1;
            if *viewers == 0 {
                queue.desk.viewers.remove(&view);
                queue.backlog.view_left(view);
            }
        }
        Some(link.route)
    }

    pub(in crate::home) fn detach_route(&mut self, route: Route) {
        if let Some(id) = self.consumers.at(route) {
            self.detach(id);
        }
    }

    pub(in crate::home) fn detach_peer(&mut self, peer: u32) {
        let routes = Route { peer, handle: 0 }..=Route { peer, handle: u64::MAX };
        for id in self.consumers.by_route.range(routes).map(|(_, id)| *id).collect::<Vec<_>>() {
            self.detach(id);
        }
    }

    pub(in crate::home) fn leave(
        &mut self,
        route: Route,
        leave: &Leave,
    ) -> Result<Answer, StoreError> {
        if let Some(id) = self.consumers.at(route) {
            self.detach(id);
            self.return_undeclared(id, &leave.held, Fate::Returned { seen: false })?;
            match leave.parting() {
                Parting::Vanished => {}
                Parting::Quit => self.bury(id, Some(Fate::Returned { seen: true }))?,
                Parting::Received => self.bury(id, None)?,
            }
        }
        Ok(Answer::Left(Done {}))
    }

    pub(in crate::home) fn consumer_timed_out(&mut self, id: ConsumerId) -> Result<(), StoreError> {
        if self.consumer(id).gone {
            self.forget_consumer(id);
            return Ok(());
        }
        self.bury(id, Some(Fate::Failed(Cause::Vanished)))
    }

    /// Ends a detached consumer. With no fate, its deliveries stay out.
    fn bury(&mut self, id: ConsumerId, fate: Option<Fate>) -> Result<(), StoreError> {
        if let Some(fate) = fate {
            self.return_undeclared(id, &[], fate)?;
        }
        let consumer = self.consumer(id);
        consumer.gone = true;
        // A receive is remembered only for as long as a repeat of it would have something to requeue.
        let is_remembered =
            consumer.generation > 0 && (fate.is_some() || !consumer.held.is_empty());
        let queue = consumer.queue;
        if let Some(state) = self.state.queues.get_mut(&queue) {
            state.desk.exclusive.remove(&id);
            self.stirred.insert(queue);
        }
        match is_remembered {
            false => self.forget_consumer(id),
            true => self.timers.set(Timer::Consumer(id), self.now_ms + TOMBSTONE_MS),
        }
        Ok(())
    }

    pub(in crate::home) fn forget_consumer(&mut self, id: ConsumerId) {
        self.timers.remove(Timer::Consumer(id));
        if let Some(consumer) = self.consumers.by_id.remove(&id) {
            self.consumers.by_name.remove(&(consumer.queue, consumer.name));
        }
    }

    /// Takes back all that a consumer holds here and does not list.
    fn return_undeclared(
        &mut self,
        id: ConsumerId,
        declared: &[TokenRange],
        fate: Fate,
    ) -> Result<(), StoreError> {
        let consumer = self.consumer(id);
        let (queue, mut undeclared) = (consumer.queue, consumer.held.clone());
        let Some(state) = self.state.queues.get(&queue) else { return Ok(()) };
        for range in declared {
            let (span, holds) = (span_of(range), &state.desk.holds);
            for hold in holds.overlapping(span.clone()).filter(|it| it.lease == Lease(range.lease))
            {
                undeclared.remove(hold.start.max(span.start)..hold.span().end.min(span.end));
            }
        }
        for run in undeclared.runs(EVERYTHING) {
            for hold in self.unhold(queue, run, |hold| hold.consumer == id, Some(id)) {
                self.conclude(queue, hold, fate)?;
            }
        }
        Ok(())
    }
}

fn role_of(pattern: &Pattern) -> QueueRole {
    match pattern.kind() {
        Kind::Queue => QueueRole::Queue,
        Kind::Topic => QueueRole::Durable,
    }
}
