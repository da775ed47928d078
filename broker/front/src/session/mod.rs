//! What every protocol with a long-lived connection needs: the socket's loop, logging in, sending,
//! consuming, temporary queues and transactions. A protocol adds a codec and a [`Translator`].

mod frames;
mod gate;
pub mod jobs;
mod keepers;
mod leg;
mod legs;
mod link;
mod promise;
mod protocol;
mod sending;
mod serve;
mod transactions;
mod translator;
mod unflushed;

pub use self::{
    frames::{BUFFER_BYTES, Frames, Size},
    keepers::Keepers,
    leg::{Leg, Role},
    legs::{Brought, Legs, Source},
    link::{Access, Event, Identity, Link, is_passing},
    promise::{Outcome, Promise},
    protocol::{Due, Protocol},
    sending::Sending,
    serve::{Accepted, SILENT, Wire, close, serve},
    transactions::{Transactions, taken_back},
    translator::{Pace, Taken, Translator},
};
