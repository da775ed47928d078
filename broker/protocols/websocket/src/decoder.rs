//! A client's frames as the bytes that they carry. Text is passed on unchecked, since some STOMP
//! clients put any body into it.

use super::opcode::{
    BINARY, CLOSE, CONTINUATION, FINAL, MASKED, MAX_SHORT_BYTES, PING, PONG, TEXT,
};

const MASK_BYTES: usize = 4;
const MAX_HEAD_BYTES: usize = 2 + 8 + MASK_BYTES;

/// Why no more is read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Closed,
    /// How the client has broken the protocol.
    Fault(&'static str),
}

/// One whose head has been read.
struct Frame {
    opcode: u8,
    /// Turned, so that it begins with the next byte's.
    mask: [u8; MASK_BYTES],
    bytes_left: u64,
}

#[derive(Default)]
pub struct Decoder {
    head: [u8; MAX_HEAD_BYTES],
    head_bytes: usize,
    frame: Option<Frame>,
    is_within_message: bool,
    /// What has come of a control frame.
    control: Vec<u8>,
    /// The latest that has yet to be answered.
    pub ping: Option<Vec<u8>>,
    pub end: Option<End>,
}

impl Decoder {
    /// Takes the next bytes of the socket. It moves what they carry to their front, and says how much.
    pub fn decode(&mut self, bytes: &mut [u8]) -> usize {
        let (mut at, mut carried) = (0, 0);
        while at < bytes.len() && self.end.is_none() {
            if let Some(frame) = &mut self.frame {
                let part = at..at + frame.bytes_left.min((bytes.len() - at) as u64) as usize;
                at = part.end;
                frame.unmask(&mut bytes[part.clone()]);
                if frame.opcode >= CLOSE {
                    self.control.extend_from_slice(&bytes[part]);
                } else {
                    bytes.copy_within(part.clone(), carried);
                    carried += part.len();
                }
            } else {
                self.head[self.head_bytes] = bytes[at];
                (self.head_bytes, at) = (self.head_bytes + 1, at + 1);
                self.end = self.read_head().err().map(End::Fault);
            }
            if let Some(Frame { opcode, .. }) = self.frame.take_if(|it| it.bytes_left == 0) {
                let control = std::mem::take(&mut self.control);
                match opcode {
                    PING => self.ping = Some(control),
                    CLOSE => self.end = Some(End::Closed),
                    _ => {}
                }
            }
        }
        carried
    }

    /// Begins a frame, if all of its head has come.
    fn read_head(&mut self) -> Result<(), &'static str> {
        let &[first, second, ref rest @ ..] = &self.head[..self.head_bytes] else { return Ok(()) };
        if second & MASKED == 0 {
            return Err("a client's frame has no mask");
        }
        let short = second & !MASKED;
        let length_bytes = match short {
            ..=MAX_SHORT_BYTES => 0,
            126 => 2,
            _ => 8,
        };
        let Some((length, &mask)) = rest.split_last_chunk().filter(|it| it.0.len() == length_bytes)
        else {
            return Ok(());
        };
        let (opcode, is_final) = (first & !FINAL, first & FINAL != 0);
        match opcode {
            CLOSE | PING | PONG if is_final && length.is_empty() => {}
            CLOSE | PING | PONG => {
                return Err("a control frame is in parts, or has over 125 bytes");
            }
            CONTINUATION | TEXT | BINARY if (opcode == CONTINUATION) == self.is_within_message => {
                self.is_within_message = !is_final;
            }
            CONTINUATION | TEXT | BINARY => return Err("the parts of a message are out of order"),
            _ => return Err("a frame has an unknown opcode, or an extension's bits"),
        }
        let long = length.iter().map(|it| u64::from(*it)).reduce(|high, low| high << 8 | low);
        self.frame = Some(Frame { opcode, mask, bytes_left: long.unwrap_or(short.into()) });
        self.head_bytes = 0;
        Ok(())
    }
}

impl Frame {
    fn unmask(&mut self, bytes: &mut [u8]) {
        self.bytes_left -= bytes.len() as u64;
        let (mask, (words, rest)) = (u32::from_ne_bytes(self.mask), bytes.as_chunks_mut());
        for word in words {
            *word = (u32::from_ne_bytes(*word) ^ mask).to_ne_bytes();
        }
        rest.iter_mut().zip(self.mask).for_each(|(byte, mask)| *byte ^= mask);
        self.mask.rotate_left(rest.len());
    }
}
