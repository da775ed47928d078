//! A connection's Consume streams, from their opening to their end.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use spanmq_api::{
    Error, Reason, Token,
    v1::{Action, ConsumeRequest, Subscribe},
};
use tokio_util::sync::CancellationToken;

use super::{
    jobs,
    leg::{HANDED_OVER, Leg, Role},
    link::{Link, ended_early, is_passing},
    promise::Promise,
    protocol::Protocol,
};
use crate::backend::Outgoing;

/// These protocols have no timeout for an acknowledgement. This is the longest that a home allows.
const HOLD: Duration = Duration::from_hours(7 * 24);

/// How a leg's stream is made.
pub enum Source {
    /// The job comes first.
    Consume(Option<BoxFuture<'static, Result<(), Error>>>),
    Browse,
}

/// What a leg has brought that its protocol must act on.
pub enum Brought<P: Protocol> {
    Nothing,
    /// The client's ID is its own.
    Claimed,
    /// For a consumer, with whether a `drained` in it answers the leg's latest pull.
    Response(P::Consumer, Outgoing, Option<bool>),
    /// It could not subscribe. Its promise has yet to be ended.
    Refused(Box<Leg<P>>, Error),
}

pub struct Legs<P: Protocol> {
    all: BTreeMap<u64, Box<Leg<P>>>,
    closing: BTreeSet<u64>,
    last: u64,
    /// Those that may have something to send.
    dirty: BTreeSet<u64>,
}

impl<P: Protocol> Default for Legs<P> {
    fn default() -> Self {
        Self { all: BTreeMap::new(), closing: BTreeSet::new(), last: 0, dirty: BTreeSet::new() }
    }
}

impl<P: Protocol> Legs<P> {
    /// Opens a leg, after those that are closing on its destination have given their messages back.
    /// Unless `to` has a prefetch, it gets only what it pulls.
    pub fn open(
        &mut self,
        link: &mut Link<P>,
        (role, source): (Role<P::Consumer>, Source),
        to: Subscribe,
        promise: Promise<P>,
    ) -> Option<u64> {
        let (number, access) = (self.last + 1, link.access.clone());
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
        let destination = to.destination.clone();
        let subscribe = Some(Subscribe {
            prefetch: to.prefetch.or(Some(0)),
            packed: true,
            max_response_bytes: u64::MAX,
            hold: HOLD.try_into().ok(),
            generation: link.generation,
            protocol: P::NAME.into(),
            client_id: link.client_id.clone(),
            ..to
        });
        let _ = stream
            .requests
            .send(link.access.small(ConsumeRequest { subscribe, ..Default::default() }));
        self.all.insert(number, Leg::new((number, role), destination, stream, promise).into());
        self.last = number;
        self.dirty.insert(number);
        Some(number)
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn get(&self, number: u64) -> Option<&Leg<P>> {
        self.all.get(&number).map(Box::as_ref)
    }

    /// The next flush looks at it.
    pub fn get_mut(&mut self, number: u64) -> Option<&mut Leg<P>> {
        self.dirty.insert(number);
        self.all.get_mut(&number).map(Box::as_mut)
    }

    /// Has the next flush look at these.
    pub fn touch(&mut self, numbers: &[u64]) {
        self.dirty.extend(numbers);
    }

    pub fn settle(&mut self, number: u64, action: Action, token: Option<Token>) {
        if let Some((leg, token)) = self.get_mut(number).zip(token) {
            leg.settle(action, token);
        }
    }

    pub fn close(&mut self, number: u64, promise: &Promise<P>, may_have_more: bool) {
        if let Some(leg) = self.get_mut(number) {
            leg.close(promise.part(), may_have_more);
            self.closing.insert(number);
        }
    }

    /// Closes a leg for one that is opened next, with the same consumer ID, a higher generation and
    /// its tokens as `held`. That one subscribes once all that this has settled is stored.
    pub fn hand_over(&mut self, number: u64, promise: &Promise<P>) {
        self.all.entry(number).and_modify(|leg| leg.hands_over = true);
        self.close(number, promise, true);
    }

    /// What tells when the closing legs of some destinations have ended.
    pub fn closing_on(&self, is_chosen: impl Fn(&str) -> bool) -> Vec<CancellationToken> {
        let legs = self.closing.iter().filter_map(|number| self.all.get(number));
        legs.filter(|leg| is_chosen(&leg.destination))
            .filter_map(|leg| Some(leg.ended.as_ref()?.token().clone()))
            .collect()
    }

    pub fn await_closing(&self, link: &mut Link<P>, promise: Promise<P>) {
        link.run(self.closing_on(|_| true), promise, async { Ok(()) });
    }

    /// Sends what has gathered. Each consumer's leg that has been touched may first `pull`.
    pub fn flush(&mut self, link: &Link<P>, mut pull: impl FnMut(P::Consumer, &mut Leg<P>)) {
        for number in std::mem::take(&mut self.dirty) {
            let Some(leg) = self.all.get_mut(&number) else { continue };
            if let Role::Consumer(key) = leg.role {
                pull(key, leg);
            }
            leg.flush(&link.access);
        }
    }

    /// Takes what a leg's stream brings. An error ends the connection.
    pub fn consumed(
        &mut self,
        number: u64,
        next: Option<Result<Outgoing, Error>>,
    ) -> Result<Brought<P>, Error> {
        let Some(Ok(outgoing)) = next else {
            return self.ended(number, next.and_then(Result::err).unwrap_or_else(ended_early));
        };
        let (Some(leg), response) = (self.get_mut(number), &outgoing.response) else {
            return Ok(Brought::Nothing);
        };
        leg.outstanding = leg.outstanding.saturating_sub(response.deliveries.len() as u32);
        if response.settled.is_some_and(|it| it.id == HANDED_OVER) {
            leg.ended = None;
        } else if let Some(settled) = response.settled.filter(|it| it.id != 0) {
            leg.settled(if settled.stale == 0 { Ok(()) } else { P::settled_late() });
        }
        let is_drained =
            response.drained.inspect(|it| leg.drained(it.id)).map(|it| it.id == leg.pull_id);
        let has_subscribed = response.subscribed.is_some() && leg.role != Role::Closing;
        if let Some(promise) = leg.promise.take_if(|_| has_subscribed) {
            promise.end(Ok(()));
        }
        let Role::Consumer(key) = leg.role else {
            let tokens = response.deliveries.iter().filter_map(|it| it.token.parse().ok());
            tokens.for_each(|token| leg.settle(Action::Release, token));
            let is_claimed = has_subscribed && leg.role == Role::Claim;
            return Ok(if is_claimed { Brought::Claimed } else { Brought::Nothing });
        };
        if is_drained == Some(true) {
            leg.outstanding = 0;
        }
        match &response.quit {
            Some(quit) => Err(Error::new(Reason::Quit, quit.reason.clone())),
            None => Ok(Brought::Response(key, outgoing, is_drained)),
        }
    }

    /// A refusal to subscribe is that leg's alone. Any other end of a stream is the connection's.
    fn ended(&mut self, number: u64, error: Error) -> Result<Brought<P>, Error> {
        self.closing.remove(&number);
        if self.closing.is_empty() {
            // An empty set keeps a node.
            self.closing = BTreeSet::new();
        }
        let Some(leg) = self.all.remove(&number) else { return Ok(Brought::Nothing) };
        match leg.role {
            Role::Closing => leg.end(Ok(())),
            _ if is_passing(&error) || leg.promise.is_none() => return Err(error),
            Role::Keeper => leg.end(Err(error.into())),
            Role::Claim | Role::Consumer(_) => return Ok(Brought::Refused(leg, error)),
        }
        Ok(Brought::Nothing)
    }
}
