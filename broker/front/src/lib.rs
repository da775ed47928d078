//! The client port and its protocols, written once for a broker and a sidecar. A protocol
//! translates between its bytes and the [`Backend`]. Not for applications.

mod backend;
mod call;
pub mod grpc;
mod port;
mod unpack;

pub use self::{
    backend::{Backend, Bearer, Caller, Deliveries, Messages, Outgoing, Standing, first_request},
    call::{Call, Reply},
    port::{Port, Route, Spool},
    unpack::deliveries,
};
