//! How far a scan of a queue has got, and what it has to report.

use spanmq_api::{Error, Reason, v1::Kept};

use crate::{delivery::QueueDelivery, offsets::Span};

/// Scans log about this much in a millisecond, so that they make no other queue's sync long.
const SLICE_BYTES: u64 = 32 << 10;
/// Further causes are counted together.
const MAX_CAUSES: usize = 100;

#[derive(Default)]
pub struct Progress {
    /// Of what was there at the start, so that a message that comes back does not go round.
    pub rest: Span,
    pub done: u64,
    pub kept: Vec<Kept>,
    /// The log's uncommitted bytes when this slice began.
    pub began_at_bytes: u64,
}

impl Progress {
    /// Whether this slice may do more.
    pub fn has_time(&self, queue: &QueueDelivery) -> bool {
        queue.cx.work.left() > 0
            && queue.cx.log.uncommitted_bytes() < self.began_at_bytes + SLICE_BYTES
    }

    /// Notes that some messages stay, and why.
    pub fn keep(&mut self, count: u64, why: Error) {
        let others = || Error::new(Reason::LimitReached, "there are more causes than are listed");
        let mut refusal = Some(why.into());
        if self.kept.len() >= MAX_CAUSES && !self.kept.iter().any(|it| it.refusal == refusal) {
            refusal = Some(others().into());
        }
        match self.kept.iter_mut().find(|kept| kept.refusal == refusal) {
            Some(kept) => kept.count += count,
            None => self.kept.push(Kept { count, refusal }),
        }
    }
}
