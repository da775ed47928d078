//! One upstream stream, and those that take its place.

use std::{collections::VecDeque, future::pending};

use futures::{FutureExt, future::BoxFuture};
use spanmq_api::{
    Error, Reason,
    v1::{ConsumeRequest, ConsumeResponse, ProduceRequest, ProduceResponse},
};
use spanmq_client::internal::{Channel, Turn, Upstream, broker, from_status, is_passing, response};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status, Streaming};

/// Requests that wait for HTTP/2 to take them. More wait in `unwritten`.
const QUEUED_REQUESTS: usize = 16;

type Started<Q> = Result<Response<Streaming<<Q as Streamed>::Response>>, Status>;

/// The request of a bidirectional call.
pub trait Streamed: Send + Sized + 'static {
    type Response: Send + 'static;

    fn start(channel: Channel, requests: ReceiverStream<Self>)
    -> BoxFuture<'static, Started<Self>>;
}

impl Streamed for ProduceRequest {
    type Response = ProduceResponse;

    fn start(
        channel: Channel,
        requests: ReceiverStream<Self>,
    ) -> BoxFuture<'static, Started<Self>> {
        let renewal = |access_token| Self { access_token, ..Self::default() };
        let requests = channel.renewing(requests, renewal);
        async { broker(channel).produce(requests).await }.boxed()
    }
}

impl Streamed for ConsumeRequest {
    type Response = ConsumeResponse;

    fn start(
        channel: Channel,
        requests: ReceiverStream<Self>,
    ) -> BoxFuture<'static, Started<Self>> {
        let renewal = |access_token| Self { access_token, ..Self::default() };
        let requests = channel.renewing(requests, renewal);
        async { broker(channel).consume(requests).await }.boxed()
    }
}

pub enum Event<R> {
    /// A new stream's first response. It has carried nothing but its first request.
    Opened(R),
    Response(R),
    /// It is no longer backed up.
    Written,
    /// The broker ended the stream without an error.
    Ended,
    /// To be answered with `open`.
    Broken(Error),
}

struct Call<Q: Streamed> {
    requests: mpsc::Sender<Q>,
    responses: Streaming<Q::Response>,
    unwritten: VecDeque<Q>,
}

type Opening<Q> = BoxFuture<'static, Result<((Call<Q>, <Q as Streamed>::Response), Turn), Error>>;

enum State<Q: Streamed> {
    Closed,
    Opening(Opening<Q>),
    Open(Box<Call<Q>>),
}

/// Dropping it cancels the stream.
pub struct Link<Q: Streamed> {
    upstream: Upstream,
    turn: Turn,
    state: State<Q>,
}

pub fn ended() -> Error {
    Error::new(Reason::Unavailable, "the broker ended the stream")
}

async fn attempt<Q: Streamed>(channel: Channel, first: Q) -> Result<(Call<Q>, Q::Response), Error> {
    let (requests, queued) = mpsc::channel(QUEUED_REQUESTS);
    let _ = requests.try_send(first);
    let mut responses = Q::start(channel, queued.into()).await.map_err(from_status)?.into_inner();
    let response = response(responses.message().await)?;
    Ok((Call { requests, responses, unwritten: VecDeque::new() }, response))
}

impl<Q: Streamed> Link<Q> {
    pub fn closed(upstream: &Upstream) -> Self {
        Self { upstream: upstream.clone(), turn: Turn::default(), state: State::Closed }
    }

    /// Attempts a stream until a broker takes or refuses it. `cause` is why the last one broke.
    pub fn open(&mut self, cause: Option<Error>, mut first: impl FnMut() -> Q + Send + 'static) {
        let (upstream, turn) = (self.upstream.clone(), self.turn);
        let attempt = move |channel| attempt(channel, first());
        self.state = State::Opening(Box::pin(async move {
            match cause {
                None => upstream.retry(attempt, &mut None).await,
                Some(cause) => upstream.reopen(turn, &cause, attempt).await,
            }
        }));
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
    pub async fn next(&mut self, may_read: bool) -> Result<Event<Q::Response>, Error> {
        let call = match &mut self.state {
            State::Closed => return pending().await,
            State::Open(call) => call,
            State::Opening(opening) => {
                let opened = opening.await;
                self.state = State::Closed;
                let ((call, response), turn) = opened?;
                (self.state, self.turn) = (State::Open(call.into()), turn);
                return Ok(Event::Opened(response));
            }
        };
        let Call { requests, responses, unwritten } = &mut **call;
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
            () = write, if is_backed_up => return Ok(Event::Written),
        };
        if let Ok(Some(response)) = read {
            return Ok(Event::Response(response));
        }
        self.state = State::Closed;
        match read {
            Err(error) if is_passing(&error) => Ok(Event::Broken(error)),
            Err(error) => Err(error),
            Ok(_) => Ok(Event::Ended),
        }
    }
}
