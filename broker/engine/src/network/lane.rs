//! One lane of a channel: numbered fragments, acknowledged cumulatively and resent from a hole.
//!
//! Nothing is resent on a timer alone. A sender that hears nothing asks, with a probe, so a
//! broker that is only slow never sees a duplicate.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};
use spanmq_api::{
    Destination,
    framing::{OpenBundle, Pieces},
    internal::v1::Ids,
    limits::MAX_FRAME_BYTES,
};
use spanmq_home::Counted;

use super::path::Pace;

pub const FRAGMENT_BYTES: usize = 256 << 10;
/// Unacknowledged bytes past which a lane has no room, unless its path or the budget says otherwise.
pub const WINDOW_BYTES: usize = 2 << 20;
/// Makes the byte limits bound the number of small fragments too.
pub const FRAGMENT_OVERHEAD_BYTES: usize = 128;
/// The most fragments in one body. The largest that a broker sends has under 2,200.
const MOST_FRAGMENTS: usize = 4_096;
pub const ACK_EVERY_BYTES: usize = WINDOW_BYTES / 8;
const FIRST_PROBE_MS: u64 = 100;
const SLOWEST_PROBE_MS: u64 = 1_000;

/// Names the messages in a body, so that brokers on the way can count and trace them without
/// decoding it. It goes with the last fragment.
#[derive(Clone, Debug)]
pub struct BatchSummary {
    pub destination: Destination,
    pub ids: Vec<Ids>,
    /// How leaving this broker counts.
    pub departure: Counted,
}

impl BatchSummary {
    pub fn new(destination: Destination, ids: Vec<Ids>) -> Self {
        Self { destination, ids, departure: Counted::Forwarded }
    }
}

#[derive(Clone, Debug)]
pub struct Fragment {
    pub payload: Bytes,
    pub more: bool,
    pub summaries: Vec<BatchSummary>,
}

impl Fragment {
    fn cost(&self) -> usize {
        self.payload.len() + FRAGMENT_OVERHEAD_BYTES
    }
}

/// The sending half of a lane.
pub struct Outgoing {
    pub window_bytes: usize,
    /// Of what has been acknowledged.
    pub pace: Pace,
    /// What is to be the next fragment, by the end of this turn.
    pub bundle: Option<OpenBundle<BatchSummary>>,
    /// Everything unacknowledged, numbered from `first`.
    buffer: VecDeque<Fragment>,
    first: u64,
    pub buffered_bytes: usize,
    /// How much of the buffer has been sent in this round.
    sent: usize,
    sent_bytes: usize,
    /// Counts the rewinds, so that one hole causes one resend.
    pub round: u32,
    progress_at: u64,
    /// When a probe is due on a local path.
    probe_at: u64,
}

impl Default for Outgoing {
    fn default() -> Self {
        Self {
            window_bytes: WINDOW_BYTES,
            pace: Pace::default(),
            bundle: None,
            buffer: VecDeque::new(),
            first: 0,
            buffered_bytes: 0,
            sent: 0,
            sent_bytes: 0,
            round: 0,
            progress_at: 0,
            probe_at: 0,
        }
    }
}

impl Outgoing {
    pub fn has_room(&self) -> bool {
        self.has_sent_all() && self.sent_bytes < self.window_bytes
    }

    pub fn has_sent_all(&self) -> bool {
        self.sent == self.buffer.len()
    }

    pub fn is_idle(&self) -> bool {
        self.buffer.is_empty()
    }

    /// How long something has waited with no acknowledgement at all.
    pub fn stalled_ms(&self, now: u64) -> u64 {
        if self.is_idle() { 0 } else { now.saturating_sub(self.progress_at) }
    }

    pub fn push(&mut self, fragment: Fragment, now: u64) {
        if self.is_idle() {
            self.note_progress(now);
        }
        self.buffered_bytes += fragment.cost();
        self.buffer.push_back(fragment);
    }

    /// The next fragment and its number, if the window allows.
    pub fn next_in_window(&mut self) -> Option<(u64, Fragment)> {
        let (sequence, fragment) = (self.sent_bytes < self.window_bytes).then(|| self.next())??;
        Some((sequence, fragment.clone()))
    }

    /// The next fragment and its number, whatever the window says.
    pub fn next(&mut self) -> Option<(u64, &Fragment)> {
        let fragment = self.buffer.get(self.sent)?;
        self.sent_bytes += fragment.cost();
        self.sent += 1;
        Some((self.first + self.sent as u64 - 1, fragment))
    }

    pub fn acknowledge(&mut self, below: u64, now: u64) {
        while self.first < below
            && let Some(fragment) = self.buffer.pop_front()
        {
            self.first += 1;
            self.buffered_bytes -= fragment.cost();
            if self.sent > 0 {
                self.sent -= 1;
                self.sent_bytes -= fragment.cost();
            }
            self.note_progress(now);
        }
    }

    /// Starts again from the first unacknowledged fragment, unless that was done for this hole.
    pub fn rewind(&mut self, round: u32) {
        if round == self.round {
            self.round = self.round.wrapping_add(1);
            (self.sent, self.sent_bytes) = (0, 0);
            self.pace.halve();
        }
    }

    /// When a probe is due, the number below which all has been sent.
    pub fn take_probe(&mut self, round_trip_ms: u64, now: u64) -> Option<u64> {
        if self.is_idle() || now < self.probe_at + round_trip_ms {
            return None;
        }
        self.probe_at = now + self.stalled_ms(now).clamp(FIRST_PROBE_MS, SLOWEST_PROBE_MS);
        Some(self.first + self.sent as u64)
    }

