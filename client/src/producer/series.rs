//! A producer's series: its numbered batches for one destination, in one delivery mode.

use std::collections::VecDeque;

use spanmq_api::{packed, v1};
use tokio::time::Instant;

use super::batch::{BATCH_BYTES, PendingBatch, Published, Receipt, unknown};
use crate::{Error, Message, MessageId, Reason};

/// What a batch takes in memory besides its messages, roughly.
const BATCH_OVERHEAD_BYTES: usize = 512;
/// The windows count only messages, which would allow a vast number of tiny batches.
const MAX_WRITTEN_BATCHES: usize = 1024;

/// The first error since the application last asked.
#[derive(Default)]
pub(super) struct FirstFailure(pub Option<Error>);

impl FirstFailure {
    fn fail(&mut self, batch: &mut PendingBatch, error: Error) {
        if !batch.is_decided() {
            self.0.get_or_insert_with(|| error.clone());
            batch.give_up(error);
        }
    }

    /// For an error that would mean "not published", had no copy been written before.
    fn reject(&mut self, batch: &mut PendingBatch, error: Error) {
        let error = if batch.resent { unknown(error) } else { error };
        self.fail(batch, error);
    }
}

/// Bytes held, by what they are waiting for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Load {
    /// For their turn to be written.
    pub waiting: usize,
    /// For an answer. These use up the broker's windows.
    pub written: usize,
}

pub(super) struct Series {
    /// Written on this connection, in order. One that is past its deadline stays until it is
    /// answered, since the broker still counts it against the window.
    written: VecDeque<PendingBatch>,
    waiting: VecDeque<PendingBatch>,
    /// Numbers are given as batches are written, so one that never is leaves no hole.
    pub next_sequence: u64,
    /// After a refusal the broker refuses all that it sees until the floor has passed the last
    /// refused number. Writing on would keep that going for ever, so the series drains first.
    draining: bool,
    /// The size of the last batch written; the next is likely to need as much.
    usual_bytes: usize,
    pub load: Load,
}

impl Series {
    pub fn starting_at(next_sequence: u64) -> Self {
        Self {
            written: VecDeque::new(),
            waiting: VecDeque::new(),
            next_sequence,
            draining: false,
            usual_bytes: 0,
            load: Load::default(),
        }
    }

    /// Packs a message of at most `bytes`. The clock is read only for a new batch.
    pub fn push(
        &mut self,
        message: &Message,
        bytes: usize,
        deadline: impl FnOnce() -> Instant,
    ) -> Receipt {
        if let Some(batch) = self.waiting.back_mut().filter(|batch| batch.has_room(bytes)) {
            let before = batch.len();
            let receipt = batch.push(message);
            self.load.waiting += batch.len() - before;
            return receipt;
        }
        let expected = match self.waiting.back() {
            Some(full) if full.len() + bytes > BATCH_BYTES => BATCH_BYTES,
            Some(_) => 0,
            None => self.usual_bytes.min(BATCH_BYTES),
        };
        let mut batch = PendingBatch::new(bytes.max(expected), deadline());
        let receipt = batch.push(message);
        self.load.waiting += batch.len() + BATCH_OVERHEAD_BYTES;
        self.waiting.push_back(batch);
        receipt
    }

    /// The size of the batch that may be written next.
    pub fn next_len(&self) -> Option<usize> {
        let next = self.waiting.front()?;
        let first = next.next_unanswered().unwrap_or(self.next_sequence);
        // The home steps over missing numbers only at the floor.
        let follows = |last: &PendingBatch| !self.draining && last.end() == Some(first);
        let may_write = self.written.back().is_none_or(follows);
        (may_write && self.written.len() < MAX_WRITTEN_BATCHES).then(|| next.len())
    }

    /// Numbers the next batch and counts it as written. One with a body that is over the limit,
    /// which must have been lowered since, fails instead.
    pub fn write(
        &mut self,
        order: u64,
        max_body: usize,
        failure: &mut FirstFailure,
    ) -> Option<v1::Batch> {
        let mut batch = self.pop_waiting()?;
        if let Err(error) = packed::check_body(batch.largest_body, max_body) {
            failure.reject(&mut batch, error);
            return None;
        }
        batch.seal();
        batch.order = order;
        if batch.base.is_none() {
            batch.base = Some(self.next_sequence);
            self.next_sequence += u64::from(batch.count);
        }
        let first_sequence = batch.next_unanswered()?;
        let floor = self.written.front().unwrap_or(&batch).next_unanswered()?;
        let packed = batch.unanswered();
        self.draining = false;
        self.usual_bytes = batch.len();
        self.load.written += batch.len();
        self.written.push_back(batch);
        Some(v1::Batch { first_sequence, floor, packed, ..v1::Batch::default() })
    }

