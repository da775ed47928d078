//! The commits across homes that are not over: those prepared here, and those decided here.

use std::collections::BTreeMap;

use spanmq_api::{
    Destination,
    internal::v1::{Decision, Prepared, PreparedHold},
};

use crate::offsets::{Offsets, Span, check_number};

/// Both are by their attempts.
#[derive(Default)]
pub struct InDoubt {
    pub prepared: BTreeMap<u64, Prepared>,
    pub decisions: BTreeMap<u64, Decision>,
    /// The messages of `prepared`, by their queues.
    offsets: BTreeMap<u32, Offsets>,
}

pub fn prepared_span(hold: &PreparedHold) -> Span {
    hold.first_offset..hold.first_offset + hold.bytes.len() as u64
}

impl InDoubt {
    pub fn is_empty(&self) -> bool {
        self.prepared.is_empty() && self.decisions.is_empty()
    }

    /// A queue's prepared messages, unless it has none.
    pub fn offsets(&self, queue: u32) -> Option<&Offsets> {
        self.offsets.get(&queue)
    }

    pub fn queues(&self) -> impl Iterator<Item = u32> {
        self.offsets.keys().copied()
    }

    pub(super) fn prepare(&mut self, prepared: Prepared) -> Result<(), String> {
        for hold in &prepared.holds {
            check_number(hold.first_offset)?;
            if hold.bytes.is_empty()
                || hold.keys.len() != hold.bytes.len()
                || hold.destination.parse::<Destination>().is_err()
            {
                return Err("a prepared delivery is malformed".into());
            }
            self.offsets.entry(hold.queue).or_default().insert(prepared_span(hold));
        }
        self.prepared.insert(prepared.attempt, prepared);
        Ok(())
    }

    pub(super) fn resolve(&mut self, attempt: u64) {
        for hold in self.prepared.remove(&attempt).into_iter().flat_map(|it| it.holds) {
            let offsets = self.offsets.entry(hold.queue).or_default();
            offsets.remove(prepared_span(&hold));
            if offsets.is_empty() {
                self.offsets.remove(&hold.queue);
            }
        }
    }

    pub(super) fn decide(&mut self, decision: Decision) {
        match decision.homes.is_empty() {
            true => self.decisions.remove(&decision.attempt),
            false => self.decisions.insert(decision.attempt, decision),
        };
    }
}
