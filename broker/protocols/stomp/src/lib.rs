//! STOMP 1.0 to 1.2, with the destinations and headers that ActiveMQ's users write.

mod client;
mod codec;
mod connection;
#[cfg(any(test, feature = "testing"))]
pub mod fuzzing;
mod intake;
mod message;
mod names;
mod protocol;
mod receipts;
mod subscribing;
mod subscriptions;
mod temporaries;
mod transactions;
mod translator;

pub use self::{
    codec::{begins_with_command, first_frame_bytes},
    connection::serve,
};
