//! Live subscribers: their interest, the barrier that their subscribe waits at, and dispatch.

mod barrier;
mod buffer;
mod credit;
mod examine;
mod interest;
mod merged;
mod subscriber;
mod tally;

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
    ops::RangeBounds,
    rc::Rc,
};

use spanmq_api::{
    Candidate, Error, Kind, Pattern,
    internal::v1::{Ids, Publication, envelope::Body},
    v1::{Client, ConsumeRequest, ConsumeResponse, GapReason, Quit, Subscribe, Subscribed},
};

use self::{
    barrier::Barrier,
    interest::Interest,
    merged::{Members, Shares},
    subscriber::Subscriber,
};
pub use self::{
    buffer::{Arrived, Buffer},
    credit::Credit,
    interest::MAX_INTERESTS,
    subscriber::UNDRAINED_BYTES,
};
use crate::{
    checks::invalid,
    core::{
        BrokerId, ClientId, client_info, context::Context, publication, recent::Recent,
        stats::Count,
    },
    trace::Step,
};

/// Series whose last number is kept, to catch a message that comes after a later one.
const ORDERED_SERIES: usize = 65_536;

/// Whether a subscription gets only what is published while it lasts.
pub fn is_live(pattern: &Pattern, to: &Subscribe) -> bool {
    pattern.kind() == Kind::Topic && to.durable.is_empty()
}

