//! A connection's consumers and their legs, from their opening to their close. Each file beside
//! this one gives [`Consumers`] one more job.

mod acks;
mod credit;
mod dispatch;
mod responses;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use spanmq_api::{
    Error, Token,
    v1::{Action, ConsumeRequest, Delivery, Pull, Subscribe},
};
use tokio_util::sync::CancellationToken;

use super::{
    client::Client,
    codec::{ConsumerInfo, ConsumerKey, JmsDestination},
    held::{HELD_BYTES, Held},
    jobs,
    leg::{Leg, Role},
    link::Link,
    promise::Promise,
};

/// A JMS client has no timeout for its acknowledgements. This is the longest that a home allows.
const HOLD: Duration = Duration::from_hours(7 * 24);
const UNKNOWN_DISPATCH: i64 = -2;

#[derive(Default)]
pub struct Consumer {
    prefetch: u32,
    is_browser: bool,
    is_no_local: bool,
    /// It has a priority, so others are to get nothing while it has room.
    is_preferred: bool,
    /// What its messages seem to be addressed to, where that is not their topic.
    shown_as: Option<JmsDestination>,
    pub held: Held,
    pub legs: Vec<u64>,
    /// How many of a browser's legs have come to their end.
    browsed: usize,
    wait: Option<Wait>,
    has_pulled: bool,
    /// The dispatch that ended the last wait, and until when that would have lasted.
    answered: Option<(i64, u64)>,
    /// Transactions in a row that acknowledged a message which is no longer this consumer's.
    stale_transactions: u32,
    /// Live messages that came for a pull which another had answered.
    early: VecDeque<(u64, Delivery)>,
}

impl Consumer {
    pub fn new(info: &ConsumerInfo, shown_as: Option<JmsDestination>) -> Self {
        let ConsumerInfo { is_browser, is_no_local, priority, .. } = *info;
        let is_preferred = priority > 0 && !is_browser;
        Self { is_browser, is_no_local, is_preferred, shown_as, ..Self::default() }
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
            generation: link.generation,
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

    pub fn memory_bytes(&self) -> usize {
        self.held * HELD_BYTES
    }
}
