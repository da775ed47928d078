//! A connection's consumers: their credit, what is dispatched to them, and what they acknowledge.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use spanmq_api::{
    Error, Reason, Token,
    limits::MAX_PREFETCH,
    v1::{Action, ConsumeRequest, ConsumeResponse, Delivery, Pull, Subscribe},
};
use tokio_util::sync::CancellationToken;

use super::{
    client::Client,
    codec::{Ack, AckKind, ConsumerInfo, ConsumerKey, JmsDestination, JmsKind},
    convert,
    exception::Exception,
    held::{HELD_BYTES, Held},
    jobs,
    leg::{Leg, Role},
    link::{Link, ended_early, is_passing},
    promise::Promise,
};
use crate::backend::Outgoing;

/// A JMS client has no timeout for its acknowledgements. This is the longest that a home allows.
const HOLD: Duration = Duration::from_hours(7 * 24);
/// How long a pull whose time is up waits to hear that nothing is left.
const LAST_LOOK_MS: u64 = 2_000;
/// How the client's duplicate filter begins the cause of a poison ack.
const SUPPRESSED: &str = "Suppressing duplicate delivery";
const UNKNOWN_DISPATCH: i64 = -2;

#[derive(Default)]
pub struct Consumer {
    prefetch: u32,
    is_browser: bool,
    is_no_local: bool,
    /// What its messages seem to be addressed to, where that is not their topic.
    shown_as: Option<JmsDestination>,
    pub held: Held,
    pub legs: Vec<u64>,
    /// How many of a browser's legs have come to their end.
    browsed: usize,
    wait: Option<Wait>,
    has_pulled: bool,
    /// Live messages that came for a pull which another had answered.
    early: VecDeque<(u64, Delivery)>,
}

impl Consumer {
    pub fn new(info: &ConsumerInfo, shown_as: Option<JmsDestination>) -> Self {
        let is_topic = matches!(info.destination.kind, JmsKind::Topic | JmsKind::TempTopic);
        let (is_browser, is_no_local) = (info.is_browser, info.is_no_local && is_topic);
        Self { is_browser, is_no_local, shown_as, ..Self::default() }
    }
}

/// A receive of a consumer with prefetch 0.
#[derive(Clone, Copy)]
struct Wait {
    until_ms: u64,
    /// Once its time is up: how many legs have yet to say that they have nothing.
    undrained: Option<usize>,
}

/// How a leg's stream is made.
pub enum Source {
    /// The job comes first.
    Consume(Option<BoxFuture<'static, Result<(), Error>>>),
    Browse,
}

#[derive(Default)]
pub struct Consumers {
    pub by_key: BTreeMap<ConsumerKey, Consumer>,
    legs: BTreeMap<u64, Leg>,
    closing: BTreeSet<u64>,
    last_leg: u64,
    /// Legs that may have something to send.
    dirty: BTreeSet<u64>,
    deadlines: BTreeSet<(u64, ConsumerKey)>,
    held: usize,
}

impl Consumers {
    /// Opens a leg, after those that are closing on its destination have given their messages back.
    pub fn open_leg(
        &mut self,
        link: &mut Link,
        (role, source): (Role, Source),
        to: Subscribe,
        promise: Promise,
    ) -> Option<u64> {
        let (number, access) = (self.last_leg + 1, link.access.clone());
        let after = self.closing_on(|it| it == to.destination || !to.durable.is_empty());
        let stream = link.open_leg(number, after, |requests| {
            async move {
                let Source::Consume(job) = source else {
                    return Ok(jobs::browse(access, requests));
                };
                if let Some(job) = job {
                    job.await?;
                }
                access.consume(requests)
            }
            .boxed()
        });
        let stream = match stream {
            Ok(stream) => stream,
            Err(error) => {
                promise.end(Err(error.into()));
                return None;
            }
        };
        let (destination, hold) = (to.destination.clone(), HOLD.try_into().ok());
        let (packed, settles_together, max_response_bytes) = (true, true, u64::MAX);
        let subscribe = Some(Subscribe {
            prefetch: Some(0),
            packed,
            settles_together,
            max_response_bytes,
            hold,
            ..to
        });
        let _ = stream
            .requests
            .send(link.access.small(ConsumeRequest { subscribe, ..Default::default() }));
        self.legs.insert(number, Leg::new(role, destination, stream, promise));
        self.last_leg = number;
        self.dirty.insert(number);
        Some(number)
    }

