//! JMS as ActiveMQ has it, which OpenWire, AMQP and STOMP share: names, composite destinations,
//! virtual topics, durable subscriptions and scheduled messages.

mod collection;
mod destination;
pub mod ids;
mod lacks;
pub mod names;
pub mod publishing;
pub mod subscribing;

pub use self::{
    collection::{Collection, ReadCollection},
    destination::{JmsDestination, JmsKind},
    lacks::lacks,
};
