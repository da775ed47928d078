//! A connection's subscriptions and their legs, from SUBSCRIBE to their close. `dispatch` and `acks`
//! each give [`Subscriptions`] one more job.

mod acks;
mod dispatch;
mod held;

use std::collections::{BTreeMap, VecDeque};

use foldhash::{HashMap, HashSet};
use futures::FutureExt;
use spanmq_api::{
    Error, Reason, Token,
    checks::invalid,
    v1::{Action, Pull, Subscribe},
};
use spanmq_front::session::{Legs, Role, Source, jobs};

use self::held::Held;
use super::{
    codec::quoted,
    protocol::{Link, Promise, Stomp},
    subscribing::Terms,
};

/// On one connection.
const MAX_SUBSCRIPTIONS: usize = 10_000;

struct Subscription {
    terms: Terms,
    legs: Vec<u64>,
    /// These count toward the prefetch.
    unanswered: u32,
    /// How many of a browser's legs have come to their end.
    browsed: usize,
}

/// A message of a subscription with `ack:auto`, which is acknowledged once it has been written.
struct Unwritten {
    /// Where its frame ends in the output.
    end: u64,
    leg: u64,
    token: Token,
}

#[derive(Default)]
pub struct Subscriptions {
    pub legs: Legs<Stomp>,
    all: BTreeMap<u64, Subscription>,
    by_key: HashMap<String, u64>,
    durables: HashSet<String>,
    bytes: usize,
    last_number: u64,
    last_dispatch: u64,
    held: Held,
    unwritten: VecDeque<Unwritten>,
    /// Whether any has been `activemq.noLocal`.
    pub drops_local: bool,
    /// Whether a `message-id` has been a sender's own, which can be any text.
    has_shown_sender_ids: bool,
    /// The last delivery's destination, and the client's name for it.
    last_shown: (String, String),
}

impl Subscription {
    /// What a leg is to pull, when its last pull has `outstanding` yet to bring.
    ///
    /// It waits until that is used up, so that none is overtaken. But meanwhile its home would take
    /// it to be full, so a preferred one pulls early, and leaves room for what may be on its way.
    fn next_pull(&self, outstanding: u32) -> Option<u32> {
        let Terms { prefetch, is_preferred, .. } = self.terms;
        let count = prefetch.checked_sub(self.unanswered.saturating_add(outstanding))?;
        (self.terms.pulls() && count > outstanding && (outstanding == 0 || is_preferred))
            .then_some(count)
    }

    fn memory_bytes(&self) -> usize {
        let Terms { destination, durable, .. } = &self.terms;
        let texts = [self.terms.key(), destination, durable.as_deref().unwrap_or_default()];
        size_of::<Self>() + 2 * texts.iter().map(|it| it.len()).sum::<usize>()
    }
}

impl Subscriptions {
    /// The number that the next will have.
    pub fn next_number(&self) -> u64 {
        self.last_number + 1
    }

    pub fn open(
        &mut self,
        link: &mut Link,
        (terms, wanted): (Terms, Vec<Subscribe>),
        promise: &Promise,
    ) -> Result<(), Error> {
        let is_durable_open = |name: &&String| self.durables.contains(*name);
        let open = self.by_key.contains_key(terms.key()).then(|| terms.key());
        if let Some(name) = open.or(terms.durable.as_ref().filter(is_durable_open).map(|it| &**it))
        {
            return Err(invalid(format!("the subscription {} is open already", quoted(name))));
        }
        if self.all.len() == MAX_SUBSCRIPTIONS {
            let message =
                format!("this connection has its limit of {MAX_SUBSCRIPTIONS} subscriptions");
            return Err(Error::new(Reason::LimitReached, message));
        }
        self.last_number += 1;
        let (number, mut legs) = (self.last_number, Vec::new());
        // A durable subscription with another topic or selector makes way.
        let replace = (terms.durable.clone()).map(|name| {
            jobs::unsubscribe(link.access.clone(), name, wanted.clone()).boxed().shared()
        });
        for to in wanted {
            let job = replace.clone().filter(|_| !to.durable.is_empty()).map(FutureExt::boxed);
            let source = if terms.is_browser { Source::Browse } else { Source::Consume(job) };
            // The promise has the reason, and that ends the connection.
            let Some(leg) =
                self.legs.open(link, (Role::Consumer(number), source), to, promise.part())
            else {
                break;
            };
            legs.push(leg);
        }
        self.by_key.insert(terms.key().into(), number);
        self.durables.extend(terms.durable.clone());
        self.drops_local |= terms.is_no_local;
        let subscription = Subscription { terms, legs, unanswered: 0, browsed: 0 };
        self.bytes += subscription.memory_bytes();
        self.all.insert(number, subscription);
        Ok(())
    }

    /// Those that an UNSUBSCRIBE names, by their ID or else by their destination.
    pub fn find(&self, id: Option<&str>, destination: Option<&str>) -> Vec<u64> {
        match id {
            Some(id) => self.by_key.get(id).copied().into_iter().collect(),
            None => self.numbers(|it| Some(&*it.destination) == destination),
        }
    }

    pub fn numbers(&self, is_chosen: impl Fn(&Terms) -> bool) -> Vec<u64> {
        self.all.iter().filter(|it| is_chosen(&it.1.terms)).map(|it| *it.0).collect()
    }

    /// What the client has not acknowledged goes back, marked as redelivered.
    pub fn close(&mut self, number: u64, promise: &Promise) {
        let Some(it) = self.all.remove(&number) else { return };
        self.bytes -= it.memory_bytes();
        self.by_key.remove(it.terms.key());
        it.terms.durable.iter().for_each(|name| _ = self.durables.remove(name));
        self.held.remove_all(number);
        // The client reads these before it learns of the close.
        self.unwritten.retain(|Unwritten { leg, token, .. }| {
            let is_own = it.legs.contains(leg);
            self.legs.settle(*leg, Action::Ack, is_own.then_some(*token));
            !is_own
        });
        it.legs.iter().for_each(|leg| self.legs.close(*leg, promise, !it.terms.is_browser));
    }

    /// Sends what has gathered, now that so many bytes have been `written` to the client.
    pub fn flush(&mut self, link: &Link, written: u64, wants_more: bool) {
        while let Some(it) = self.unwritten.pop_front_if(|it| it.end <= written) {
            self.legs.settle(it.leg, Action::Ack, Some(it.token));
        }
        self.legs.flush(link, |number, leg| {
            let subscription = self.all.get(&number).filter(|_| wants_more);
            if let Some(count) = subscription.and_then(|it| it.next_pull(leg.outstanding)) {
                leg.pull(Pull { count, ..Pull::default() });
            }
        });
    }

    pub fn memory_bytes(&self) -> usize {
        self.bytes + self.held.memory_bytes() + self.unwritten.capacity() * size_of::<Unwritten>()
    }
}