pub struct Live {
    /// One for each stream, merged ones too.
    subscribers: BTreeMap<ClientId, Subscriber>,
    members: Members,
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
            members: Members::default(),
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
        let (interest, version) = self.add_interest(client, pattern, to)?;
        let credit = Credit::new(to, &info.id);
        let subscriber = Subscriber::new(client, info, credit, (Some(interest), version));
        self.subscribers.insert(client, subscriber);
        Ok(())
    }

    fn add_interest(
        &mut self,
        client: ClientId,
        pattern: &Pattern,
        to: &Subscribe,
    ) -> Result<(u64, u64), Error> {
        if to.exclusive {
            return Err(invalid("only a queue or a durable subscription has exclusive consumers"));
        }
        pattern.check_new()?;
        let (interest, version) = self.interest.add(pattern, to.selector.parse()?, client)?;
        self.barrier.hold(version, client);
        Ok((interest, version))
    }

    fn remove_interest(
        &mut self,
        client: ClientId,
        (interest, version): (u64, u64),
        is_pausing: bool,
    ) {
        if is_pausing {
            self.interest.set_pausing(interest, false);
        }
        self.interest.remove(interest, client);
        self.barrier.cancel(version, client);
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
        subscriber.asked_at_ms = cx.now();
        if let Some(settle) = request.settle {
            subscriber.settle(cx, settle)?;
        }
        if let Some(pull) = request.pull {
            subscriber.credit.pull(pull)?;
        }
        request.members.into_iter().try_for_each(|change| self.change_member(cx, client, change))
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
        self.quit_member(cx, id);
    }

    /// Ends the subscriptions that have lost their grant.
    pub fn expel(&mut self, cx: &mut Context) {
        if cx.wiring().access().is_none() {
            return;
        }
        let error_of = |(client, subscriber): (&ClientId, &Subscriber)| {
            let error = match subscriber.info.destination.parse() {
                Ok(pattern) => cx.revocation(*client, &pattern),
                // A merged stream has none, and outlives its members.
                Err(_) => cx.grants(*client).err(),
            };
            Some((*client, error?))
        };
        for (client, error) in self.subscribers.iter().filter_map(error_of).collect::<Vec<_>>() {
            self.disconnect(cx, client);
            cx.close(client, Some(error));
        }
        self.expel_members(cx);
    }

    pub fn disconnect(&mut self, cx: &mut Context, client: ClientId) {
        let Some(subscriber) = self.subscribers.remove(&client) else { return };
        match subscriber.interest {
            Some(interest) => {
                self.remove_interest(client, (interest, subscriber.version), subscriber.is_pausing)
            }
            None => self.remove_members(client),
        }
        self.behind.remove(&client);
        subscriber.abandon(cx);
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
        let merged = self.members.streams_since(&versions);
        for (client, subscriber) in &mut self.subscribers {
            let is_told = match subscriber.interest {
                Some(_) => subscriber.is_live && versions.contains(&subscriber.version),
                None => merged.contains(client),
            };
            if is_told {
                subscriber.buffer.push_gap(GapReason::Network, detail);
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
        let ids = publication::ids(&publication);
        let late = publication::skip_late(&mut publication, *expected);
        if publication.count > 0 {
            (*expected, *source) = (publication::end(&publication).max(*expected), from);
        }
        if late > 0 {
            cx.network.stats_mut().add(&destination, Count::Duplicate, late);
            cx.network.trail_mut().note(Step::Late, Ids { count: late, ..ids }, &destination);
        }
        let (now, slow_after_ms) = (cx.now(), cx.wiring().slow_after_ms(&destination));
        let properties = LazyCell::new(|| publication::properties(&publication));
        let mut hand = |client, parts: &mut dyn Iterator<Item = (Publication, Vec<u64>)>| {
            let Some(subscriber) = self.subscribers.get_mut(&client).filter(|s| s.is_live) else {
                return;
            };
            let buffer = &mut subscriber.buffer;
            if has_overtaken {
                buffer.push_gap(GapReason::Network, "a producer or its home changed brokers");
            }
            if late > 0 {
                buffer.push_gap(GapReason::Late, "messages came after later ones");
            }
            for (publication, members) in parts.filter(|(part, _)| part.count > 0) {
                let destination = destination.clone();
                buffer.push(Arrived { destination, publication, members, slow_after_ms }, now);
            }
            self.stirred.insert(client);
        };
        let mut shares = Shares::default();
        self.interest.for_each_match(&destination, |selector, clients| {
            let matches = |(index, it)| selector.matches(Candidate::of(&publication, index, it));
            let wanted: Option<Rc<[bool]>> = (!selector.as_str().is_empty())
                .then(|| properties.iter().enumerate().map(matches).collect());
            let parts: Vec<_> = match &wanted {
                None => vec![publication.clone()],
                Some(wanted) => publication::runs(&publication, wanted)
                    .filter_map(|(wanted, part)| wanted.then_some(part))
                    .collect(),
            };
            for client in clients {
                match self.members.get_mut(*client) {
                    Some(member) => shares.add(member, &wanted, &parts, slow_after_ms),
                    None => hand(*client, &mut parts.iter().map(|it| (it.clone(), Vec::new()))),
                }
            }
            !parts.is_empty()
        });
        for (client, parts) in shares.cut(&publication) {
            hand(client, &mut parts.into_iter());
        }
    }

    pub fn tick(&mut self, cx: &Context) {
        for client in &self.behind {
            if let Some(subscriber) = self.subscribers.get_mut(client) {
                subscriber.buffer.shed_if_stale(cx.now());
                self.stirred.insert(*client);
            }
        }
        self.end_holds(cx.now());
    }

    pub fn pump(&mut self, cx: &mut Context) {
        for client in self.barrier.release(&cx.network) {
            let Some(subscriber) = self.subscribers.get_mut(&client) else {
                self.admit_member(cx, client);
                continue;
            };
            subscriber.is_live = true;
            self.stirred.insert(client);
            let subscribed = Some(Subscribed { broker: cx.wiring().my_name().to_owned() });
            subscriber.respond(cx, ConsumeResponse { subscribed, ..ConsumeResponse::default() });
        }
        while let Some(client) = self.stirred.pop_first() {
            let Some(subscriber) = self.subscribers.get_mut(&client) else { continue };
            subscriber.flush(cx);
            match subscriber.buffer.stale_at() {
                Some(_) => self.behind.insert(client),
                None => self.behind.remove(&client),
            };
            if subscriber.is_pausing != subscriber.buffer.should_pause(subscriber.is_pausing) {
                subscriber.is_pausing = !subscriber.is_pausing;
                match subscriber.interest {
                    Some(interest) => self.interest.set_pausing(interest, subscriber.is_pausing),
                    None => self.follow_stream(client),
                }
            }
        }
        self.interest.announce(&mut cx.network);
    }

    pub fn is_busy(&self) -> bool {
        !self.behind.is_empty() || self.barrier.is_busy() || self.members.is_busy()
    }

    pub fn clients(&self) -> impl Iterator<Item = &Client> {
        let own = self.subscribers.values().filter(|subscriber| subscriber.interest.is_some());
        own.map(|subscriber| &subscriber.info).chain(self.members.clients())
    }

    pub fn count(&self, filter: Option<&Pattern>) -> usize {
        filter.map_or_else(|| self.clients().count(), |filter| self.interest.count(filter))
    }
}
