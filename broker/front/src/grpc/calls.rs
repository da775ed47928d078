//! Carries each gRPC call to the [`Backend`](crate::Backend), and its answers back.

use std::{
    future::poll_fn,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture, stream};
use h2::{RecvStream, server::SendResponse};
use prost::{DecodeError, Message};
use spanmq_api::{
    Error,
    budget::Reserved,
    checks::invalid,
    framing::Framed,
    v1::{ConsumeRequest, ProduceResponse},
};
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{
    codegen::http::{Request, request::Parts},
    service::Routes,
};

use super::{
    guard, gzip, library,
    requests::Requests,
    responses::{Chunk, Encoded, Gone, Responses, SendRoom, encoded, refuse},
    schema::{Kind, Method},
};
use crate::{
    backend::{Caller, Deliveries, Messages, Outgoing},
    call::Decoder,
    on_wake::Gate,
    port::{Accounts, ConnectionInfo, Port},
    unpack::{Format, in_format},
};

/// How much of a stream is read ahead of its backend, so that it can join small requests.
const READ_AHEAD_BYTES: usize = 128 << 10;
/// What a request takes beside its bytes, while it waits there.
const REQUEST_OVERHEAD_BYTES: usize = 512;

pub struct Services {
    pub port: Arc<Port>,
    accounts: Arc<Accounts>,
    library: Routes,
}

/// A call that has been let in.
struct Exchange<'a> {
    port: &'a Port,
    room: &'a SendRoom,
    caller: Caller,
    is_gzip: bool,
    requests: Requests<'a>,
    respond: SendResponse<Chunk>,
}

impl Services {
    pub fn new(port: Arc<Port>, accounts: Arc<Accounts>, library: Routes) -> Self {
        Self { port, accounts, library }
    }

    pub async fn answer(
        &self,
        connection: &ConnectionInfo,
        room: &SendRoom,
        request: Request<RecvStream>,
        respond: SendResponse<Chunk>,
    ) {
        let (port, (head, body)) = (&*self.port, request.into_parts());
        let method = Method::at(head.uri.path());
        let admitted = guard::admit((port, &self.accounts), connection, method, &head).await;
        let ((caller, _permit), is_gzip) =
            match admitted.and_then(|it| Ok((it, gzip::is_used(&head.headers)?))) {
                Ok(admitted) => admitted,
                Err(error) => return refuse(respond, error),
            };
        let requests = Requests::new(port, method, is_gzip, caller.deadline, body);
        // Each kind is boxed, so that a call takes only the memory that its kind needs.
        self.run(method, head, Exchange { port, room, caller, is_gzip, requests, respond }).await;
    }

    fn run<'a>(&self, method: &Method, head: Parts, call: Exchange<'a>) -> BoxFuture<'a, ()> {
        match (method.kind, method.decoder) {
            (Kind::Produce, _) => call.produce().boxed(),
            (Kind::Consume, _) => call.consume().boxed(),
            (_, Some(decoder)) => call.unary(decoder).boxed(),
            (_, None) => call.of_library(self.library.clone(), head).boxed(),
        }
    }
}

fn decoded<T>(
    Reserved { value, memory }: Reserved<Bytes>,
    decode: impl FnOnce(Bytes) -> Result<T, DecodeError>,
) -> Result<Reserved<T>, Error> {
    Ok(Reserved { value: decode(value).map_err(malformed)?, memory })
}

fn malformed(cause: DecodeError) -> Error {
    invalid(format!("a request is malformed: {cause}"))
}

/// Decodes the whole, or else as many of the parts with these ends as are sound.
fn decode_longest<T>(
    whole: &Bytes,
    ends: impl Iterator<Item = usize>,
    decode: fn(Bytes) -> Result<T, DecodeError>,
) -> (Option<T>, Option<DecodeError>) {
    let error = match decode(whole.clone()) {
        Ok(value) => return (Some(value), None),
        Err(error) => error,
    };
    let mut start = 0;
    let sound = ends
        .take_while(|end| decode(whole.slice(std::mem::replace(&mut start, *end)..*end)).is_ok());
    (sound.last().and_then(|end| decode(whole.slice(..end)).ok()), Some(error))
}

