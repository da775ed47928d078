//! The messages that a client has been sent and has yet to acknowledge, and how it names them.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::BuildHasher,
};

use foldhash::{HashMap, quality::RandomState};
use spanmq_api::{Token, v1::TokenRange};

use crate::protocol::Dispatch;

const HELD_BYTES: usize = 192;

pub struct Holding {
    pub leg: u64,
    /// `None` where there is nothing to settle.
    pub token: Option<Token>,
    /// Its home has taken it back.
    pub is_revoked: bool,
    /// The hashes of its ID in the network, and of its `message-id` where that names it.
    id: u64,
    shown_id: Option<u64>,
}

/// Of all of a connection's subscriptions.
#[derive(Default)]
pub struct Held {
    unanswered: BTreeMap<Dispatch, Holding>,
    /// An open transaction has acknowledged these.
    pledged: BTreeMap<Dispatch, Holding>,
    by_shown_id: BTreeSet<(u64, Dispatch)>,
    /// By their leg and ID.
    revoked: HashMap<(u64, u64), Dispatch>,
    ids: RandomState,
}

fn all_of(subscription: u64) -> std::ops::RangeInclusive<Dispatch> {
    Dispatch { subscription, number: 0 }..=Dispatch { subscription, number: u64::MAX }
}

impl Held {
    pub fn insert(
        &mut self,
        dispatch: Dispatch,
        (leg, token): (u64, Option<Token>),
        (id, shown_id): (&str, Option<&str>),
    ) {
        let (id, shown_id) = (self.ids.hash_one(id), shown_id.map(|it| self.ids.hash_one(it)));
        self.by_shown_id.extend(shown_id.map(|it| (it, dispatch)));
        self.unanswered.insert(dispatch, Holding { leg, token, is_revoked: false, id, shown_id });
    }

    pub fn pledged(&self, dispatch: Dispatch) -> Option<&Holding> {
        self.pledged.get(&dispatch)
    }

    /// Those with this `message-id`.
    pub fn shown_as(&self, id: &str) -> impl Iterator<Item = Dispatch> {
        let id = self.ids.hash_one(id);
        let from_first = self.by_shown_id.range((id, *all_of(0).start())..);
        from_first.take_while(move |it| it.0 == id).map(|it| it.1)
    }

    /// The unanswered ones that an ACK of this one is for.
    pub fn answered_by(&self, last: Dispatch, is_cumulative: bool) -> Vec<Dispatch> {
        let first = if is_cumulative { *all_of(last.subscription).start() } else { last };
        let range =
            self.unanswered.contains_key(&last).then(|| self.unanswered.range(first..=last));
        range.into_iter().flatten().map(|it| *it.0).collect()
    }

    /// Gives one to a transaction, or takes it back. False if it was not where it is moved from.
    pub fn set_pledged(&mut self, dispatch: Dispatch, is_pledged: bool) -> bool {
        let (from, to) = match is_pledged {
            true => (&mut self.unanswered, &mut self.pledged),
            false => (&mut self.pledged, &mut self.unanswered),
        };
        from.remove(&dispatch).map(|it| to.insert(dispatch, it)).is_some()
    }

    pub fn remove(&mut self, dispatch: Dispatch) -> Option<Holding> {
        let it = self.unanswered.remove(&dispatch).or_else(|| self.pledged.remove(&dispatch))?;
        if let Some(shown_id) = it.shown_id {
            self.by_shown_id.remove(&(shown_id, dispatch));
        }
        if it.is_revoked {
            self.revoked.remove(&(it.leg, it.id));
        }
        Some(it)
    }

    pub fn remove_all(&mut self, subscription: u64) {
        let all = [&self.unanswered, &self.pledged].map(|it| it.range(all_of(subscription)));
        for dispatch in Vec::from_iter(all.into_iter().flatten().map(|it| *it.0)) {
            self.remove(dispatch);
        }
    }

    pub fn revoke(&mut self, (subscription, leg): (u64, u64), ranges: &[TokenRange]) {
        let counts = BTreeMap::from_iter(
            ranges.iter().map(|it| (Token { lease: it.lease, offset: it.first_offset }, it.count)),
        );
        let is_revoked = |token: Token| {
            counts.range(..=token).next_back().is_some_and(|(first, count)| {
                first.lease == token.lease && token.offset - first.offset < (*count).into()
            })
        };
        let all =
            [&mut self.unanswered, &mut self.pledged].map(|it| it.range_mut(all_of(subscription)));
        for (dispatch, it) in all.into_iter().flatten() {
            if it.leg == leg && it.token.is_some_and(is_revoked) {
                it.is_revoked = true;
                self.revoked.insert((leg, it.id), *dispatch);
            }
        }
    }

    /// Gives a revoked message its new token. False if the client does not have it still.
    pub fn renew(&mut self, leg: u64, id: &str, token: Option<Token>) -> bool {
        let Some(dispatch) = self.revoked.remove(&(leg, self.ids.hash_one(id))) else {
            return false;
        };
        let holding = self.unanswered.get_mut(&dispatch).or(self.pledged.get_mut(&dispatch));
        holding.map(|it| (it.token, it.is_revoked) = (token, false)).is_some()
    }

    pub fn memory_bytes(&self) -> usize {
        (self.unanswered.len() + self.pledged.len()) * HELD_BYTES
    }
}
