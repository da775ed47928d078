//! Live subscribers, who get what is published to a topic while they are connected, and readers,
//! who get what it retains too. This file has their comings and goings, and hands the rest to its parts.

mod barrier;
mod diagnosis;
mod dispatch;
mod gaps;
mod handles;
mod interest;
mod members;
mod reader;
mod readers;
mod replies;
mod slow;
mod stream;
mod subscriptions;

use spanmq_api::{
    Error, Pattern, Selector,
    budget::Holder,
    checks::{check_label, invalid},
    internal::v1::{KeptReply, Publication, Replay, SharedTurn, envelope::Body},
    live::{Credit, is_live},
    publication, split_owner,
    v1::{
        Client, ConsumeRequest, ConsumeResponse, MemberChange, MemberNotice, Quit, Subscribe,
        Subscribed,
    },
    without_owner,
};
use spanmq_home::examination::Examination;

use self::{
    dispatch::SeriesOrder,
    gaps::Gaps,
    members::{MEMBER_BYTES, Member, Place},
    reader::Reader,
    readers::Readers,
    replies::Requesters,
    slow::SlowSubscribers,
    stream::LiveStream,
    subscriptions::Subscriptions,
};
pub use self::{handles::FIRST_HANDLE, stream::UNDRAINED_BYTES};
use crate::{
    client_info,
    context::Context,
    io::{ClientId, Effects},
    network::Network,
    plan::BrokerId,
    selectors,
    telemetry::Telemetry,
};

/// An error ends a stream, or refuses a member.
type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Default)]
pub struct LiveSubscribers {
    table: Subscriptions,
    order: SeriesOrder,
    gaps: Gaps,
    slow: SlowSubscribers,
    requesters: Requesters,
    readers: Readers,
}

/// Checks what a stream or a member asks for, and returns its selector.
fn check(pattern: &Pattern, to: &Subscribe) -> Result<Selector> {
    if to.exclusive {
        return Err(invalid("only a queue or a durable subscription has exclusive consumers"));
    }
    if to.sticky_keys {
        return Err(invalid("only a queue or a durable subscription has sticky keys"));
    }
    if to.start.is_none() && !to.cursor.is_empty() {
        return Err(invalid("a cursor comes with the start that its reader had"));
    }
    if !to.share.is_empty() && (to.start.is_some() || pattern.reply_address().is_some()) {
        return Err(invalid("a reader, or a subscriber to a reply address, has no share"));
    }
    check_label("share", without_owner(&to.share))?;
    pattern.check_new()?;
    selectors::parse(&to.selector)
}

impl LiveSubscribers {
    pub fn connect(
        &mut self,
        cx: &mut Context,
        id: ClientId,
        info: Client,
        of: &Pattern,
        to: &Subscribe,
    ) -> Result {
        let reader =
            to.start.as_ref().map(|_| Reader::new(id, of, to, cx.wiring().policy())).transpose()?;
        let interest = match &reader {
            Some(reader) if !reader.has_live_part() => check(of, to).map(|_| None)?,
            _ => Some(self.add(cx, (id, id), of, to)?),
        };
        let credit = Credit::new(to, &info.id);
        let mut stream = LiveStream::new(id, info, credit, interest, cx.budget());
        if let Some(reader) = reader {
            stream.reader = Some(reader.into());
            self.readers.insert(id);
            self.table.dirty.insert(id);
        }
        self.table.streams.insert(id, stream.into());
        if interest.is_none() {
            self.confirm_subscribe(cx, id);
        }
        Ok(())
    }

    /// Opens a sidecar's stream, which has no members yet and so waits for nothing.
    pub fn connect_merged(&mut self, cx: &mut Context, client: ClientId, address: String) {
        let info = client_info::new(cx, client, address);
        let credit = Credit::new(&Subscribe::default(), "");
        self.table
            .streams
            .insert(client, LiveStream::new(client, info, credit, None, cx.budget()).into());
        self.confirm_subscribe(cx, client);
    }