/// The requests of a stream, and what reads them for as long as they are wanted.
fn read_ahead<T: Send + 'static>(
    mut requests: Requests,
    decode: fn(Bytes) -> Result<T, DecodeError>,
) -> (Messages<Reserved<T>>, impl Future<Output = ()>) {
    let (sender, receiver) = mpsc::unbounded_channel();
    let read = async move {
        let room = Arc::new(Semaphore::new(READ_AHEAD_BYTES));
        let read_all = async {
            while let Some(request) = requests.next().await? {
                let bytes = request.memory.bytes() + REQUEST_OVERHEAD_BYTES;
                let taken =
                    room.clone().try_acquire_many_owned(bytes.min(room.available_permits()) as u32);
                let Reserved { value: whole, memory } = request;
                // If one of several that were joined is malformed, those before it are still taken.
                let ends = requests.joined.iter().copied().chain([whole.len()]);
                let (value, error) = decode_longest(&whole, ends, decode);
                if let Some(value) = value {
                    let _ = sender.send(Box::new((Ok(Reserved { value, memory }), taken.ok())));
                }
                error.map_or(Ok(()), |cause| Err(malformed(cause)))?;
                drop(requests.hold_back(room.acquire()).await?);
            }
            Ok(())
        };
        tokio::select! {
            biased;
            () = sender.closed() => {}
            ended = read_all => {
                let _ = ended.map_err(|error| sender.send(Box::new((Err(error), None))));
            }
        }
    };
    (UnboundedReceiverStream::new(receiver).map(|boxed| boxed.0).boxed(), read)
}

/// Runs both sides of a stream. What a client sent before it left is still read.
async fn duplex(read: impl Future<Output = ()>, write: impl Future<Output = Result<(), Gone>>) {
    let mut read = std::pin::pin!(read.fuse());
    let written = {
        let mut write = std::pin::pin!(write);
        let (mut reading, mut writing) = (Gate::default(), Gate::default());
        poll_fn(|cx| {
            let _ = reading.poll(cx, |cx| read.poll_unpin(cx));
            writing.poll(cx, |cx| write.poll_unpin(cx))
        })
        .await
    };
    if written.is_err() && !futures::future::FusedFuture::is_terminated(&*read) {
        read.await;
    }
}

impl Exchange<'_> {
    async fn unary(self, decoder: Decoder) {
        let Self { port, room, caller, is_gzip, mut requests, mut respond } = self;
        let call = async {
            let request = decoded(requests.only().await?, decoder)?;
            port.backend.call(caller, request).await
        };
        let reply = tokio::select! {
            biased;
            reply = call => reply,
            _ = poll_fn(|cx| respond.poll_reset(cx)) => return,
        };
        match reply.map(|reply| Encoded::from(reply.framed())) {
            Err(error) => refuse(respond, error),
            Ok(reply) => {
                let Ok(responses) = Responses::begin(port, room, is_gzip, respond) else { return };
                let _ = responses.write(stream::iter([Ok(reply)]), drop).await;
            }
        }
    }

    async fn produce(self) {
        let Self { port, room, caller, is_gzip, requests, respond } = self;
        let (requests, read) = read_ahead(requests, Message::decode);
        let outcomes = match port.backend.clone().open_producer(caller, requests) {
            Ok(outcomes) => encoded(outcomes, |it: ProduceResponse| Framed::new(&it).into()),
            Err(error) => return refuse(respond, error),
        };
        let write =
            async { Responses::begin(port, room, is_gzip, respond)?.write(outcomes, drop).await };
        duplex(read, write).await;
    }

    async fn consume(self) {
        let Self { port, room, caller, is_gzip, requests, respond } = self;
        let ((requests, read), format) =
            (read_ahead(requests, ConsumeRequest::decode), Arc::new(OnceLock::new()));
        let asked_for = format.clone();
        let requests = requests.inspect_ok(move |request| {
            request.value.subscribe.iter().for_each(|it| _ = asked_for.set(Format::of(it)));
        });
        let Deliveries { responses, on_written } =
            match port.backend.clone().open_consumer(caller, requests.boxed()) {
                Ok(deliveries) => deliveries,
                Err(error) => return refuse(respond, error),
            };
        let encode = |Outgoing { response, cost, memory }| Encoded {
            framed: Framed::of_deliveries(*response),
            cost,
            memory,
        };
        let responses = encoded(in_format(responses, format, port.budget.clone()), encode);
        let write = async {
            Responses::begin(port, room, is_gzip, respond)?.write(responses, on_written).await
        };
        duplex(read, write).await;
    }

    async fn of_library(self, library: Routes, head: Parts) {
        let Self { port, room, is_gzip, requests, respond, .. } = self;
        let (requests, read) = read_ahead(requests, Ok);
        let write = async {
            match library::call(library, head, requests).await {
                Ok(responses) => {
                    Responses::begin(port, room, is_gzip, respond)?.write(responses, drop).await?
                }
                Err(status) => refuse(respond, status),
            }
            Ok(())
        };
        duplex(read, write).await;
    }
}
