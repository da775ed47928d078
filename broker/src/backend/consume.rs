//! A Consume stream, between its connection and the engine.

use std::{mem::take, sync::Arc};

use futures::{FutureExt, StreamExt, future::OptionFuture};
use spanmq_api::{budget::Reserved, v1::ConsumeRequest};
use spanmq_engine::{Input, UNDRAINED_BYTES};
use spanmq_front::{Deliveries, Messages, Outgoing, first_request};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;

use super::session::Session;
use crate::inbox::{Command, Responder, Responses};

pub fn open(session: Session, requests: Messages<Reserved<ConsumeRequest>>) -> Deliveries {
    let (session, (responses, outgoing)) = (Arc::new(session), mpsc::unbounded_channel());
    let (gone, mut drained_cost) = (CancellationToken::new(), 0);
    // It reads to the end, so that the last acknowledgements of a client that has gone count.
    tokio::spawn(read(session.clone(), requests, responses, gone.clone()));
    let gone = gone.drop_guard();
    let on_written = move |cost| {
        let _held = &gone;
        drained_cost += cost;
        // The engine is told in steps, so that a single message does not wake it twice.
        if drained_cost >= UNDRAINED_BYTES / 8 {
            session
                .notify(Input::Drained { client: session.client, cost: take(&mut drained_cost) });
        }
    };
    Deliveries {
        responses: UnboundedReceiverStream::new(outgoing).map(|it| *it).boxed(),
        on_written: Box::new(on_written),
    }
}

/// Hands the engine a stream's subscription, and gives the rest of the request that has it.
async fn subscribe(
    session: &Session,
    requests: &mut Messages<Reserved<ConsumeRequest>>,
    responses: Responses<Outgoing>,
) -> Option<Reserved<Box<ConsumeRequest>>> {
    let (Session { engine, caller, .. }, client) = (session, session.client);
    let first = first_request(requests).await;
    let (subscribe, request) = match first.and_then(|it| session.check_token().map(|()| it)) {
        Ok(first) => first,
        Err(error) => {
            let _ = responses.send(Err(error).into());
            return None;
        }
    };
    let (address, subscribe) = (caller.address.clone(), subscribe.into());
    let input = Input::ConsumerConnected { client, address, subscribe };
    engine.send(session.open(Responder::Consumer(responses), input, false)).await;
    Some(request.map(Box::new))
}

/// What it does only once, or only with a token, is boxed. An idle stream then has no room for that.
async fn read(
    session: Arc<Session>,
    mut requests: Messages<Reserved<ConsumeRequest>>,
    responses: Responses<Outgoing>,
    gone: CancellationToken,
) {
    let (engine, client, failures) = (&session.engine, session.client, responses.downgrade());
    let Some(mut next) = subscribe(&session, &mut requests, responses).boxed().await else {
        return;
    };
    let token = session.token().map(Box::new);
    let expire = token.as_ref().map(|token| {
        let expire =
            async { session.notify(Input::TokenEnded { client, error: token.ended().await }) };
        gone.run_until_cancelled(expire).boxed()
    });
    let forward = async {
        loop {
            let Reserved { value: mut request, memory } = next;
            let newer = take(&mut request.access_token);
            if let Some(token) = &token {
                token.offer(newer);
            }
            if *request != ConsumeRequest::default() {
                let input = Input::Consume { client, request };
                engine.send_with(Command::Input(input), Some(memory)).await;
            }
            next = match requests.next().await {
                Some(Ok(request)) => request.map(Box::new),
                Some(Err(error)) => {
                    return failures.upgrade().map_or((), |it| _ = it.send(Err(error).into()));
                }
                None => return,
            };
        }
    };
    tokio::join!(OptionFuture::from(expire), forward);
}
