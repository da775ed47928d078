//! What the sidecar and the `spanmq` command need of this crate. Not a stable part of it.

use std::{sync::Arc, time::Duration};

use spanmq_api::v1::{self, OpenProducer, ProducerOpened, Properties, admin_client::AdminClient};
use tonic::{Response, Status};

use crate::{
    Client, ClientBuilder, Error, Message, Producer, Receipt,
    client::MAX_TIMEOUT,
    connection::{self, Connection},
};
pub use crate::{
    credentials::{Channel, Credentials, Source},
    grpc::{admin, broker, from_status, is_passing, quit_reason, response},
    unique_id::unique_id,
};

/// For how long anything may be sent again.
pub const RESEND_FOR: Duration = MAX_TIMEOUT;

/// One connection at a time, to any of some brokers.
#[derive(Clone, Debug)]
pub struct Upstream(Arc<Connection>);

/// Names the connection that a stream was opened on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Turn(connection::Turn);

impl Upstream {
    /// Checks the addresses. It dials with the first call.
    pub fn new(servers: &str, credentials: Credentials) -> Result<Self, Error> {
        Ok(Self(Arc::new(Connection::lazy(servers, credentials, RESEND_FOR)?)))
    }

    /// Attempts something on one broker after another, for as long as it is `UNAVAILABLE`.
    pub async fn retry<T, F>(
        &self,
        attempt: impl FnMut(Channel) -> F,
        last_failure: &mut Option<String>,
    ) -> Result<(T, Turn), Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.0.retry(attempt, last_failure).await.map(|(value, turn)| (value, Turn(turn)))
    }

    /// As `retry`, for a stream in place of one that broke.
    pub async fn reopen<T, F>(
        &self,
        broken: Turn,
        cause: &Error,
        attempt: impl FnMut(Channel) -> F,
    ) -> Result<(T, Turn), Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.0.reopen(broken.0, cause, attempt).await.map(|(value, turn)| (value, Turn(turn)))
    }

    /// Why the last attempt of any call failed, unless one has been answered since.
    pub fn last_failure(&self) -> Option<String> {
        self.0.last_failure()
    }

    /// Opens a producer with these labels, and an ID of its own.
    pub async fn producer(&self, labels: OpenProducer) -> Result<(Proxy, ProducerOpened), Error> {
        let (producer, opened) = Producer::open_as(self.0.clone(), labels, true).await?;
        Ok((Proxy(producer), opened))
    }
}

/// A producer that stands in for another's stream, and like that one waits for a full queue without
/// limit. Dropping it cancels what is unconfirmed.
#[derive(Debug)]
pub struct Proxy(Producer);

impl Proxy {
    /// `None` means that there is no room for the message now.
    pub fn try_send(&self, wire: &v1::Message) -> Result<Option<Receipt>, Error> {
        let properties = (!wire.headers.is_empty() || wire.options.is_some()).then(|| {
            Box::new(Properties { headers: wire.headers.clone(), options: wire.options.clone() })
        });
        let message = Message::new(&wire.destination, &wire.body).transient(wire.transient);
        self.0.try_send(&Message { properties, ..message })
    }

    /// Ends at the first change after this call that may have made room.
    pub fn room(&self) -> impl Future<Output = ()> {
        self.0.room()
    }

    /// As [`Producer::ended`].
    pub async fn ended(&self) -> Error {
        self.0.ended().await
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Has a client use these.
pub fn with_credentials(mut builder: ClientBuilder, credentials: Credentials) -> ClientBuilder {
    builder.credentials = credentials;
    builder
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
