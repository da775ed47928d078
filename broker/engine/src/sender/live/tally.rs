//! Where a live subscriber's deliveries are counted and traced.

use spanmq_api::{Destination, internal::v1::Ids};
use spanmq_home::trace_step::TraceStep;

use crate::{ClientId, network::Network, stats::Count};

/// A sidecar passes `()`, which keeps nothing.
pub trait Tally {
    fn count(&mut self, _: &Destination, _: Count, _: Ids) {}
}

impl Tally for () {}

pub struct Witness<'a> {
    pub network: &'a mut Network,
    pub client: ClientId,
    pub is_sidecar: bool,
}

impl Tally for Witness<'_> {
    fn count(&mut self, destination: &Destination, count: Count, ids: Ids) {
        self.network.stats_mut().add(destination, count, ids.count);
        let trail = self.network.trail_mut();
        match count {
            Count::Acknowledged => trail.note(TraceStep::Acknowledged, ids, destination),
            Count::Returned => trail.note(TraceStep::Released, ids, destination),
            _ if self.is_sidecar => trail.delivered(TraceStep::HandedToSidecar, ids, self.client),
            _ => trail.delivered(TraceStep::Delivered, ids, self.client),
        }
    }
}
