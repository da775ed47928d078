//! MQTT 3.1, 3.1.1 and 5.
//!
//! `connection` takes each packet to its part: `publishing` has what the client sends, `subscriptions`
//! what it asks for, and `deliveries` what it gets. Each notes in `session` what must outlive the
//! connection, and a home keeps that.

mod client;
mod codec;
mod connection;
mod convert;
mod deliveries;
mod entries;
mod flights;
#[cfg(any(test, feature = "testing"))]
pub mod fuzzing;
mod greeting;
mod names;
mod protocol;
mod publishing;
mod requests;
mod session;
mod subscriptions;

pub use self::connection::serve;
