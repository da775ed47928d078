//! The client port below any protocol: which connections get in, where they go, and when they
//! have stalled.

mod accept;
mod accounts;
mod admission;
mod connection;
mod proxy;
pub mod quota;
mod spool;
pub mod stall;

use std::sync::Arc;

use spanmq_api::budget::Budget;
use spanmq_tls::Keyring;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub use self::{
    accept::{Route, accept},
    accounts::Accounts,
    connection::{Connection, ConnectionInfo},
    spool::{Spool, Spooled},
};
use crate::backend::Backend;

/// All that a client port is served with.
pub struct Port {
    pub backend: Arc<dyn Backend>,
    /// The port is healthy while this is [`Route::Local`].
    pub route: watch::Receiver<Route>,
    /// Without one there is no TLS.
    pub keyring: Option<Keyring>,
    pub budget: Budget,
    /// Without one, what a client does not read stays in memory.
    pub spool: Option<Spool>,
    /// Closes the port. It then ends when the open calls have.
    pub stop: CancellationToken,
}
