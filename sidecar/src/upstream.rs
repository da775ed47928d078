//! The connection to a broker, and a stream on it that is opened again when it breaks.

use std::{collections::VecDeque, future::pending, sync::Arc};

use futures::{StreamExt, future::BoxFuture, stream::BoxStream};
use prost::Message;
use spanmq_api::{
    Error,
    budget::{Budget, Holder, Reservation},
    v1::{ConsumeRequest, ConsumeResponse, ProduceRequest, ProduceResponse},
};
use spanmq_client::internal::{
    Channel, Connection, ConnectionId, Opening, Responses, consume, from_status, is_retryable,
    produce, response,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

/// Requests that wait for HTTP/2 to take them. More wait in `unwritten`.
const QUEUED_REQUESTS: usize = 16;
const STREAM_BYTES: usize = 12 << 10;

/// The brokers that a sidecar uses, and the pod that it stands for there.
#[derive(Clone)]
pub struct Upstream {
    pub connection: Arc<Connection>,
    /// `NAMESPACE/NAME`, for the list of clients.
    pub pod: Arc<str>,
    pub budget: Budget,
}

pub type ProduceStream = UpstreamStream<ProduceRequest, ProduceResponse>;
pub type ConsumeStream = UpstreamStream<ConsumeRequest, ConsumeResponse>;

impl Upstream {
    /// Reserves for a stream or a call, with its task and its channels.
    pub fn admit(&self) -> Result<Reservation, Error> {
        self.budget.admit(Holder::Clients, STREAM_BYTES, "another stream or call")
    }

    pub fn produce_stream(&self) -> ProduceStream {
        UpstreamStream::closed(self, produce)
    }

    pub fn consume_stream(&self) -> ConsumeStream {
        UpstreamStream::closed(self, consume)
    }
}

pub enum StreamEvent<R> {
    /// A new stream's first response. It has carried nothing but its first request.
    Opened(R),
    Response(R),
    /// The requests that were backed up have been written.
    Written,
    /// The stream is behind, and there is no memory for that. Its deliveries are now passed over.
    NoRoom(Error),
    /// The broker ended the stream without an error.
    Ended,
    /// The stream failed in a way that another may not. Its owner calls `open` again.
    Broken(Error),
}

/// The gRPC method of a stream with requests `Q` and responses `R`.
type Method<Q, R> = fn(Channel, BoxStream<'static, Q>) -> Opening<R>;
/// A call that a broker has taken, its first response, and the connection that it is on.
type Opened<Q, R> = ((Call<Q, R>, R), ConnectionId);

struct Call<Q, R> {
    requests: mpsc::Sender<Q>,
    responses: Responses<R>,
    unwritten: VecDeque<Q>,
}

enum State<Q, R> {
    Closed,
    Opening(BoxFuture<'static, Result<Opened<Q, R>, Error>>),
    Open(Box<Call<Q, R>>),
}

/// One stream to a broker, and those that take its place. Dropping it cancels the stream.
pub struct UpstreamStream<Q, R> {
    connection: Arc<Connection>,
    method: Method<Q, R>,
    opened_on: ConnectionId,
    state: State<Q, R>,
}

impl<Q: Send + 'static, R: Message + Default + 'static> UpstreamStream<Q, R> {
    fn closed(upstream: &Upstream, method: Method<Q, R>) -> Self {
        let connection = upstream.connection.clone();
        Self { connection, method, opened_on: ConnectionId::default(), state: State::Closed }
    }

    /// Attempts a stream until a broker takes or refuses it. `cause` is why the last one broke.
    pub fn open(&mut self, cause: Option<Error>, mut first: impl FnMut() -> Q + Send + 'static) {
        let (connection, method, broken) = (self.connection.clone(), self.method, self.opened_on);
        let attempt = move |channel| {
            let (requests, queued) = mpsc::channel(QUEUED_REQUESTS);
            let _ = requests.try_send(first());
            let opening = method(channel, ReceiverStream::new(queued).boxed());
            async {
                let mut responses = opening.await?;
                let response = response(responses.message().await)?;
                Ok((Call { requests, responses, unwritten: VecDeque::new() }, response))
            }
        };
        self.state = State::Opening(Box::pin(async move {
            match cause {
                None => connection.retry(attempt, &mut None).await,
                Some(cause) => connection.reopen(broken, &cause, attempt).await,
            }
        }));
    }

    /// Says that many consumers share the open stream.
    pub fn share(&mut self) {
        if let State::Open(call) = &mut self.state {
            call.responses.share();
        }
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed)
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open(_))
    }

    /// Its owner takes on no more while this holds, which bounds what waits here.
    pub fn is_backed_up(&self) -> bool {
        matches!(&self.state, State::Open(call) if !call.unwritten.is_empty())
    }

    /// Dropped if no stream is open. The owner sends what it still wants at `Opened`.
    pub fn send(&mut self, request: Q) {
        let State::Open(call) = &mut self.state else { return };
        if !call.unwritten.is_empty() {
            call.unwritten.push_back(request);
        } else if let Err(refused) = call.requests.try_send(request) {
            call.unwritten.push_back(refused.into_inner());
        }
    }

    /// An error is a refusal, and final. Cancelling this loses nothing.
    pub async fn next(&mut self, may_read: bool) -> Result<StreamEvent<R>, Error> {
        let call = match &mut self.state {
            State::Closed => return pending().await,
            State::Open(call) => call,
            State::Opening(opening) => {
                let opened = opening.await;
                self.state = State::Closed;
                let ((call, response), id) = opened?;
                (self.state, self.opened_on) = (State::Open(call.into()), id);
                return Ok(StreamEvent::Opened(response));
            }
        };
        let Call { requests, responses, unwritten } = &mut **call;
        if !may_read && let Err(error) = responses.hold_back() {
            return Ok(StreamEvent::NoRoom(error));
        }
        let was_skipping = responses.is_skipping();
        let read = async {
            // A stream that is not read must still be replaced in time when its connection goes.
            if !may_read {
                requests.closed().await;
            }
            responses.message().await.map_err(from_status)
        };
        let is_backed_up = !unwritten.is_empty();
        let write = async {
            // If the request side has gone, the read says why.
            while let Ok(room) = requests.reserve().await {
                let Some(request) = unwritten.pop_front() else { return };
                room.send(request);
                if unwritten.is_empty() {
                    return;
                }
            }
            pending().await
        };
        let read = tokio::select! {
            read = read => read,
            () = write, if is_backed_up => return Ok(StreamEvent::Written),
        };
        let read = match read {
            Ok(Some(response)) => return Ok(StreamEvent::Response(response)),
            Err(error) if responses.is_skipping() && !was_skipping => {
                return Ok(StreamEvent::NoRoom(error));
            }
            ended => ended,
        };
        self.state = State::Closed;
        match read {
            Err(error) if is_retryable(&error) => Ok(StreamEvent::Broken(error)),
            Err(error) => Err(error),
            Ok(_) => Ok(StreamEvent::Ended),
        }
    }
}
