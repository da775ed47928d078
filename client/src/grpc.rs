//! The generated stubs, and what their statuses mean to a caller.

use std::{error::Error as StdError, iter, time::Duration};

use futures::{
    FutureExt, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use spanmq_api::{
    framing::Framed,
    limits::MAX_FRAME_BYTES,
    unavailable,
    v1::{
        ConsumeRequest, ConsumeResponse, ProduceRequest, ProduceResponse, ReceiveRequest,
        ReceiveResponse, admin_client::AdminClient, broker_client::BrokerClient,
    },
};
use tonic::{Code, Status};

use crate::{
    Error, Reason,
    call::{self, Responses},
    credentials::{Channel, distrust},
    renewal,
};

/// A stream that is being opened. It gives its responses once the broker has sent its headers.
pub type Opening<R> = BoxFuture<'static, Result<Responses<R>, Error>>;

/// A stub that reads the largest responses.
pub fn broker(channel: Channel) -> BrokerClient<Channel> {
    BrokerClient::new(channel).max_decoding_message_size(MAX_FRAME_BYTES)
}

/// As [`broker`].
pub fn admin(channel: Channel) -> AdminClient<Channel> {
    AdminClient::new(channel).max_decoding_message_size(MAX_FRAME_BYTES)
}

/// Opens a `Produce` stream, which also carries each newer token.
pub fn produce(
    channel: Channel,
    requests: BoxStream<'static, ProduceRequest>,
) -> Opening<ProduceResponse> {
    let renew = |access_token| ProduceRequest { access_token, ..Default::default() };
    let requests = renewal::interleave(channel.token.as_ref(), requests, renew);
    let opening =
        call::open(channel, "/spanmq.v1.Broker/Produce", None, requests.map(Framed::of_batches));
    Box::pin(async { opening.await.map_err(from_status) })
}

/// As [`produce`], for `Consume`.
pub fn consume(
    channel: Channel,
    mut requests: BoxStream<'static, ConsumeRequest>,
) -> Opening<ConsumeResponse> {
    let first = requests.next().now_or_never().flatten();
    let subscribe = first.as_ref().and_then(|it| it.subscribe.as_ref());
    let destination = subscribe.map(|it| it.destination.clone()).unwrap_or_default();
    let requests = stream::iter(first).chain(requests).boxed();
    let renew = |access_token| ConsumeRequest { access_token, ..Default::default() };
    let requests = renewal::interleave(channel.token.as_ref(), requests, renew);
    let opening =
        call::open(channel, "/spanmq.v1.Broker/Consume", None, requests.map(|it| Framed::new(&it)));
    Box::pin(async move { Ok(opening.await.map_err(from_status)?.of(&destination)) })
}

/// Makes a `Receive` call, whose deliveries count against the channel's budget.
pub async fn receive(
    channel: Channel,
    request: &ReceiveRequest,
    timeout: Option<Duration>,
) -> Result<ReceiveResponse, Status> {
    let requests = stream::iter([Framed::new(request)]);
    let responses = call::open(channel, "/spanmq.v1.Broker/Receive", timeout, requests).await?;
    let mut responses = responses.of(&request.destination);
    responses.message().await?.ok_or_else(|| Status::internal("the call ended with no response"))
}

/// A status with a source was made on this side, from a fault of the connection.
pub fn from_status(status: Status) -> Error {
    match status.source() {
        Some(source) => unavailable(root_cause(source)),
        None if status.code() == Code::Unimplemented && status.message().is_empty() => Error::new(
            Reason::Unsupported,
            "the server does not know this call; check that the address is a broker's client port",
        ),
        None => status.into(),
    }
}

/// The next response of a stream. One that just ends, with no `Quit`, is to be opened again.
pub fn response<T>(read: Result<Option<T>, Status>) -> Result<T, Error> {
    read.map_err(from_status)?.ok_or_else(stream_ended)
}

/// Stands for a stream that a broker ended with no error and no `Quit`.
pub fn stream_ended() -> Error {
    unavailable("the broker ended the stream")
}

/// Whether a stream that was open and ended so is to be opened again. A refused renewal may come
/// from a token file that was being written.
pub fn is_retryable(error: &Error) -> bool {
    matches!(error.reason(), Reason::Unavailable | Reason::Unauthenticated)
}

pub(crate) fn told_to_quit(reason: &str) -> Error {
    let colon = if reason.is_empty() { "" } else { ": " };
    Error::new(Reason::Quit, format!("told to quit{colon}{reason}"))
}

pub(crate) fn root_cause(error: &(dyn StdError + 'static)) -> String {
    let deepest = iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
    distrust(error).unwrap_or_else(|| deepest.to_string())
}
