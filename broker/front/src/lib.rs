//! The client port, gRPC, and what the other protocols share, written once for a broker and a
//! sidecar. A protocol translates between its bytes and the [`Backend`]. Not for applications.

mod backend;
mod call;
pub mod grpc;
mod header_text;
pub mod jms;
mod on_wake;
pub mod port;
pub mod session;
mod unpack;

pub use self::{
    backend::{
        Backend, Bearer, Caller, Deliveries, Login, Messages, Outgoing, Standing, first_request,
    },
    call::{Call, Reply},
    header_text::header_text,
    on_wake::OnWake,
    port::{Gateway, Port, Route, Spool},
    unpack::deliveries,
};
