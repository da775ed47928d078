//! Merged streams, which carry a sidecar's live subscriptions. Each member has its own interest and
//! its own line in the list of clients. A message goes down the stream once, naming the members
//! that want it, so the one copy comes from routing and a change of members needs no handover.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ops::RangeInclusive,
    rc::Rc,
};

use spanmq_api::{
    Error, Reason,
    checks::invalid,
    internal::v1::Publication,
    limits::MAX_STREAMS,
    live::{Credit, is_live},
    publication,
    v1::{Client, ConsumeResponse, MemberChange, MemberNotice, Quit, Subscribe, Subscribed},
};

use super::{Live, subscriber::Subscriber};
use crate::{ClientId, client_info, context::Context};

const MAX_BROKER_MEMBERS: usize = 250_000;

/// A member's stream, and the number that it has there.
type Place = (ClientId, u64);

pub struct Member {
    place: Place,
    info: Client,
    interest: u64,
    version: u64,
    is_live: bool,
    is_pausing: bool,
    /// Of the last destination that it was sent something from.
    slow_after_ms: u64,
}

#[derive(Default)]
pub struct Members {
    by_id: BTreeMap<ClientId, Member>,
    by_place: BTreeMap<Place, ClientId>,
    /// How many each connection has, by its address.
    counts: BTreeMap<String, u32>,
    /// Until when each member that is behind holds its producers back.
    holds: BTreeMap<ClientId, u64>,
    made: u64,
}

fn places(stream: ClientId) -> RangeInclusive<Place> {
    (stream, 0)..=(stream, u64::MAX)
}

impl Members {
    pub fn get_mut(&mut self, id: ClientId) -> Option<&mut Member> {
        self.by_id.get_mut(&id)
    }

    /// Where a member is, if its subscribe has returned.
    pub fn live_place(&self, id: ClientId) -> Option<Place> {
        self.by_id.get(&id).filter(|member| member.is_live).map(|member| member.place)
    }

    /// Notes that messages are on their way to a subscriber, if it is a member.
    pub fn count(&mut self, id: ClientId, messages: u32, slow_after_ms: u64) {
        if let Some(member) = self.by_id.get_mut(&id) {
            member.info.messages += u64::from(messages);
            member.slow_after_ms = slow_after_ms;
        }
    }

    pub fn clients(&self) -> impl Iterator<Item = &Client> {
        self.by_id.values().map(|member| &member.info)
    }

    /// Each with its stream, and whether it holds its producers back.
    pub fn standing(&self) -> impl Iterator<Item = (&Client, ClientId, bool)> {
        self.by_id.values().map(|member| (&member.info, member.place.0, member.is_pausing))
    }

    pub fn is_busy(&self) -> bool {
        !self.holds.is_empty()
    }

    fn check_room(&self, address: &str) -> Result<(), Error> {
        let message = if self.counts.get(address) == Some(&MAX_STREAMS) {
            format!("this connection has its limit of {MAX_STREAMS} members of merged streams")
        } else if self.by_id.len() == MAX_BROKER_MEMBERS {
            format!("the broker has its limit of {MAX_BROKER_MEMBERS} members of merged streams")
        } else {
            return Ok(());
        };
        Err(Error::new(Reason::LimitReached, message))
    }

    fn of(&self, stream: ClientId) -> Vec<ClientId> {
        self.by_place.range(places(stream)).map(|(_, id)| *id).collect()
    }
}

/// Which messages of a publication a member wants. Unset for all of them.
type Wanted = Option<Rc<[bool]>>;

/// For each merged stream, the members that want some of one publication.
#[derive(Default)]
pub struct Shares(BTreeMap<ClientId, Vec<(u64, Wanted)>>);

impl Shares {
    /// `parts` are the messages that it wants.
    pub fn add(
        &mut self,
        member: &mut Member,
        wanted: &Wanted,
        parts: &[Publication],
        slow_after_ms: u64,
    ) {
        if member.is_live {
            member.info.messages += parts.iter().map(|part| u64::from(part.count)).sum::<u64>();
            member.slow_after_ms = slow_after_ms;
            let (stream, number) = member.place;
            self.0.entry(stream).or_default().push((number, wanted.clone()));
        }
    }

