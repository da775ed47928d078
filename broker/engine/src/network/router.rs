//! Moves packets one hop: splits the targets by next hop and sends one copy on each bridge.

use std::collections::BTreeMap;

use spanmq_api::internal::v1::{BridgeTraffic, Ids, Packet};
use spanmq_home::{Counted, trace_step::TraceStep};

use super::lane::BatchSummary;
use crate::{
    plan::{BrokerId, Wiring},
    telemetry::Telemetry,
};

/// The messages of a packet, by the names of their destinations.
pub fn summaries(packet: &Packet) -> impl Iterator<Item = (&[u8], &[Ids])> {
    let further = packet.further.iter().map(|it| (&it.destination[..], &it.ids[..]));
    let all = [(&packet.destination[..], &packet.ids[..])].into_iter().chain(further);
    all.filter(|(_, ids)| !ids.is_empty())
}

/// Counts and traces messages that cross a bridge, and says how many they are.
fn cross(
    telemetry: &mut Telemetry,
    (count, step): (Counted, TraceStep),
    bridge: BrokerId,
    (name, ids): (&[u8], &[Ids]),
) -> u64 {
    let messages = ids.iter().map(|ids| u64::from(ids.count)).sum();
    telemetry.stats.add_named(name, count, messages);
    telemetry.trace.record_crossing(step, ids, bridge);
    messages
}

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

    pub fn count_arrival(&mut self, telemetry: &mut Telemetry, from: BrokerId, packet: &Packet) {
        let how = (Counted::Enqueued, TraceStep::Received);
        let messages: u64 = summaries(packet).map(|it| cross(telemetry, how, from, it)).sum();
        self.bridges.get_mut(&from).into_iter().for_each(|bridge| bridge.received += messages);
    }

    /// For messages that start here.
    pub fn count_sent(&mut self, telemetry: &mut Telemetry, hop: BrokerId, of: &BatchSummary) {
        let how = (of.departure, TraceStep::Forwarded);
        let messages = cross(telemetry, how, hop, (of.destination.as_bytes(), &of.ids));
        self.bridges.get_mut(&hop).into_iter().for_each(|bridge| bridge.sent += messages);
    }

    /// Sends a packet that starts here.
    pub fn originate(&mut self, packet: Packet) {
        if !packet.targets.is_empty() {
            // No path in a tree is longer, so only a loop between two trees runs out of hops.
            let hops_left = self.wiring.brokers().len() as u32;
            self.forward(Packet { source: self.wiring.me(), hops_left, ..packet }, None);
        }
    }

    /// Sends on a packet that has come over a bridge, and counts its messages.
    pub fn pass_on(&mut self, telemetry: &mut Telemetry, from: BrokerId, packet: Packet) {
        let (first_copy, how) = (self.outbound.len(), (Counted::Forwarded, TraceStep::Forwarded));
        self.forward(packet, Some(from));
        for (hop, copy) in &self.outbound[first_copy..] {
            let messages: u64 = summaries(copy).map(|it| cross(telemetry, how, *hop, it)).sum();
            self.bridges.get_mut(hop).into_iter().for_each(|bridge| bridge.sent += messages);
        }
    }

    /// Sends one copy on each bridge that leads to some of the targets, but never back to `from`.
    /// Targets with no way forward are dropped: their channels resend.
    fn forward(&mut self, mut packet: Packet, from: Option<BrokerId>) {
        let Some(hops_left) = packet.hops_left.checked_sub(1) else { return };
        packet.hops_left = hops_left;
        let mut targets = std::mem::take(&mut packet.targets);
        targets.sort_by_cached_key(|target| self.wiring.next_hop(target.broker));
        while let Some(first) = targets.first() {
            let way = self.wiring.next_hop(first.broker);
            let hop = self.way_to(first.broker).filter(|hop| Some(*hop) != from);
            let count = targets.partition_point(|it| self.wiring.next_hop(it.broker) == way);
            if count == targets.len() {
                return self.outbound.extend(hop.map(|hop| (hop, Packet { targets, ..packet })));
            }
            let targets = targets.drain(..count).collect();
            self.outbound.extend(hop.map(|hop| (hop, Packet { targets, ..packet.clone() })));
        }
    }
}