    /// What tells when the closing legs of some destinations have ended.
    pub fn closing_on(&self, is_chosen: impl Fn(&str) -> bool) -> Vec<CancellationToken> {
        let legs = self.closing.iter().filter_map(|number| self.legs.get(number));
        legs.filter(|leg| is_chosen(&leg.destination)).map(|leg| leg.stream.ended.clone()).collect()
    }

    fn leg(&mut self, number: u64) -> Option<&mut Leg> {
        self.dirty.insert(number);
        self.legs.get_mut(&number)
    }

    pub fn close_leg(&mut self, number: u64, promise: &Promise, may_have_more: bool) {
        if let Some(leg) = self.leg(number) {
            leg.close(promise.part(), may_have_more);
            self.closing.insert(number);
        }
    }

    /// Lets a connection go on before its claim has been answered. A refusal will then end it.
    pub fn do_without(&mut self, client: &mut Client, claim: u64) {
        if let Some(promise) = self.legs.get_mut(&claim).and_then(|leg| leg.promise.take()) {
            client.is_paused = false;
            promise.end(Ok(()));
        }
    }

    pub fn await_closing(&self, link: &mut Link, promise: Promise) {
        link.run(self.closing_on(|_| true), promise, async { Ok(()) });
    }

    /// Gives back what a consumer holds. `last` is the last dispatch that an application has had, of
    /// this consumer or of another that is closed with it.
    pub fn close(&mut self, key: ConsumerKey, last: i64, promise: &Promise) {
        self.set_wait(key, None);
        let Some(Consumer { held, legs, is_browser, .. }) = self.by_key.remove(&key) else {
            return;
        };
        let is_own = held.get(last).is_some();
        self.held -= held.len();
        for (dispatch, it) in held.into_all() {
            let action = match last {
                _ if it.is_begun || is_own && dispatch <= last => Action::Abandon,
                // The quit marks it as redelivered, and charges it nothing.
                _ if last == UNKNOWN_DISPATCH || dispatch <= last => continue,
                _ => Action::Release,
            };
            self.settle(it.leg, action, it.token.filter(|_| !it.is_revoked));
        }
        legs.into_iter().for_each(|leg| self.close_leg(leg, promise, !is_browser));
    }

    fn settle(&mut self, leg: u64, action: Action, token: Option<Token>) {
        self.leg(leg).zip(token).into_iter().for_each(|(leg, token)| leg.settle(action, token));
    }

    /// Forgets a dispatch, and settles it unless a commit has done so.
    pub fn finish(&mut self, key: ConsumerKey, dispatch: i64, action: Option<Action>) {
        let Some(it) = self.by_key.get_mut(&key).and_then(|it| it.held.remove(dispatch)) else {
            return;
        };
        self.held -= 1;
        self.settle(
            it.leg,
            action.unwrap_or_default(),
            it.token.filter(|_| action.is_some() && !it.is_revoked),
        );
    }

    /// Takes an ack. Of one within a transaction, it gives what [`Held::named_by`] does.
    pub fn acknowledge(
        &mut self,
        client: &Client,
        ack: &Ack,
        promise: &Promise,
    ) -> Option<(Vec<i64>, bool)> {
        let key = ack.consumer;
        let is_done =
            matches!(ack.kind, AckKind::Standard | AckKind::Individual | AckKind::Unmatched);
        let is_transacted = is_done && ack.transaction.is_some();
        let Some(Consumer { held, legs, .. }) = self.by_key.get_mut(&key) else {
            return is_transacted.then(Default::default);
        };
        self.dirty.extend(&*legs);
        let (dispatches, is_whole) = held.named_by(ack);
        if is_transacted || matches!(ack.kind, AckKind::Delivered | AckKind::Redelivered) {
            dispatches.iter().for_each(|dispatch| held.begin(*dispatch));
            return is_transacted.then_some((dispatches, is_whole));
        }
        // The application has had it, and only its acknowledgement was lost in the failover.
        let was_consumed = client.has_reconnected
            && ack.cause.starts_with(SUPPRESSED)
            && dispatches.iter().all(|it| held.get(*it).is_some_and(|it| it.was_redelivered));
        let action = match ack.kind {
            AckKind::Poison if !was_consumed => Action::Reject,
            // Its home then finds that it has expired, if need be after a backoff.
            AckKind::Expired => Action::Nack,
            _ => Action::Ack,
        };
        let legs = if promise.is_awaited() { legs.clone() } else { Vec::new() };
        dispatches.into_iter().for_each(|dispatch| self.finish(key, dispatch, Some(action)));
        for leg in legs {
            self.leg(leg).into_iter().for_each(|leg| leg.await_settled(promise.part()));
        }
        None
    }

