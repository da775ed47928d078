//! Where a broker records what happens to messages: in the counters and in the trace.

use spanmq_api::{
    Destination, Pattern,
    internal::v1::Ids,
    packed,
    v1::{Counters, DeliveryBatch},
};
use spanmq_home::{Counted, trace_step::TraceStep};

use crate::{recent::Recent, trace::TraceLog};

/// Destinations that are counted one by one. The totals cover all of them.
const COUNTED_DESTINATIONS: usize = 32_768;

pub struct Telemetry {
    pub stats: Stats,
    pub trace: TraceLog,
}

impl Telemetry {
    /// For a step that is both counted and traced.
    pub fn record(&mut self, count: Counted, step: TraceStep, ids: Ids, destination: &Destination) {
        self.stats.add(destination, count, ids.count);
        self.trace.record(step, ids, destination);
    }
}

/// The IDs of a stored batch's messages.
pub fn ids_of(batch: &DeliveryBatch) -> Ids {
    let count = || packed::items(&batch.packed).count() as u32;
    let count = batch.tokens.map_or_else(count, |tokens| tokens.count);
    Ids::consecutive(batch.series, batch.first_sequence, count)
}

/// The counters behind `spanmq stats`.
#[derive(Default)]
pub struct Stats {
    /// Notices to live subscribers of what they may have missed.
    pub gaps: u64,
    pub total: Counters,
    by_destination: Recent<Destination, Counters, COUNTED_DESTINATIONS>,
}

impl Stats {
    pub fn add(&mut self, destination: &Destination, count: Counted, messages: impl Into<u64>) {
        let whole = destination.partition().map(|_| destination.whole());
        self.add_named(whole.as_ref().unwrap_or(destination).as_bytes(), count, messages.into());
    }

    /// The same for a name that has not been checked. A bad one counts nothing.
    pub fn add_named(&mut self, name: &[u8], count: Counted, messages: u64) {
        let own = match self.by_destination.fresh(name) {
            Some(counters) => counters,
            None => match Destination::from_bytes(name) {
                Ok(destination) => self.by_destination.touch(&destination.whole()),
                Err(_) => return,
            },
        };
        apply(count, own, messages);
        apply(count, &mut self.total, messages);
    }

    /// A restarted Ledger counts what it had dispatched again, as consumers claim it.
    pub fn forget_inflight(&mut self) {
        self.total.inflight = 0;
        self.by_destination.values_mut().for_each(|counters| counters.inflight = 0);
    }

    /// The counters of the destinations that match, or of all.
    pub fn read(&self, filter: Option<&Pattern>) -> Counters {
        let Some(filter) = filter else { return self.total };
        let mut sum = Counters::default();
        for (_, part) in self.by_destination.iter().filter(|(name, _)| filter.matches(name)) {
            sum.enqueue += part.enqueue;
            sum.dequeue += part.dequeue;
            sum.dispatch += part.dispatch;
            sum.forward += part.forward;
            sum.inflight += part.inflight;
            sum.duplicates += part.duplicates;
        }
        sum
    }
}

fn apply(count: Counted, counters: &mut Counters, messages: u64) {
    match count {
        Counted::Stored => {}
        Counted::Enqueued => counters.enqueue += messages,
        Counted::Duplicate => counters.duplicates += messages,
        Counted::Relayed => counters.forward += messages,
        Counted::Dispatched => {
            counters.dispatch += messages;
            counters.inflight += messages;
        }
        Counted::Returned => counters.inflight = counters.inflight.saturating_sub(messages),
        Counted::Acknowledged => {
            counters.dequeue += messages;
            apply(Counted::Returned, counters, messages);
        }
        Counted::Delivered => {
            counters.dispatch += messages;
            counters.dequeue += messages;
        }
        Counted::Forwarded => {
            counters.forward += messages;
            apply(Counted::Delivered, counters, messages);
        }
    }
}
