//! What the simulator's tests need to see of a home, or do to it, that no request can.

use std::collections::BTreeMap;

use spanmq_api::{
    Lease, Pattern,
    internal::v1::{QueueRole, Remembered, SeriesTaken, record::Change},
};
use spanmq_store::{Place, StoreError};

pub use crate::state::remembered;
use crate::{home::Home, messages, trace_step::TraceStep, work};

/// A turn starts on no queue past `TURN`. The last, a redrive, an unfinished one and a checkpoint
/// have their slices.
pub const MAX_TURN_WORK: u64 =
    work::TURN + 4 * (work::SLICE + 3 * work::CLOSE_LOOK * crate::state::MAX_RUN);

impl Home {
    pub fn archived_runs(&self) -> usize {
        self.cx.state.archive.len()
    }

    /// The bytes in each segment that some queue still needs.
    pub fn live_bytes(&self) -> BTreeMap<u64, u64> {
        self.cx.state.streams.live_bytes()
    }

    pub fn checkpoint(&mut self) {
        crate::upkeep::checkpoint(&mut self.cx);
    }

    /// It is then written in slices, as when it is due.
    pub fn begin_checkpoint(&mut self) {
        self.cx.state.begin_draft();
    }

    pub fn is_checkpointing(&self) -> bool {
        self.cx.state.has_draft()
    }

    pub fn has_queues(&self) -> bool {
        !self.cx.state.queues.is_empty()
    }

    pub fn depth(&self, queue: &str) -> Option<u64> {
        let id = self.cx.state.find(QueueRole::Queue, &queue.parse().ok()?, "")?;
        Some(self.cx.state.queues[&id].backlog.live.len())
    }

    /// Whether it has prepared or decided a commit across homes that is not over.
    pub fn has_open_commits(&self) -> bool {
        !self.cx.state.in_doubt.is_empty()
    }

    pub fn has_aliases(&self) -> bool {
        !self.cx.state.aliases.is_empty()
    }

    pub fn has_resend_records(&self) -> bool {
        self.cx.state.series.save(0).next().is_some()
    }

    pub fn idempotency_keys(&self) -> Vec<Remembered> {
        self.cx.state.idempotency_keys.save()
    }

    pub fn log_change(&mut self, change: Change) {
        self.cx.record(change);
    }

    /// Adds a resend record without logging it.
    pub fn assume_series(&mut self, taken: SeriesTaken) {
        let nowhere = Place::default();
        self.cx.state.apply(Change::Series(taken), nowhere).expect("any series can be applied");
    }

    /// As if the queue's first message had come back this often.
    pub fn assume_returns(&mut self, queue: &str, times: u16) {
        let id = self.id_of(queue, "");
        (0..times)
            .for_each(|_| self.delivery.queue(&mut self.cx, id).state.leases.note(Lease(0), 0..1));
    }

    /// Traces a queue's messages as a purge would, if it could read only this much.
    pub fn trace_as_purged(&mut self, queue: &str, mut budget_bytes: usize) {
        let id = self.id_of(queue, "");
        self.delivery.queue(&mut self.cx, id).trace_unheld(TraceStep::Purged, &mut budget_bytes);
    }

    /// Of all that a queue or durable subscription has, held or not.
    pub fn bodies(&mut self, destination: &str, durable: &str) -> Vec<Vec<u8>> {
        let id = self.id_of(destination, durable);
        let offsets: Vec<_> = self.cx.queue(id).backlog.live.runs(0..u64::MAX).flatten().collect();
        let body = |offset| {
            let (batch, _) =
                messages::read(&mut self.cx, id, offset..offset + 1).expect("it can be read");
            batch.open(offset).1.to_vec()
        };
        offsets.into_iter().map(body).collect()
    }

    /// The errors from reading before a queue's first message, and after its last.
    pub fn read_beside(&mut self, queue: &str) -> [StoreError; 2] {
        let id = self.id_of(queue, "");
        let end = self.cx.queue(id).backlog.live.end();
        [0, end].map(|offset| {
            messages::read(&mut self.cx, id, offset..offset + 1).err().expect("nothing is there")
        })
    }

    fn id_of(&self, destination: &str, durable: &str) -> u32 {
        let pattern: Pattern = destination.parse().expect("a name");
        let role = if durable.is_empty() { QueueRole::Queue } else { QueueRole::Durable };
        self.cx.state.find(role, &pattern, durable).expect("the queue exists")
    }
}
