//! Deliveries that a commit across homes has prepared. They stay out until its outcome is known,
//! whatever becomes of their consumer, so nothing redelivers, expires or purges them.

use spanmq_api::{Lease, internal::v1::PreparedHold, v1::TokenRange};

use super::{
    consumers::GRACE_MS,
    holds::{HeldMessage, Hold, NEVER, NOBODY, consecutive},
    queue::QueueDelivery,
};
use crate::state::prepared_span;

impl QueueDelivery<'_> {
    /// What to log of the deliveries that these tokens name.
    pub fn describe_held(&self, range: &TokenRange) -> Vec<PreparedHold> {
        let mut described = Vec::new();
        for (hold, part) in self.state.holds.named_by(range) {
            let within = (part.start - hold.start) as usize..(part.end - hold.start) as usize;
            let mut first_offset = part.start;
            for messages in consecutive(&hold.messages[within]) {
                described.push(PreparedHold {
                    queue: self.id,
                    lease: hold.lease.0,
                    first_offset,
                    destination: hold.destination.to_string(),
                    series: hold.series,
                    first_sequence: messages[0].number,
                    bytes: messages.iter().map(|it| it.bytes).collect(),
                    keys: messages.iter().map(|it| it.key).collect(),
                });
                first_offset += messages.len() as u64;
            }
        }
        described
    }

    /// Holds the prepared deliveries that nobody does, as after a restart.
    pub(super) fn hold_prepared(&mut self) {
        let in_doubt = &self.cx.state.in_doubt;
        if in_doubt.offsets(self.id).is_none() {
            return;
        }
        let all = in_doubt.prepared.values().flat_map(|it| &it.holds);
        for saved in all.filter(|it| it.queue == self.id).cloned().collect::<Vec<_>>() {
            let (span, Ok(destination)) = (prepared_span(&saved), saved.destination.parse()) else {
                continue;
            };
            let live = self.backlog().live_runs(span);
            let unheld = live.into_iter().flat_map(|run| self.state.holds.offsets().gaps(run));
            for run in unheld.collect::<Vec<_>>() {
                let message = |offset| {
                    let index = (offset - saved.first_offset) as usize;
                    HeldMessage {
                        number: saved.first_sequence + index as u64,
                        bytes: saved.bytes[index],
                        key: saved.keys[index],
                        is_last_of_key: false,
                    }
                };
                self.hold_again(Hold {
                    start: run.start,
                    series: saved.series,
                    messages: run.map(message).collect(),
                    lease: Lease(saved.lease),
                    consumer: NOBODY,
                    serial: 0,
                    timed_in_turn: false,
                    timeout_ms: self.cx.policy.settings(&destination).ack_timeout_ms,
                    deadline_ms: NEVER,
                    destination: destination.clone(),
                });
            }
        }
    }

    /// Keeps out the prepared parts of a delivery that is ending, and gives back the other parts.
    pub(super) fn keep_prepared(&mut self, mut rest: Hold) -> Vec<Hold> {
        let prepared = self.cx.state.in_doubt.offsets(self.id);
        let runs: Vec<_> = prepared.into_iter().flat_map(|it| it.runs(rest.span())).collect();
        let mut others = Vec::new();
        for run in runs {
            let mut kept = rest.split_off(run.start);
            others.push(std::mem::replace(&mut rest, kept.split_off(run.end)));
            kept.keys().for_each(|(_, key)| self.state.keys.hand_over(key, (NOBODY, 1)));
            kept.consumer = NOBODY;
            // If a clock starts for it all the same, it only comes here again.
            kept.keep_until(NEVER);
            kept.timeout_ms = kept.timeout_ms.max(GRACE_MS);
            self.put_hold(kept);
        }
        others.push(rest);
        others.retain(|hold| !hold.messages.is_empty());
        others
    }
}
