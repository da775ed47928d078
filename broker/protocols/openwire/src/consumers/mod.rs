//! A connection's consumers and their legs, from their opening to their close. Each file beside
//! this one gives [`Consumers`] one more job.

mod acks;
mod credit;
mod dispatch;
mod responses;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use spanmq_api::{
    Error, Token,
    v1::{Action, Delivery, Pull},
};
use spanmq_front::session::{Leg, Legs, taken_back};

use super::{
    codec::{ConsumerInfo, ConsumerKey, JmsDestination},
    held::{HELD_BYTES, Held},
    protocol::{OpenWire, Promise},
};

const UNKNOWN_DISPATCH: i64 = -2;

#[derive(Default)]
pub struct Consumer {
    prefetch: u32,
    is_browser: bool,
    is_no_local: bool,
    /// It has a priority, so others are to get nothing while it has room.
    is_preferred: bool,
    /// What its messages seem to be addressed to, where that is not their topic.
    shown_as: Option<JmsDestination>,
    pub held: Held,
    pub legs: Vec<u64>,
    /// How many of a browser's legs have come to their end.
    browsed: usize,
    wait: Option<Wait>,
    has_pulled: bool,
    /// The dispatch that ended the last wait, and until when that would have lasted.
    answered: Option<(i64, u64)>,
    /// Transactions in a row that acknowledged a message which is no longer this consumer's.
    stale_transactions: u32,
    /// Live messages that came for a pull which another had answered.
    early: VecDeque<(u64, Delivery)>,
}

impl Consumer {
    pub fn new(info: &ConsumerInfo, shown_as: Option<JmsDestination>) -> Self {
        let ConsumerInfo { is_browser, is_no_local, priority, .. } = *info;
        let is_preferred = priority > 0 && !is_browser;
        Self { is_browser, is_no_local, is_preferred, shown_as, ..Self::default() }
    }
}

/// A receive of a consumer with prefetch 0.
#[derive(Clone, Copy)]
struct Wait {
    until_ms: u64,
    /// Once its time is up: how many legs have yet to say that they have nothing.
    undrained: Option<usize>,
}

#[derive(Default)]
pub struct Consumers {
    pub by_key: BTreeMap<ConsumerKey, Consumer>,
    pub legs: Legs<OpenWire>,
    deadlines: BTreeSet<(u64, ConsumerKey)>,
    held: usize,
}

impl Consumers {
    pub fn has_any_of(&self, session: i64) -> bool {
        let key = |number| ConsumerKey { session, number };
        self.by_key.range(key(i64::MIN)..=key(i64::MAX)).next().is_some()
    }

    /// For a commit, which fails unless the consumer holds the dispatch still.
    pub fn token_of(&self, key: ConsumerKey, dispatch: i64) -> Result<Option<Token>, Error> {
        let held = self.by_key.get(&key).and_then(|it| it.held.get(dispatch));
        held.filter(|it| !it.is_revoked).map(|it| it.token).ok_or_else(taken_back)
    }

    /// Gives back what a consumer holds. `last` is the last dispatch that an application has had, of
    /// this consumer or of another that is closed with it.
    pub fn close(&mut self, key: ConsumerKey, last: i64, promise: &Promise) {
        self.set_wait(key, None);
        let Some(Consumer { held, legs, is_browser, .. }) = self.by_key.remove(&key) else {
            return;
        };
        let is_own = held.get(last).is_some();
        self.held -= held.len();
        for (dispatch, it) in held.into_all() {
            let action = match last {
                _ if it.is_begun || is_own && dispatch <= last => Action::Abandon,
                // The quit marks it as redelivered, and charges it nothing.
                _ if last == UNKNOWN_DISPATCH || dispatch <= last => continue,
                _ => Action::Release,
            };
            self.legs.settle(it.leg, action, it.token.filter(|_| !it.is_revoked));
        }
        legs.into_iter().for_each(|leg| self.legs.close(leg, promise, !is_browser));
    }

    fn set_wait(&mut self, key: ConsumerKey, wait: Option<Wait>) -> Option<Wait> {
        let before = std::mem::replace(&mut self.by_key.get_mut(&key)?.wait, wait);
        before.iter().for_each(|it| _ = self.deadlines.remove(&(it.until_ms, key)));
        self.deadlines.extend(wait.map(|it| (it.until_ms, key)));
        before
    }

    fn pull_all(&mut self, key: ConsumerKey, pull: Pull) -> usize {
        let legs = self.by_key.get(&key).map(|it| it.legs.clone()).unwrap_or_default();
        for leg in &legs {
            let is_needed = |leg: &&mut Leg<OpenWire>| pull.count > 0 || leg.outstanding > 0;
            self.legs.get_mut(*leg).filter(is_needed).into_iter().for_each(|leg| leg.pull(pull));
        }
        legs.len()
    }

    pub fn memory_bytes(&self) -> usize {
        self.held * HELD_BYTES
    }
}
