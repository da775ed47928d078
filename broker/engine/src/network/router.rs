//! Moves packets one hop: splits the targets by next hop and sends one copy on each bridge.

use std::collections::BTreeMap;

use spanmq_api::internal::v1::{BridgeTraffic, Packet};
use spanmq_home::trace_step::TraceStep;

use super::lane::Cargo;
use crate::{
    BrokerId, Wiring,
    stats::{Count, Stats},
    trace::Trail,
};

pub struct Router {
    pub wiring: Wiring,
    pub stats: Stats,
    pub trail: Trail,
    bridges: BTreeMap<BrokerId, BridgeTraffic>,
    outbound: Vec<(BrokerId, Packet)>,
}

impl Router {
    pub fn new(wiring: Wiring, now: u64) -> Self {
        let (stats, trail) = (Stats::default(), Trail::new(now));
        Self { wiring, stats, trail, bridges: BTreeMap::new(), outbound: Vec::new() }
    }

    pub fn set_wiring(&mut self, wiring: Wiring) {
        self.bridges.retain(|peer, bridge| bridge.up || wiring.contains(*peer));
        self.wiring = wiring;
    }

    pub fn set_bridge(&mut self, peer: BrokerId, up: bool) {
        self.bridges.entry(peer).or_insert(BridgeTraffic { peer, ..Default::default() }).up = up;
    }

    pub fn bridges(&self) -> impl Iterator<Item = &BridgeTraffic> {
        self.bridges.values()
    }

    /// The bridge on the way to `target`, if it is up.
    pub fn way_to(&self, target: BrokerId) -> Option<BrokerId> {
        self.wiring.next_hop(target).filter(|hop| self.bridges.get(hop).is_some_and(|b| b.up))
    }

    pub fn count_arrival(&mut self, bridge: BrokerId, cargo: &Cargo) {
        self.stats.add(&cargo.destination, Count::Enqueued, cargo.messages());
        self.trail.crossed(TraceStep::Received, &cargo.ids, bridge);
        if let Some(bridge) = self.bridges.get_mut(&bridge) {
            bridge.received += cargo.messages();
        }
    }

    /// Sends a packet that starts here.
    pub fn originate(&mut self, packet: Packet, cargo: Option<&Cargo>) {
        // No path in a tree is longer, so only a loop between epochs runs out of hops.
        let hops_left = self.wiring.brokers().len() as u32;
        self.pass_on(Packet { source: self.wiring.me(), hops_left, ..packet }, cargo, None);
    }

    /// Targets with no way forward are dropped: their channels resend.
    pub fn pass_on(&mut self, mut packet: Packet, cargo: Option<&Cargo>, from: Option<BrokerId>) {
        let Some(hops_left) = packet.hops_left.checked_sub(1) else { return };
        packet.hops_left = hops_left;
        let first_copy = self.outbound.len();
        for target in std::mem::take(&mut packet.targets) {
            let Some(hop) = self.way_to(target.broker).filter(|hop| Some(*hop) != from) else {
                continue;
            };
            match self.outbound[first_copy..].iter_mut().find(|(bridge, _)| *bridge == hop) {
                Some((_, copy)) => copy.targets.push(target),
                None => {
                    self.outbound.push((hop, Packet { targets: vec![target], ..packet.clone() }))
                }
            }
        }
        let Some(cargo) = cargo else { return };
        for (hop, _) in &self.outbound[first_copy..] {
            self.stats.add(&cargo.destination, cargo.departure, cargo.messages());
            self.trail.crossed(TraceStep::Forwarded, &cargo.ids, *hop);
            if let Some(bridge) = self.bridges.get_mut(hop) {
                bridge.sent += cargo.messages();
            }
        }
    }

    pub fn drain(&mut self) -> impl Iterator<Item = (BrokerId, Packet)> {
        self.outbound.drain(..)
    }
}
