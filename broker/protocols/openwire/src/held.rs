//! What a JMS consumer has been sent, and has not acknowledged.

use std::{collections::BTreeMap, hash::BuildHasher};

use foldhash::{HashMap, quality::RandomState};
use spanmq_api::{Token, v1::TokenRange};

use super::codec::{Ack, AckKind, MessageId};

/// What one of them takes.
pub const HELD_BYTES: usize = 128;

pub struct Dispatched {
    id: u64,
    pub leg: u64,
    /// `None` where there is nothing to settle.
    pub token: Option<Token>,
    pub was_redelivered: bool,
    /// Its home has taken it back.
    pub is_revoked: bool,
    /// The client has said that the application has had it.
    pub is_begun: bool,
}

/// By the number of their dispatch.
#[derive(Default)]
pub struct Held {
    all: BTreeMap<i64, Dispatched>,
    by_id: HashMap<u64, i64>,
    ids: RandomState,
    unbegun: usize,
}

impl Held {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// These count toward the prefetch.
    pub fn unbegun(&self) -> usize {
        self.unbegun
    }

    pub fn get(&self, dispatch: i64) -> Option<&Dispatched> {
        self.all.get(&dispatch)
    }

    pub fn has(&self, id: &MessageId) -> bool {
        self.by_id.contains_key(&self.hash(id))
    }

    fn hash(&self, id: &MessageId) -> u64 {
        self.ids.hash_one((&id.producer, id.sequence))
    }

    pub fn insert(
        &mut self,
        id: &MessageId,
        leg: u64,
        token: Option<Token>,
        was_redelivered: bool,
    ) {
        let hash = self.hash(id);
        self.by_id.insert(hash, id.dispatch);
        self.all.insert(
            id.dispatch,
            Dispatched {
                id: hash,
                leg,
                token,
                was_redelivered,
                is_revoked: false,
                is_begun: false,
            },
        );
        self.unbegun += 1;
    }

    pub fn remove(&mut self, dispatch: i64) -> Option<Dispatched> {
        let removed = self.all.remove(&dispatch)?;
        if self.by_id.get(&removed.id) == Some(&dispatch) {
            self.by_id.remove(&removed.id);
        }
        self.unbegun -= usize::from(!removed.is_begun);
        Some(removed)
    }

    pub fn into_all(self) -> BTreeMap<i64, Dispatched> {
        self.all
    }

    pub fn begin(&mut self, dispatch: i64) {
        let was_begun =
            self.all.get_mut(&dispatch).is_none_or(|it| std::mem::replace(&mut it.is_begun, true));
        self.unbegun -= usize::from(!was_begun);
    }

    pub fn revoke(&mut self, mut ranges: Vec<TokenRange>) {
        ranges.sort_by_key(|it| (it.lease, it.first_offset));
        for it in self.all.values_mut() {
            let Some(Token { lease, offset }) = it.token else { continue };
            let before = &ranges
                [..ranges.partition_point(|it| (it.lease, it.first_offset) <= (lease, offset))];
            it.is_revoked |= before
                .last()
                .is_some_and(|it| it.lease == lease && offset - it.first_offset < it.count.into());
        }
    }

    /// Gives a revoked message its new token. False if the client does not have it still.
    pub fn renew(&mut self, id: &MessageId, leg: u64, token: Option<Token>) -> bool {
        let known = self.by_id.get(&self.hash(id)).and_then(|dispatch| self.all.get_mut(dispatch));
        let revoked = known.filter(|it| it.is_revoked && it.leg == leg);
        revoked.map(|it| (it.token, it.is_revoked) = (token, false)).is_some()
    }

    /// After a failover a client names messages by the numbers of an earlier connection.
    fn find(&self, id: &MessageId) -> Option<i64> {
        let hash = self.hash(id);
        let is_own = self.all.get(&id.dispatch).is_some_and(|it| it.id == hash);
        if is_own { Some(id.dispatch) } else { self.by_id.get(&hash).copied() }
    }

    /// The dispatches that an ack is surely about, and whether those are all that it counts.
    pub fn named_by(&self, ack: &Ack) -> (Vec<i64>, bool) {
        let (count, last) = (ack.count.max(1) as usize, self.find(&ack.last));
        if count == 1 || ack.kind == AckKind::Individual {
            return (last.into_iter().collect(), last.is_some());
        }
        let first = ack.first.as_ref().map_or(Some(i64::MIN), |first| self.find(first));
        if let Some((first, last)) = first.zip(last).filter(|(first, last)| first <= last) {
            let between =
                Vec::from_iter(self.all.range(first..=last).map(|it| *it.0).take(count + 1));
            // Were there more, some of them would be messages that the application has not seen.
            if between.len() <= count {
                let is_whole = between.len() == count;
                return (between, is_whole);
            }
        }
        (first.into_iter().chain(last).filter(|it| self.all.contains_key(it)).collect(), false)
    }
}
