//! The deliveries that are out, by offset, by consumer and by when they time out.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{Destination, Lease, internal::v1::Ids, span_of, v1::TokenRange};

use crate::{
    batch::{IndexedBatch, MessageInfo},
    context::Context,
    offsets::{Offsets, Span, overlap},
    request::ConsumerId,
};

/// The holder of deliveries from before a restart whose consumer has not declared itself.
pub const NOBODY: ConsumerId = 0;
/// The deadline of a hold whose clock has not started.
pub const NEVER: u64 = u64::MAX;

/// Consecutive deliveries to one consumer, from one record.
#[derive(Clone)]
pub struct Hold {
    pub start: u64,
    pub messages: Vec<HeldMessage>,
    pub series: u64,
    pub lease: Lease,
    pub consumer: ConsumerId,
    /// Counts up with each delivery.
    pub serial: u64,
    /// Each message's clock starts when it is the oldest that its consumer holds, so `deadline_ms`
    /// is for the first alone. Otherwise it is for all of them.
    pub timed_in_turn: bool,
    pub timeout_ms: u64,
    pub deadline_ms: u64,
    pub destination: Destination,
}

/// What it takes to settle a message without reading it again.
#[derive(Clone, Copy)]
pub struct HeldMessage {
    /// Its number in the series.
    pub number: u64,
    pub bytes: u32,
    pub key: u64,
    pub is_last_of_key: bool,
}

/// The runs that have consecutive numbers.
pub fn consecutive(messages: &[HeldMessage]) -> impl Iterator<Item = &[HeldMessage]> {
    messages.chunk_by(|a, b| b.number.wrapping_sub(a.number) == 1)
}

impl Hold {
    /// A hold whose clock has not started.
    pub fn new(cx: &Context, of: &IndexedBatch, run: Span, lease: Lease, by: ConsumerId) -> Self {
        let held = |offset| {
            let &MessageInfo { bytes, key, is_last_of_key, .. } = of.info(offset);
            HeldMessage { number: of.sequence(offset), bytes, key, is_last_of_key }
        };
        Self {
            start: run.start,
            series: of.record.series,
            messages: run.map(held).collect(),
            lease,
            consumer: by,
            serial: 0,
            timed_in_turn: true,
            timeout_ms: cx.policy.settings(&of.destination).ack_timeout_ms,
            deadline_ms: NEVER,
            destination: of.destination.clone(),
        }
    }

    pub fn span(&self) -> Span {
        self.start..self.start + self.messages.len() as u64
    }

    pub fn ids(&self) -> impl Iterator<Item = Ids> {
        Ids::of(self.series, self.messages.iter().map(|it| it.number))
    }

    pub fn bytes(&self, within: &Span) -> u64 {
        let within = self.span().zip(&self.messages).filter(|(at, _)| within.contains(at));
        within.map(|(_, it)| u64::from(it.bytes)).sum()
    }

    /// The offsets that have a key, each with it.
    pub fn keys(&self) -> impl Iterator<Item = (u64, u64)> {
        self.span().zip(self.messages.iter().map(|it| it.key)).filter(|(_, key)| *key != 0)
    }

    /// Keeps what is below `offset`, and returns the rest.
    pub fn split_off(&mut self, offset: u64) -> Self {
        let messages = self.messages.split_off((offset - self.start) as usize);
        let deadline_ms = if self.timed_in_turn { NEVER } else { self.deadline_ms };
        let destination = self.destination.clone();
        Self { start: offset, messages, deadline_ms, destination, ..*self }
    }

    /// Gives all its messages one deadline, whatever else its consumer holds.
    pub fn keep_until(&mut self, deadline_ms: u64) {
        (self.timed_in_turn, self.deadline_ms) = (false, deadline_ms);
    }

    /// Starts its clock again, if that runs. A `hold_ms` counts from now in any case.
    pub fn extend(&mut self, hold_ms: Option<u64>, now_ms: u64) {
        self.timeout_ms = hold_ms.unwrap_or(self.timeout_ms);
        if hold_ms.is_some() {
            self.keep_until(now_ms.saturating_add(self.timeout_ms));
        } else if self.deadline_ms != NEVER {
            self.deadline_ms = now_ms.saturating_add(self.timeout_ms);
        }
    }

