//! The long wires between sites, and what a broker's work on them is counted in.

use std::ops::Sub;

use prost::Message;
use spanmq_api::internal::v1::{Packet, Plan, PlannedSite};
use spanmq_engine::{BridgeQueue, testing::plan};

/// Of each bridge between two sites.
#[derive(Clone, Copy)]
pub struct Distance {
    pub round_trip_ms: u64,
    pub bytes_per_ms: u64,
}

impl Distance {
    /// The frames that a wire begins to send now, each with its time of arrival. It is busy until
    /// `free_at_us`.
    pub fn send(
        self,
        queue: &mut BridgeQueue,
        free_at_us: &mut u64,
        (now, step_ms): (u64, u64),
    ) -> Vec<(u64, Vec<Packet>)> {
        let mut frames = Vec::new();
        *free_at_us = (*free_at_us).max(now * 1_000);
        while *free_at_us < (now + step_ms) * 1_000 && queue.bytes() > 0 {
            let frame = queue.take_frame();
            let bytes: usize = frame.iter().map(Packet::encoded_len).sum();
            *free_at_us += bytes as u64 * 1_000 / self.bytes_per_ms;
            frames.push((*free_at_us / 1_000 + self.round_trip_ms / 2, frame));
        }
        frames
    }
}

/// What one broker has done.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    /// These count both what it has taken and what it has sent.
    pub packets: u64,
    pub targets: u64,
    pub bytes: u64,
    /// Inputs and polls.
    pub steps: u64,
}

impl Work {
    pub fn count(&mut self, packet: &Packet) {
        self.packets += 1;
        self.targets += packet.targets.len() as u64;
        self.bytes += packet.encoded_len() as u64;
    }
}

impl Sub for Work {
    type Output = [u64; 4];

    fn sub(self, before: Self) -> [u64; 4] {
        let (packets, targets) = (self.packets - before.packets, self.targets - before.targets);
        [packets, targets, self.bytes - before.bytes, self.steps - before.steps]
    }
}

/// Broker 1 is the hub and the home. Each of the others is a site that dials it.
pub fn hub_with_sites(sites: u32) -> Plan {
    let mut plan = plan(1, &Vec::from_iter((2..=sites + 1).map(|id| (id, 1))));
    for broker in &mut plan.brokers[1..] {
        broker.site = format!("s{:03}", broker.id);
        plan.sites.push(PlannedSite { name: broker.site.clone(), member: 1, ..Default::default() });
    }
    plan
}
