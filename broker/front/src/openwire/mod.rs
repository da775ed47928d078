//! OpenWire, which ActiveMQ's JMS client speaks.

pub mod activemq;
mod client;
mod codec;
mod consumers;
mod convert;
mod exception;
mod frames;
#[cfg(any(test, feature = "testing"))]
pub mod fuzzing;
mod held;
mod jobs;
mod leg;
mod link;
mod names;
mod promise;
mod sending;
mod serve;
mod siblings;
mod subscribing;
mod temporaries;
mod transactions;
mod translator;

pub use self::{codec::MAGIC, serve::serve, siblings::Programs};
