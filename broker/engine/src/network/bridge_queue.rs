//! What waits to be written to one bridge.

use std::collections::VecDeque;

use spanmq_api::internal::v1::{Lane, Packet, PacketKind};

use super::lane::{FRAGMENT_OVERHEAD_BYTES, WINDOW_BYTES};
use crate::plan::Wiring;

const FRAME_BYTES: usize = 256 << 10;
const MOST_WINDOWS: usize = 64;

/// The packets for one bridge, in a queue for each lane. The engine never waits for it: past a cap
/// it drops packets, and the channels resend them.
#[derive(Default)]
pub struct BridgeQueue {
    lanes: [LaneQueue; 3],
    live_goes_first: bool,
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
        + FRAGMENT_OVERHEAD_BYTES
}

impl BridgeQueue {
    /// A cap for each lane that fits every broker's window, so that load alone drops nothing.
    pub fn cap_bytes(wiring: &Wiring) -> usize {
        let windows = (2 * wiring.brokers().len()).min(MOST_WINDOWS);
        windows * WINDOW_BYTES + 4 * wiring.max_body_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.lanes.iter().map(|lane| lane.bytes).sum()
    }

    pub fn push(&mut self, packet: Packet, cap_bytes: usize) {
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
        for lane in order {
            let queue = &mut self.lanes[lane as usize];
            while bytes < FRAME_BYTES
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
        (0..5).for_each(|_| queue.push(packet(PacketKind::Data, FRAME_BYTES), 2 * FRAME_BYTES));
        queue.push(packet(PacketKind::Ack, 0), 2 * FRAME_BYTES);
        let mut kinds = || queue.take_frame().iter().map(Packet::kind).collect::<Vec<_>>();
        assert_eq!(kinds(), [PacketKind::Ack, PacketKind::Data]);
        assert_eq!(kinds(), [PacketKind::Data]);
        assert_eq!(kinds(), []);
    }
}
