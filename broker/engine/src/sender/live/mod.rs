//! Live subscribers: their interest, the barrier that their subscribe waits at, and dispatch.

mod barrier;
mod examine;
mod gaps;
mod interest;
mod merged;
mod replies;
mod subscriber;
mod tally;

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use spanmq_api::{
    Candidate, Error, Pattern,
    checks::invalid,
    internal::v1::{Ids, KeptReply, Publication, Replay, envelope::Body},
    live::{Credit, LiveBatch, LiveBuffer},
    publication,
    v1::{Client, ConsumeRequest, ConsumeResponse, GapReason, Quit, Subscribe, Subscribed},
};
use spanmq_home::trace_step::TraceStep;

use self::{
    barrier::Barrier,
    gaps::Sources,
    interest::Interest,
    merged::{Members, Shares},
    replies::Requesters,
    subscriber::Subscriber,
};
pub use self::{interest::MAX_INTERESTS, subscriber::UNDRAINED_BYTES};
use crate::{BrokerId, ClientId, client_info, context::Context, recent::Recent, stats::Count};

/// Series whose last number is kept, to catch a message that comes after a later one.
const ORDERED_SERIES: usize = 65_536;

pub struct Live {
    /// One for each stream, merged ones too.
    subscribers: BTreeMap<ClientId, Subscriber>,
    members: Members,
    interest: Interest,
    barrier: Barrier,
    sources: Sources,
    requesters: Requesters,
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
            sources: Sources::default(),
            requesters: Requesters::default(),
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
        let replay = match pattern.reply_address() {
            None => Replay::None,
            Some(_) if to.ignores_repeats => Replay::All,
            Some(_) => Replay::Undelivered,
        };
        let (interest, version) =
            self.interest.add(pattern, to.selector.parse()?, client, replay)?;
        if let Some(address) = pattern.reply_address() {
            self.requesters.add((interest, version), client, address, to.ignores_repeats);
        }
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
        self.requesters.remove(interest);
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

    pub fn received(&mut self, cx: &mut Context, from: BrokerId, body: Body) {
        match body {
            Body::Publication(publication) => self.dispatch(cx, from, publication),
            Body::KeptReply(KeptReply { interest, publication: Some(reply) }) => {
                self.tell_owed(cx, from);
                self.hand_reply(cx, from, interest, reply);
            }
            Body::Skipped(_) => self.skipped(cx, from),
            Body::InterestTaken(taken) => self.interest_taken(cx, from, taken),
            Body::TopicsUpdate(update) => self.take_topics(cx, from, update),
            _ => {}
        }
    }

    /// The buffer to add to for a subscriber whose subscribe has returned, and its number if that
    /// is a merged stream's.
    fn buffer_of(&mut self, client: ClientId) -> Option<(&mut LiveBuffer, Option<u64>)> {
        let (stream, member) = self.members.live_place(client).unzip();
        let stream = stream.unwrap_or(client);
        let subscriber = self.subscribers.get_mut(&stream).filter(|it| it.is_live)?;
        self.stirred.insert(stream);
        Some((&mut subscriber.buffer, member))
    }

    fn dispatch(&mut self, cx: &mut Context, from: BrokerId, mut publication: Publication) {
        let Some(destination) = publication::destination(&publication) else { return };
        self.tell_owed(cx, from);
        let is_reply = destination.reply_address().is_some();
        if is_reply {
            self.dispatch_reply(cx, from, &destination, &publication);
        }
        let (expected, source) = self.expected.touch(&publication.series);
        // A series has holes where nobody here wanted it, so only one at a move is a sign of loss.
        let has_moved = *source != from && *expected > 0;
        let has_overtaken = has_moved && publication.first_sequence > *expected;
        let ids = publication::ids(&publication);
        let late = publication::skip_late(&mut publication, *expected);
        if publication.count > 0 {
            (*expected, *source) = (publication::end(&publication).max(*expected), from);
        }
        // A home that has restarted fans out resent replies again, and those are only repeats.
        let is_late = late > 0 && (has_moved || !is_reply);
        let gap = match (has_overtaken, is_late) {
            (true, _) => Some((GapReason::Network, "a producer or its home changed brokers")),
            (_, true) => Some((GapReason::Late, "messages came after later ones")),
            _ => None,
        };
        if is_late {
            cx.network.stats_mut().add(&destination, Count::Duplicate, late);
            cx.network.trail_mut().note(TraceStep::Late, Ids { count: late, ..ids }, &destination);
        }
        let (now, slow_after_ms) = (cx.now(), cx.wiring().slow_after_ms(&destination));
        let properties = LazyCell::new(|| publication::properties(&publication));
        let arrived = |publication, members| {
            let destination = destination.clone();
            LiveBatch { destination, publication, members, slow_after_ms, reply_source: None }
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
                if let Some(member) = self.members.get_mut(*client) {
                    shares.add(member, &wanted, &parts, slow_after_ms);
                } else if let Some(own) = self.subscribers.get_mut(client).filter(|it| it.is_live) {
                    gap.into_iter()
                        .for_each(|(reason, detail)| own.buffer.push_gap(reason, detail));
                    for part in parts.iter().filter(|part| part.count > 0) {
                        own.buffer.push(arrived(part.clone(), Vec::new()), now);
                    }
                    self.stirred.insert(*client);
                }
            }
            !parts.is_empty()
        });
        if let Some((reason, detail)) = gap {
            for (stream, members) in shares.members() {
                let Some((buffer, _)) = self.buffer_of(stream) else { continue };
                buffer.push_gap_for(&members, reason, detail);
            }
        }
        for (stream, parts) in shares.cut(&publication) {
            let Some((buffer, _)) = self.buffer_of(stream) else { continue };
            for (part, members) in parts.into_iter().filter(|(part, _)| part.count > 0) {
                buffer.push(arrived(part, members), now);
            }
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
        self.tell_overdue(cx);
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
            if let Some(interest) = subscriber.interest {
                self.hand_early_replies(cx, interest);
            }
        }
        while let Some(client) = self.stirred.pop_first() {
            let Some(subscriber) = self.subscribers.get_mut(&client) else { continue };
            subscriber.flush(cx);
            for (reply_source, ids) in subscriber.buffer.delivered_replies.drain(..) {
                self.requesters.delivered(reply_source, ids, cx.now());
            }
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
        // First, so that a new subscriber is not sent what an older one has had.
        self.requesters.report(&mut cx.network);
        self.interest.announce(&mut cx.network);
    }

    pub fn is_busy(&self) -> bool {
        !self.behind.is_empty()
            || self.barrier.is_busy()
            || self.members.is_busy()
            || self.sources.is_busy()
            || self.requesters.is_busy()
    }

    pub fn clients(&self) -> impl Iterator<Item = &Client> {
        let own = self.subscribers.values().filter(|subscriber| subscriber.interest.is_some());
        own.map(|subscriber| &subscriber.info).chain(self.members.clients())
    }

    pub fn count(&self, filter: Option<&Pattern>) -> usize {
        filter.map_or_else(|| self.clients().count(), |filter| self.interest.count(filter))
    }
}
