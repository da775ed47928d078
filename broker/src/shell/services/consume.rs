//! A Consume stream, between its connection and the core.

use std::sync::{Arc, OnceLock};

use futures::{Stream, stream};
use spanmq_api::{
    Error,
    checks::invalid,
    v1::{ConsumeRequest, ConsumeResponse, Subscribe},
};
use spanmq_engine::{Input, UNDRAINED_BYTES};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tonic::Streaming;

use super::{
    broker::{Origin, unreadable},
    unpack::{Format, Unpacker},
};
use crate::shell::{
    handle::{Command, Handle, unavailable},
    outlets::{Outlet, Presence, Responses},
    port::tokens::{Bearer, EXPIRED, Term},
};

struct Writer {
    /// The reader holds it too, so that the core hears of a client's end after all its requests.
    presence: Arc<Presence>,
    _reader: AbortOnDropHandle<()>,
    format: Arc<OnceLock<Format>>,
    outgoing: mpsc::UnboundedReceiver<Result<(ConsumeResponse, u64), Error>>,
    unpacker: Unpacker,
    drained_cost: u64,
}

pub fn serve(
    handle: &Handle,
    origin: Origin,
    requests: Streaming<ConsumeRequest>,
) -> impl Stream<Item = Result<ConsumeResponse, Error>> + Send + 'static {
    let presence = Arc::new(Presence::new(handle, origin.bearer.as_ref()));
    let format = Arc::new(OnceLock::new());
    let (responses, outgoing) = mpsc::unbounded_channel();
    let reader = read(presence.clone(), origin, requests, responses, format.clone());
    let writer = Writer {
        presence,
        _reader: AbortOnDropHandle::new(tokio::spawn(reader)),
        format,
        outgoing,
        unpacker: Unpacker::default(),
        drained_cost: 0,
    };
    stream::unfold(writer, |mut writer| async move { Some((writer.next().await?, writer)) })
}

/// The subscription, and the rest of the request that has it.
pub async fn first_request(
    requests: &mut Streaming<ConsumeRequest>,
) -> Result<(Subscribe, ConsumeRequest), Error> {
    let first = requests.message().await.map_err(|status| unreadable(&status))?;
    let mut request = first.unwrap_or_default();
    let subscribe = request.subscribe.take();
    Ok((subscribe.ok_or_else(|| invalid("the first request must set `subscribe`"))?, request))
}

async fn read(
    presence: Arc<Presence>,
    Origin { address, bearer }: Origin,
    mut requests: Streaming<ConsumeRequest>,
    responses: Responses<(ConsumeResponse, u64)>,
    format: Arc<OnceLock<Format>>,
) {
    let (handle, client) = (&presence.handle, presence.client);
    let (subscribe, mut request) = match first_request(&mut requests).await {
        Ok(first) => first,
        Err(error) => return drop(responses.send(Err(error))),
    };
    if bearer.as_ref().is_some_and(Bearer::has_expired) {
        return drop(responses.send(Err(unavailable(EXPIRED))));
    }
    let _ = format.set(Format::of(&subscribe));
    let failures = responses.downgrade();
    let input = Input::ConsumerConnected { client, address, subscribe: subscribe.into() };
    handle
        .send(Command::Open { client, outlet: Outlet::Consumer(responses), input, once: false })
        .await;
    let term = bearer.map(Term::new);
    let expire = async {
        let Some(term) = &term else { return };
        let error = term.ended(handle).await;
        handle.notify(Command::Input(Input::TokenEnded { client, error }));
    };
    let forward = async {
        loop {
            let token = std::mem::take(&mut request.access_token);
            if let Some(term) = &term {
                term.offer(token);
            }
            if request != ConsumeRequest::default() {
                handle
                    .send(Command::Input(Input::Consume { client, request: request.into() }))
                    .await;
            }
            request = match requests.message().await {
                Ok(Some(request)) => request,
                Ok(None) => return,
                Err(status) => {
                    if let Some(responses) = failures.upgrade() {
                        let _ = responses.send(Err(unreadable(&status)));
                    }
                    return;
                }
            };
        }
    };
    tokio::join!(expire, forward);
}

impl Writer {
    async fn next(&mut self) -> Option<Result<ConsumeResponse, Error>> {
        let mut response = ConsumeResponse::default();
        if self.unpacker.is_idle() {
            let cost;
            (response, cost) = match self.outgoing.recv().await? {
                Ok(response) => response,
                Err(error) => return Some(Err(error)),
            };
            self.note_drained(cost);
        }
        Some(self.unpacker.shape(response, self.format.get().copied().unwrap_or_default()))
    }

    /// The core is told in steps, so that a single message does not wake it twice.
    fn note_drained(&mut self, cost: u64) {
        self.drained_cost += cost;
        if self.drained_cost >= UNDRAINED_BYTES / 8 {
            let (client, cost) = (self.presence.client, std::mem::take(&mut self.drained_cost));
            self.presence.handle.notify(Command::Input(Input::Drained { client, cost }));
        }
    }
}
