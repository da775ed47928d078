//! What the sidecar and the `spanmq` command need of this crate. Not a stable part of it.

use std::sync::Arc;

use spanmq_api::v1::{
    self, OpenProducer, ProducerOpened, Properties, Quit, admin_client::AdminClient,
};
use tonic::{Response, Status};

use crate::{Client, ClientBuilder, Error, Message, Producer, Receipt};
pub use crate::{
    call::Responses,
    client::RESEND_FOR,
    connection::{Connection, ConnectionId},
    credentials::{Channel, Credentials},
    grpc::{
        Opening, admin, broker, consume, from_status, is_retryable, produce, receive, response,
        stream_ended,
    },
    source::Source,
    unique_id::unique_id,
};

/// A producer that stands in for another's stream, and like that one waits for a full queue without
/// limit. Dropping it cancels what is unconfirmed.
#[derive(Debug)]
pub struct ProxyProducer(Producer);

impl ProxyProducer {
    /// Opens one with these labels, and an ID of its own.
    pub async fn open(
        connection: Arc<Connection>,
        labels: OpenProducer,
    ) -> Result<(Self, ProducerOpened), Error> {
        let (producer, opened) = Producer::open_as(connection, labels, true).await?;
        Ok((Self(producer), opened))
    }

    /// `None` means that there is no room for the message now.
    pub fn try_send(&self, wire: &v1::Message) -> Result<Option<Receipt>, Error> {
        self.0.shared.try_send(&from_wire(wire))
    }

    /// Ends at the first change after this call that may have made room.
    pub fn room(&self) -> impl Future<Output = ()> {
        self.0.shared.room.notified()
    }

    /// Waits until it has ended for good: because a broker told it to quit, or with an error.
    pub async fn ended(&self) -> Result<Quit, Error> {
        let error = self.0.ended().await;
        self.0.shared.state.lock().quit.clone().ok_or(error)
    }
}

impl Drop for ProxyProducer {
    fn drop(&mut self) {
        self.0.task.abort();
    }
}

/// A message with all that the API can say of it.
pub fn from_wire(wire: &v1::Message) -> Message<'_> {
    let properties = (!wire.headers.is_empty() || wire.options.is_some()).then(|| {
        Box::new(Properties { headers: wire.headers.clone(), options: wire.options.clone() })
    });
    let message = Message::new(&wire.destination, &wire.body).transient(wire.transient);
    Message { properties, ..message }
}

/// The network's `limits.maxBodyBytes`.
pub async fn max_body_bytes(client: &Client) -> Result<usize, Error> {
    let opening = ProxyProducer::open(client.connection.clone(), OpenProducer::default());
    Ok(opening.await?.1.max_body_bytes as usize)
}

/// Has a client use these.
pub fn with_credentials(mut builder: ClientBuilder, credentials: Credentials) -> ClientBuilder {
    builder.credentials = credentials;
    builder
}

/// For calls that the client has no method for.
pub fn connection(client: &Client) -> &Connection {
    &client.connection
}

/// Makes an `Admin` call, and again while it is `UNAVAILABLE`.
pub async fn ask<T, F>(
    client: &Client,
    call: impl Fn(AdminClient<Channel>) -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<Response<T>, Status>>,
{
    client.connection.call(|channel| call(admin(channel))).await
}
