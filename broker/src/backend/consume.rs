//! A Consume stream, between its connection and the engine.

use std::{mem::take, sync::Arc};

use futures::{StreamExt, TryStreamExt};
use spanmq_api::v1::{ConsumeRequest, ConsumeResponse};
use spanmq_engine::{Input, UNDRAINED_BYTES};
use spanmq_front::{Messages, first_request};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::task::AbortOnDropHandle;

use super::session::Session;
use crate::inbox::{Command, Responder, Responses};

pub fn open(session: Session, requests: Messages<ConsumeRequest>) -> Messages<ConsumeResponse> {
    let (session, (responses, outgoing)) = (Arc::new(session), mpsc::unbounded_channel());
    let reader = read(session.clone(), requests, responses);
    let (reader, mut drained_cost) = (AbortOnDropHandle::new(tokio::spawn(reader)), 0);
    let responses = UnboundedReceiverStream::new(outgoing).map_ok(move |(response, cost)| {
        let _held = &reader;
        drained_cost += cost;
        // The engine is told in steps, so that a single message does not wake it twice.
        if drained_cost >= UNDRAINED_BYTES / 8 {
            session
                .notify(Input::Drained { client: session.client, cost: take(&mut drained_cost) });
        }
        response
    });
    responses.boxed()
}

async fn read(
    session: Arc<Session>,
    mut requests: Messages<ConsumeRequest>,
    responses: Responses<(ConsumeResponse, u64)>,
) {
    let (Session { engine, caller, .. }, client) = (&*session, session.client);
    let first = first_request(&mut requests).await;
    let (subscribe, mut request) = match first.and_then(|it| session.check_token().map(|()| it)) {
        Ok(first) => first,
        Err(error) => return drop(responses.send(Err(error))),
    };
    let (address, subscribe) = (caller.address.clone(), subscribe.into());
    let (failures, responder) = (responses.downgrade(), Responder::Consumer(responses));
    let input = Input::ConsumerConnected { client, address, subscribe };
    engine.send(session.open(responder, input, false)).await;
    let token = session.token();
    let expire = async {
        let Some(token) = &token else { return };
        session.notify(Input::TokenEnded { client, error: token.ended().await });
    };
    let forward = async {
        loop {
            let newer = take(&mut request.access_token);
            if let Some(token) = &token {
                token.offer(newer);
            }
            if request != ConsumeRequest::default() {
                let input = Input::Consume { client, request: request.into() };
                engine.send(Command::Input(input)).await;
            }
            request = match requests.next().await {
                Some(Ok(request)) => request,
                Some(Err(error)) => {
                    return failures.upgrade().map_or((), |it| _ = it.send(Err(error)));
                }
                None => return,
            };
        }
    };
    tokio::join!(expire, forward);
}
