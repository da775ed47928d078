//! The Sender: dispatches to this broker's subscribers, lists them, and supervises the Ledger.

mod barrier;
mod interest;
mod ledger;
mod subscriber;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeBounds,
};

use spanmq_api::{
    Error, Kind, Pattern, Reason,
    internal::v1::{Publication, envelope::Body},
    v1::{Client, ConsumeRequest, ConsumeResponse, GapReason, Quit, Subscribe, Subscribed},
};

use self::{
    barrier::Barrier,
    interest::Interest,
    ledger::Ledger,
    subscriber::{Arrived, Subscriber},
};
pub use self::{interest::MAX_INTERESTS, subscriber::UNDRAINED_BYTES};
use super::{
    Actor, BrokerId, ClientId, Failure,
    client_info::{self, unsupported},
    context::Context,
    publication,
    recent::Recent,
    stats::Count,
    supervision::Child,
};

/// Series whose last number is kept, to catch a message that comes after a later one.
const ORDERED_SERIES: usize = 65_536;

pub struct Sender {
    ledger: Child<Ledger>,
    subscribers: BTreeMap<ClientId, Subscriber>,
    interest: Interest,
    barrier: Barrier,
    /// For each series, its next number and the broker that it last came from.
    expected: Recent<u64, (u64, BrokerId)>,
    /// Subscribers that may have something to send.
    stirred: BTreeSet<ClientId>,
    /// Subscribers that may have to be shed.
    behind: BTreeSet<ClientId>,
}

impl Default for Sender {
    fn default() -> Self {
        Self {
            ledger: Child::new(Actor::Ledger),
            subscribers: BTreeMap::new(),
            interest: Interest::default(),
            barrier: Barrier::default(),
            expected: Recent::new(ORDERED_SERIES),
            stirred: BTreeSet::new(),
            behind: BTreeSet::new(),
        }
    }
}

fn check(subscribe: &Subscribe) -> Result<Pattern, Error> {
    let pattern: Pattern = subscribe.destination.parse()?;
    client_info::check_label("name", &subscribe.name)?;
    client_info::check_label("consumer_id", &subscribe.consumer_id)?;
    let asked = [
        ("queues", pattern.kind() == Kind::Queue),
        ("selectors", !subscribe.selector.is_empty()),
        ("durable subscriptions", !subscribe.durable.is_empty()),
        ("exclusive consumers", subscribe.exclusive),
        ("confirming subscribers", subscribe.confirm),
        ("prefetch 0", subscribe.prefetch == Some(0)),
    ];
    asked.into_iter().find(|(_, set)| *set).map_or(Ok(pattern), |(name, _)| Err(unsupported(name)))
}

impl Sender {
    pub fn connect(&mut self, cx: &mut Context, client: ClientId, address: String, to: Subscribe) {
        let added = check(&to).and_then(|p| Ok((self.interest.add(&p, client)?, p.to_string())));
        let ((interest, version), destination) = match added {
            Ok(added) => added,
            Err(error) => return cx.close(client, Some(error)),
        };
        let info = Client { name: to.name, destination, ..client_info::new(cx, client, address) };
        self.subscribers.insert(client, Subscriber::new(client, info, interest, version));
        self.barrier.hold(version, client);
    }

    pub fn request(&mut self, cx: &mut Context, client: ClientId, request: ConsumeRequest) {
        let misplaced = [
            ("`subscribe` can only be in a stream's first request", request.subscribe.is_some()),
            ("`pull` needs a prefetch of 0", request.pull.is_some()),
        ];
        let error = misplaced.into_iter().find(|(_, set)| *set);
        if error.is_some() || request.quit.is_some() {
            self.disconnect(client);
            cx.close(client, error.map(|(why, _)| Error::new(Reason::InvalidRequest, why)));
        }
    }

    pub fn drained(&mut self, client: ClientId, bytes: usize) {
        if let Some(subscriber) = self.subscribers.get_mut(&client) {
            subscriber.drained(bytes);
            self.stirred.insert(client);
        }
    }

    /// Sends Quit to the consumer with this ID, if there is one.
    pub fn quit(&mut self, cx: &mut Context, id: &str) {
        if let Some((&client, subscriber)) =
            self.subscribers.iter_mut().find(|(_, s)| s.info.id == id)
        {
            let quit = Some(Quit { reason: client_info::QUIT_BY_ADMIN.into() });
            subscriber.respond(cx, ConsumeResponse { quit, ..ConsumeResponse::default() });
            self.disconnect(client);
            cx.close(client, None);
        }
    }

    pub fn disconnect(&mut self, client: ClientId) {
        let Some(subscriber) = self.subscribers.remove(&client) else { return };
        if subscriber.is_pausing {
            self.interest.set_pausing(subscriber.interest, false);
        }
        self.interest.remove(subscriber.interest, client);
        self.barrier.cancel(subscriber.version, client);
        self.behind.remove(&client);
    }

