//! A Consume stream, between its connection and the core.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
};

use futures::{Stream, stream};
use prost::Message;
use spanmq_api::{
    Error, Reason,
    limits::DEFAULT_RESPONSE_BYTES,
    v1::{ConsumeRequest, ConsumeResponse, DeliveryBatch},
};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tonic::Streaming;

use super::{
    clients::{Outlet, Presence, Responses},
    front::unreadable,
    handle::{Command, Handle},
    unpack::unpack,
};
use crate::{
    core::{Input, UNDRAINED_BYTES},
    invalid::invalid,
};

/// Unpacking makes small messages much larger, so one response may become several of this size.
const UNPACKED_BYTES: usize = 256 << 10;

/// How the consumer asked for its deliveries.
#[derive(Clone, Copy, Default)]
struct Format {
    packed: bool,
    max_response_bytes: usize,
}

struct Writer {
    /// The reader holds it too, so that the core hears of a client's end after all its requests.
    presence: Arc<Presence>,
    _reader: AbortOnDropHandle<()>,
    format: Arc<OnceLock<Format>>,
    outgoing: mpsc::UnboundedReceiver<Result<(ConsumeResponse, u64), Error>>,
    to_unpack: VecDeque<DeliveryBatch>,
    drained_cost: u64,
}

pub fn serve(
    handle: &Handle,
    address: String,
    requests: Streaming<ConsumeRequest>,
) -> impl Stream<Item = Result<ConsumeResponse, Error>> + Send + 'static {
    let (presence, format) = (Arc::new(Presence::new(handle)), Arc::new(OnceLock::new()));
    let (responses, outgoing) = mpsc::unbounded_channel();
    let reader = read(presence.clone(), address, requests, responses, format.clone());
    let writer = Writer {
        presence,
        _reader: AbortOnDropHandle::new(tokio::spawn(reader)),
        format,
        outgoing,
        to_unpack: VecDeque::new(),
        drained_cost: 0,
    };
    stream::unfold(writer, |mut writer| async move { Some((writer.next().await?, writer)) })
}

async fn read(
    presence: Arc<Presence>,
    address: String,
    mut requests: Streaming<ConsumeRequest>,
    responses: Responses<(ConsumeResponse, u64)>,
    format: Arc<OnceLock<Format>>,
) {
    let (handle, client) = (&presence.handle, presence.client);
    let mut request = match requests.message().await {
        Ok(request) => request.unwrap_or_default(),
        Err(status) => return drop(responses.send(Err(unreadable(&status)))),
    };
    let Some(subscribe) = request.subscribe.take() else {
        let error = invalid("the first request must set `subscribe`");
        return drop(responses.send(Err(error)));
    };
    let declared = usize::try_from(subscribe.max_response_bytes).unwrap_or(usize::MAX);
    let max_response_bytes = declared.max(DEFAULT_RESPONSE_BYTES);
    let _ = format.set(Format { packed: subscribe.packed, max_response_bytes });
    let failures = responses.downgrade();
    let input = Input::ConsumerConnected { client, address, subscribe: subscribe.into() };
    handle
        .send(Command::Open { client, outlet: Outlet::Consumer(responses), input, once: false })
        .await;
    loop {
        if request != ConsumeRequest::default() {
            handle.send(Command::Input(Input::Consume { client, request: request.into() })).await;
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
}

impl Writer {
    async fn next(&mut self) -> Option<Result<ConsumeResponse, Error>> {
        let mut response = ConsumeResponse::default();
        if self.to_unpack.is_empty() {
            let cost;
            (response, cost) = match self.outgoing.recv().await? {
                Ok(response) => response,
                Err(error) => return Some(Err(error)),
            };
            self.note_drained(cost);
        }
        let format = self.format.get().copied().unwrap_or_default();
        if !format.packed {
            self.to_unpack.extend(response.batches.drain(..));
            response.deliveries = unpack(&mut self.to_unpack, UNPACKED_BYTES);
        }
        let bytes = response.encoded_len();
        if bytes > format.max_response_bytes {
            let message = format!(
                "a delivery has {bytes} bytes and this consumer reads {}; raise max_response_bytes",
                format.max_response_bytes
            );
            return Some(Err(Error::new(Reason::ResponseTooLarge, message)));
        }
        Some(Ok(response))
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
