//! Reading a queue's messages without taking them.

use std::{sync::Arc, time::SystemTime, vec};

use spanmq_api::v1::{self, BrowseQueueRequest};

use crate::{
    Delivery, Error,
    admin_calls::{Admin, ask},
    connection::Connection,
};

/// How a stored message stands. A broker of the first release says none of this.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MessageState {
    /// Set while it waits out its delay, or the backoff after a failure.
    pub due_at: Option<SystemTime>,
    /// Set if it has a time to live.
    pub expires_at: Option<SystemTime>,
    /// Set while it is delivered and not settled.
    pub holder: Option<Holder>,
    /// A commit across homes has prepared its acknowledgement.
    pub is_prepared: bool,
}

/// The consumer that holds a message. A text is empty where it is not known, and all are for a
/// caller that may not manage the queue.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// As in `spanmq clients`. A unary receive has none.
    pub id: String,
    /// The broker that it is connected to.
    pub broker: String,
    /// The label that it gave.
    pub name: String,
    /// `NAMESPACE/NAME`, if it is behind a sidecar.
    pub pod: String,
    /// Its protocol, unless that is gRPC.
    pub protocol: String,
    /// Its own ID in that protocol.
    pub client_id: String,
}

impl MessageState {
    fn from_wire(state: v1::MessageState) -> Self {
        let holder = |v1::MessageHolder { id, broker, name, pod, protocol, client_id }| Holder {
            id,
            broker,
            name,
            pod,
            protocol,
            client_id,
        };
        Self {
            due_at: state.due_at.and_then(|time| time.try_into().ok()),
            expires_at: state.expires_at.and_then(|time| time.try_into().ok()),
            holder: state.holder.map(holder),
            is_prepared: state.prepared,
        }
    }
}

/// Goes through stored messages, a page at a time. They cannot be settled, and their delivery
/// count is the one that their next delivery would have.
#[derive(Debug)]
pub struct Browser {
    connection: Arc<Connection>,
    /// For the next page, if there is one.
    request: Option<BrowseQueueRequest>,
    messages: vec::IntoIter<v1::Delivery>,
    states: vec::IntoIter<v1::MessageState>,
}

impl Browser {
    pub(crate) fn new(connection: Arc<Connection>, request: BrowseQueueRequest) -> Self {
        let (messages, states) = Default::default();
        Self { connection, request: Some(request), messages, states }
    }

    /// The next message, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Delivery>, Error> {
        Ok(self.next_with_state().await?.map(|(message, _)| message))
    }

    /// As [`next`](Self::next), and also says how the message stands.
    pub async fn next_with_state(&mut self) -> Result<Option<(Delivery, MessageState)>, Error> {
        loop {
            if let Some(message) = self.messages.next() {
                let state = MessageState::from_wire(self.states.next().unwrap_or_default());
                return Ok(Delivery::browsed(message).map(|message| (message, state)));
            }
            let Some(request) = self.request.clone() else { return Ok(None) };
            let call = |mut admin: Admin, request| async move { admin.browse_queue(request).await };
            let page = ask(&self.connection, request.clone(), call).await?;
            let next = BrowseQueueRequest { cursor: page.cursor, ..request };
            self.request = Some(next).filter(|next| next.cursor != 0);
            (self.messages, self.states) = (page.messages.into_iter(), page.states.into_iter());
        }
    }
}
