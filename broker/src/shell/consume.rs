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
    message_id, packed,
    v1::{ConsumeRequest, ConsumeResponse, Delivery, DeliveryBatch},
};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tonic::Streaming;

use super::{
    clients::{Outlet, Presence, Responses},
    front::unreadable,
    handle::{Command, Handle},
};
use crate::core::{ClientId, Input, UNDRAINED_BYTES, timestamp};

/// Unpacking makes small messages much larger, so one response may become several of this size.
const UNPACKED_BYTES: usize = 256 << 10;
/// An allowance for a delivery's fields, bar its destination, properties and body.
const DELIVERY_OVERHEAD_BYTES: usize = 128;

/// How the consumer asked for its deliveries.
#[derive(Clone, Copy, Default)]
struct Format {
    packed: bool,
    max_response_bytes: usize,
}

struct Writer {
    presence: Presence,
    _reader: AbortOnDropHandle<()>,
    format: Arc<OnceLock<Format>>,
    outgoing: mpsc::UnboundedReceiver<Result<ConsumeResponse, Error>>,
    to_unpack: VecDeque<DeliveryBatch>,
    drained_bytes: usize,
}

pub fn serve(
    handle: &Handle,
    address: String,
    requests: Streaming<ConsumeRequest>,
) -> impl Stream<Item = Result<ConsumeResponse, Error>> + Send + 'static {
    let (presence, format) = (Presence::new(handle), Arc::new(OnceLock::new()));
    let (responses, outgoing) = mpsc::unbounded_channel();
    let reader =
        read(handle.clone(), presence.client, address, requests, responses, format.clone());
    let writer = Writer {
        presence,
        _reader: AbortOnDropHandle::new(tokio::spawn(reader)),
        format,
        outgoing,
        to_unpack: VecDeque::new(),
        drained_bytes: 0,
    };
    stream::unfold(writer, |mut writer| async move { Some((writer.next().await?, writer)) })
}

async fn read(
    handle: Handle,
    client: ClientId,
    address: String,
    mut requests: Streaming<ConsumeRequest>,
    responses: Responses<ConsumeResponse>,
    format: Arc<OnceLock<Format>>,
) {
    let mut request = match requests.message().await {
        Ok(request) => request.unwrap_or_default(),
        Err(status) => return drop(responses.send(Err(unreadable(&status)))),
    };
    let Some(subscribe) = request.subscribe.take() else {
        let error = Error::new(Reason::InvalidRequest, "the first request must set `subscribe`");
        return drop(responses.send(Err(error)));
    };
    let declared = usize::try_from(subscribe.max_response_bytes).unwrap_or(usize::MAX);
    let max_response_bytes = declared.max(DEFAULT_RESPONSE_BYTES);
    let _ = format.set(Format { packed: subscribe.packed, max_response_bytes });
    let failures = responses.downgrade();
    let input = Input::ConsumerConnected { client, address, subscribe: subscribe.into() };
    handle.send(Command::Open { client, outlet: Outlet::Consumer(responses), input }).await;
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
            response = match self.outgoing.recv().await? {
                Ok(response) => response,
                Err(error) => return Some(Err(error)),
            };
            self.note_drained(response.encoded_len());
        }
        let format = self.format.get().copied().unwrap_or_default();
        if !format.packed {
            self.to_unpack.extend(response.batches.drain(..));
            response.deliveries = unpack(&mut self.to_unpack);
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
    fn note_drained(&mut self, bytes: usize) {
        self.drained_bytes += bytes;
        if self.drained_bytes >= UNDRAINED_BYTES / 8 {
            let (client, bytes) = (self.presence.client, std::mem::take(&mut self.drained_bytes));
            self.presence.handle.notify(Command::Input(Input::Drained { client, bytes }));
        }
    }
}

/// Takes one response's worth of deliveries off the batches.
fn unpack(batches: &mut VecDeque<DeliveryBatch>) -> Vec<Delivery> {
    let (mut deliveries, mut bytes) = (Vec::new(), 0);
    while let Some(batch) = batches.front_mut() {
        let Some(item) = packed::items(&batch.packed).next() else {
            batches.pop_front();
            continue;
        };
        bytes += item.packed_len + batch.destination.len() + DELIVERY_OVERHEAD_BYTES;
        if bytes > UNPACKED_BYTES && !deliveries.is_empty() {
            break;
        }
        // The producer's broker has checked them.
        let properties = item.decode_properties().unwrap_or_default();
        let (body_len, packed_len) = (item.body.len(), item.packed_len);
        deliveries.push(Delivery {
            id: message_id(batch.series, batch.first_sequence),
            destination: batch.destination.clone(),
            body: batch.packed.split_to(packed_len).split_off(packed_len - body_len),
            headers: properties.headers,
            options: properties.options,
            transient: batch.transient,
            published_at: Some(timestamp(batch.published_at_ms)),
            token: String::new(),
            redelivered: batch.redelivered,
            delivery_count: batch.delivery_count,
        });
        batch.first_sequence = batch.first_sequence.wrapping_add(1);
    }
    deliveries
}