    /// Registers the interest of a stream or a member, and returns its ID.
    fn add(
        &mut self,
        cx: &Context,
        (stream, client): (ClientId, ClientId),
        pattern: &Pattern,
        to: &Subscribe,
    ) -> Result<u64> {
        let selector = check(pattern, to)?;
        let replay = match pattern.reply_address() {
            None => Replay::None,
            Some(_) if to.ignores_repeats => Replay::All,
            Some(_) => Replay::Undelivered,
        };
        let owner = match cx.grants.of(stream)? {
            Some(it) if replay != Replay::None && !cx.wiring().my_site().is_empty() => {
                it.account.as_str()
            }
            Some(_) => split_owner(&to.share).map_or("", |(owner, _)| owner),
            None => "",
        };
        let (id, version) =
            self.table.interests.add(pattern, (selector, &to.share, owner), client, replay)?;
        if let Some(address) = pattern.reply_address() {
            self.requesters.add((id, version), client, address, to.ignores_repeats);
        }
        Ok(id)
    }

    /// Tells a stream or a member that its subscribe has returned.
    fn confirm_subscribe(&mut self, cx: &mut Context, client: ClientId) {
        let subscribed =
            Some(Subscribed { broker: cx.wiring().my_name().to_owned(), ..Default::default() });
        let mut interest = None;
        if let Some(stream) = self.table.streams.get_mut(&client) {
            (stream.is_subscribed, interest) = (true, stream.interest);
            match stream.reader {
                Some(_) => stream.unsent = subscribed,
                None => stream
                    .respond(&mut cx.effects, ConsumeResponse { subscribed, ..Default::default() }),
            }
            self.table.dirty.insert(client);
        } else if let Some(member) = self.table.members.by_id.get_mut(&client) {
            (member.is_subscribed, interest) = (true, Some(member.interest));
            let (place, notice) = (member.place, MemberNotice { subscribed, ..Default::default() });
            self.table.notify(&mut cx.effects, place, notice);
        }
        if let Some(interest) = interest {
            self.requesters.deliver_early(&mut self.table, &cx.network, interest);
        }
    }

    pub fn request(&mut self, cx: &mut Context, client: ClientId, request: ConsumeRequest) {
        let quits = request.quit.is_some();
        let result = self.take(cx, client, request);
        if quits || result.is_err() {
            self.close(cx, client, result.err());
        }
    }

    fn take(&mut self, cx: &mut Context, id: ClientId, request: ConsumeRequest) -> Result {
        let Some(stream) = self.table.streams.get_mut(&id) else { return Ok(()) };
        self.table.dirty.insert(id);
        if request.subscribe.is_some() {
            return Err(invalid("only the first request may subscribe"));
        }
        stream.asked_at_ms = cx.now();
        if let Some(settle) = request.settle {
            stream.settle(cx, settle)?;
        }
        if let Some(pull) = request.pull {
            stream.credit.pull(pull)?;
        }
        request.members.into_iter().try_for_each(|change| self.change_member(cx, id, change))
    }

    /// An error ends the stream. A member that is refused ends alone.
    fn change_member(&mut self, cx: &mut Context, from: ClientId, change: MemberChange) -> Result {
        let stream = self.table.streams.get(&from).filter(|stream| stream.is_merged());
        let stream = stream.ok_or_else(|| invalid("only a merged stream has members"))?;
        let place = (from, change.member);
        match (self.table.members.at(place), change.join, change.behind) {
            (Some(_), Some(_), _) => {
                return Err(invalid(format!("member {} has joined already", place.1)));
            }
            (None, Some(mut to), _) => {
                stream.check_reads()?;
                if let Err(error) = self.join(cx, place, stream.info.address.clone(), &mut to) {
                    self.refuse_member(&mut cx.effects, place, error);
                }
            }
            (Some(id), ..) if change.leave.is_some() => self.remove_member(id),
            (Some(id), _, Some(is_behind)) => {
                self.slow.set_member_behind(&mut self.table, id, is_behind.then_some(cx.now()));
            }
            // It changes nothing, or it crossed a quit or a refusal.
            _ => {}
        }
        Ok(())
    }

    fn join(&mut self, cx: &Context, place: Place, address: String, to: &mut Subscribe) -> Result {
        let id = self.table.members.next_id(&address)?;
        let memory =
            Some(cx.budget().admit(Holder::Clients, MEMBER_BYTES, "another subscription")?);
        let (info, pattern) = client_info::of_consumer(cx, (place.0, id), address, to)?;
        if !is_live(&pattern, to) || to.start.is_some() {
            return Err(invalid("only live subscriptions can be merged"));
        }
        let interest = self.add(cx, (place.0, id), &pattern, to)?;
        self.table
            .members
            .insert(id, Member { place, info, interest, _memory: memory, ..Member::default() });
        self.slow.update_pause(&mut self.table, id);
        Ok(())
    }