    /// Each stream, with its members that the destination matches.
    pub fn members(&self) -> impl Iterator<Item = (ClientId, Vec<u64>)> {
        self.0.iter().map(|(stream, members)| (*stream, members.iter().map(|it| it.0).collect()))
    }

    /// For each stream, the publication cut wherever the members that want it change.
    pub fn cut(
        self,
        whole: &Publication,
    ) -> impl Iterator<Item = (ClientId, Vec<(Publication, Vec<u64>)>)> {
        self.0.into_iter().map(|(stream, members)| {
            let wanting = |index: usize| -> Vec<u64> {
                let wants =
                    |wanted: &Wanted| wanted.as_ref().is_none_or(|it| it.get(index) == Some(&true));
                members
                    .iter()
                    .filter(|(_, wanted)| wants(wanted))
                    .map(|(number, _)| *number)
                    .collect()
            };
            let Some(selected) = members.iter().find_map(|(_, wanted)| wanted.as_ref()) else {
                return (stream, vec![(whole.clone(), wanting(0))]);
            };
            let keys: Vec<_> = (0..selected.len()).map(wanting).collect();
            let runs = publication::runs(whole, &keys).filter(|(members, _)| !members.is_empty());
            (stream, runs.map(|(members, part)| (part, members.clone())).collect())
        })
    }
}

impl Live {
    pub fn connect_merged(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        address: String,
        to: &Subscribe,
    ) -> Result<(), Error> {
        if !to.destination.is_empty() {
            return Err(invalid("a merged stream has no destination; its members have"));
        }
        let (info, credit) =
            (client_info::new(cx, client, address), Credit::new(&Subscribe::default(), ""));
        let mut stream = Subscriber::new(client, info, credit, (None, 0));
        stream.is_live = true;
        let subscribed = Some(subscribed(cx));
        stream.respond(cx, ConsumeResponse { subscribed, ..ConsumeResponse::default() });
        self.subscribers.insert(client, stream);
        Ok(())
    }

    /// An error ends the stream. A member that is refused ends alone.
    pub(super) fn change_member(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        change: MemberChange,
    ) -> Result<(), Error> {
        let stream = self.subscribers.get(&client).filter(|stream| stream.interest.is_none());
        let stream = stream.ok_or_else(|| invalid("only a merged stream has members"))?;
        let place = (client, change.member);
        match (self.members.by_place.get(&place).copied(), change.join) {
            (Some(_), Some(_)) => {
                return Err(invalid(format!("member {} has joined already", place.1)));
            }
            (None, Some(mut to)) => {
                stream.check_reads()?;
                if let Err(error) = self.join(cx, place, stream.info.address.clone(), &mut to) {
                    self.refuse_member(cx, place, error);
                }
            }
            (Some(id), None) if change.leave.is_some() => self.remove_member(id),
            (Some(id), None) => {
                // The sidecar sheds it after `slowAfter`, unless the sidecar itself has stalled.
                let longest_ms = self.members.by_id[&id].slow_after_ms.saturating_mul(2);
                match change.behind {
                    Some(true) => {
                        self.members.holds.insert(id, cx.now().saturating_add(longest_ms))
                    }
                    Some(false) => self.members.holds.remove(&id),
                    None => None,
                };
                self.follow_member(id);
            }
            // It crossed a quit or a refusal.
            (None, None) => {}
        }
        Ok(())
    }

    fn join(
        &mut self,
        cx: &Context,
        place: Place,
        address: String,
        to: &mut Subscribe,
    ) -> Result<(), Error> {
        self.members.check_room(&address)?;
        self.members.made += 1;
        // Streams are numbered from the other end.
        let id = ClientId::MAX - self.members.made;
        let (info, pattern) = client_info::of_consumer(cx, (place.0, id), address, to)?;
        if !is_live(&pattern, to) {
            return Err(invalid("only live subscriptions can be merged"));
        }
        let (interest, version) = self.add_interest(id, &pattern, to)?;
        let member = Member {
            place,
            info,
            interest,
            version,
            is_live: false,
            is_pausing: false,
            slow_after_ms: 0,
        };
        *self.members.counts.entry(member.info.address.clone()).or_default() += 1;
        self.members.by_id.insert(id, member);
        self.members.by_place.insert(place, id);
        self.follow_member(id);
        Ok(())
    }

