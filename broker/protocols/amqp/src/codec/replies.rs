//! Writes frames.

use super::{
    descriptors::TRANSFER,
    encode::{Binary, Described, Encode, List},
};

pub const AMQP_HEADER: &[u8] = b"AMQP\x00\x01\x00\x00";
pub const SASL_HEADER: &[u8] = b"AMQP\x03\x01\x00\x00";
pub const EMPTY_FRAME: &[u8] = &[0, 0, 0, 8, 2, 0, 0, 0];

/// Writes the size of the frame that begins at `start`, and ends the buffer.
fn set_size(to: &mut [u8], start: usize) {
    let size = (to.len() - start) as u32;
    to[start..start + 4].copy_from_slice(&size.to_be_bytes());
}

fn write(to: &mut Vec<u8>, kind: u8, channel: u16, descriptor: u64, fields: &[&dyn Encode]) {
    let (start, [high, low]) = (to.len(), channel.to_be_bytes());
    to.extend([0, 0, 0, 0, 2, kind, high, low]);
    Described(descriptor, List(fields)).encode(to);
    set_size(to, start);
}

pub fn frame(to: &mut Vec<u8>, channel: u16, descriptor: u64, fields: &[&dyn Encode]) {
    write(to, 0, channel, descriptor, fields);
}

pub fn sasl_frame(to: &mut Vec<u8>, descriptor: u64, field: &dyn Encode) {
    write(to, 1, 0, descriptor, &[field]);
}

/// What each frame of a delivery begins with. Its ID is also its tag.
#[derive(Clone, Copy)]
pub struct TransferHead {
    pub channel: u16,
    pub handle: u32,
    pub delivery_id: u32,
    pub is_settled: bool,
}

impl TransferHead {
    /// Writes a frame: this, and as much of what `payload` writes as fits. Gives the rest.
    /// `payload` is told the room that there is, and says whether it has kept some back itself.
    pub fn write(
        self,
        to: &mut Vec<u8>,
        max_frame_bytes: usize,
        payload: impl FnOnce(&mut Vec<u8>, usize) -> bool,
    ) -> Vec<u8> {
        let Self { channel, handle, delivery_id, is_settled } = self;
        let (start, tag) = (to.len(), Binary(&delivery_id.to_be_bytes()));
        frame(to, channel, TRANSFER, &[&handle, &delivery_id, &tag, &0_u32, &is_settled, &false]);
        let more_at = to.len() - 1;
        let has_more = payload(to, max_frame_bytes - (to.len() - start));
        let rest = to.split_off(to.len().min(start.saturating_add(max_frame_bytes)));
        if has_more || !rest.is_empty() {
            to[more_at] = 0x41;
        }
        set_size(to, start);
        rest
    }
}