    fn refuse_member(&mut self, effects: &mut Effects, place: Place, error: Error) {
        effects.audit(&error);
        let refusal = Some(error.into());
        self.table.notify(effects, place, MemberNotice { refusal, ..Default::default() });
    }

    pub fn drained(&mut self, client: ClientId, cost: u64) {
        if let Some(stream) = self.table.streams.get_mut(&client) {
            stream.undrained_bytes = stream.undrained_bytes.saturating_sub(cost);
            self.table.dirty.insert(client);
        }
    }

    /// Sends Quit to the stream or the member with this ID, if there is one.
    pub fn quit(&mut self, cx: &mut Context, id: &str) {
        let Some((id, place, _)) = self.table.iter().find(|it| it.2.id == id) else { return };
        let quit = Some(Quit { reason: client_info::QUIT_BY_ADMIN.into() });
        if let Some(place) = place {
            self.table.notify(&mut cx.effects, place, MemberNotice { quit, ..Default::default() });
            self.remove_member(id);
        } else if let Some(stream) = self.table.streams.get_mut(&id) {
            stream.respond(&mut cx.effects, ConsumeResponse { quit, ..Default::default() });
            self.close(cx, id, None);
        }
    }

    pub fn replan(&mut self, cx: &mut Context) {
        self.close_revoked(cx);
        for (client, error) in self.readers.replan(&mut self.table, &cx.network) {
            self.close(cx, client, Some(error));
        }
    }

    /// Ends the subscriptions that have lost their grant.
    fn close_revoked(&mut self, cx: &mut Context) {
        if cx.wiring().access().is_none() {
            return;
        }
        let revoked = self.table.iter().filter_map(|(id, place, info)| {
            let stream = place.map_or(id, |place| place.0);
            let error = match info.destination.parse() {
                Ok(pattern) => cx.grants.revocation(stream, &pattern),
                // A merged stream has no destination, and outlives its members.
                Err(_) => cx.grants.of(stream).err(),
            };
            Some((id, place, error?))
        });
        for (id, place, error) in revoked.collect::<Vec<_>>() {
            match place {
                Some(place) => self.refuse_member(&mut cx.effects, place, error),
                None => self.close(cx, id, Some(error)),
            }
            self.remove_member(id);
        }
    }

    /// Ends a stream from this side.
    pub fn close(&mut self, cx: &mut Context, client: ClientId, error: Option<Error>) {
        self.disconnect(&mut cx.telemetry, client);
        cx.effects.close(client, error);
    }

    pub fn disconnect(&mut self, telemetry: &mut Telemetry, client: ClientId) {
        let Some(mut stream) = self.table.streams.remove(&client) else { return };
        stream.reader.iter_mut().for_each(|reader| self.readers.remove(client, reader));
        self.table.members.of(client).into_iter().for_each(|id| self.remove_member(id));
        self.forget(client, stream.interest);
        stream.abandon(telemetry);
    }

    fn remove_member(&mut self, id: ClientId) {
        let interest = self.table.members.remove(id);
        self.forget(id, interest);
    }

    fn forget(&mut self, client: ClientId, interest: Option<u64>) {
        self.slow.remove(client);
        if let Some(interest) = interest {
            self.table.interests.remove(interest, client);
            self.requesters.remove(interest);
        }
    }

    pub fn opened(&mut self, network: &mut Network, broker: BrokerId) {
        self.table.interests.declare(network, broker);
        self.readers.reset(&mut self.table, broker, true);
    }

    pub fn closed(&mut self, network: &Network, broker: BrokerId) {
        self.table.interests.barrier.forget(broker);
        self.gaps.closed(&mut self.table, network, broker);
        self.readers.reset(&mut self.table, broker, false);
    }

    /// Takes what a broker has sent for the live subscribers.
    pub fn received(&mut self, cx: &mut Context, from: BrokerId, body: Body) {
        let Self { table, gaps, requesters, .. } = self;
        match body {
            Body::Publication(batch) => self.dispatch(cx, from, batch),
            Body::KeptReply(KeptReply { interest, publication: Some(reply) }) => {
                gaps.deliver(table, cx.wiring(), from);
                requesters.deliver(table, &cx.network, interest, (from, reply));
            }
            Body::SharedTurn(SharedTurn { interest, publication: Some(mut batch) }) => {
                gaps.deliver(table, cx.wiring(), from);
                let memory = cx.budget().charge(Holder::Deliveries, None, batch.packed.len());
                batch.packed = memory.attach(batch.packed);
                dispatch::share_out(table, &cx.network, interest, batch);
            }
            Body::ToRelay(it) => {
                if let Some((client, error)) = self.readers.answered(table, &cx.network, from, it) {
                    self.close(cx, client, Some(error));
                }
            }
            Body::Skipped(_) => {
                gaps.missed(&table.interests, from, 0, cx.now());
                gaps.deliver(table, cx.wiring(), from);
            }
            Body::InterestTaken(taken) => {
                if let Some(since) = table.interests.barrier.take(from, taken) {
                    gaps.missed(&table.interests, from, since, cx.now());
                }
                gaps.deliver(table, cx.wiring(), from);
            }
            Body::TopicsUpdate(it) => gaps.take_topics(&table.interests, &mut cx.network, from, it),
            _ => {}
        }
    }