    /// Every reachable broker has taken its interest.
    pub(super) fn admit_member(&mut self, cx: &mut Context, id: ClientId) {
        let Some(member) = self.members.get_mut(id) else { return };
        member.is_live = true;
        let (place, interest, subscribed) = (member.place, member.interest, Some(subscribed(cx)));
        self.notify(cx, place, MemberNotice { subscribed, ..Default::default() });
        self.hand_early_replies(cx, interest);
    }

    pub(super) fn quit_member(&mut self, cx: &mut Context, listed_id: &str) {
        let found = self.members.by_id.iter().find(|(_, member)| member.info.id == listed_id);
        if let Some((&id, &Member { place, .. })) = found {
            let quit = Some(Quit { reason: client_info::QUIT_BY_ADMIN.into() });
            self.notify(cx, place, MemberNotice { quit, ..Default::default() });
            self.remove_member(id);
        }
    }

    pub(super) fn expel_members(&mut self, cx: &mut Context) {
        let error_of = |(id, Member { place, info, .. }): (&ClientId, &Member)| {
            Some((*id, *place, cx.revocation(place.0, &info.destination.parse().ok()?)?))
        };
        for (id, place, error) in self.members.by_id.iter().filter_map(error_of).collect::<Vec<_>>()
        {
            self.refuse_member(cx, place, error);
            self.remove_member(id);
        }
    }

    fn refuse_member(&mut self, cx: &mut Context, place: Place, error: Error) {
        cx.note(&error);
        self.notify(cx, place, MemberNotice { refusal: Some(error.into()), ..Default::default() });
    }

    /// Notices go ahead of the stream's buffer, so that shedding it loses none.
    fn notify(&mut self, cx: &mut Context, (client, member): Place, notice: MemberNotice) {
        if let Some(stream) = self.subscribers.get_mut(&client) {
            let notice = Some(MemberNotice { member, ..notice });
            stream.respond(cx, ConsumeResponse { notice, ..ConsumeResponse::default() });
        }
    }

    fn remove_member(&mut self, id: ClientId) {
        let Some(member) = self.members.by_id.remove(&id) else { return };
        self.members.by_place.remove(&member.place);
        if let Entry::Occupied(mut count) = self.members.counts.entry(member.info.address) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        self.members.holds.remove(&id);
        self.remove_interest(id, (member.interest, member.version), member.is_pausing);
    }

    pub(super) fn remove_members(&mut self, stream: ClientId) {
        self.members.of(stream).into_iter().for_each(|id| self.remove_member(id));
    }

    pub(super) fn end_holds(&mut self, now: u64) {
        let ended: Vec<_> = self.members.holds.extract_if(.., |_, until| *until <= now).collect();
        ended.into_iter().for_each(|(id, _)| self.follow_member(id));
    }

    /// The stream itself has fallen behind, or caught up.
    pub(super) fn follow_stream(&mut self, stream: ClientId) {
        self.members.of(stream).into_iter().for_each(|id| self.follow_member(id));
    }

    fn follow_member(&mut self, id: ClientId) {
        let Some(member) = self.members.by_id.get_mut(&id) else { return };
        let should_pause = self.members.holds.contains_key(&id)
            || self.subscribers.get(&member.place.0).is_some_and(|stream| stream.is_pausing);
        if std::mem::replace(&mut member.is_pausing, should_pause) != should_pause {
            self.interest.set_pausing(member.interest, should_pause);
        }
    }
}

fn subscribed(cx: &Context) -> Subscribed {
    Subscribed { broker: cx.wiring().my_name().to_owned() }
}
