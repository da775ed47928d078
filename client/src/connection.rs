//! The connection to a network: which server is in use, and when to try the next.

use std::{sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use spanmq_api::{
    budget::Budget,
    cut_off, unavailable,
    v1::{OpenProducer, ProduceRequest},
};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::{
    Response, Status,
    transport::{self, Endpoint, Uri},
};
use tower::service_fn;

use crate::{
    Error, Reason,
    call::{STREAM_WINDOW_BYTES, stream_window_bytes},
    credentials::{Channel, Credentials, LoadedCredentials, distrust},
    dial::{self, Until},
    failure_log::FailureLog,
    grpc::{from_status, produce, response, root_cause},
    unique_id::unique_id,
};

const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
const PING_AFTER: Duration = Duration::from_secs(3);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
const RETURN_EVERY: Duration = Duration::from_secs(5);
/// The jitter adds up to as much again, and keeps clients that lost one broker from all coming back
/// at once.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(10))
    .with_max_delay(Duration::from_millis(500))
    .with_jitter()
    .without_max_times();

/// The most that HTTP/2 allows. It is a limit, not an allocation.
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;
/// Fewer and larger frames than HTTP/2's 16 KiB take less CPU.
const HTTP2_FRAME_BYTES: u32 = 256 << 10;

/// One connection at a time, to any of some brokers.
#[derive(Debug)]
pub struct Connection {
    servers: Vec<Server>,
    credentials: LoadedCredentials,
    current: Mutex<(ConnectionId, Channel)>,
    /// Ends the connections to servers other than the first. Unset while there are none.
    detours: Mutex<Option<CancellationToken>>,
    /// The same, for the connections to brokers that are cut off, made since no other would serve.
    last_resorts: Mutex<Option<CancellationToken>>,
    failures: Mutex<FailureLog>,
    budget: Option<Budget>,
    pub(crate) name: String,
    pub(crate) timeout: Duration,
}

#[derive(Debug)]
struct Server {
    address: String,
    plain: Uri,
    secure: Uri,
    stream_window_bytes: u32,
}

/// Names the connection that a stream was opened on. It counts the moves from server to server, so
/// that many streams that fail together cause only one move.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConnectionId(usize);

impl Connection {
    pub(crate) async fn dial(
        servers: &str,
        credentials: Credentials,
        name: String,
        limit: Duration,
    ) -> Result<Self, Error> {
        let connection = Self { name, ..Self::lazy(servers, credentials, limit, None)? };
        let share = DIAL_TIMEOUT.min(limit.div_f64(connection.servers.len() as f64));
        let (mut failures, mut reason) = (Vec::new(), Reason::Unavailable);
        for (index, server) in connection.servers.iter().enumerate() {
            let endpoint = server.secured(&connection.credentials)?;
            let cause =
                match timeout(share, endpoint.connect_with_connector(service_fn(dial::connect)))
                    .await
                {
                    Ok(Ok(channel)) => {
                        *connection.current.lock() =
                            (ConnectionId(index), connection.credentials.authorize(channel));
                        return Ok(connection);
                    }
                    Ok(Err(error)) => {
                        reason = distrust(&error).map_or(reason, |_| Reason::Untrusted);
                        root_cause(&error)
                    }
                    Err(_) => format!("no answer in {share:.1?}"),
                };
            failures.push(format!("{}: {cause}", server.address));
        }
        Err(Error::new(reason, format!("cannot reach {}", failures.join("; "))))
    }

    /// Dials with the first call, and so needs no server to be up.
    pub fn lazy(
        servers: &str,
        credentials: Credentials,
        limit: Duration,
        budget: Option<Budget>,
    ) -> Result<Self, Error> {
        let credentials = LoadedCredentials::new(credentials)?;
        let mut servers: Vec<_> =
            servers.split(',').map(Server::parse).collect::<Result<_, _>>()?;
        if let Some(budget) = &budget {
            servers
                .iter_mut()
                .for_each(|it| it.stream_window_bytes = stream_window_bytes(budget) as u32);
        }
        let endpoints: Vec<_> =
            servers.iter().map(|server| server.secured(&credentials)).collect::<Result<_, _>>()?;
        let current = Mutex::new((ConnectionId(0), credentials.authorize(lazily(&endpoints[0]))));
        let (detours, last_resorts, failures, name) = Default::default();
        Ok(Self {
            servers,
            credentials,
            current,
            detours,
            last_resorts,
            failures,
            budget,
            name,
            timeout: limit,
        })
    }

    /// Attempts something until it works, is refused, or the client's timeout has passed.
    pub async fn attempt_in_time<T, F>(
        &self,
        attempt: impl FnMut(Channel) -> F,
    ) -> Result<(T, ConnectionId), Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut last = None;
        let result = timeout(self.timeout, self.retry(attempt, &mut last)).await;
        result.unwrap_or_else(|_| {
            let address = &self.server(self.current.lock().0).address;
            let cause = last.map(|cause| format!("; the last failure was {cause}"));
            let (limit, cause) = (self.timeout, cause.unwrap_or_default());
            let message = format!("no answer from {address} in {limit:?}{cause}");
            Err(Error::new(Reason::TimedOut, message))
        })
    }

    /// Makes a unary call, again while it is `UNAVAILABLE`.
    pub async fn call<T, F>(&self, call: impl Fn(Channel) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let attempt = |channel| {
            let answer = call(channel);
            async { answer.await.map(Response::into_inner).map_err(from_status) }
        };
        Ok(self.attempt_in_time(attempt).await?.0)
    }

    /// Opens a stream in place of one that broke on `broken`. Only a refusal ends the attempts.
    pub async fn reopen<T, F>(
        &self,
        broken: ConnectionId,
        cause: &Error,
        mut attempt: impl FnMut(Channel) -> F,
    ) -> Result<(T, ConnectionId), Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        // Once for the connection, and not for each of its streams.
        if self.current.lock().0 == broken {
            tracing::info!(server = self.server(broken).address, %cause, "reconnecting");
        }
        if cause.reason() == Reason::Unavailable {
            self.move_on(broken);
        }
        // A broker that ends each stream as soon as it opens must not make this spin.
        sleep(BACKOFF.build().next().unwrap_or_default()).await;
        // The timeout may be short for the sake of messages; a subscribe can rightly take longer.
        let limit = self.timeout.max(PING_AFTER + PING_TIMEOUT);
        let bounded = |channel| {
            let opening = timeout(limit, attempt(channel));
            async {
                match opening.await.unwrap_or_else(|_| Err(unavailable("no answer"))) {
                    // The token was good once, so its file is only late to be renewed.
                    Err(error)
                        if error.reason() == Reason::Unauthenticated
                            && self.credentials.renews_token() =>
                    {
                        Err(unavailable(error.message()))
                    }
                    // The connection that broke may still count toward a quota.
                    Err(error) if error.reason() == Reason::LimitReached => {
                        Err(unavailable(error.message()))
                    }
                    opened => opened,
                }
            }
        };
        self.retry(bounded, &mut None).await
    }

    /// Attempts something on one broker after another, for as long as it is `UNAVAILABLE`.
    pub async fn retry<T, F>(
        &self,
        mut attempt: impl FnMut(Channel) -> F,
        last_failure: &mut Option<String>,
    ) -> Result<(T, ConnectionId), Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let (mut pauses, mut is_cut_off) = (BACKOFF.build(), vec![false; self.servers.len()]);
        let has_alternatives = self.servers.len() > 1;
        loop {
            for _ in &self.servers {
                let (id, mut channel) = self.current.lock().clone();
                let index = id.0 % self.servers.len();
                // After one round, even a broker that is cut off is better than none.
                if is_cut_off[index] {
                    channel = self.channel_to(index, Some(&self.last_resorts))?;
                }
                channel.has_alternatives = has_alternatives && !is_cut_off[index];
                channel.budget = self.budget.clone();
                match attempt(channel).await {
                    Err(error) if error.reason() == Reason::Unavailable => {
                        is_cut_off[index] = has_alternatives && error == cut_off();
                        let cause = format!("{}: {error}", self.server(id).address);
                        self.failures.lock().failed(last_failure.insert(cause));
                        self.move_on(id);
                    }
                    result => {
                        self.failures.lock().answered();
                        return result.map(|value| (value, id));
                    }
                }
            }
            sleep(pauses.next().unwrap_or_default()).await;
        }
    }

    /// Starts a task that takes streams off a last resort as soon as any server would serve them.
    /// With `prefers_first`, it also takes every stream back to the first server.
    pub fn keep_seeking(self: &Arc<Self>, prefers_first: bool) {
        let this = Arc::downgrade(self);
        let seek = async move {
            loop {
                sleep(RETURN_EVERY).await;
                let Some(this) = this.upgrade() else { return };
                this.seek_better(prefers_first).await;
            }
        };
        if self.servers.len() > 1 {
            tokio::spawn(seek);
        }
    }

    async fn seek_better(&self, prefers_first: bool) {
        let is_away = prefers_first && self.detours.lock().is_some();
        let is_stranded = self.last_resorts.lock().is_some();
        for index in 0..if is_stranded { self.servers.len() } else { is_away.into() } {
            let Ok(Ok(channel)) = timeout(PING_TIMEOUT, self.try_server(index)).await else {
                continue;
            };
            tracing::info!(server = self.servers[index].address, "moving to a better broker");
            let mut current = self.current.lock();
            let next = (current.0.0 + 1).next_multiple_of(self.servers.len()) + index;
            *current = (ConnectionId(next), channel);
            let detours = self.detours.lock().take_if(|_| prefers_first && index == 0);
            let last_resorts = self.last_resorts.lock().take();
            return detours.iter().chain(&last_resorts).for_each(CancellationToken::cancel);
        }
    }

    /// A new connection to a server, if that takes a producer which could go elsewhere.
    async fn try_server(&self, index: usize) -> Result<Channel, Error> {
        let mut channel = self.channel_to(index, (index > 0).then_some(&self.detours))?;
        channel.has_alternatives = true;
        let open = Some(OpenProducer { producer_id: unique_id(), ..OpenProducer::default() });
        let requests = stream::iter([ProduceRequest { open, ..ProduceRequest::default() }]);
        let mut responses = produce(channel.clone(), requests.boxed()).await?;
        response(responses.message().await).map(|_| channel)
    }

    /// A connection that is dialled by its first call, and that ends with the others of `group`.
    fn channel_to(
        &self,
        index: usize,
        group: Option<&Mutex<Option<CancellationToken>>>,
    ) -> Result<Channel, Error> {
        let mut endpoint = self.servers[index].secured(&self.credentials)?;
        if let Some(group) = group {
            endpoint = endpoint.executor(Until(group.lock().get_or_insert_default().clone()));
        }
        Ok(self.credentials.authorize(lazily(&endpoint)))
    }

    /// Why the last attempt failed, unless one has been answered since.
    pub fn last_failure(&self) -> Option<String> {
        self.failures.lock().cause()
    }

    /// With one address this still dials afresh, since a Service may then pick another broker.
    fn move_on(&self, failed: ConnectionId) {
        let mut current = self.current.lock();
        if current.0 == failed {
            let next = ConnectionId(failed.0.wrapping_add(1));
            current.0 = next;
            // Each server's settings were tried at the start, and only a good CA replaces another.
            let index = next.0 % self.servers.len();
            if let Ok(channel) = self.channel_to(index, (index > 0).then_some(&self.detours)) {
                current.1 = channel;
            }
        }
    }

    fn server(&self, id: ConnectionId) -> &Server {
        &self.servers[id.0 % self.servers.len()]
    }
}

