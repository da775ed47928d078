//! A Produce stream, between its connection and the engine.

use std::{pin::pin, sync::Arc};

use futures::{FutureExt, Stream, StreamExt, TryStreamExt, channel::mpsc};
use prost::Message as _;
use spanmq_api::{
    Error, Reason,
    budget::Reserved,
    v1::{Outcome, ProduceRequest, ProduceResponse, PublishRequest, PublishResponse, Quit},
};
use spanmq_engine::Input;
use spanmq_front::Messages;
use tokio::{
    sync::oneshot,
    time::{sleep, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use super::session::Session;
use crate::{
    auth::{EXPIRED, GRACE, StreamToken},
    inbox::{Command, ReadWindow, Responder, Responses, cut_short},
};

pub fn open(
    session: Session,
    requests: Messages<Reserved<ProduceRequest>>,
) -> Messages<ProduceResponse> {
    let (client, address) = (session.client, session.caller.address.clone());
    let ((responses, outgoing), window) = (mpsc::unbounded(), ReadWindow::new());
    let responder = Responder::Producer(Responses(responses), window.clone());
    let input = Input::ProducerConnected { client, address };
    session.engine.notify(session.open(responder, input, false));
    let session = Arc::new(session);
    let reader = match session.token() {
        Some(token) => tokio::spawn(read_within(token, session.clone(), requests, window.clone())),
        None => tokio::spawn(read(session.clone(), requests, window.clone())),
    };
    let held = (session, AbortOnDropHandle::new(reader));
    let responses = outgoing.map_ok(move |response| {
        let _held = &held;
        window.update(|it| it.waiting -= response.encoded_len());
        *response
    });
    responses.boxed()
}

/// Reads for as long as the stream has a good token. It then ends after the outcomes that it is
/// owed, or without those that take too long, as for a full queue.
async fn read_within(
    token: StreamToken,
    session: Arc<Session>,
    requests: Messages<Reserved<ProduceRequest>>,
    window: ReadWindow,
) {
    let requests = requests.map_ok(|mut request| {
        token.offer(std::mem::take(&mut request.value.access_token));
        request
    });
    let error = tokio::select! {
        biased;
        error = token.ended() => Some(error),
        // The token can still end while outcomes are owed.
        () = read(session.clone(), requests, window).then(|()| std::future::pending()) => None,
    };
    session.notify(Input::ProducerFinished { client: session.client, error });
    sleep(GRACE).await;
    session.engine.notify(Command::Dismiss { client: session.client, why: EXPIRED });
}

async fn read(
    session: Arc<Session>,
    requests: impl Stream<Item = Result<Reserved<ProduceRequest>, Error>>,
    window: ReadWindow,
) {
    let (client, mut requests) = (session.client, pin!(requests));
    let mut opened = window.0.subscribe();
    let error = loop {
        let _ = opened.wait_for(|it| it.is_open()).await.map(drop);
        let Reserved { value: request, memory } = match requests.next().await {
            Some(Ok(request)) => request,
            Some(Err(error)) => break Some(error),
            None => break None,
        };
        let bytes = request.encoded_len();
        window.update(|it| it.waiting += bytes);
        let input = Input::Produce { client, request: request.into() };
        session.engine.send_with(Command::Produce { client, bytes, input }, Some(memory)).await;
    };
    session.notify(Input::ProducerFinished { client, error });
}

/// To the engine it is a stream of one message. It needs no task and no window.
pub async fn publish(
    session: Session,
    request: Reserved<PublishRequest>,
) -> Result<PublishResponse, Error> {
    session.check_token()?;
    let (client, address) = (session.client, session.caller.address.clone());
    let (messages, quit) = (vec![request.value.message.unwrap_or_default()], Some(Quit::default()));
    let (alone, (sender, reply)) =
        (ProduceRequest { messages, quit, ..Default::default() }, oneshot::channel());
    let input = Input::ProducerConnected { client, address };
    session.engine.notify(session.open(Responder::Publish(sender), input, true));
    let answer = async {
        let input = Input::Produce { client, request: alone.into() };
        session.engine.send_with(Command::Input(input), Some(request.memory)).await;
        session.wait_for(reply, GRACE).await.transpose()
    };
    let response = match session.caller.deadline {
        None => answer.await?,
        Some(deadline) => timeout_at(deadline, answer).await.map_err(|_| {
            let message = "the message may or may not have been published: it was not confirmed \
                           by the call's deadline; a repeat is safe only with an idempotency key";
            Error::new(Reason::OutcomeUnknown, message)
        })??,
    };
    let outcome = response.and_then(|mut response| response.outcomes.pop());
    match outcome.ok_or_else(|| cut_short("the broker ended the call", true))? {
        Outcome { refusal: Some(refusal), .. } => Err(refusal.into()),
        Outcome { id, duplicate, .. } => Ok(PublishResponse { id, duplicate }),
    }
}