    pub fn set_prefetch(&mut self, key: ConsumerKey, prefetch: i32) {
        if let Some(consumer) = self.by_key.get_mut(&key) {
            consumer.prefetch = (prefetch.max(consumer.is_browser.into()) as u32).min(MAX_PREFETCH);
            self.dirty.extend(&consumer.legs);
        }
    }

    fn set_wait(&mut self, key: ConsumerKey, wait: Option<Wait>) -> Option<Wait> {
        let before = std::mem::replace(&mut self.by_key.get_mut(&key)?.wait, wait);
        before.iter().for_each(|it| _ = self.deadlines.remove(&(it.until_ms, key)));
        self.deadlines.extend(wait.map(|it| (it.until_ms, key)));
        before
    }

    fn pull_all(&mut self, key: ConsumerKey, pull: Pull) -> usize {
        let legs = self.by_key.get(&key).map(|it| it.legs.clone()).unwrap_or_default();
        for leg in &legs {
            let is_needed = |leg: &&mut Leg| pull.count > 0 || leg.outstanding > 0;
            self.leg(*leg).filter(is_needed).into_iter().for_each(|leg| leg.pull(pull));
        }
        legs.len()
    }

    /// Waits for one message, until this time on the wall clock.
    pub fn pull(
        &mut self,
        client: &mut Client,
        key: ConsumerKey,
        until_ms: u64,
    ) -> Result<(), Error> {
        let Some(consumer) = self.by_key.get_mut(&key).filter(|it| it.prefetch == 0) else {
            return Ok(());
        };
        // A receive has one pull, so a second is the same one, replayed.
        if std::mem::replace(&mut consumer.has_pulled, true) && consumer.wait.is_some() {
            return Ok(());
        }
        let early = consumer.early.pop_front();
        self.set_wait(key, Some(Wait { until_ms, undrained: None }));
        match early {
            Some((leg, delivery)) => return self.deliver(client, key, leg, delivery),
            None if until_ms <= client.now_ms => self.expire(client),
            None => {
                let waits_until_ms = if client.reconnects { until_ms } else { 0 };
                self.pull_all(key, Pull { count: 1, waits_until_ms, ..Pull::default() });
            }
        }
        Ok(())
    }

    pub fn next_deadline_ms(&self) -> Option<u64> {
        self.deadlines.first().map(|(until_ms, _)| *until_ms)
    }

    /// A wait whose time is up takes a last look, as it may have been shorter than the way to the home.
    pub fn expire(&mut self, client: &mut Client) {
        while let Some(&(_, key)) = self.deadlines.first().filter(|it| it.0 <= client.now_ms) {
            if self.by_key[&key].wait.is_some_and(|it| it.undrained.is_some()) {
                self.give_up(client, key);
            } else {
                let legs = self.pull_all(key, Pull { count: 1, no_wait: true, ..Pull::default() });
                self.set_wait(
                    key,
                    Some(Wait { until_ms: client.now_ms + LAST_LOOK_MS, undrained: Some(legs) }),
                );
            }
        }
    }

    fn give_up(&mut self, client: &mut Client, key: ConsumerKey) {
        self.set_wait(key, None);
        self.pull_all(key, Pull::default());
        client.dispatch(key, None);
    }

    /// Takes what a leg's stream brings. An error ends the connection.
    pub fn consumed(
        &mut self,
        client: &mut Client,
        number: u64,
        next: Option<Result<Outgoing, Error>>,
    ) -> Result<(), Error> {
        let Some(Ok(Outgoing { response, memory: _held, .. })) = next else {
            return self.ended(
                client,
                number,
                next.and_then(Result::err).unwrap_or_else(ended_early),
            );
        };
        let ConsumeResponse { subscribed, deliveries, settled, drained, quit, revoked, .. } =
            *response;
        let Some(leg) = self.leg(number) else { return Ok(()) };
        leg.outstanding = leg.outstanding.saturating_sub(deliveries.len() as u32);
        settled.filter(|it| it.id != 0).into_iter().for_each(|_| leg.settled());
        let is_drained = drained.inspect(|it| leg.drained(it.id)).map(|it| it.id == leg.pull_id);
        if subscribed.is_some() && leg.role != Role::Closing {
            leg.promise.take().into_iter().for_each(|promise| promise.end(Ok(())));
            client.is_paused &= leg.role != Role::Claim;
        }
        let Role::Consumer(key) = leg.role else {
            let tokens = deliveries.iter().filter_map(|it| it.token.parse().ok());
            tokens.for_each(|token| leg.settle(Action::Release, token));
            return Ok(());
        };
        if is_drained == Some(true) {
            leg.outstanding = 0;
        }
        let Some(consumer) = self.by_key.get_mut(&key) else { return Ok(()) };
        if !revoked.is_empty() {
            consumer.held.revoke(revoked);
        }
        if consumer.is_browser && is_drained.is_some() {
            consumer.browsed += 1;
            if consumer.browsed == consumer.legs.len() {
                client.dispatch(key, None);
            }
        } else if let Some(Wait { undrained: Some(legs), .. }) =
            consumer.wait.as_mut().filter(|_| is_drained == Some(true))
        {
            *legs -= 1;
            if *legs == 0 {
                self.give_up(client, key);
            }
        } else if let Some(it) =
            subscribed.filter(|it| it.waited_until_ms != 0 && !consumer.has_pulled)
        {
            // The client is still in its receive, and has lost the pull.
            self.pull(client, key, it.waited_until_ms)?;
        }
        deliveries
            .into_iter()
            .try_for_each(|delivery| self.deliver(client, key, number, delivery))?;
        quit.map_or(Ok(()), |quit| Err(Error::new(Reason::Quit, quit.reason)))
    }

