//! A Produce stream, between its connection and the core.

use std::{convert::Infallible, future::pending, pin::pin};

use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use prost::Message as _;
use spanmq_api::{
    Error,
    v1::{Message, Outcome, ProduceRequest, ProduceResponse, PublishResponse},
};
use spanmq_engine::{ClientId, Input};
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::broker::{Origin, unreadable};
use crate::shell::{
    handle::{Command, Handle},
    outlets::{Gate, Outlet, Presence, cut_short},
    port::tokens::{EXPIRED, GRACE, Term},
};

/// Requests that are already waiting are joined, up to this.
const JOINED_BYTES: usize = 128 << 10;

/// `once` is for a unary call, whose caller could not repeat it safely.
pub fn serve(
    handle: &Handle,
    Origin { address, bearer }: Origin,
    once: bool,
    requests: impl Stream<Item = Result<ProduceRequest, Status>> + Send + 'static,
) -> impl Stream<Item = Result<ProduceResponse, Error>> + Send + 'static {
    let presence = Presence::new(handle, bearer.as_ref());
    let client = presence.client;
    let (responses, outgoing) = mpsc::unbounded_channel();
    let gate = watch::Sender::new(Gate { room: 1, waiting: 0 });
    let outlet = Outlet::Producer { responses, gate: gate.clone() };
    let input = Input::ProducerConnected { client, address };
    handle.notify(Command::Open { client, outlet, input, once });
    let reader = match bearer.map(Term::new) {
        Some(term) => {
            tokio::spawn(read_within(term, handle.clone(), client, requests, gate.clone()))
        }
        None => tokio::spawn(read(handle.clone(), client, requests, gate.clone())),
    };
    let held = (presence, AbortOnDropHandle::new(reader));
    UnboundedReceiverStream::new(outgoing).inspect(move |response| {
        let _held = &held;
        if let Ok(response) = response {
            Gate::update(&gate, |gate| gate.waiting -= response.encoded_len());
        }
    })
}

/// Reads for as long as the stream has a good token. It then ends after the outcomes that it is
/// owed, or without those that take too long, as for a full queue.
async fn read_within(
    term: Term,
    handle: Handle,
    client: ClientId,
    requests: impl Stream<Item = Result<ProduceRequest, Status>>,
    gate: watch::Sender<Gate>,
) {
    let requests = requests.map_ok(|mut request| {
        term.offer(std::mem::take(&mut request.access_token));
        request
    });
    let reading = read(handle.clone(), client, requests, gate).then(|()| pending::<Infallible>());
    let error = tokio::select! {
        biased;
        error = term.ended(&handle) => Some(error),
        never = reading => match never {},
    };
    handle.notify(Command::Input(Input::ProducerFinished { client, error }));
    sleep(GRACE).await;
    handle.notify(Command::Dismiss { client, why: EXPIRED });
}

async fn read(
    handle: Handle,
    client: ClientId,
    requests: impl Stream<Item = Result<ProduceRequest, Status>>,
    gate: watch::Sender<Gate>,
) {
    let (mut requests, mut opened) = (pin!(requests.peekable()), gate.subscribe());
    let error = loop {
        let _ = opened.wait_for(Gate::is_open).await.map(drop);
        let mut request = match requests.next().await {
            Some(Ok(request)) => request,
            Some(Err(status)) => break Some(unreadable(&status)),
            None => break None,
        };
        let mut bytes = request.encoded_len();
        // A stub often sends one message a request; joined, they travel as one batch.
        while bytes < JOINED_BYTES
            && is_plain(&request)
            && let Some(Some(Ok(next))) =
                requests.as_mut().next_if(|next| next.as_ref().is_ok_and(is_plain)).now_or_never()
        {
            bytes += next.encoded_len();
            request.messages.extend(next.messages);
        }
        Gate::update(&gate, |gate| gate.waiting += bytes);
        let input = Input::Produce { client, request: request.into() };
        handle.send(Command::Produce { client, bytes, input }).await;
    };
    handle.notify(Command::Input(Input::ProducerFinished { client, error }));
}

fn is_plain(request: &ProduceRequest) -> bool {
    !request.messages.is_empty()
        && request.open.is_none()
        && request.batches.is_empty()
        && request.quit.is_none()
}

/// A stream of one message.
pub async fn publish(
    handle: &Handle,
    origin: Origin,
    message: Message,
) -> Result<PublishResponse, Error> {
    let request = ProduceRequest { messages: vec![message], ..ProduceRequest::default() };
    let mut responses = pin!(serve(handle, origin, true, stream::iter([Ok(request)])));
    let outcome =
        responses.next().await.transpose()?.and_then(|mut response| response.outcomes.pop());
    let outcome = outcome.ok_or_else(|| cut_short("the broker ended the call", true))?;
    let Outcome { id, duplicate, refusal, .. } = outcome;
    refusal.map_or(Ok(PublishResponse { id, duplicate }), |refusal| Err(refusal.into()))
}
