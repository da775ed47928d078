//! OpenWire, which ActiveMQ's JMS client speaks.

pub mod activemq;
mod client;
mod codec;
mod connection;
mod consumers;
mod convert;
mod exception;
#[cfg(any(test, feature = "testing"))]
pub mod fuzzing;
mod held;
mod protocol;
mod replay;
mod siblings;
mod subscribing;
mod temporaries;
mod translator;

pub use self::{codec::MAGIC, connection::serve, convert::read_collection, siblings::Programs};
