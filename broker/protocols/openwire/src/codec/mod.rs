//! OpenWire's bytes, in versions 10 to 12, with loose encoding and no cache. A server offers nothing
//! else, and a client then agrees to that.

mod as_client;
mod commands;
mod ids;
mod message;
mod primitives;
mod replies;
mod values;

pub use spanmq_front::jms::{JmsDestination, JmsKind};

pub use self::{
    as_client::{FromBroker, Request},
    commands::{Ack, AckKind, Command, ConsumerInfo, Frame, Greeting, Removed, TransactionStep},
    ids::{ConsumerKey, MessageId, ProducerId, TransactionId},
    message::{JmsMessage, Structure},
    primitives::{Malformed, text_from_java, text_to_java},
    replies::{MAGIC, Replies},
    values::{Headers, read_headers, read_map, read_stream, write_headers, write_stream},
};
