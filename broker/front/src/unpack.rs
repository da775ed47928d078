//! Turns packed batches into the deliveries that plain stubs read.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
    task::{Poll, ready},
};

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use prost::Message;
use spanmq_api::{
    Error, Reason, Token,
    budget::{Budget, Holder},
    limits::DEFAULT_RESPONSE_BYTES,
    message_id, packed, timestamp,
    v1::{Delivery, DeliveryBatch, Subscribe},
};

use crate::backend::{Messages, Outgoing};

/// An allowance for a delivery's fields, bar its destination, properties and body.
const DELIVERY_OVERHEAD_BYTES: usize = 128;
/// Unpacking makes small messages much larger, so one response may become several. They are the
/// smaller, the less room the budget has.
const MIN_UNPACKED_BYTES: usize = 2 << 10;
const MAX_UNPACKED_BYTES: usize = 256 << 10;

/// How a consumer asked for its deliveries.
#[derive(Clone, Copy, Default)]
pub struct Format {
    packed: bool,
    max_response_bytes: usize,
}

impl Format {
    pub fn of(subscribe: &Subscribe) -> Self {
        let declared = usize::try_from(subscribe.max_response_bytes).unwrap_or(usize::MAX);
        Self { packed: subscribe.packed, max_response_bytes: declared.max(DEFAULT_RESPONSE_BYTES) }
    }
}

/// A consumer's responses in its format, which is known by the first of them. Batches stay packed
/// until the connection has room for them.
pub fn in_format(
    mut responses: Messages<Outgoing>,
    format: Arc<OnceLock<Format>>,
    budget: Budget,
) -> impl Stream<Item = Result<Outgoing, Error>> {
    // What is left of a response that becomes several. Its cost, memory and cursor go with the last.
    let (mut rest, mut held, mut cursor) = (VecDeque::new(), (0, None), Bytes::new());
    stream::poll_fn(move |cx| {
        let mut response = match rest.is_empty() {
            false => Box::default(),
            true => match ready!(responses.poll_next_unpin(cx)) {
                Some(Ok(Outgoing { mut response, cost, memory })) => {
                    (held, cursor) = ((cost, memory), std::mem::take(&mut response.cursor));
                    response
                }
                end => return Poll::Ready(end),
            },
        };
        let Format { packed, max_response_bytes } = format.get().copied().unwrap_or_default();
        if !packed {
            let bytes = budget.room(Holder::Deliveries) / 32;
            // A reader's stay whole while there is room, since only the last part has the cursor.
            let most = MAX_UNPACKED_BYTES * if cursor.is_empty() { 1 } else { 4 };
            rest.extend(response.batches.drain(..));
            response.deliveries = unpack(&mut rest, bytes.clamp(MIN_UNPACKED_BYTES, most));
        }
        if rest.is_empty() {
            response.cursor = std::mem::take(&mut cursor);
        }
        let bytes = response.encoded_len();
        if bytes > max_response_bytes {
            let message = format!(
                "a delivery has {bytes} bytes and this consumer reads {max_response_bytes}; raise max_response_bytes"
            );
            return Poll::Ready(Some(Err(Error::new(Reason::ResponseTooLarge, message))));
        }
        let (cost, memory) = if rest.is_empty() { std::mem::take(&mut held) } else { (0, None) };
        Poll::Ready(Some(Ok(Outgoing { response, cost, memory })))
    })
}

/// Every delivery of these batches.
pub fn deliveries(batches: Vec<DeliveryBatch>) -> Vec<Delivery> {
    unpack(&mut batches.into(), usize::MAX)
}

/// Takes deliveries off the batches: at least one, and else no more than `most_bytes` of them.
fn unpack(batches: &mut VecDeque<DeliveryBatch>, most_bytes: usize) -> Vec<Delivery> {
    let (mut deliveries, mut bytes) = (Vec::new(), 0);
    while let Some(batch) = batches.front_mut() {
        let Some(item) = packed::items(&batch.packed).next() else {
            batches.pop_front();
            continue;
        };
        bytes += item.packed_len + batch.destination.len() + DELIVERY_OVERHEAD_BYTES;
        if bytes > most_bytes && !deliveries.is_empty() {
            break;
        }
        // The producer's broker has checked them.
        let properties = item.decode_properties().unwrap_or_default();
        let (body_len, packed_len) = (item.body.len(), item.packed_len);
        let token = batch.tokens.as_mut().map(|tokens| {
            let token = Token { lease: tokens.lease, offset: tokens.first_offset };
            tokens.first_offset = token.offset.wrapping_add(1);
            token.to_string()
        });
        deliveries.push(Delivery {
            id: message_id(batch.series, batch.first_sequence),
            destination: batch.destination.clone(),
            body: batch.packed.split_to(packed_len).split_off(packed_len - body_len),
            headers: properties.headers,
            options: properties.options,
            transient: batch.transient,
            published_at: Some(timestamp(batch.published_at_ms)),
            token: token.unwrap_or_default(),
            redelivered: batch.redelivered,
            delivery_count: batch.delivery_count,
            first_of_key: batch.first_of_key,
        });
        batch.first_sequence = batch.first_sequence.wrapping_add(1);
    }
    deliveries
}