    pub fn opened(&mut self, cx: &mut Context, broker: BrokerId) {
        self.interest.declare(&mut cx.network, broker);
    }

    pub fn closed(&mut self, cx: &Context, broker: BrokerId) {
        self.barrier.forget(broker);
        let detail = match cx.wiring().contains(broker) {
            true => format!("broker {} restarted or was out of reach", cx.wiring().name(broker)),
            false => "a broker left the network".to_owned(),
        };
        self.gap(.., &detail);
    }

    pub fn received(
        &mut self,
        cx: &mut Context,
        from: BrokerId,
        body: Body,
    ) -> Result<(), Failure> {
        let missed = || format!("broker {} published while out of reach", cx.wiring().name(from));
        match body {
            Body::Publication(publication) => self.dispatch(cx, from, publication),
            Body::Skipped(_) => self.gap(.., &missed()),
            Body::InterestTaken(taken) => {
                if let Some(versions) = self.barrier.take(from, taken) {
                    self.gap(versions, &missed());
                }
            }
            Body::Append(append) => {
                self.ledger.run_leaf(cx, |ledger, cx| ledger.append(cx, from, append))?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Tells the live subscribers whose interest dates from one of `versions`.
    fn gap(&mut self, versions: impl RangeBounds<u64>, detail: &str) {
        for (client, subscriber) in &mut self.subscribers {
            if subscriber.is_live && versions.contains(&subscriber.version) {
                subscriber.push_gap(GapReason::Network, detail);
                self.stirred.insert(*client);
            }
        }
    }

    fn dispatch(&mut self, cx: &mut Context, from: BrokerId, mut publication: Publication) {
        let Some(destination) = publication::destination(&publication) else { return };
        let (expected, source) = self.expected.touch(&publication.series);
        // A series has holes where nobody here wanted it, so only one at a move is a sign of loss.
        let has_moved = std::mem::replace(source, from) != from && *expected > 0;
        let has_overtaken = has_moved && publication.first_sequence > *expected;
        let late = publication::skip_seen(&mut publication, expected);
        if late > 0 {
            cx.network.stats().add(&destination, Count::Duplicate, late);
        }
        let stale_at = cx.now().saturating_add(cx.wiring().slow_after_ms(&destination));
        let arrived = Arrived { destination, publication, stale_at };
        self.interest.for_each_subscriber(&arrived.destination, |client| {
            let Some(subscriber) = self.subscribers.get_mut(&client).filter(|s| s.is_live) else {
                return;
            };
            if has_overtaken {
                subscriber.push_gap(GapReason::Network, "a producer or its home changed brokers");
            }
            if late > 0 {
                subscriber.push_gap(GapReason::Late, "messages came after later ones");
            }
            if arrived.publication.count > 0 {
                subscriber.push(arrived.clone(), cx.now());
            }
            self.stirred.insert(client);
        });
    }

    pub fn tick(&mut self, cx: &Context) {
        for client in &self.behind {
            if let Some(subscriber) = self.subscribers.get_mut(client) {
                subscriber.shed_if_stale(cx);
                self.stirred.insert(*client);
            }
        }
    }

    /// Moves on all that can move. Held messages are tried only with `retry_blocked`.
    pub fn pump(&mut self, cx: &mut Context, retry_blocked: bool) -> Result<(), Failure> {
        for client in self.barrier.release(&cx.network) {
            let Some(subscriber) = self.subscribers.get_mut(&client) else { continue };
            subscriber.is_live = true;
            let subscribed = Some(Subscribed { broker: cx.wiring().my_name().to_owned() });
            subscriber.respond(cx, ConsumeResponse { subscribed, ..ConsumeResponse::default() });
        }
        while let Some(client) = self.stirred.pop_first() {
            let Some(subscriber) = self.subscribers.get_mut(&client) else { continue };
            subscriber.flush(cx);
            if subscriber.is_pausing != subscriber.should_pause() {
                subscriber.is_pausing = !subscriber.is_pausing;
                self.interest.set_pausing(subscriber.interest, subscriber.is_pausing);
            }
            match subscriber.has_backlog() {
                true => self.behind.insert(client),
                false => self.behind.remove(&client),
            };
        }
        self.interest.announce(&mut cx.network);
        self.ledger.run_leaf(cx, |ledger, cx| ledger.pump(cx, retry_blocked))
    }

    pub fn is_busy(&self) -> bool {
        !self.behind.is_empty() || self.barrier.is_busy() || self.ledger.get().is_busy()
    }

    pub fn clients(&self) -> impl ExactSizeIterator<Item = &Client> {
        self.subscribers.values().map(|subscriber| &subscriber.info)
    }

    pub fn count(&self, filter: Option<&Pattern>) -> usize {
        filter.map_or(self.subscribers.len(), |filter| self.interest.count(filter))
    }
}
