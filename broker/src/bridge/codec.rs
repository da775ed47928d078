//! The gRPC streams of the `Peer` service. tonic's codec would copy each body as it comes, and
//! again as it goes.

use std::convert::Infallible;

use bytes::{Buf, Bytes};
use futures::{Stream, StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use prost::Message;
use spanmq_api::framing::{Framed, Pieces};
use tonic::{
    Code, Status,
    body::Body,
    codegen::http::{
        HeaderMap, HeaderValue, Method, Request, Response, Uri,
        header::{CONTENT_TYPE, TE},
    },
    transport::Channel,
};
use tower::ServiceExt;

pub const BRIDGE: &str = "/spanmq.internal.v1.Peer/Bridge";
pub const AWAIT_LEAD: &str = "/spanmq.internal.v1.Peer/AwaitLead";
const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");
/// Far more than a frame has.
const MOST_MESSAGE_BYTES: usize = 4 << 20;
const MOST_PIECES: usize = 1_024;

/// A body of these messages, and then these trailers.
fn body(messages: impl Stream<Item = Framed> + Send + 'static, end: Option<HeaderMap>) -> Body {
    let pieces =
        messages.flat_map(|mut it| stream::iter(std::iter::from_fn(move || it.pieces.pop())));
    let end = stream::iter(end.map(http_body::Frame::trailers));
    Body::new(StreamBody::new(
        pieces.map(http_body::Frame::data).chain(end).map(Ok::<_, Infallible>),
    ))
}

pub fn response(messages: impl Stream<Item = Framed> + Send + 'static) -> Response<Body> {
    let mut end = HeaderMap::new();
    end.insert(Status::GRPC_STATUS, HeaderValue::from_static("0"));
    let mut response = Response::new(body(messages, Some(end)));
    response.headers_mut().insert(CONTENT_TYPE, GRPC);
    response
}

pub fn one(message: impl Message) -> stream::Iter<std::array::IntoIter<Framed, 1>> {
    stream::iter([Framed::new(&message)])
}

/// Makes a call, and gives its responses once the other side has sent its headers. `adapt` is for
/// the body of its requests.
pub async fn call(
    channel: Channel,
    path: &'static str,
    requests: impl Stream<Item = Framed> + Send + 'static,
    adapt: fn(Body) -> Body,
) -> Result<Inbound, Status> {
    let mut request = Request::new(adapt(body(requests, None)));
    (*request.method_mut(), *request.uri_mut()) = (Method::POST, Uri::from_static(path));
    request
        .headers_mut()
        .extend([(CONTENT_TYPE, GRPC), (TE, HeaderValue::from_static("trailers"))]);
    let response = channel.oneshot(request).await.map_err(|it| Status::from_error(it.into()))?;
    check(response.headers())?;
    Ok(Inbound::new(response.into_body()))
}

fn check(headers: &HeaderMap) -> Result<(), Status> {
    Status::from_header_map(headers).filter(|it| it.code() != Code::Ok).map_or(Ok(()), Err)
}

/// The messages that come from the other side.
pub struct Inbound {
    body: Body,
    unread: Pieces,
    /// Of the message whose prefix has been taken.
    length: Option<usize>,
}

impl Inbound {
    pub fn new(body: Body) -> Self {
        Self { body, unread: Pieces::default(), length: None }
    }

    /// `None` at the end. Cancelling this loses nothing.
    pub async fn message<M: Message + Default>(&mut self) -> Result<Option<M>, Status> {
        loop {
            if self.length.is_none() {
                self.length = self.unread.take_prefix().map(|(_, length)| length);
            }
            if let Some(length) = self.length.filter(|length| *length > MOST_MESSAGE_BYTES) {
                let why =
                    format!("a frame has {length} bytes and the limit is {MOST_MESSAGE_BYTES}");
                return Err(Status::out_of_range(why));
            }
            if let Some(length) = self.length.take_if(|length| *length <= self.unread.remaining()) {
                let message = self.unread.decode(length);
                return message.map(Some).map_err(|it| Status::internal(it.to_string()));
            }
            match self.body.frame().await.transpose()?.map(http_body::Frame::into_data) {
                Some(Ok(piece)) => self.keep(piece),
                Some(Err(end)) => return end.trailers_ref().map_or(Ok(()), check).map(|()| None),
                None => return Ok(None),
            }
        }
    }

    fn keep(&mut self, piece: Bytes) {
        self.unread.push(piece);
        // Each piece keeps the buffer that it came in, so very many small ones are joined.
        if self.unread.count() > MOST_PIECES {
            self.unread = self.unread.copy_to_bytes(self.unread.remaining()).into();
        }
    }
}
