//! A Consume stream, between its connection and the engine.

use std::{mem::take, sync::Arc};

use futures::{FutureExt, StreamExt, channel::mpsc, future::OptionFuture};
use spanmq_api::{Error, budget::Reserved, v1::ConsumeRequest};
use spanmq_engine::{Input, UNDRAINED_BYTES};
use spanmq_front::{Deliveries, Messages, Outgoing, first_request};
use tokio_util::sync::CancellationToken;

use super::session::Session;
use crate::{
    auth::StreamToken,
    inbox::{Command, Responder, Responses},
};

type Requests = Messages<Reserved<ConsumeRequest>>;
type Failures = mpsc::UnboundedSender<Result<Outgoing, Error>>;

pub fn open(session: Session, requests: Requests) -> Deliveries {
    let (session, (responses, outgoing)) = (Arc::new(session), mpsc::unbounded());
    let gone = session.caller.bearer.as_ref().map(|_| CancellationToken::new());
    // It reads to the end, so that the last acknowledgements of a client that has gone count.
    tokio::spawn(read(session.clone(), requests, responses, gone.clone()));
    let (gone, mut drained_cost) = (gone.map(CancellationToken::drop_guard), 0);
    let on_written = move |cost| {
        let _held = &gone;
        drained_cost += cost;
        // The engine is told in steps, so that a single message does not wake it twice.
        if drained_cost >= UNDRAINED_BYTES / 8 {
            session
                .notify(Input::Drained { client: session.client, cost: take(&mut drained_cost) });
        }
    };
    Deliveries { responses: outgoing.boxed(), on_written: Box::new(on_written) }
}

/// All that it does besides waiting is boxed, so that an idle stream keeps no room for that.
async fn read(
    session: Arc<Session>,
    mut requests: Requests,
    failures: Failures,
    gone: Option<CancellationToken>,
) {
    let token = session.token().map(Box::new);
    let (session, token) = (&*session, token.as_deref());
    if let Err(error) = subscribe(session, token, &mut requests, &failures).boxed().await {
        return Responses(failures).send(Err(error));
    }
    let expire = token
        .zip(gone)
        .map(move |(token, gone)| gone.run_until_cancelled_owned(expire(session, token)).boxed());
    let forward_all = async {
        loop {
            let forwarding = match requests.next().await {
                Some(Ok(request)) => forward(session, token, request).boxed(),
                Some(Err(error)) => return failures.unbounded_send(Err(error)).unwrap_or(()),
                None => return,
            };
            forwarding.await;
        }
    };
    tokio::join!(OptionFuture::from(expire), forward_all);
}

async fn expire(session: &Session, token: &StreamToken) {
    session.notify(Input::TokenEnded { client: session.client, error: token.ended().await });
}

async fn subscribe(
    session: &Session,
    token: Option<&StreamToken>,
    requests: &mut Requests,
    responses: &Failures,
) -> Result<(), Error> {
    let (subscribe, rest) = first_request(requests).await?;
    session.check_token()?;
    let (client, address) = (session.client, session.caller.address.clone());
    let input = Input::ConsumerConnected { client, address, subscribe: subscribe.into() };
    let responder = Responder::Consumer(Responses(responses.clone()));
    session.engine.send(session.open(responder, input, false)).await;
    forward(session, token, rest).await;
    Ok(())
}

async fn forward(
    session: &Session,
    token: Option<&StreamToken>,
    request: Reserved<ConsumeRequest>,
) {
    let Reserved { value: mut request, memory } = request.map(Box::new);
    let newer = take(&mut request.access_token);
    if let Some(token) = token {
        token.offer(newer);
    }
    if *request != ConsumeRequest::default() {
        let input = Input::Consume { client: session.client, request };
        session.engine.send_with(Command::Input(input), Some(memory)).await;
    }
}
