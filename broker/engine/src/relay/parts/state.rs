//! What a relay knows of one consumer's parts.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use spanmq_api::{
    HeldTokens, Lease,
    v1::{DeliveryBatch, TokenRange},
};

use super::{
    credit::Credit,
    settles::{Piece, Settles},
    surveys::Surveys,
};
use crate::relay::{consumer::Consumer, shared::Shared};

/// One queue at one home, and the consumer's declaration to it.
pub struct Part {
    pub home: u32,
    pub destination: String,
    pub is_confirmed: bool,
    /// Its home is to be told once every home has its part.
    pub is_tentative: bool,
    pub credit: Credit,
    /// What its home has yet to answer, oldest first. `None` is a release of the relay's own.
    pub settling: VecDeque<Option<Piece>>,
}

/// Tokens of one origin that no part answers for at present.
pub struct Orphans {
    pub since_ms: u64,
    pub pieces: VecDeque<Piece>,
    /// How many of them have been answered for.
    pub overdue: usize,
}

impl Orphans {
    pub fn new(since_ms: u64) -> Self {
        Self { since_ms, pieces: VecDeque::new(), overdue: 0 }
    }
}

#[derive(Default)]
pub struct Parts {
    pub(super) surveys: Surveys,
    /// By their handles.
    pub(super) parts: BTreeMap<u64, Part>,
    /// The handle of the part that answers for each origin of tokens.
    pub(super) origins: BTreeMap<u64, u64>,
    pub(super) orphans: BTreeMap<u64, Orphans>,
    pub(super) review_at_ms: u64,
    pub(super) settles: Settles,
    /// What counts against the prefetch. A settle frees it at once, and not by its answer.
    pub(super) unsettled: HeldTokens,
    pub(super) unsettled_count: u64,
    /// The client holds a suspect, and so gets nothing else.
    pub(super) holds_suspect: bool,
    /// The part whose suspect has gone back. The client runs empty for it.
    pub(super) has_suspect: Option<u64>,
    /// When a home first said that the subscription was there already, at every home.
    pub(super) found_at_ms: Option<u64>,
    pub(super) has_left: bool,
    /// As in `Declare`.
    pub(super) seniority: u64,
    /// The deliveries that the client has yet to be given.
    pub(super) batches: Vec<DeliveryBatch>,
    /// A unary receive has no room for more.
    pub(super) is_full: bool,
}

impl Parts {
    /// For a consumer that is declared nowhere. It may have had one home until now.
    pub fn new(consumer: &Consumer, cx: &mut Shared) -> Self {
        let (now_ms, seniority) = (cx.now_ms, cx.seniority());
        let found_at_ms = consumer.attached.then_some(now_ms);
        let mut new = Self { found_at_ms, seniority, ..Self::default() };
        for range in consumer.held.ranges() {
            new.count_in(&range);
            new.orphans.insert(Lease(range.lease).origin(), Orphans::new(now_ms));
        }
        new
    }

    pub(super) fn count_in(&mut self, range: &TokenRange) {
        self.count_off(range);
        self.unsettled.insert(range);
        self.unsettled_count += spanmq_api::span_of(range).count() as u64;
    }

    /// The client no longer has these against its prefetch.
    pub(super) fn count_off(&mut self, range: &TokenRange) {
        self.unsettled_count -= self.unsettled.take(range);
        self.holds_suspect &= self.unsettled_count > 0;
    }

    pub fn set_homes(&mut self, cx: &mut Shared, homes: BTreeSet<u32>) {
        self.surveys.set_homes(cx, homes);
    }

    pub fn settle_backlog(&self) -> usize {
        self.settles.backlog()
    }

    /// Whether a part has messages that it is about to send.
    pub fn is_flowing(&self) -> bool {
        self.parts.values().any(|part| part.credit.is_flowing())
    }

    /// A home that keeps it from being attached.
    pub fn missing_home(&self) -> Option<u32> {
        let silent = self.surveys.0.iter().find(|(_, home)| !home.has_answered);
        let unconfirmed = || self.parts.values().find(|it| !it.is_confirmed).map(|it| it.home);
        silent.map(|(broker, _)| *broker).or_else(unconfirmed)
    }

    /// What a unary receive has gathered.
    pub fn take_batches(&mut self) -> Vec<DeliveryBatch> {
        std::mem::take(&mut self.batches)
    }
}
