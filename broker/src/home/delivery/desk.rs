//! The side of a queue that is not logged: who wants messages, and who holds which.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    Destination,
    internal::v1::{Custody, Ids},
};

use super::ordering_keys::Keys;
use crate::home::{
    lease::Lease,
    offsets::{Offsets, Span},
    publishing::outbox::Sending,
    state::ViewId,
};

/// Counts up, so a lower one is older. It may outlive its consumer, as after a unary receive.
pub type ConsumerId = u64;

/// Holds deliveries from before a restart whose consumer has not declared itself.
pub const NOBODY: ConsumerId = 0;

#[derive(Default)]
pub struct Desk {
    pub holds: Holds,
    pub keys: Keys,
    /// Consumers with credit, by when they were last served.
    pub hungry: BTreeMap<u64, ConsumerId>,
    pub exclusive: BTreeSet<ConsumerId>,
    /// Consumers that wait to hear that nothing more is waiting.
    pub draining: BTreeSet<ConsumerId>,
    pub attached: u64,
    /// How many attached consumers have each selector.
    pub viewers: BTreeMap<ViewId, u32>,
    /// Perhaps delivered before the restart, and not since: a token from then is still good.
    pub unclaimed: Offsets,
    /// Nothing goes out before this, so that consumers can declare what they hold.
    pub paused_until_ms: u64,
    /// The mark, as far as it is committed.
    pub safe_below: u64,
    pub has_marked: bool,
    /// Goes into leases.
    pub returns: u16,
    pub used_at_ms: u64,
    pub acknowledged_at_ms: u64,
    /// Whether a durable subscription's selector has kept anything, once it has had a choice.
    pub has_selected: Option<bool>,
    pub sending: Sending,
    /// The broker that is to have it, if that is another.
    pub bound_for: Option<u32>,
    /// Set while this home may not serve it: how it stood when it stopped, here or at its source.
    pub custody: Option<Box<Custody>>,
}

/// Consecutive deliveries to one consumer, from one record.
#[derive(Clone)]
pub struct Hold {
    pub start: u64,
    pub slips: Vec<Slip>,
    /// The series and the number of the first.
    pub id: (u64, u64),
    pub lease: Lease,
    pub consumer: ConsumerId,
    pub deadline_ms: u64,
    pub destination: Destination,
}

/// What it takes to settle a message without reading it again.
#[derive(Clone, Copy)]
pub struct Slip {
    pub bytes: u32,
    pub key: u64,
}

impl Hold {
    pub fn span(&self) -> Span {
        self.start..self.start + self.slips.len() as u64
    }

    pub fn ids(&self) -> Ids {
        Ids { series: self.id.0, first: self.id.1, count: self.slips.len() as u32 }
    }

    pub fn bytes(&self, within: &Span) -> u64 {
        let slips = self.span().zip(&self.slips).filter(|(offset, _)| within.contains(offset));
        slips.map(|(_, slip)| u64::from(slip.bytes)).sum()
    }

    /// The offsets that have a key, each with it.
    pub fn keys(&self) -> impl Iterator<Item = (u64, u64)> {
        self.span().zip(self.slips.iter().map(|slip| slip.key)).filter(|(_, key)| *key != 0)
    }

    /// Keeps what is below `offset`, and returns the rest.
    pub fn split_off(&mut self, offset: u64) -> Self {
        let slips = self.slips.split_off((offset - self.start) as usize);
        let id = (self.id.0, self.id.1 + (offset - self.start));
        Self { start: offset, slips, id, destination: self.destination.clone(), ..*self }
    }
}

#[derive(Default)]
pub struct Holds {
    by_start: BTreeMap<u64, Hold>,
    by_deadline: BTreeSet<(u64, u64)>,
    offsets: Offsets,
}

impl Holds {
    pub fn offsets(&self) -> &Offsets {
        &self.offsets
    }

    pub fn insert(&mut self, hold: Hold) {
        self.offsets.insert(hold.span());
        self.put(hold);
    }

    fn put(&mut self, hold: Hold) {
        self.by_deadline.insert((hold.deadline_ms, hold.start));
        self.by_start.insert(hold.start, hold);
    }

    pub fn overlapping(&self, span: Span) -> impl Iterator<Item = &Hold> {
        let before = self.by_start.range(..span.start).next_back();
        let before = before.filter(|(_, hold)| hold.span().end > span.start && !span.is_empty());
        before.into_iter().chain(self.by_start.range(span)).map(|(_, hold)| hold)
    }

    /// Takes out what lies within `span` of each hold that `chosen` accepts.
    pub fn cut(&mut self, span: Span, chosen: impl Fn(&Hold) -> bool) -> Vec<Hold> {
        let starts = self.overlapping(span.clone()).filter(|hold| chosen(hold)).map(|h| h.start);
        let mut cut = Vec::new();
        for start in starts.collect::<Vec<_>>() {
            let Some(mut hold) = self.by_start.remove(&start) else { continue };
            self.by_deadline.remove(&(hold.deadline_ms, start));
            if span.end < hold.span().end {
                self.put(hold.split_off(span.end));
            }
            if start < span.start {
                let within = hold.split_off(span.start);
                self.put(std::mem::replace(&mut hold, within));
            }
            self.offsets.remove(hold.span());
            cut.push(hold);
        }
        cut
    }

    /// The hold whose deadline comes first.
    pub fn earliest(&self) -> Option<&Hold> {
        self.by_start.get(&self.by_deadline.first()?.1)
    }
}