    /// When its clock started.
    pub fn timed_since_ms(&self) -> u64 {
        self.deadline_ms.saturating_sub(self.timeout_ms)
    }
}

#[derive(Default)]
pub struct Holds {
    by_start: BTreeMap<u64, Hold>,
    by_deadline: BTreeSet<(u64, u64)>,
    /// Each hold's consumer, serial and start.
    by_consumer: BTreeSet<(ConsumerId, u64, u64)>,
    /// Consumers whose oldest hold may have changed.
    changed: Vec<ConsumerId>,
    offsets: Offsets,
    last_serial: u64,
}

impl Holds {
    pub fn offsets(&self) -> &Offsets {
        &self.offsets
    }

    /// Adds a hold. One with the serial zero is new, and gets the next serial.
    pub fn insert(&mut self, mut hold: Hold) {
        if hold.serial == 0 {
            self.last_serial += 1;
            hold.serial = self.last_serial;
        }
        self.offsets.insert(hold.span());
        self.note_change(hold.consumer);
        self.put(hold);
    }

    fn put(&mut self, hold: Hold) {
        if hold.deadline_ms != NEVER {
            self.by_deadline.insert((hold.deadline_ms, hold.start));
        }
        self.by_consumer.insert((hold.consumer, hold.serial, hold.start));
        self.by_start.insert(hold.start, hold);
    }

    fn note_change(&mut self, consumer: ConsumerId) {
        if self.changed.last() != Some(&consumer) {
            self.changed.push(consumer);
        }
    }

    /// A consumer's holds, in the order of delivery.
    pub fn of(&self, consumer: ConsumerId) -> impl Iterator<Item = &Hold> {
        let own = self.by_consumer.range((consumer, 0, 0)..=(consumer, u64::MAX, u64::MAX));
        own.filter_map(|(_, _, start)| self.by_start.get(start))
    }

    /// Starts the clock of each delivery that has become its consumer's oldest.
    pub fn start_clocks(&mut self, now_ms: u64) {
        while let Some(consumer) = self.changed.pop() {
            let oldest = self.of(consumer).next().filter(|hold| hold.deadline_ms == NEVER);
            if let Some(hold) = oldest.map(|it| it.start).and_then(|it| self.by_start.get_mut(&it))
            {
                hold.deadline_ms = now_ms.saturating_add(hold.timeout_ms);
                self.by_deadline.insert((hold.deadline_ms, hold.start));
            }
        }
    }

    pub fn overlapping(&self, span: Span) -> impl Iterator<Item = &Hold> {
        let before = self.by_start.range(..span.start).next_back();
        let before = before.filter(|(_, hold)| hold.span().end > span.start && !span.is_empty());
        before.into_iter().chain(self.by_start.range(span)).map(|(_, hold)| hold)
    }

    /// The holds that tokens are valid for, each with the part that the tokens name.
    pub fn named_by(&self, range: &TokenRange) -> impl Iterator<Item = (&Hold, Span)> {
        let valid = self.overlapping(span_of(range)).filter(|hold| hold.lease.0 == range.lease);
        valid.map(|hold| (hold, overlap(&hold.span(), &span_of(range))))
    }

    /// Takes out what lies within `span` of each hold that `chosen` accepts.
    pub fn cut(&mut self, span: Span, chosen: impl Fn(&Hold) -> bool) -> Vec<Hold> {
        let starts = self.overlapping(span.clone()).filter(|hold| chosen(hold)).map(|h| h.start);
        let mut cut = Vec::new();
        for start in starts.collect::<Vec<_>>() {
            let Some(mut hold) = self.by_start.remove(&start) else { continue };
            self.by_deadline.remove(&(hold.deadline_ms, start));
            self.by_consumer.remove(&(hold.consumer, hold.serial, start));
            self.note_change(hold.consumer);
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
