//! The members of merged streams, which carry a sidecar's live subscriptions. Each member has its
//! own interest and its own line in the list of clients. A message goes down the stream once, and
//! names the members that want it, so a change of members needs no handover.

use std::collections::{BTreeMap, btree_map::Entry};

use spanmq_api::{Error, Reason, budget::Reservation, limits::MAX_STREAMS, v1::Client};

use crate::io::ClientId;

/// What a member takes, with its interest.
pub const MEMBER_BYTES: usize = 2 << 10;

/// A member's stream, and the number that it has there.
pub type Place = (ClientId, u64);

#[derive(Default)]
pub struct Member {
    pub place: Place,
    pub info: Client,
    pub interest: u64,
    /// Its subscribe has returned.
    pub is_subscribed: bool,
    /// The `slowAfter` of the last destination that it was sent something from.
    pub slow_after_ms: u64,
    pub _memory: Option<Reservation>,
}

impl Member {
    /// Notes that messages are on their way to it.
    pub fn count(&mut self, messages: u64, slow_after_ms: u64) {
        self.info.messages += messages;
        self.slow_after_ms = slow_after_ms;
    }
}

#[derive(Default)]
pub struct Members {
    pub by_id: BTreeMap<ClientId, Member>,
    by_place: BTreeMap<Place, ClientId>,
    /// How many each connection has, by its address.
    counts: BTreeMap<String, u32>,
    made: u64,
}

impl Members {
    pub fn at(&self, place: Place) -> Option<ClientId> {
        self.by_place.get(&place).copied()
    }

    pub fn of(&self, stream: ClientId) -> Vec<ClientId> {
        self.by_place.range((stream, 0)..=(stream, u64::MAX)).map(|(_, id)| *id).collect()
    }

    /// An ID for a new member on the connection from `address`, if there is room for one.
    pub fn next_id(&mut self, address: &str) -> Result<ClientId, Error> {
        if self.counts.get(address) == Some(&MAX_STREAMS) {
            let message =
                format!("this connection has its limit of {MAX_STREAMS} members of merged streams");
            return Err(Error::new(Reason::LimitReached, message));
        }
        self.made += 1;
        // Streams are numbered from the other end.
        Ok(ClientId::MAX - self.made)
    }

    pub fn insert(&mut self, id: ClientId, member: Member) {
        *self.counts.entry(member.info.address.clone()).or_default() += 1;
        self.by_place.insert(member.place, id);
        self.by_id.insert(id, member);
    }

    /// Returns the member's interest.
    pub fn remove(&mut self, id: ClientId) -> Option<u64> {
        let member = self.by_id.remove(&id)?;
        self.by_place.remove(&member.place);
        if let Entry::Occupied(mut count) = self.counts.entry(member.info.address) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        Some(member.interest)
    }
}
