//! Logs who may hold a queue's messages. After a restart the queue then waits only until those
//! have said what they hold, and not for all of the grace.
//!
//! The caller of a unary receive never says so. While one may hold anything, there is no roster.

use std::collections::BTreeSet;

use spanmq_api::internal::v1::{Marked, Roster, record::Change};
use xxhash_rust::xxh3::xxh3_64;

use super::{consumers::Consumer, queue::QueueDelivery};
use crate::{offsets::EVERYTHING, request::ConsumerId};

/// A queue with more has no roster.
const MAX_LISTED: usize = 10_000;
/// How long a queue stays without one after a unary receive, since ending one takes a sync.
const AFTER_RECEIVE_MS: u64 = 10_000;
const LOOK_AGAIN_MS: u64 = 1_000;

fn hash(consumer: &Consumer) -> u64 {
    xxh3_64(consumer.name.as_bytes())
}

impl QueueDelivery<'_> {
    /// Those on the roster of this boot, or of one so many before.
    pub(super) fn roster(&self, boots_ago: u64) -> Option<&BTreeSet<u64>> {
        let roster = self.cx.state.queues[&self.id].roster.as_ref()?;
        (roster.boot + boots_ago == self.cx.state.boot).then_some(&roster.consumers)
    }

    fn log_roster(&mut self, change: Marked) {
        let (queue, below) = (self.id, self.cx.queue(self.id).marked_below);
        self.cx.record(Change::Marked(Marked { queue, below, ..change }));
    }

    /// For a consumer that is attaching. It gets no delivery until this has committed.
    pub(super) fn enlist(&mut self, id: ConsumerId, has_said_what_it_holds: bool) {
        let consumer = self.consumers.get(id);
        let (hash, is_stream) = (hash(consumer), consumer.is_stream);
        if let Some(awaited) = self.state.awaited.as_mut().filter(|_| has_said_what_it_holds) {
            awaited.remove(&hash);
        }
        if !is_stream {
            self.state.roster_due_ms = self.cx.now_ms + AFTER_RECEIVE_MS;
        }
        match self.roster(0) {
            Some(listed) if !is_stream || listed.len() == MAX_LISTED => self.end_roster(),
            Some(listed) if !listed.contains(&hash) => {
                self.log_roster(Marked { joined: Some(hash), ..Marked::default() });
            }
            _ => {}
        }
    }

    /// For a consumer that has gone.
    pub(super) fn delist(&mut self, id: ConsumerId) {
        let hash = hash(self.consumers.get(id));
        if self.roster(0).is_some_and(|listed| listed.contains(&hash)) {
            self.log_roster(Marked { left: Some(hash), ..Marked::default() });
        }
    }

    pub(super) fn end_roster(&mut self) {
        if self.roster(0).is_some() {
            self.log_roster(Marked { roster: Some(Box::default()), ..Marked::default() });
        }
    }

    /// Logs a roster if there is none, and all who hold or may be sent anything are streams. Those of
    /// the last boot must have been waited for.
    pub(super) fn begin_roster(&mut self) {
        let is_due = self.state.attached > 0 && self.cx.now_ms >= self.state.roster_due_ms;
        if !is_due || self.roster(0).is_some() {
            return;
        }
        self.state.roster_due_ms = self.cx.now_ms + LOOK_AGAIN_MS;
        let (by_id, holds) = (&self.consumers.by_id, &self.state.holds);
        let is_listed = |it: &&Consumer| it.is_stream && !it.gone;
        let all = Vec::from_iter(self.consumers.of(self.id).into_iter().map(|id| &*by_id[&id]));
        if all.len() <= MAX_LISTED
            && all.iter().all(|it| it.is_stream || it.attachment.is_none())
            && holds
                .overlapping(EVERYTHING)
                .all(|it| by_id.get(&it.consumer).is_some_and(|it| is_listed(&it.as_ref())))
        {
            let consumers = all.into_iter().filter(is_listed).map(hash).collect();
            let roster = Some(Roster { boot: self.cx.state.boot, consumers }.into());
            self.log_roster(Marked { roster, ..Marked::default() });
        }
    }
}
