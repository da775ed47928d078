//! Moves packets one hop: splits the targets by next hop and sends one copy on each bridge.

use std::collections::BTreeMap;

use spanmq_api::internal::v1::{BridgeTraffic, Packet};
use spanmq_home::{Counted, trace_step::TraceStep};

use super::lane::BatchSummary;
use crate::{
    plan::{BrokerId, Wiring},
    telemetry::Telemetry,
};

/// For a packet that carries messages: which they are, and where to record their passing.
pub type Metered<'a> = Option<(&'a BatchSummary, &'a mut Telemetry)>;

pub struct Router {
    pub wiring: Wiring,
    pub bridges: BTreeMap<BrokerId, BridgeTraffic>,
    /// The packets to write, each with the peer of its bridge.
    pub outbound: Vec<(BrokerId, Packet)>,
}

impl Router {
    pub fn bridge(&mut self, peer: BrokerId) -> &mut BridgeTraffic {
        self.bridges.entry(peer).or_insert(BridgeTraffic { peer, ..BridgeTraffic::default() })
    }

    /// The bridge on the way to `target`, if it is up.
    pub fn way_to(&self, target: BrokerId) -> Option<BrokerId> {
        self.wiring.next_hop(target).filter(|hop| self.bridges.get(hop).is_some_and(|b| b.up))
    }

    pub fn count_arrival(&mut self, telemetry: &mut Telemetry, from: BrokerId, of: &BatchSummary) {
        telemetry.stats.add(&of.destination, Counted::Enqueued, of.messages());
        telemetry.trace.record_crossing(TraceStep::Received, &of.ids, from);
        self.bridges.entry(from).and_modify(|bridge| bridge.received += of.messages());
    }

    /// Sends a packet that starts here.
    pub fn originate(&mut self, packet: Packet, metered: Metered) {
        // No path in a tree is longer, so only a loop between two trees runs out of hops.
        let hops_left = self.wiring.brokers().len() as u32;
        self.forward(Packet { source: self.wiring.me(), hops_left, ..packet }, metered, None);
    }

    /// Sends one copy on each bridge that leads to some of the targets, but never back to `from`.
    /// Targets with no way forward are dropped: their channels resend.
    pub fn forward(&mut self, mut packet: Packet, metered: Metered, from: Option<BrokerId>) {
        let Some(hops_left) = packet.hops_left.checked_sub(1) else { return };
        packet.hops_left = hops_left;
        let first_copy = self.outbound.len();
        let mut targets = std::mem::take(&mut packet.targets);
        targets.sort_by_cached_key(|target| self.wiring.next_hop(target.broker));
        for target in targets {
            let Some(hop) = self.way_to(target.broker).filter(|hop| Some(*hop) != from) else {
                continue;
            };
            match self.outbound[first_copy..].last_mut().filter(|(bridge, _)| *bridge == hop) {
                Some((_, copy)) => copy.targets.push(target),
                None => {
                    self.outbound.push((hop, Packet { targets: vec![target], ..packet.clone() }))
                }
            }
        }
        let Some((summary, telemetry)) = metered else { return };
        for (hop, _) in &self.outbound[first_copy..] {
            telemetry.stats.add(&summary.destination, summary.departure, summary.messages());
            telemetry.trace.record_crossing(TraceStep::Forwarded, &summary.ids, *hop);
            self.bridges.entry(*hop).and_modify(|bridge| bridge.sent += summary.messages());
        }
    }
}
