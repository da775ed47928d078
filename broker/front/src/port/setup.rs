//! What a client port is served with.

use std::sync::Arc;

use spanmq_api::{Error, Reason, budget::Budget};
use spanmq_tls::Keyring;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{gateway::Gateway, spool::Spool};
use crate::backend::Backend;

/// All that a client port is served with.
pub struct Port {
    pub backend: Arc<dyn Backend>,
    /// The port is healthy while this is [`Route::Local`].
    pub route: watch::Receiver<Route>,
    /// Without one there is no TLS.
    pub keyring: Option<Keyring>,
    /// Whether plaintext is taken from loopback at the first of the port's addresses, with no login.
    pub trusts_loopback: bool,
    /// Without one, all who connect are clients.
    pub gateway: Option<Gateway>,
    pub budget: Budget,
    /// Without one, what a client does not read stays in memory.
    pub spool: Option<Spool>,
    /// Closes the port. It then ends when the open calls have.
    pub stop: CancellationToken,
}

impl Port {
    /// The largest body that both the rules and the memory budget allow.
    pub fn largest_body(&self) -> usize {
        self.backend.max_body_bytes().min(self.budget.largest_message())
    }

    /// Tells the backend of a refusal that was for want of access.
    pub(crate) fn note_refusal(&self, error: &Error, address: &str) {
        if matches!(error.reason(), Reason::Unauthenticated | Reason::PermissionDenied) {
            self.backend.record_refusal(error, address);
        }
    }
}

/// Where client connections go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    /// This process serves them.
    Local,
    /// The leader's address. Bytes are passed on unread, so all its limits and checks apply.
    Proxy(String),
    /// Connections are held, since there will soon be a leader.
    Hold,
    /// They come here, to have their calls refused for this reason. The port reports bad health.
    Refuse(String),
}

impl Route {
    pub(super) fn is_local(&self) -> bool {
        matches!(self, Self::Local | Self::Refuse(_))
    }
}
