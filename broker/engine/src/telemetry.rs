//! Where a broker records what happens to messages: in the counters and in the trace.

use spanmq_api::{Destination, internal::v1::Ids, packed, v1::DeliveryBatch};
use spanmq_home::trace_step::TraceStep;

use crate::{
    stats::{Count, Stats},
    trace::TraceLog,
};

pub struct Telemetry {
    pub stats: Stats,
    pub trace: TraceLog,
}

impl Telemetry {
    /// For a step that is both counted and traced.
    pub fn record(&mut self, count: Count, step: TraceStep, ids: Ids, destination: &Destination) {
        self.stats.add(destination, count, ids.count);
        self.trace.record(step, ids, destination);
    }
}

/// The IDs of a stored batch's messages.
pub fn ids_of(batch: &DeliveryBatch) -> Ids {
    let count = || packed::items(&batch.packed).count() as u32;
    let count = batch.tokens.map_or_else(count, |tokens| tokens.count);
    Ids { series: batch.series, first: batch.first_sequence, count }
}