    pub fn probe_soon(&mut self) {
        self.probe_at = 0;
    }

    fn note_progress(&mut self, now: u64) {
        self.progress_at = now;
        self.probe_at = now + FIRST_PROBE_MS;
    }
}

/// What became of an arriving fragment.
#[derive(Debug, PartialEq, Eq)]
pub enum Arrival {
    Whole(Pieces),
    Partial,
    Duplicate,
    /// It came after a hole, and will come again.
    Early,
    Oversized,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feedback {
    Ack,
    Hole { round: u32 },
}

/// The receiving half of a lane.
#[derive(Default)]
pub struct Incoming {
    /// Of what has arrived in order.
    pub pace: Pace,
    expected: u64,
    /// The fragments of a body whose last has yet to come, and how many those are.
    partial: Pieces,
    fragments: usize,
    unacknowledged_bytes: usize,
    reported_hole: Option<(u64, u32)>,
    feedback: Option<Feedback>,
}

impl Incoming {
    pub fn accept(&mut self, sequence: u64, round: u32, payload: Bytes, more: bool) -> Arrival {
        if sequence < self.expected {
            self.feedback.get_or_insert(Feedback::Ack);
            return Arrival::Duplicate;
        }
        if sequence > self.expected {
            if self.reported_hole.replace((self.expected, round)) != Some((self.expected, round)) {
                self.feedback = Some(Feedback::Hole { round });
            }
            return Arrival::Early;
        }
        self.expected += 1;
        self.unacknowledged_bytes += payload.len() + FRAGMENT_OVERHEAD_BYTES;
        self.acknowledge_past(ACK_EVERY_BYTES);
        if self.partial.remaining() + payload.len() > MAX_FRAME_BYTES
            || self.fragments == MOST_FRAGMENTS
        {
            return Arrival::Oversized;
        }
        self.partial.push(payload);
        self.fragments = if more { self.fragments + 1 } else { 0 };
        if more { Arrival::Partial } else { Arrival::Whole(std::mem::take(&mut self.partial)) }
    }

    /// Acknowledges, if this much has come since the last time.
    pub fn acknowledge_past(&mut self, bytes: usize) {
        if self.unacknowledged_bytes >= bytes {
            self.feedback.get_or_insert(Feedback::Ack);
        }
    }

    pub fn probed(&mut self, sent_below: u64, round: u32) {
        let lost = sent_below > self.expected;
        self.feedback = Some(if lost { Feedback::Hole { round } } else { Feedback::Ack });
    }

    pub fn has_feedback(&self) -> bool {
        self.feedback.is_some()
    }

    /// What to tell the sender, with the number below which all has arrived.
    pub fn take_feedback(&mut self) -> Option<(Feedback, u64)> {
        let feedback = self.feedback.take()?;
        self.unacknowledged_bytes = 0;
        Some((feedback, self.expected))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fragment(bytes: usize) -> Fragment {
        Fragment { payload: vec![0; bytes].into(), more: false, summaries: Vec::new() }
    }

    #[test]
    fn one_hole_causes_one_resend() {
        let (mut outgoing, mut incoming) = (Outgoing::default(), Incoming::default());
        (0..4).for_each(|_| outgoing.push(fragment(1), 0));
        while outgoing.next_in_window().is_some() {}

        assert!(matches!(incoming.accept(0, 0, Bytes::new(), false), Arrival::Whole(_)));
        assert_eq!(incoming.accept(2, 0, Bytes::new(), false), Arrival::Early);
        assert_eq!(incoming.take_feedback(), Some((Feedback::Hole { round: 0 }, 1)));
        assert_eq!(incoming.accept(3, 0, Bytes::new(), false), Arrival::Early);
        assert_eq!(incoming.take_feedback(), None);

        outgoing.acknowledge(1, 0);
        outgoing.rewind(0);
        assert_eq!(outgoing.next_in_window().unwrap().0, 1);
        outgoing.rewind(0);
        assert_eq!(outgoing.next_in_window().unwrap().0, 2);
    }

    #[test]
    fn credit_runs_out_and_returns_with_an_acknowledgement() {
        let mut outgoing = Outgoing::default();
        (0..2).for_each(|_| outgoing.push(fragment(WINDOW_BYTES), 0));
        assert_eq!(outgoing.next_in_window().unwrap().0, 0);
        assert!(outgoing.next_in_window().is_none() && !outgoing.has_room());
        assert_eq!((outgoing.take_probe(50, 149), outgoing.take_probe(50, 150)), (None, Some(1)));
        outgoing.acknowledge(1, 150);
        assert_eq!(outgoing.next_in_window().unwrap().0, 1);
        outgoing.acknowledge(u64::MAX, 160);
        assert!(outgoing.has_room() && outgoing.is_idle());
    }

    #[test]
    fn endless_fragments_are_refused() {
        let (mut incoming, payload) = (Incoming::default(), Bytes::from(vec![0; 40 << 20]));
        assert_eq!(incoming.accept(0, 0, payload.clone(), true), Arrival::Partial);
        assert_eq!(incoming.accept(1, 0, payload, true), Arrival::Oversized);

        let mut incoming = Incoming::default();
        let is_refused = |n: &u64| incoming.accept(*n, 0, Bytes::new(), true) != Arrival::Partial;
        assert_eq!((0..1 << 20).find(is_refused), Some(MOST_FRAGMENTS as u64));
    }
}
