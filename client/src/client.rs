//! The entry point.

use std::{sync::Arc, time::Duration};

use spanmq_api::limits::MAX_NAME_BYTES;
use tonic::{Response, Status, transport::Channel};

use crate::{
    Consumer, Error, Producer, Reason, Subscription,
    connection::{Connection, from_status},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// Brokers remember a producer's numbers for longer than this, so a resend is never taken twice.
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);

/// One connection to a network, shared by all the producers and consumers made from it.
/// Cheap to clone.
#[derive(Clone, Debug)]
pub struct Client(Arc<Connection>);

/// The settings of a [`Client`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    servers: String,
    name: String,
    timeout: Duration,
}

impl ClientBuilder {
    /// A label for this client's streams in the list of clients.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// How long a call may take, and for how long a message is resent. The default is 30
    /// seconds; more than an hour counts as an hour.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.min(MAX_TIMEOUT);
        self
    }

    /// Connects to the first server that answers, or fails with [`Reason::Unavailable`] once
    /// each has been tried.
    pub async fn connect(self) -> Result<Client, Error> {
        if self.name.len() > MAX_NAME_BYTES {
            let bytes = self.name.len();
            let message = format!("the name has {bytes} bytes and the limit is {MAX_NAME_BYTES}");
            return Err(Error::new(Reason::InvalidName, message));
        }
        Ok(Client(Arc::new(Connection::dial(&self.servers, self.name, self.timeout).await?)))
    }
}

impl Client {
    /// Starts a client for `HOST:PORT[,HOST:PORT…]`, any brokers of one network. It uses one at
    /// a time, and moves to the next when that one fails.
    pub fn builder(servers: impl Into<String>) -> ClientBuilder {
        ClientBuilder { servers: servers.into(), name: String::new(), timeout: DEFAULT_TIMEOUT }
    }

    /// Connects with the default settings. See [`Client::builder`].
    pub async fn connect(servers: impl Into<String>) -> Result<Self, Error> {
        Self::builder(servers).connect().await
    }

    /// Opens a producer, which can publish to any destination.
    pub async fn producer(&self) -> Result<Producer, Error> {
        Producer::open(self.0.clone()).await
    }

    /// Subscribes to a pattern such as `"topic:prices.*"`. Once this returns, every later
    /// publication on any broker arrives, or a [`Gap`](crate::Gap) in its place.
    pub async fn subscribe(
        &self,
        subscription: impl Into<Subscription>,
    ) -> Result<Consumer, Error> {
        Consumer::open(self.0.clone(), subscription.into()).await
    }

    /// Makes a unary call with a generated stub, again while it is `UNAVAILABLE`. For the
    /// `spanmq` command; not a stable part of this crate.
    #[doc(hidden)]
    pub async fn call<T, F>(&self, call: impl Fn(Channel) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let attempt = |channel| {
            let answer = call(channel);
            async { answer.await.map(Response::into_inner).map_err(from_status) }
        };
        Ok(self.0.attempt_in_time(attempt).await?.0)
    }
}