    /// Takes an outcome, which may cover several batches or a part of one.
    pub fn answer(&mut self, outcome: &v1::BatchOutcome, failure: &mut FirstFailure) {
        let first = outcome.first_sequence;
        let end = first.saturating_add(outcome.count.into());
        let mut at = self.written.partition_point(|batch| batch.end() <= Some(first));
        while let Some(batch) = self.written.get_mut(at)
            && let Some(base) = batch.base
            && batch.next_unanswered().is_some_and(|next| (first..end).contains(&next))
        {
            let result = match outcome.refusal.clone().map(Error::from) {
                None => Ok(Published {
                    id: MessageId { series: outcome.series, sequence: base },
                    is_duplicate: outcome.duplicate,
                }),
                // The earlier copy may have been taken, whatever is said of this one.
                Some(error) if batch.resent => Err(unknown(format!("resent, then: {error}"))),
                Some(error) => Err(error),
            };
            if let Err(error) = &result {
                self.draining = true;
                if !batch.is_decided() {
                    failure.0.get_or_insert_with(|| error.clone());
                }
            }
            batch.answer((end - base).min(batch.count.into()) as u32, result);
            if batch.answered == batch.count {
                self.load.written -= batch.len();
                self.written.remove(at);
            } else {
                at += 1;
            }
        }
    }

    /// The connection is gone. What it carried is to be resent, unless it is transient.
    pub fn disconnect(&mut self, transient: bool, cause: &Error, failure: &mut FirstFailure) {
        for batch in &mut self.written {
            batch.resent = true;
            if transient {
                failure.fail(batch, unknown(format!("the connection was lost: {cause}")));
            }
        }
        self.rewind();
    }

    /// The `order` of the first batch that has no answer.
    pub fn first_written(&self) -> Option<u64> {
        self.written.front().map(|batch| batch.order)
    }

    pub fn reject_first_written(&mut self, error: &Error, failure: &mut FirstFailure) {
        if let Some(batch) = self.written.front_mut() {
            failure.reject(batch, error.clone());
        }
    }

    /// Puts what was written, and has no outcome, back in line.
    pub fn rewind(&mut self) {
        self.load.written = 0;
        for batch in self.written.drain(..).rev().filter(|batch| !batch.is_decided()) {
            self.load.waiting += batch.len() + BATCH_OVERHEAD_BYTES;
            self.waiting.push_front(batch);
        }
    }

    /// Later messages must not inherit the deadline of a batch that has been kept waiting.
    pub fn seal(&mut self) {
        if let Some(last) = self.waiting.back_mut() {
            last.seal();
        }
    }

    /// Fails the batches that are past their deadline, and gives the next deadline.
    pub fn expire(&mut self, now: Instant, failure: &mut FirstFailure) -> Option<Instant> {
        let error = Error::new(Reason::TimedOut, "no broker confirmed the message in time");
        for batch in self.written.iter_mut().filter(|batch| !batch.is_decided()) {
            if batch.deadline > now {
                return Some(batch.deadline);
            }
            failure.fail(batch, unknown(&error));
        }
        while self.waiting.front()?.deadline <= now {
            self.fail_first_waiting(&error, failure);
        }
        self.waiting.front().map(|batch| batch.deadline)
    }

    /// Fails everything, after a disconnect.
    pub fn abandon(&mut self, error: &Error, failure: &mut FirstFailure) {
        while !self.waiting.is_empty() {
            self.fail_first_waiting(error, failure);
        }
    }

    /// A receipt for each batch that has no outcome yet.
    pub fn undecided(&self) -> impl Iterator<Item = Receipt> {
        let all = self.written.iter().chain(&self.waiting);
        all.filter(|batch| !batch.is_decided()).map(PendingBatch::last_receipt)
    }

    fn fail_first_waiting(&mut self, error: &Error, failure: &mut FirstFailure) {
        if let Some(mut batch) = self.pop_waiting() {
            failure.reject(&mut batch, error.clone());
        }
    }

    fn pop_waiting(&mut self) -> Option<PendingBatch> {
        let batch = self.waiting.pop_front()?;
        self.load.waiting -= batch.len() + BATCH_OVERHEAD_BYTES;
        Some(batch)
    }
}
