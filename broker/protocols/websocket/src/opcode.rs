//! The kinds of frame in RFC 6455, and the bits of a frame's first two bytes.

pub const CONTINUATION: u8 = 0;
pub const TEXT: u8 = 1;
pub const BINARY: u8 = 2;
pub const CLOSE: u8 = 8;
pub const PING: u8 = 9;
pub const PONG: u8 = 10;

pub const FINAL: u8 = 0x80;
pub const MASKED: u8 = 0x80;
/// The most that the second byte can say by itself, and that a control frame may have.
pub const MAX_SHORT_BYTES: u8 = 125;
