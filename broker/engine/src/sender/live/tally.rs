//! Where a live subscriber's deliveries are counted and traced.

use spanmq_api::{
    Destination,
    internal::v1::Ids,
    live::{DeliveryEvent, DeliveryStats},
};
use spanmq_home::trace_step::TraceStep;

use crate::{ClientId, network::Network, stats::Count};

pub struct Witness<'a> {
    pub network: &'a mut Network,
    pub client: ClientId,
    pub is_sidecar: bool,
}

impl DeliveryStats for Witness<'_> {
    fn count(&mut self, destination: &Destination, event: DeliveryEvent, ids: Ids) {
        let count = match event {
            DeliveryEvent::Delivered => Count::Delivered,
            DeliveryEvent::Dispatched => Count::Dispatched,
            DeliveryEvent::Acknowledged => Count::Acknowledged,
            DeliveryEvent::Returned => Count::Returned,
        };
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
