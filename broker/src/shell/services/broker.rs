//! The `Broker` gRPC service.

use std::sync::Arc;

use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use spanmq_api::{
    Error, Reason,
    checks::invalid,
    v1::{self, broker_server::Broker},
};
use spanmq_engine::relay::{Call, Reply};
use tokio::time::timeout;
use tonic::{Request, Response, Status, Streaming};

use super::{
    consume,
    home_call::{call, deliveries, mismatched, time_to_answer},
    produce,
};
use crate::shell::{
    handle::Handle,
    port::{guard::Caller, tokens::Bearer},
};

/// Keeps a response of small messages under what generated stubs read.
const MAX_RECEIVED: u32 = 1_000;

type Answer<T> = Result<Response<T>, Status>;

pub struct Front(pub Handle);

/// Where a call comes from, and whose it is.
pub struct Origin {
    pub address: String,
    pub bearer: Option<Bearer>,
}

fn origin<T>(request: &Request<T>) -> Origin {
    let address = request.extensions().get::<Arc<Caller>>().map(|it| it.address.clone());
    Origin { address: address.unwrap_or_default(), bearer: request.extensions().get().cloned() }
}

fn streamed<T>(
    responses: impl Stream<Item = Result<T, Error>> + Send + 'static,
) -> Answer<BoxStream<'static, Result<T, Status>>> {
    Ok(Response::new(responses.map_err(Status::from).boxed()))
}

/// Why a request could not be read. If the client has gone, nobody will see it.
pub fn unreadable(status: &Status) -> Error {
    match status.details() {
        [] => invalid(format!("a request is malformed: {}", status.message())),
        _from_the_guard => status.clone().into(),
    }
}

#[tonic::async_trait]
impl Broker for Front {
    type ProduceStream = BoxStream<'static, Result<v1::ProduceResponse, Status>>;
    type ConsumeStream = BoxStream<'static, Result<v1::ConsumeResponse, Status>>;

    async fn produce(
        &self,
        request: Request<Streaming<v1::ProduceRequest>>,
    ) -> Answer<Self::ProduceStream> {
        streamed(produce::serve(&self.0, origin(&request), false, request.into_inner()))
    }

    async fn consume(
        &self,
        request: Request<Streaming<v1::ConsumeRequest>>,
    ) -> Answer<Self::ConsumeStream> {
        streamed(consume::serve(&self.0, origin(&request), request.into_inner()))
    }

    async fn publish(&self, request: Request<v1::PublishRequest>) -> Answer<v1::PublishResponse> {
        let (origin, time) = (origin(&request), time_to_answer(&request));
        let message = request.into_inner().message.unwrap_or_default();
        let publishing = produce::publish(&self.0, origin, message);
        let Some(time) = time else { return Ok(Response::new(publishing.await?)) };
        let outcome = timeout(time, publishing).await.map_err(|_| {
            let message = "the message may or may not have been published: it was not confirmed \
                           by the call's deadline; a repeat is safe only with an idempotency key";
            Error::new(Reason::OutcomeUnknown, message)
        })?;
        Ok(Response::new(outcome?))
    }

    async fn receive(
        &self,
        mut request: Request<v1::ReceiveRequest>,
    ) -> Answer<v1::ReceiveResponse> {
        request.get_mut().max_messages = request.get_ref().max_messages.min(MAX_RECEIVED);
        let Reply::Received(batches) = call(&self.0, request, Call::Receive).await? else {
            return Err(mismatched());
        };
        Ok(Response::new(v1::ReceiveResponse { deliveries: deliveries(batches) }))
    }

    async fn ack(&self, request: Request<v1::AckRequest>) -> Answer<v1::AckResponse> {
        call(&self.0, request, Call::Ack).await?;
        Ok(Response::new(v1::AckResponse {}))
    }

    async fn nack(&self, request: Request<v1::NackRequest>) -> Answer<v1::NackResponse> {
        call(&self.0, request, Call::Nack).await?;
        Ok(Response::new(v1::NackResponse {}))
    }

    async fn extend(&self, request: Request<v1::ExtendRequest>) -> Answer<v1::ExtendResponse> {
        call(&self.0, request, Call::Extend).await?;
        Ok(Response::new(v1::ExtendResponse {}))
    }

    async fn commit(&self, request: Request<v1::CommitRequest>) -> Answer<v1::CommitResponse> {
        let Reply::Committed(response) = call(&self.0, request, Call::Commit).await? else {
            return Err(mismatched());
        };
        Ok(Response::new(response))
    }
}
