//! The `Broker` and `Admin` gRPC services, over a [`Backend`].

use std::{
    error::Error as _,
    sync::{Arc, OnceLock},
};

use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use spanmq_api::{
    Error,
    checks::invalid,
    v1::{
        self, ConsumeRequest, ConsumeResponse, ProduceRequest, ProduceResponse,
        admin_server::Admin, broker_server::Broker,
    },
};
use tonic::{Request, Response, Status, Streaming};

use crate::{
    backend::{Backend, Caller},
    call::{Call, Reply},
    unpack::{Format, in_format},
    with_unary_calls,
};

type Answer<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub struct Services(pub Arc<dyn Backend>);

fn split<T>(request: Request<T>) -> (Caller, T) {
    let (_, mut extensions, message) = request.into_parts();
    (extensions.remove().unwrap_or_default(), message)
}

/// The requests of a stream, as [`Messages`](crate::Messages) describes them.
fn readable<T>(requests: Streaming<T>) -> impl Stream<Item = Result<T, Error>> {
    tokio_stream::StreamExt::map_while(requests, |read| match read {
        Ok(request) => Some(Ok(request)),
        // Only the guard's refusals have details.
        Err(status) if !status.details().is_empty() => Some(Err(status.into())),
        // The connection has gone.
        Err(status) if status.source().is_some() => None,
        Err(status) => Some(Err(invalid(format!("a request is malformed: {}", status.message())))),
    })
}

/// Implements a service from its unary calls, and any items that follow them.
macro_rules! service {
    ($service:ident { $($name:ident $method:ident($request:ident) -> $response:ident;)* } $($rest:tt)*) => {
        #[tonic::async_trait]
        impl $service for Services {
            $(async fn $method(&self, request: Request<v1::$request>) -> Answer<v1::$response> {
                let (caller, request) = split(request);
                match self.0.call(caller, Call::$name(request)).await? {
                    Reply::$name(response) => Ok(Response::new(response)),
                    _ => Err(Status::internal("the broker answered another question")),
                }
            })*
            $($rest)*
        }
    };
}

macro_rules! services {
    (broker $broker:tt admin $admin:tt) => {
        service!(Admin $admin);
        service!(Broker $broker
            type ProduceStream = BoxStream<'static, Result<ProduceResponse, Status>>;
            type ConsumeStream = BoxStream<'static, Result<ConsumeResponse, Status>>;

            async fn produce(
                &self,
                request: Request<Streaming<ProduceRequest>>,
            ) -> Answer<Self::ProduceStream> {
                let (caller, requests) = split(request);
                let responses = self.0.clone().open_producer(caller, readable(requests).boxed())?;
                Ok(Response::new(responses.map_err(Status::from).boxed()))
            }

            async fn consume(
                &self,
                request: Request<Streaming<ConsumeRequest>>,
            ) -> Answer<Self::ConsumeStream> {
                let ((caller, requests), format) = (split(request), Arc::new(OnceLock::new()));
                let asked_for = format.clone();
                let requests = readable(requests).inspect_ok(move |request| {
                    request.subscribe.iter().for_each(|it| _ = asked_for.set(Format::of(it)));
                });
                let responses = self.0.clone().open_consumer(caller, requests.boxed())?;
                Ok(Response::new(in_format(responses, format).map_err(Status::from).boxed()))
            }
        );
    };
}

with_unary_calls!(services);
