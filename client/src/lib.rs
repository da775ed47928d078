#![doc = include_str!("../README.md")]
#![warn(missing_docs)]

mod admin_calls;
mod browser;
mod call;
mod client;
mod connection;
mod consumer;
mod credentials;
mod dial;
mod failure_log;
mod gap;
mod grpc;
#[doc(hidden)]
pub mod internal;
mod message;
mod producer;
mod queue;
mod renewal;
mod request;
mod retention;
mod source;
mod subscription;
mod transaction;
mod unique_id;

pub use browser::{Browser, Holder, MessageState};
pub use bytes::Bytes;
pub use client::{Client, ClientBuilder};
pub use consumer::{Consumer, Delivery, Event, Settlement};
pub use gap::{Gap, GapReason};
pub use message::{HeaderValue, Message, MessageId};
pub use producer::{Producer, Published, Receipt};
pub use queue::{Affected, Choice, Kept, PartitionInfo, Queue, QueueInfo, QueueList, Redrive};
pub use retention::{RetainedInfo, Rewind, Start};
pub use spanmq_api::{Error, Reason};
pub use subscription::Subscription;
pub use transaction::{TransactedConsumer, Transaction};
