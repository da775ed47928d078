//! A gRPC call that keeps no buffer from one message to the next. tonic's own would hold as much as
//! its largest request and response for as long as it lasts.

use std::{convert::Infallible, future::poll_fn, marker::PhantomData, time::Duration};

use bytes::{Buf, Bytes};
use futures::{FutureExt, Stream, StreamExt, future::BoxFuture, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use prost::{DecodeError, Message};
use spanmq_api::{
    Error, Reason,
    budget::{Budget, Holder, Reservation, User, new_user, user_named},
    framing::{Framed, Pieces},
    limits::{MAX_FRAME_BYTES, MAX_STREAMS},
};
use tonic::{
    Code, Status,
    body::Body,
    codegen::{
        Service,
        http::{self, HeaderMap, HeaderValue, Method, StatusCode, Uri, header},
    },
};

use crate::credentials::Channel;

/// A response this small has no reservation. Its stream's own covers it.
const UNCOUNTED_BYTES: usize = 256;

/// A response this large is most of the buffer that it came in, and stays there.
const SHARED_BYTES: usize = 128 << 10;
/// Streams hold each other back only once 2 GiB wait unread in this process.
pub const STREAM_WINDOW_BYTES: usize = 2 << 20;
/// For a process with a budget. Even if every other stream stalls, there is room for one more.
const NARROW_WINDOW_BYTES: usize = i32::MAX as usize / MAX_STREAMS as usize;

/// How much a broker may send ahead on each stream of a process with this budget.
pub fn stream_window_bytes(budget: &Budget) -> usize {
    (budget.limit() / 2_048).clamp(64 << 10, NARROW_WINDOW_BYTES)
}

/// The responses of a call. Dropping it cancels the call.
pub struct Responses<R> {
    /// Unset after the end.
    body: Option<Body>,
    unread: Pieces,
    reading: Reading,
    /// A response is taken from HTTP/2 only when there is room for it here.
    budget: Option<Budget>,
    /// Unset if each response counts as a new user's.
    user: Option<User>,
    /// For what the server may send ahead, while this is not read.
    window: Option<Reservation>,
    /// Set once there was no room for that. Responses with deliveries are then passed over.
    is_skipping: bool,
    message: PhantomData<fn() -> R>,
}

enum Reading {
    Prefix,
    Room(usize, BoxFuture<'static, Reservation>),
    Message(usize, Vec<u8>, Option<Reservation>),
    Skipped(usize),
}

/// Makes a call, and gives its responses once the server has sent its headers.
pub async fn open<R>(
    mut channel: Channel,
    path: &'static str,
    timeout: Option<Duration>,
    requests: impl Stream<Item = Framed> + Send + 'static,
) -> Result<Responses<R>, Status> {
    let pieces =
        requests.flat_map(|mut it| stream::iter(std::iter::from_fn(move || it.pieces.pop())));
    let frames = pieces.map(|piece| Ok::<_, Infallible>(Frame::data(piece)));
    let mut request = http::Request::new(Body::new(StreamBody::new(frames)));
    if let Some(timeout) = timeout {
        let mut timed = tonic::Request::new(());
        timed.set_timeout(timeout);
        *request.headers_mut() = timed.into_parts().0.into_headers();
    }
    (*request.method_mut(), *request.uri_mut()) = (Method::POST, Uri::from_static(path));
    request.headers_mut().insert(header::TE, HeaderValue::from_static("trailers"));
    request
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    let failed = |error: tonic::transport::Error| Status::from_error(error.into());
    poll_fn(|cx| channel.poll_ready(cx)).await.map_err(failed)?;
    let (head, body) = channel.call(request).await.map_err(failed)?.into_parts();
    let has_ended = has_succeeded(&head.headers)?;
    if !has_ended && head.status != StatusCode::OK {
        let code = if head.status == StatusCode::NOT_FOUND {
            Code::Unimplemented
        } else {
            Code::Unavailable
        };
        return Err(Status::new(code, format!("the server answered with HTTP {}", head.status)));
    }
    Ok(Responses {
        body: (!has_ended).then_some(body),
        unread: Pieces::default(),
        reading: Reading::Prefix,
        budget: channel.budget,
        user: Some(new_user()),
        window: None,
        is_skipping: false,
        message: PhantomData,
    })
}

/// False if these headers have no status.
fn has_succeeded(headers: &HeaderMap) -> Result<bool, Status> {
    match Status::from_header_map(headers) {
        Some(status) if status.code() != Code::Ok => Err(status),
        status => Ok(status.is_some()),
    }
}

impl<R: Message + Default> Responses<R> {
    /// For a stream that many consumers share, and that must not wait for one of them.
    pub fn share(&mut self) {
        self.user = None;
    }

    /// Has its messages count toward their destination, so that a queue whose consumers are stuck
    /// holds back no other.
    pub fn of(self, destination: &str) -> Self {
        Self { user: Some(user_named(destination)), ..self }
    }

    /// Says that it will not be read for a while. After an error it should be read to its end.
    pub fn hold_back(&mut self) -> Result<(), Error> {
        if let (Some(budget), None, Some(_), false) =
            (&self.budget, &self.window, self.user, self.is_skipping)
        {
            let window = budget.admit(
                Holder::Clients,
                stream_window_bytes(budget),
                "another consumer that is behind",
            );
            self.window = Some(window.inspect_err(|_| self.is_skipping = true)?);
        }
        Ok(())
    }

    /// Whether [`Self::hold_back`] has failed.
    pub fn is_skipping(&self) -> bool {
        self.is_skipping
    }

    /// `None` at the end. Cancelling this loses nothing.
    pub async fn message(&mut self) -> Result<Option<R>, Status> {
        loop {
            match &mut self.reading {
                Reading::Prefix => match self.unread.take_prefix() {
                    Some((_, length))
                        if self.budget.is_none()
                            && (SHARED_BYTES..=self.unread.chunk().len()).contains(&length) =>
                    {
                        return self.unread.decode(length).map(Some).map_err(malformed);
                    }
                    Some((_, length)) => self.reading = self.begin(length)?,
                    None if self.read().await? => {}
                    None if self.unread.has_remaining() => return Err(cut_short()),
                    None => return Ok(None),
                },
                Reading::Room(length, _) if self.is_skipping => {
                    self.reading = Reading::Skipped(*length)
                }
                Reading::Room(length, room) => {
                    let length = *length;
                    let memory = match room.now_or_never() {
                        None if self.window.is_none() && self.user.is_some() => {
                            self.hold_back()?;
                            continue;
                        }
                        None => room.await,
                        Some(memory) => memory,
                    };
                    self.reading =
                        Reading::Message(length, Vec::with_capacity(length), Some(memory));
                }
                Reading::Skipped(0) => self.reading = Reading::Prefix,
                Reading::Skipped(left) => {
                    let skipped = self.unread.remaining().min(*left);
                    self.unread.advance(skipped);
                    *left -= skipped;
                    if *left > 0 {
                        self.read().await?.then_some(()).ok_or_else(cut_short)?;
                    }
                }
                Reading::Message(length, bytes, memory) => {
                    self.unread.fill(bytes, *length);
                    if bytes.len() == *length {
                        let mut bytes = Bytes::from(std::mem::take(bytes));
                        if let Some(memory) = memory.take() {
                            bytes = memory.attach(bytes);
                        }
                        self.reading = Reading::Prefix;
                        return R::decode(bytes).map(Some).map_err(malformed);
                    }
                    self.read().await?.then_some(()).ok_or_else(cut_short)?;
                }
            }
        }
    }

    fn begin(&self, length: usize) -> Result<Reading, Status> {
        let budget = self.budget.clone().filter(|_| length > UNCOUNTED_BYTES);
        let largest =
            budget.as_ref().map_or(usize::MAX, Budget::largest_message).min(MAX_FRAME_BYTES);
        if length > largest {
            let why = budget.map(|it| format!(", since {}", it.describe())).unwrap_or_default();
            let message = format!("a response has {length} bytes and the limit is {largest}{why}");
            return Err(Error::new(Reason::ResponseTooLarge, message).into());
        }
        let Some(budget) = budget else {
            return Ok(Reading::Message(length, Vec::with_capacity(length), None));
        };
        let user = self.user.unwrap_or_else(new_user);
        Ok(Reading::Room(
            length,
            async move { budget.reserve(Holder::Deliveries, user, length).await }.boxed(),
        ))
    }

    /// Takes in one frame. False at the end.
    async fn read(&mut self) -> Result<bool, Status> {
        let Some(body) = &mut self.body else { return Ok(false) };
        let mut next = body.frame();
        // With nothing left to read, it has caught up.
        let frame = poll_fn(|cx| {
            let polled = next.poll_unpin(cx);
            self.window.take_if(|_| polled.is_pending());
            polled
        });
        let frame = frame.await;
        match frame.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(piece))) => {
                self.unread.push(piece);
                Ok(true)
            }
            end => {
                self.body = None;
                let trailers = end.transpose()?.and_then(|it| it.err()?.into_trailers().ok());
                has_succeeded(&trailers.unwrap_or_default()).map(|_| false)
            }
        }
    }
}

fn malformed(cause: DecodeError) -> Status {
    Status::internal(cause.to_string())
}

fn cut_short() -> Status {
    Status::internal("a response was cut short")
}
