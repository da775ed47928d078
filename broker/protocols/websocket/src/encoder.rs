//! A translator's output as frames. The output is not copied: heads are put between its parts.

use std::{collections::VecDeque, io::IoSlice};

use super::opcode::{BINARY, FINAL, MAX_SHORT_BYTES, TEXT};

/// How many frames go into one write.
const MAX_PLANNED: usize = 32;

/// How a protocol's output is cut into messages.
#[derive(Clone, Copy)]
pub struct Framing {
    /// How many of these bytes the next message has.
    pub cut: fn(&[u8]) -> usize,
    /// Whether a message that is UTF-8 goes as text.
    pub prefers_text: bool,
}

impl Framing {
    /// Each message has all that there is to write.
    pub const BINARY: Self = Self { cut: <[u8]>::len, prefers_text: false };
}

/// What is left to write of a frame.
struct Planned {
    head: [u8; 10],
    head_left: std::ops::Range<usize>,
    payload_left: usize,
}

#[derive(Default)]
pub struct Encoder {
    /// What is left of control frames. It goes before the planned ones.
    control: Vec<u8>,
    planned: VecDeque<Planned>,
}

impl Planned {
    fn new(opcode: u8, bytes: usize) -> Self {
        let (mut head, long) = ([0; 10], (bytes as u64).to_be_bytes());
        let (short, length) = match bytes {
            _ if bytes <= MAX_SHORT_BYTES.into() => (bytes as u8, &long[..0]),
            ..=0xffff => (126, &long[6..]),
            _ => (127, &long[..]),
        };
        (head[0], head[1]) = (FINAL | opcode, short);
        head[2..][..length.len()].copy_from_slice(length);
        Self { head, head_left: 0..2 + length.len(), payload_left: bytes }
    }
}

impl Encoder {
    /// Whether all that has been begun is written, so that a control frame may follow.
    pub fn is_idle(&self) -> bool {
        self.control.is_empty() && self.planned.is_empty()
    }

    pub fn has_control(&self) -> bool {
        !self.control.is_empty()
    }

    /// It must be idle.
    pub fn control(&mut self, opcode: u8, payload: &[u8]) {
        let payload = &payload[..payload.len().min(MAX_SHORT_BYTES.into())];
        self.control = [&[FINAL | opcode, payload.len() as u8], payload].concat();
    }

    /// Cuts messages off the output, unless earlier ones have yet to be written.
    pub fn plan(&mut self, mut output: &[u8], Framing { cut, prefers_text }: Framing) {
        if !self.planned.is_empty() {
            return;
        }
        while !output.is_empty() && self.planned.len() < MAX_PLANNED {
            let (message, rest) = output.split_at(cut(output).clamp(1, output.len()));
            let is_text = prefers_text && str::from_utf8(message).is_ok();
            self.planned
                .push_back(Planned::new(if is_text { TEXT } else { BINARY }, message.len()));
            output = rest;
        }
    }

    /// What to write next. `output` begins with the first byte that has not been written.
    pub fn slices<'a>(&'a self, mut output: &'a [u8]) -> Vec<IoSlice<'a>> {
        let mut slices = Vec::with_capacity(1 + 2 * self.planned.len());
        slices.push(IoSlice::new(&self.control));
        for it in &self.planned {
            if output.is_empty() {
                break;
            }
            let (payload, rest) = output.split_at(it.payload_left.min(output.len()));
            slices.extend([&it.head[it.head_left.clone()], payload].map(IoSlice::new));
            output = rest;
        }
        slices.retain(|it| !it.is_empty());
        slices
    }

    /// So many bytes of the slices have been written. Gives how many of them were the output's.
    pub fn advance(&mut self, mut written: usize) -> usize {
        let mut take = |most: usize| {
            let bytes = most.min(written);
            written -= bytes;
            bytes
        };
        self.control.drain(..take(self.control.len()));
        let mut of_output = 0;
        while let Some(it) = self.planned.front_mut() {
            it.head_left.start += take(it.head_left.len());
            let bytes = take(it.payload_left);
            (it.payload_left, of_output) = (it.payload_left - bytes, of_output + bytes);
            if it.payload_left > 0 {
                break;
            }
            self.planned.pop_front();
        }
        of_output
    }
}
