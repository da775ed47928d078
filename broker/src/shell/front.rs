//! The `Broker` gRPC service.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex, PoisonError},
};

use foldhash::HashMap;
use futures::{Stream, StreamExt, stream::BoxStream};
use spanmq_api::{
    Error, Reason,
    limits::{MAX_FRAME_BYTES, MAX_STREAMS},
    v1::{self, broker_server::Broker},
};
use tonic::{Code, Request, Response, Status, Streaming};

use super::{
    consume,
    handle::Handle,
    home_call::{call, deliveries, mismatched},
    produce,
};
use crate::{
    invalid::invalid,
    relay::{Call, Reply},
};

/// Keeps a response of small messages under what generated stubs read.
const MAX_RECEIVED: u32 = 1_000;

type Answer<T> = Result<Response<T>, Status>;
type StreamCounts = Arc<Mutex<HashMap<Option<SocketAddr>, u32>>>;

pub struct Front {
    handle: Handle,
    streams: StreamCounts,
}

/// One of a connection's streams, for as long as it lives.
struct Seat {
    streams: StreamCounts,
    connection: Option<SocketAddr>,
}

impl Seat {
    fn address(&self) -> String {
        self.connection.map(|address| address.to_string()).unwrap_or_default()
    }

    fn hold<T>(
        self,
        responses: impl Stream<Item = Result<T, Error>> + Send + 'static,
    ) -> Response<BoxStream<'static, Result<T, Status>>> {
        let responses = responses.map(move |response| {
            let _seat = &self;
            response.map_err(Status::from)
        });
        Response::new(responses.boxed())
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut streams = self.streams.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(count) = streams.remove(&self.connection).filter(|count| *count > 1) {
            streams.insert(self.connection, count - 1);
        }
    }
}

impl Front {
    pub fn new(handle: Handle) -> Self {
        Self { handle, streams: StreamCounts::default() }
    }

    fn seat<T>(&self, request: &Request<T>) -> Result<Seat, Error> {
        let connection = request.remote_addr();
        let mut streams = self.streams.lock().unwrap_or_else(PoisonError::into_inner);
        let count = streams.entry(connection).or_default();
        if *count == MAX_STREAMS {
            let message = format!("this connection has its limit of {MAX_STREAMS} streams");
            return Err(Error::new(Reason::LimitReached, message));
        }
        *count += 1;
        Ok(Seat { streams: self.streams.clone(), connection })
    }
}

/// Why a request could not be read. If the client has gone, nobody will see it.
pub fn unreadable(status: &Status) -> Error {
    match status.code() {
        Code::OutOfRange => Error::new(
            Reason::BodyTooLarge,
            format!("a request is over {MAX_FRAME_BYTES} bytes, and so over limits.maxBodyBytes"),
        ),
        _ => invalid(format!("a request is malformed: {}", status.message())),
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
        let seat = self.seat(&request)?;
        let responses = produce::serve(&self.handle, seat.address(), false, request.into_inner());
        Ok(seat.hold(responses))
    }

    async fn consume(
        &self,
        request: Request<Streaming<v1::ConsumeRequest>>,
    ) -> Answer<Self::ConsumeStream> {
        let seat = self.seat(&request)?;
        let responses = consume::serve(&self.handle, seat.address(), request.into_inner());
        Ok(seat.hold(responses))
    }

    async fn publish(&self, request: Request<v1::PublishRequest>) -> Answer<v1::PublishResponse> {
        let seat = self.seat(&request)?;
        let message = request.into_inner().message.unwrap_or_default();
        let id = produce::publish(&self.handle, seat.address(), message).await?;
        Ok(Response::new(v1::PublishResponse { id }))
    }

    async fn receive(
        &self,
        mut request: Request<v1::ReceiveRequest>,
    ) -> Answer<v1::ReceiveResponse> {
        let _seat = self.seat(&request)?;
        request.get_mut().max_messages = request.get_ref().max_messages.min(MAX_RECEIVED);
        let Reply::Received(batches) = call(&self.handle, request, Call::Receive).await? else {
            return Err(mismatched());
        };
        Ok(Response::new(v1::ReceiveResponse { deliveries: deliveries(batches) }))
    }

    async fn ack(&self, request: Request<v1::AckRequest>) -> Answer<v1::AckResponse> {
        let _seat = self.seat(&request)?;
        call(&self.handle, request, Call::Ack).await?;
        Ok(Response::new(v1::AckResponse {}))
    }

    async fn nack(&self, request: Request<v1::NackRequest>) -> Answer<v1::NackResponse> {
        let _seat = self.seat(&request)?;
        call(&self.handle, request, Call::Nack).await?;
        Ok(Response::new(v1::NackResponse {}))
    }

    async fn commit(&self, request: Request<v1::CommitRequest>) -> Answer<v1::CommitResponse> {
        let _seat = self.seat(&request)?;
        let Reply::Committed(response) = call(&self.handle, request, Call::Commit).await? else {
            return Err(mismatched());
        };
        Ok(Response::new(response))
    }
}
