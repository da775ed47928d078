//! The Rust client of spanmq. It reconnects by itself, declares its subscriptions again, and
//! resends what is safe to resend. Every call ends by its deadline, on this machine's clock.
//!
//! ```no_run
//! use spanmq_client::{Client, Event, Message};
//!
//! # async fn run() -> Result<(), spanmq_client::Error> {
//! let client = Client::connect("localhost:7400,localhost:7401").await?;
//! let mut prices = client.subscribe("topic:prices.*").await?;
//!
//! let producer = client.producer().await?;
//! producer.publish(Message::new("topic:prices.gold", "2412.50")).await?;
//!
//! if let Event::Message(price) = prices.receive().await? {
//!     println!("{}: {:?}", price.destination(), price.body());
//! }
//! # Ok(())
//! # }
//! ```
#![warn(missing_docs)]

mod client;
mod connection;
mod consumer;
mod credentials;
mod delivery;
#[doc(hidden)]
pub mod internal;
mod message;
mod producer;
mod queue;
mod request;
mod subscription;
mod transaction;
mod trouble;

pub use client::{Client, ClientBuilder};
pub use consumer::{Consumer, Settlement};
pub use delivery::{Delivery, Event, Gap, GapReason};
pub use message::{HeaderValue, Message, MessageId};
pub use producer::{Producer, Receipt};
pub use queue::{Browser, Queue, QueueInfo, QueueList};
pub use spanmq_api::{Error, Reason};
pub use subscription::Subscription;
pub use transaction::{TransactedConsumer, Transaction};