    fn dispatch(&mut self, cx: &mut Context, from: BrokerId, mut batch: Publication) {
        let Some(destination) = publication::destination(&batch) else { return };
        self.gaps.deliver(&mut self.table, cx.wiring(), from);
        // Once, however many subscribers share it.
        let memory = cx.budget().charge(Holder::Deliveries, None, batch.packed.len());
        batch.packed = memory.attach(batch.packed);
        if destination.reply_address().is_some() {
            // An interest that `from` has yet to take gets it among the kept replies, in order.
            let taken = self.table.interests.barrier.taken(from);
            for id in self.requesters.interests_in(&destination, taken) {
                self.requesters.deliver(&mut self.table, &cx.network, id, (from, batch.clone()));
            }
        }
        let gap =
            self.order.check((&cx.network, &mut cx.telemetry), from, &destination, &mut batch);
        dispatch::dispatch(
            &mut self.table,
            (&cx.network, &mut cx.telemetry),
            &destination,
            &batch,
            gap,
        );
    }

    pub fn tick(&mut self, network: &Network) {
        self.readers.tick(&mut self.table, network);
        self.slow.tick(&mut self.table, network);
        self.gaps.deliver_overdue(&mut self.table, network);
    }

    /// Lets subscribes return, sends what is buffered, and tells other brokers what has changed.
    pub fn pump(&mut self, cx: &mut Context) {
        for client in self.table.interests.barrier.release(&cx.network) {
            self.confirm_subscribe(cx, client);
        }
        while let Some(client) = self.table.dirty.pop_first() {
            let Some(stream) = self.table.streams.get_mut(&client) else { continue };
            stream.flush(&mut cx.effects, &mut cx.telemetry);
            if let Some(reader) = &mut stream.reader {
                self.readers.flushed(&mut cx.network, client, reader);
            }
            for (source, ids) in stream.buffer.delivered_replies.drain(..) {
                self.requesters.delivered(source, ids, cx.now());
            }
            self.slow.set_behind(client, stream.buffer.stale_at().is_some());
            stream.buffer.slack_bytes = cx.network.live_slack_bytes();
            if stream.is_pausing != stream.buffer.should_pause(stream.is_pausing) {
                stream.is_pausing = !stream.is_pausing;
                self.slow.update_pause(&mut self.table, client);
            }
        }
        self.readers.handles.send_leaves(&mut cx.network);
        // First, so that a new subscriber is not sent what an older one has had.
        self.requesters.report(&mut cx.network);
        self.table.interests.announce(&mut cx.network);
    }

    pub fn is_busy(&self) -> bool {
        self.slow.is_busy()
            || self.readers.is_busy()
            || self.table.interests.barrier.is_busy()
            || self.gaps.is_busy()
            || self.requesters.is_busy()
    }

    /// The subscribers. A merged stream is not one, and each of its members is.
    pub fn clients(&self) -> impl Iterator<Item = &Client> {
        let own = self.table.streams.values().filter(|stream| !stream.is_merged());
        own.map(|stream| &stream.info).chain(self.table.members.by_id.values().map(|it| &it.info))
    }

    pub fn count(&self, filter: Option<&Pattern>) -> usize {
        let Some(filter) = filter else { return self.clients().count() };
        let readers =
            self.table.streams.values().filter(|it| it.interest.is_none() && !it.is_merged());
        let patterns = readers.filter_map(|it| it.info.destination.parse().ok());
        self.table.interests.count(filter) + patterns.filter(|it| filter.overlaps(it)).count()
    }

    pub fn examine(&self, exam: &mut Examination) {
        exam.count_consumers(self.count(exam.filter) as u64);
        diagnosis::examine(&self.table, &self.slow, exam);
    }
}
