//! The seam between a protocol and what serves it: a broker's engine, or a sidecar's upstream.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use futures::{TryStreamExt, future::BoxFuture, stream::BoxStream};
use spanmq_api::{
    Error, Reason,
    budget::{Reservation, Reserved},
    checks::invalid,
    v1::{ConsumeRequest, ConsumeResponse, ProduceRequest, ProduceResponse, Subscribe},
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;
use tonic::codegen::http::uri::Authority;

use crate::call::{Call, Reply};

/// An expiry is a time on the wall clock, which may be set during a sleep.
const LONGEST_SLEEP_SECONDS: f64 = 60.0;

/// What a stream or a call takes, from the port to its home.
pub(crate) const STREAM_BYTES: usize = 12 << 10;

/// The requests or the responses of a stream. An error is its last item.
///
/// Requests end with no error when the client closes its side or its connection goes. The port
/// drops the responses when the client has gone.
pub type Messages<T> = BoxStream<'static, Result<T, Error>>;

/// A consumer's side of a stream.
pub struct Deliveries {
    pub responses: Messages<Outgoing>,
    /// Hears the cost of the responses that have gone to the client's connection. The port may take
    /// responses long before that.
    pub on_written: Box<dyn FnMut(u64) + Send>,
}

/// A response on its way to a consumer.
pub struct Outgoing {
    pub response: Box<ConsumeResponse>,
    pub cost: u64,
    /// For the response, until it has left this process's memory.
    pub memory: Option<Reservation>,
}

/// All that a protocol can ask for. The messages mean what they do in `broker.proto`. Each
/// request comes with the memory that it takes.
pub trait Backend: Send + Sync {
    /// Opens a stream that publishes.
    fn open_producer(
        self: Arc<Self>,
        caller: Caller,
        requests: Messages<Reserved<ProduceRequest>>,
    ) -> Result<Messages<ProduceResponse>, Error>;

    /// Opens a stream whose first request subscribes. Deliveries always come as packed `batches`.
    fn open_consumer(
        self: Arc<Self>,
        caller: Caller,
        requests: Messages<Reserved<ConsumeRequest>>,
    ) -> Result<Deliveries, Error>;

    /// Makes a unary call, whose reply has the call's name. Dropping the future cancels it.
    fn call(&self, caller: Caller, call: Reserved<Call>) -> BoxFuture<'_, Result<Reply, Error>>;

    /// The limit on a message's body as it is now, by which the port bounds requests.
    fn max_body_bytes(&self) -> usize;

    /// Whether the web pages of this origin may open a WebSocket.
    fn lists_origin(&self, _origin: &str) -> bool {
        false
    }

    /// Finds whose a token is, and refuses an account that may not be here. It gives `None` where
    /// no token is asked for.
    fn identify<'a>(
        &'a self,
        _token: Option<&'a str>,
        _needs: Standing,
    ) -> BoxFuture<'a, Result<Option<Bearer>, Error>> {
        Box::pin(async { Ok(None) })
    }

    /// The same for a client that is trusted for being on this machine, whatever it shows.
    fn identify_local(&self, _needs: Standing) -> Result<Option<Bearer>, Error> {
        Ok(None)
    }

    /// The same as [`Self::identify`], for a protocol that has a name and a password.
    fn log_in<'a>(&'a self, login: &'a Login) -> BoxFuture<'a, Result<Option<Bearer>, Error>> {
        self.identify(Some(&login.password), Standing::Admitted)
    }

    /// Hears that the port has refused access to the client at this address.
    fn record_refusal(&self, _error: &Error, _address: &str) {}
}

/// What an account must be, to make a call at all.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Standing {
    /// It has some grant.
    #[default]
    Admitted,
    /// The same, for an Admin call that an account may make about its own queues.
    Owner,
    /// It manages some destinations, or is an admin.
    Manager,
    /// It is an admin, or may see how the network stands from its site.
    Observer,
    Admin,
}

/// Who has opened a stream or made a call.
#[derive(Clone, Default)]
pub struct Caller {
    pub address: String,
    /// From [`Backend::identify`].
    pub bearer: Option<Bearer>,
    /// When a call's reply must leave, to arrive before its caller gives up.
    pub deadline: Option<Instant>,
    /// The address that the client has dialled.
    pub dialled: Option<Authority>,
    /// It has said that it knows another.
    pub has_alternatives: bool,
    /// Closes its connection, so that it dials again.
    pub hang_up: Arc<Notify>,
    /// It is trusted for being on this machine.
    pub is_local: bool,
}

/// What a client logs in with. The password is a user's, or a ServiceAccount token.
pub struct Login {
    pub user: String,
    pub password: String,
    /// Where the client connects from.
    pub address: String,
}

/// Whose a token or a password is, and until when.
#[derive(Clone)]
pub struct Bearer {
    /// `NAMESPACE/NAME`, `SITE/NAMESPACE/NAME` or `user:NAME`.
    pub account: Arc<str>,
    /// In seconds since the Unix epoch.
    pub expires: f64,
    /// How many connections the account may have here.
    pub max_connections: Option<usize>,
    /// For a user: cancelled when the password is no longer the user's.
    pub revocation: Option<CancellationToken>,
}

impl Bearer {
    /// Waits until a user's password is revoked, and gives the error that ends its connections.
    pub async fn revoked(&self) -> Error {
        let Some(revocation) = &self.revocation else { return std::future::pending().await };
        revocation.cancelled().await;
        let message = format!("the password of {} has been changed or removed", self.account);
        Error::new(Reason::Unauthenticated, message)
    }

    fn seconds_left(&self) -> f64 {
        self.expires - UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
    }

    pub fn has_expired(&self) -> bool {
        self.seconds_left() <= 0.0
    }

    pub async fn expired(&self) {
        while !self.has_expired() {
            sleep(Duration::from_secs_f64(self.seconds_left().clamp(0.0, LONGEST_SLEEP_SECONDS)))
                .await;
        }
    }
}

/// Waits for a consumer's subscription, and gives it with the rest of the request that has it.
pub async fn first_request(
    requests: &mut Messages<Reserved<ConsumeRequest>>,
) -> Result<(Subscribe, Reserved<ConsumeRequest>), Error> {
    let request = requests.try_next().await?;
    let subscribed = request.and_then(|mut it| Some((it.value.subscribe.take()?, it)));
    subscribed.ok_or_else(|| invalid("the first request must set `subscribe`"))
}
