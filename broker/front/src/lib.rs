//! The client port and its protocols, written once for a broker and a sidecar. A protocol
//! translates between its bytes and the [`Backend`]. Not for applications.

mod backend;
mod call;
pub mod grpc;
mod openwire;
mod port;
mod protocols;
mod unpack;

#[cfg(feature = "testing")]
pub use self::openwire::fuzzing::check_frame;
pub use self::{
    backend::{
        Backend, Bearer, Caller, Deliveries, Login, Messages, Outgoing, Standing, first_request,
    },
    call::{Call, Reply},
    openwire::activemq,
    port::{Port, Route, Spool},
    protocols::serve,
    unpack::deliveries,
};
