//! gRPC's framing of messages, for the client port, bridges and the Rust client. Unlike tonic's it
//! shares large bodies, and keeps no buffer from one message to the next.

mod bridge;
mod bundle;
mod framed;
mod pieces;

pub use self::{
    bridge::envelope_pieces,
    bundle::{BUNDLED_BYTES, OpenBundle, unpack_envelopes},
    framed::Framed,
    pieces::{PREFIX_BYTES, Pieces},
};
