//! The `Broker` gRPC service of a sidecar.

use std::sync::Arc;

use futures::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use spanmq_api::{
    Error, Reason,
    checks::check_length,
    live::is_live,
    v1::{self, ConsumeRequest, ConsumeResponse, Subscribe, broker_server::Broker},
};
use tokio::sync::oneshot;
use tonic::{Request, Response, Status, Streaming};

use super::{Shared, calls::Call, live, produce, replies::Replies, stopping, stored};
use crate::shell::{Format, Unpacker, first_request};

pub type Answer<T> = Result<Response<T>, Status>;

pub(super) struct Front(pub Arc<Shared>);

#[tonic::async_trait]
impl Broker for Front {
    type ProduceStream = BoxStream<'static, Result<v1::ProduceResponse, Status>>;
    type ConsumeStream = BoxStream<'static, Result<ConsumeResponse, Status>>;

    async fn produce(
        &self,
        request: Request<Streaming<v1::ProduceRequest>>,
    ) -> Answer<Self::ProduceStream> {
        let shared = self.0.clone();
        let (mut replies, responses) = Replies::new(shared.seat(&shared.streams)?);
        tokio::spawn(async move {
            let end = produce::serve(&shared, request.into_inner(), &mut replies).await;
            replies.finish(end).await;
        });
        Ok(Response::new(responses.map_err(Status::from).boxed()))
    }

    async fn consume(
        &self,
        request: Request<Streaming<ConsumeRequest>>,
    ) -> Answer<Self::ConsumeStream> {
        let shared = self.0.clone();
        let (mut replies, responses) = Replies::new(shared.seat(&shared.streams)?);
        let (tell_format, format) = oneshot::channel();
        tokio::spawn(async move {
            let end = consume(&shared, request.into_inner(), tell_format, &mut replies).await;
            replies.finish(end).await;
        });
        let responses = stream::once(async { shaped(responses, format.await.unwrap_or_default()) });
        Ok(Response::new(responses.flatten().map_err(Status::from).boxed()))
    }

    async fn publish(&self, request: Request<v1::PublishRequest>) -> Answer<v1::PublishResponse> {
        let (call, request) = Call::begin(&self.0, request)?;
        Ok(Response::new(call.publish(request.message.unwrap_or_default()).await?))
    }

    async fn receive(&self, request: Request<v1::ReceiveRequest>) -> Answer<v1::ReceiveResponse> {
        let (call, request) = Call::begin(&self.0, request)?;
        Ok(Response::new(call.receive(request).await?))
    }

    async fn ack(&self, request: Request<v1::AckRequest>) -> Answer<v1::AckResponse> {
        let (call, request) = Call::begin(&self.0, request)?;
        Ok(Response::new(call.ack(request).await?))
    }

    async fn nack(&self, request: Request<v1::NackRequest>) -> Answer<v1::NackResponse> {
        let (call, request) = Call::begin(&self.0, request)?;
        Ok(Response::new(call.nack(request).await?))
    }

    async fn extend(&self, request: Request<v1::ExtendRequest>) -> Answer<v1::ExtendResponse> {
        let (call, request) = Call::begin(&self.0, request)?;
        Ok(Response::new(call.extend(request).await?))
    }

    async fn commit(&self, request: Request<v1::CommitRequest>) -> Answer<v1::CommitResponse> {
        let (call, request) = Call::begin(&self.0, request)?;
        Ok(Response::new(call.commit(request).await?))
    }
}

async fn consume(
    shared: &Shared,
    mut requests: Streaming<ConsumeRequest>,
    tell_format: oneshot::Sender<Format>,
    replies: &mut Replies<ConsumeResponse>,
) -> Result<(), Error> {
    let first = shared.stopping.run_until_cancelled(first_request(&mut requests)).await;
    let (subscribe, rest) = first.ok_or_else(stopping)??;
    let _ = tell_format.send(Format::of(&subscribe));
    if subscribe.merged {
        let message = "this is a sidecar, and a sidecar's upstream must be a broker";
        return Err(Error::new(Reason::Unsupported, message));
    }
    let pattern = subscribe.destination.parse()?;
    check_length("name", &subscribe.name)?;
    let subscribe = Subscribe { pod: shared.pod.clone(), ..subscribe };
    let requests = stream::iter([Ok(rest)]).chain(requests);
    match is_live(&pattern, &subscribe) {
        true => live::serve(shared, subscribe, requests, replies).await,
        false => stored::serve(shared, subscribe, requests, replies).await,
    }
}

/// Batches stay packed until the connection takes them, and for good if the consumer reads them so.
fn shaped(
    responses: impl Stream<Item = Result<ConsumeResponse, Error>> + Unpin,
    format: Format,
) -> impl Stream<Item = Result<ConsumeResponse, Error>> {
    stream::unfold(
        (responses, Unpacker::default()),
        move |(mut responses, mut unpacker)| async move {
            let next = match unpacker.is_idle() {
                true => responses.next().await?,
                false => Ok(ConsumeResponse::default()),
            };
            Some((
                next.and_then(|response| unpacker.shape(response, format)),
                (responses, unpacker),
            ))
        },
    )
}