fn lazily(endpoint: &Endpoint) -> transport::Channel {
    endpoint.connect_with_connector_lazy(service_fn(dial::connect))
}

impl Server {
    fn parse(address: &str) -> Result<Self, Error> {
        let address = address.trim();
        let has_port = address
            .rsplit_once(':')
            .is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
        let parse = |scheme| {
            let uri = format!("{scheme}://{address}").parse().ok();
            uri.filter(|_| has_port && !address.contains(['/', '@', '?', '#'])).ok_or_else(|| {
                let message = format!("bad server address {address:?}: it must be HOST:PORT");
                Error::new(Reason::InvalidName, message)
            })
        };
        let (plain, secure) = (parse("http")?, parse("https")?);
        Ok(Self {
            address: address.to_owned(),
            plain,
            secure,
            stream_window_bytes: STREAM_WINDOW_BYTES as u32,
        })
    }

    /// How to dial it, with the CA as it is now.
    fn secured(&self, credentials: &LoadedCredentials) -> Result<Endpoint, Error> {
        let endpoint = match credentials.tls(self.plain.host().unwrap_or_default())? {
            None => Endpoint::from(self.plain.clone()),
            Some(tls) => Endpoint::from(self.secure.clone())
                .tls_config(tls.timeout(DIAL_TIMEOUT))
                .map_err(|error| {
                    let (address, cause) = (&self.address, root_cause(&error));
                    let message = format!("cannot use TLS to {address}: {cause}");
                    Error::new(Reason::InvalidCredentials, message)
                })?,
        };
        Ok(endpoint
            .connect_timeout(DIAL_TIMEOUT)
            .http2_keep_alive_interval(PING_AFTER)
            .keep_alive_timeout(PING_TIMEOUT)
            .keep_alive_while_idle(true)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .initial_stream_window_size(self.stream_window_bytes)
            .max_frame_size(HTTP2_FRAME_BYTES))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_a_port() {
        for good in ["localhost:7400", " 127.0.0.1:1 ", "[::1]:7400"] {
            assert!(Server::parse(good).is_ok(), "{good}");
        }
        for bad in ["", "localhost", ":7400", "a:70000", "http://a:1", "me@a:1", "a b:1", "a?:1"] {
            assert_eq!(Server::parse(bad).unwrap_err().reason(), Reason::InvalidName, "{bad}");
        }
    }
}
