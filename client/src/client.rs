//! The entry point.

use std::{path::PathBuf, sync::Arc, time::Duration};

use spanmq_api::{check_length, limits::MAX_RESEND_MS};
use tokio::{sync::OnceCell, time::timeout};

use crate::{
    Consumer, Delivery, Error, Message, Producer, Queue, QueueList, Reason, Subscription,
    TransactedConsumer, Transaction, connection::Connection, credentials::Credentials, queue,
    request::Requester, source::Source,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// For how long anything may be sent again. Brokers remember a producer's numbers for longer than
/// this, so a resend is never taken twice.
pub const RESEND_FOR: Duration = Duration::from_millis(MAX_RESEND_MS);

/// One connection to a network, shared by all the producers and consumers made from it.
/// Cheap to clone.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) connection: Arc<Connection>,
    requester: Arc<OnceCell<Requester>>,
}

/// The settings of a [`Client`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    servers: String,
    name: String,
    timeout: Duration,
    pub(crate) credentials: Credentials,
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
        self.timeout = timeout.min(RESEND_FOR);
        self
    }

    /// Uses TLS, and trusts the PEM certificates in this file, such as a mount of the network's
    /// CA ConfigMap. It is read again for each new connection, so it may rotate.
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.credentials.ca = Some(Source::File(path.into()));
        self
    }

    /// As [`ca_file`](Self::ca_file), for a client that ends before the CA rotates.
    pub fn ca_pem(mut self, pem: impl Into<String>) -> Self {
        self.credentials.ca = Some(Source::fixed(pem.into()));
        self
    }

    /// The name that a broker's certificate must have. The default is the host that is dialled.
    pub fn server_name(mut self, name: impl Into<String>) -> Self {
        self.credentials.server_name = Some(name.into());
        self
    }

    /// Sends the ServiceAccount token in this file, which is read again as it is renewed. Open
    /// streams get each new one with no pause. Beyond loopback a token needs TLS.
    pub fn token_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.credentials.token = Some(Source::File(path.into()));
        self
    }

    /// As [`token_file`](Self::token_file), for a client that ends before its token expires.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.credentials.token = Some(Source::fixed(token.into()));
        self
    }

    /// Connects to the first server that answers. Once each has been tried it fails with
    /// [`Reason::Unavailable`], or [`Reason::Untrusted`] if one had the wrong certificate.
    pub async fn connect(self) -> Result<Client, Error> {
        check_length("name", &self.name)?;
        let connection =
            Connection::dial(&self.servers, self.credentials, self.name, self.timeout).await?;
        let connection = Arc::new(connection);
        connection.keep_seeking(false);
        Ok(Client { connection, requester: Arc::default() })
    }
}

impl Client {
    /// Starts a client for `HOST:PORT[,HOST:PORT…]`, any brokers of one network. It uses one at
    /// a time, and moves to the next when that one fails.
    pub fn builder(servers: impl Into<String>) -> ClientBuilder {
        ClientBuilder {
            servers: servers.into(),
            name: String::new(),
            timeout: DEFAULT_TIMEOUT,
            credentials: Credentials::default(),
        }
    }

    /// Connects with the default settings. See [`Client::builder`].
    pub async fn connect(servers: impl Into<String>) -> Result<Self, Error> {
        Self::builder(servers).connect().await
    }

    /// Opens a producer, which can publish to any destination.
    pub async fn producer(&self) -> Result<Producer, Error> {
        Producer::open(self.connection.clone()).await
    }

    /// Consumes a queue, or subscribes to a pattern such as `"topic:prices.*"`. Once this
    /// returns, a subscriber gets every later publication on any broker, or a
    /// [`Gap`](crate::Gap) in its place.
    pub async fn subscribe(
        &self,
        subscription: impl Into<Subscription>,
    ) -> Result<Consumer, Error> {
        Consumer::open(self.connection.clone(), subscription.into()).await
    }

    /// Consumes a queue or durable subscription in transactions.
    pub async fn transacted(
        &self,
        subscription: impl Into<Subscription>,
    ) -> Result<TransactedConsumer, Error> {
        TransactedConsumer::open(self.connection.clone(), subscription.into()).await
    }

    /// Starts a transaction, which can take deliveries from several consumers.
    pub fn transaction(&self) -> Transaction {
        Transaction::new(self.connection.clone())
    }

    /// Publishes a message and waits for its [reply](Delivery::reply), for the client's timeout
    /// at most. It sets the message's reply address and correlation ID.
    ///
    /// All of this client's requests share the address. A reply that is sent while the client is
    /// reconnecting waits for it for a minute. A request that has timed out stays in its queue,
    /// unless it has a [`ttl`](Message::ttl).
    pub async fn request(&self, message: Message<'_>) -> Result<Delivery, Error> {
        let (limit, destination) = (self.connection.timeout, message.destination.clone());
        let reply = async {
            let requester = self.requester.get_or_try_init(|| Requester::open(&self.connection));
            requester.await?.request(message).await
        };
        timeout(limit, reply).await.unwrap_or_else(|_| {
            Err(Error::new(Reason::TimedOut, format!("no reply from {destination} in {limit:?}")))
        })
    }

    /// Lists the network's queues and durable subscriptions that overlap a pattern. An empty one
    /// lists all.
    pub async fn queues(&self, pattern: &str) -> Result<QueueList, Error> {
        queue::list(&self.connection, pattern).await
    }

    /// Names a queue to administer: to browse, pause or purge it, say.
    pub fn queue(&self, destination: impl Into<String>) -> Queue {
        Queue::new(self.connection.clone(), destination.into())
    }
}
