//! What waits to be written to one bridge.

use std::collections::VecDeque;

use spanmq_api::internal::v1::{Lane, Packet, PacketKind};

use super::lane::FRAGMENT_OVERHEAD_BYTES;
use crate::plan::BrokerId;

const FRAME_BYTES: usize = 256 << 10;
/// Between sites. Only a whole frame shows that a bridge is alive, however slow it is.
const FAR_FRAME_BYTES: usize = 32 << 10;

/// How much each lane of a bridge's queue may hold before it drops a packet.
#[derive(Clone, Copy)]
pub struct QueueCaps {
    pub(super) me: BrokerId,
    pub(super) own_bytes: usize,
    /// For the fragments of other brokers.
    pub(super) transit_bytes: usize,
}

/// The packets for one bridge, in a queue for each lane. The engine never waits for it: past a cap
/// it drops packets, and the channels resend them.
#[derive(Default)]
pub struct BridgeQueue {
    lanes: [LaneQueue; 3],
    live_goes_first: bool,
    is_far: bool,
}

#[derive(Default)]
struct LaneQueue {
    packets: VecDeque<Packet>,
    bytes: usize,
}

fn cost(packet: &Packet) -> usize {
    packet.payload.len()
        + size_of_val(&packet.targets[..])
        + size_of_val(&packet.ids[..])
        + packet.further.iter().map(|it| size_of_val(it) + size_of_val(&it.ids[..])).sum::<usize>()
        + FRAGMENT_OVERHEAD_BYTES
}

impl BridgeQueue {
    /// `is_far` if the bridge leads to another site.
    pub fn new(is_far: bool) -> Self {
        Self { is_far, ..Self::default() }
    }

    pub fn bytes(&self) -> usize {
        self.lanes.iter().map(|lane| lane.bytes).sum()
    }

    pub fn push(&mut self, packet: Packet, caps: QueueCaps) {
        let is_transit = packet.source != caps.me && packet.kind() == PacketKind::Data;
        let cap_bytes = if is_transit { caps.transit_bytes } else { caps.own_bytes };
        // A probe must stay behind the data that it asks about.
        let lane = match packet.kind() {
            PacketKind::Data | PacketKind::Probe => packet.lane(),
            _ => Lane::Control,
        };
        let queue = &mut self.lanes[lane as usize];
        if queue.bytes < cap_bytes {
            queue.bytes += cost(&packet);
            queue.packets.push_back(packet);
        }
    }

    /// The packets of the next frame. Control goes first and the other lanes take turns.
    pub fn take_frame(&mut self) -> Vec<Packet> {
        self.live_goes_first = !self.live_goes_first;
        let order = match self.live_goes_first {
            true => [Lane::Control, Lane::Live, Lane::Homes],
            false => [Lane::Control, Lane::Homes, Lane::Live],
        };
        let (mut frame, mut bytes) = (Vec::new(), 0);
        let frame_bytes = if self.is_far { FAR_FRAME_BYTES } else { FRAME_BYTES };
        for lane in order {
            let queue = &mut self.lanes[lane as usize];
            while bytes < frame_bytes
                && let Some(packet) = queue.packets.pop_front()
            {
                bytes += cost(&packet);
                queue.bytes -= cost(&packet);
                frame.push(packet);
            }
        }
        frame
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_overtakes_a_lane_that_is_dropping() {
        let packet = |kind: PacketKind, bytes| Packet {
            kind: kind.into(),
            lane: Lane::Live.into(),
            payload: vec![0; bytes].into(),
            ..Packet::default()
        };
        let mut queue = BridgeQueue::default();
        let caps = QueueCaps { me: 0, own_bytes: 2 * FRAME_BYTES, transit_bytes: 0 };
        (0..5).for_each(|_| queue.push(packet(PacketKind::Data, FRAME_BYTES), caps));
        queue.push(packet(PacketKind::Ack, 0), caps);
        let mut kinds = || queue.take_frame().iter().map(Packet::kind).collect::<Vec<_>>();
        assert_eq!(kinds(), [PacketKind::Ack, PacketKind::Data]);
        assert_eq!(kinds(), [PacketKind::Data]);
        assert_eq!(kinds(), []);
    }
}
