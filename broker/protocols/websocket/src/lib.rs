//! A WebSocket as a stream of bytes, so that a translator cannot tell it from a socket.
//!
//! No message is gathered here, in either direction. The limits on frames and the memory budget
//! therefore hold as they do without it.

mod decoder;
mod encoder;
#[cfg(any(test, feature = "testing"))]
pub mod fuzzing;
mod handshake;
mod opcode;
mod socket;

pub use self::{encoder::Framing, socket::WebSocket};
