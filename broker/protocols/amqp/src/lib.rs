//! AMQP 1.0, with the JMS mapping that Qpid JMS speaks.

mod addresses;
mod codec;
mod connection;
mod consumers;
mod coordinator;
mod failure;
#[cfg(any(test, feature = "testing"))]
pub mod fuzzing;
mod handshake;
mod links;
mod message;
mod peer;
mod producers;
mod protocol;
mod subscribing;
mod translator;

pub use self::{connection::serve, message::read_collection};
