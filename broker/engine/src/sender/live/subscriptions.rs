//! The table of live subscriptions, and the way into each one's buffer. A subscriber is either a
//! stream of its own or a member of a merged stream, and one range of IDs names both kinds.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    live::LiveBuffer,
    v1::{Client, ConsumeResponse, GapReason, MemberNotice},
};

use super::{
    interest::Interests,
    members::{Members, Place},
    stream::LiveStream,
};
use crate::io::{ClientId, Effects};

#[derive(Default)]
pub struct Subscriptions {
    /// Merged ones too.
    pub streams: BTreeMap<ClientId, Box<LiveStream>>,
    pub members: Members,
    pub interests: Interests,
    /// Streams that may have something to send.
    pub dirty: BTreeSet<ClientId>,
}

impl Subscriptions {
    /// The streams, and then the members with their places.
    pub fn iter(&self) -> impl Iterator<Item = (ClientId, Option<Place>, &Client)> {
        let streams = self.streams.iter().map(|(id, stream)| (*id, None, &stream.info));
        streams.chain(self.members.by_id.iter().map(|(id, it)| (*id, Some(it.place), &it.info)))
    }

    /// The buffer to add to for a subscriber whose subscribe has returned, and the subscriber's
    /// number if that buffer is a merged stream's.
    pub fn buffer_of(&mut self, client: ClientId) -> Option<(&mut LiveBuffer, Option<u64>)> {
        let member = self.members.by_id.get_mut(&client).filter(|it| it.is_subscribed);
        let (stream, number) = member.map(|it| it.place).unzip();
        let stream =
            self.streams.get_mut(&stream.unwrap_or(client)).filter(|it| it.is_subscribed)?;
        self.dirty.insert(stream.client);
        Some((&mut stream.buffer, number))
    }

    pub fn push_gap(&mut self, client: ClientId, reason: GapReason, detail: &str) {
        if let Some((buffer, member)) = self.buffer_of(client) {
            buffer.push_gap_for(member.as_slice(), reason, detail);
        }
    }

    /// Sends a member a notice. It goes ahead of the stream's buffer, so that shedding loses none.
    pub fn notify(&mut self, effects: &mut Effects, (stream, member): Place, notice: MemberNotice) {
        if let Some(stream) = self.streams.get_mut(&stream) {
            let notice = Some(MemberNotice { member, ..notice });
            stream.respond(effects, ConsumeResponse { notice, ..ConsumeResponse::default() });
        }
    }
}
