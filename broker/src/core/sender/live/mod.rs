//! Live subscribers: their interest, the barrier that their subscribe waits at, and dispatch.

mod barrier;
mod credit;
mod interest;
mod subscriber;

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
    ops::RangeBounds,
};

use spanmq_api::{
    Error, Pattern,
    internal::v1::{Publication, envelope::Body},
    v1::{Client, ConsumeRequest, ConsumeResponse, GapReason, Quit, Subscribe, Subscribed},
};

use self::{
    barrier::Barrier,
    credit::Credit,
    interest::Interest,
    subscriber::{Arrived, Subscriber},
};
pub use self::{interest::MAX_INTERESTS, subscriber::UNDRAINED_BYTES};
use crate::{
    core::{
        BrokerId, ClientId, client_info, context::Context, publication, recent::Recent,
        stats::Count,
    },
    invalid::invalid,
};

/// Series whose last number is kept, to catch a message that comes after a later one.
const ORDERED_SERIES: usize = 65_536;

pub struct Live {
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

impl Default for Live {
    fn default() -> Self {
        Self {
            subscribers: BTreeMap::new(),
            interest: Interest::default(),
            barrier: Barrier::default(),
            expected: Recent::new(ORDERED_SERIES),
            stirred: BTreeSet::new(),
            behind: BTreeSet::new(),
        }
    }
}

impl Live {
    pub fn connect(
        &mut self,
        client: ClientId,
        info: Client,
        pattern: &Pattern,
        to: &Subscribe,
    ) -> Result<(), Error> {
        if to.exclusive {
            return Err(invalid("only a queue or a durable subscription has exclusive consumers"));
        }
        let (interest, version) = self.interest.add(pattern, to.selector.parse()?, client)?;
        let credit = Credit::new(to, &info.id);
        self.subscribers.insert(client, Subscriber::new(client, info, credit, (interest, version)));
        self.barrier.hold(version, client);
        Ok(())
    }

    pub fn request(&mut self, cx: &mut Context, client: ClientId, request: ConsumeRequest) {
        let quits = request.quit.is_some();
        let result = self.take(cx, client, request);
        if quits || result.is_err() {
            self.disconnect(cx, client);
            cx.close(client, result.err());
        }
    }

    fn take(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        request: ConsumeRequest,
    ) -> Result<(), Error> {
        let Some(subscriber) = self.subscribers.get_mut(&client) else { return Ok(()) };
        self.stirred.insert(client);
        if request.subscribe.is_some() {
            return Err(invalid("only the first request may subscribe"));
        }
        if let Some(settle) = request.settle {
            subscriber.settle(cx, settle)?;
        }
        match request.pull.is_none_or(|pull| subscriber.credit.pull(pull)) {
            true => Ok(()),
            false => Err(invalid("a pull needs prefetch 0")),
        }
    }

    pub fn drained(&mut self, client: ClientId, cost: u64) {
        if let Some(subscriber) = self.subscribers.get_mut(&client) {
            subscriber.drained(cost);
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
            self.disconnect(cx, client);
            cx.close(client, None);
        }
    }

    pub fn disconnect(&mut self, cx: &mut Context, client: ClientId) {
        let Some(subscriber) = self.subscribers.remove(&client) else { return };
        if subscriber.is_pausing {
            self.interest.set_pausing(subscriber.interest, false);
        }
        self.interest.remove(subscriber.interest, client);
        self.barrier.cancel(subscriber.version, client);
        self.behind.remove(&client);
        subscriber.credit.abandon(cx.network.stats());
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

    pub fn received(&mut self, cx: &mut Context, from: BrokerId, body: Body) {
        let missed = || format!("broker {} published while out of reach", cx.wiring().name(from));
        match body {
            Body::Publication(publication) => self.dispatch(cx, from, publication),
            Body::Skipped(_) => self.gap(.., &missed()),
            Body::InterestTaken(taken) => {
                if let Some(versions) = self.barrier.take(from, taken) {
                    self.gap(versions, &missed());
                }
            }
            _ => {}
        }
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
        let has_moved = *source != from && *expected > 0;
        let has_overtaken = has_moved && publication.first_sequence > *expected;
        let late = publication::skip_late(&mut publication, *expected);
        if publication.count > 0 {
            (*expected, *source) = (publication::end(&publication).max(*expected), from);
        }
        if late > 0 {
            cx.network.stats().add(&destination, Count::Duplicate, late);
        }
        let stale_at = cx.now().saturating_add(cx.wiring().slow_after_ms(&destination));
        let properties = LazyCell::new(|| publication::properties(&publication));
        self.interest.for_each_match(&destination, |selector, clients| {
            let parts: Vec<_> = if selector.as_str().is_empty() {
                vec![publication.clone()]
            } else {
                let wanted: Vec<_> = properties.iter().map(|it| selector.matches(it)).collect();
                publication::runs(&publication, &wanted)
                    .filter_map(|(wanted, part)| wanted.then_some(part))
                    .collect()
            };
            for client in clients {
                let Some(subscriber) = self.subscribers.get_mut(client).filter(|s| s.is_live)
                else {
                    continue;
                };
                if has_overtaken {
                    subscriber
                        .push_gap(GapReason::Network, "a producer or its home changed brokers");
                }
                if late > 0 {
                    subscriber.push_gap(GapReason::Late, "messages came after later ones");
                }
                for part in parts.iter().filter(|part| part.count > 0) {
                    let (destination, publication) = (destination.clone(), part.clone());
                    subscriber.push(Arrived { destination, publication, stale_at }, cx.now());
                }
                self.stirred.insert(*client);
            }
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

    pub fn pump(&mut self, cx: &mut Context) {
        for client in self.barrier.release(&cx.network) {
            let Some(subscriber) = self.subscribers.get_mut(&client) else { continue };
            subscriber.is_live = true;
            self.stirred.insert(client);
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
    }

    pub fn is_busy(&self) -> bool {
        !self.behind.is_empty() || self.barrier.is_busy()
    }

    pub fn clients(&self) -> impl Iterator<Item = &Client> {
        self.subscribers.values().map(|subscriber| &subscriber.info)
    }

    pub fn count(&self, filter: Option<&Pattern>) -> usize {
        filter.map_or(self.subscribers.len(), |filter| self.interest.count(filter))
    }
}