    fn deliver(
        &mut self,
        client: &mut Client,
        key: ConsumerKey,
        leg: u64,
        delivery: Delivery,
    ) -> Result<(), Error> {
        let Some(consumer) = self.by_key.get_mut(&key) else { return Ok(()) };
        let (token, is_again) = (delivery.token.parse().ok(), delivery.redelivered);
        if consumer.prefetch == 0 && consumer.wait.is_none() {
            consumer.early.extend(token.is_none().then_some((leg, delivery)));
            self.settle(leg, Action::Release, token);
            return Ok(());
        }
        let mut message = convert::to_jms(delivery)?;
        let is_local = consumer.is_no_local && message.id.producer.connection == client.connection;
        if is_local || is_again && consumer.held.renew(&message.id, leg, token) {
            let wait = consumer.wait;
            self.settle(leg, Action::Ack, token.filter(|_| is_local));
            let pull = wait.map(|it| Pull {
                count: 1,
                no_wait: it.undrained.is_some(),
                ..Pull::default()
            });
            self.leg(leg).zip(pull).into_iter().for_each(|(leg, pull)| leg.pull(pull));
            return Ok(());
        }
        message.id.dispatch = client.next_dispatch();
        message.destination = consumer.shown_as.clone().unwrap_or(message.destination);
        consumer.held.insert(&message.id, leg, token, is_again);
        self.held += 1;
        client.dispatch(key, Some(&message));
        if self.set_wait(key, None).is_some() {
            self.pull_all(key, Pull::default());
        }
        Ok(())
    }

    /// A refusal to subscribe is that consumer's alone. Any other end of a stream is the connection's.
    fn ended(&mut self, client: &mut Client, number: u64, error: Error) -> Result<(), Error> {
        self.closing.remove(&number);
        let Some(leg) = self.legs.remove(&number) else { return Ok(()) };
        match leg.role {
            Role::Closing => leg.end(Ok(())),
            _ if is_passing(&error) || leg.promise.is_none() => return Err(error),
            Role::Claim => {
                let taken =
                    format!("the client ID {:?} is in use by another connection", client.id);
                let error = if error.reason() == Reason::QueueInUse {
                    Error::new(Reason::QueueInUse, taken)
                } else {
                    error
                };
                leg.end(Err(Exception::from(error).of_client_id()));
                client.refuse();
            }
            Role::Keeper => leg.end(Err(error.into())),
            Role::Consumer(key) => {
                let promise = client.promise(None);
                self.close(key, -1, &promise);
                promise.end(Ok(()));
                leg.end(Err(error.into()));
            }
        }
        Ok(())
    }

    /// Sends what has gathered. A leg pulls again once its last pull is used up, so none is overtaken.
    pub fn flush(&mut self, link: &Link) {
        for number in std::mem::take(&mut self.dirty) {
            let Some(leg) = self.legs.get_mut(&number) else { continue };
            if let (Role::Consumer(key), 0) = (leg.role, leg.outstanding)
                && let Some(consumer) = self.by_key.get(&key)
                && let count @ 1.. =
                    consumer.prefetch.saturating_sub(consumer.held.unbegun() as u32)
                && consumer.held.len() < MAX_PREFETCH as usize
            {
                leg.pull(Pull { count, ..Pull::default() });
            }
            leg.flush(&link.access);
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.held * HELD_BYTES
    }
}
