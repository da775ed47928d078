//! What the simulator's tests need to see of a home, or do to it, that no request can.

use std::collections::BTreeMap;

use spanmq_api::internal::v1::{Remembered, SeriesTaken, record::Change};
use spanmq_store::{Place, StoreError};

pub use crate::state::remembered;
use crate::{Home, Lease, trace_step::TraceStep};

impl Home {
    /// The bytes in each segment that some queue still needs.
    pub fn live_bytes(&self) -> BTreeMap<u64, u64> {
        self.state.streams.live_bytes().clone()
    }

    pub fn has_queues(&self) -> bool {
        !self.state.queues.is_empty()
    }

    pub fn has_aliases(&self) -> bool {
        !self.state.aliases.is_empty()
    }

    pub fn has_resend_records(&self) -> bool {
        !self.state.series.is_empty()
    }

    pub fn idempotency_keys(&self) -> Vec<Remembered> {
        self.state.idempotency_keys.save()
    }

    pub fn log_change(&mut self, change: Change) {
        self.record(change);
    }

    /// Adds a resend record without logging it.
    pub fn assume_series(&mut self, taken: SeriesTaken) {
        let nowhere = Place { segment: 0, offset: 0, bytes: 0 };
        self.state.apply(Change::Series(taken), nowhere).expect("any series can be applied");
    }

    /// As if the queue's first message had come back this often.
    pub fn assume_returns(&mut self, queue: &str, times: u16) {
        let id = self.queue_named(queue);
        (0..times).for_each(|_| self.queue(id).desk.returns.note(Lease(0), 0..1));
    }

    /// Traces a queue's messages as a purge would, if it could read only this much.
    pub fn trace_as_purged(&mut self, queue: &str, mut budget_bytes: usize) {
        let id = self.queue_named(queue);
        self.trace_unheld(id, TraceStep::Purged, &mut budget_bytes);
    }

    /// Of all that a queue or durable subscription has, held or not.
    pub fn bodies(&mut self, destination: &str, durable: &str) -> Vec<Vec<u8>> {
        let pattern = destination.parse().expect("a name");
        let id = self.find_stored(&pattern, durable).expect("it exists");
        let offsets: Vec<_> = self.queue(id).backlog.live.runs(0..u64::MAX).flatten().collect();
        let body = |offset| {
            let (parcel, _) = self.read(id, offset..offset + 1).expect("it can be read");
            parcel.open(offset).1.to_vec()
        };
        offsets.into_iter().map(body).collect()
    }

    /// The errors from reading before a queue's first message, and after its last.
    pub fn read_beside(&mut self, queue: &str) -> [StoreError; 2] {
        let id = self.queue_named(queue);
        let end = self.queue(id).backlog.live.end();
        [0, end].map(|offset| self.read(id, offset..offset + 1).err().expect("nothing is there"))
    }

    fn queue_named(&self, queue: &str) -> u32 {
        self.find_stored(&queue.parse().expect("a name"), "").expect("the queue exists")
    }
}
