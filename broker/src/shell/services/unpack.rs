//! Turns packed batches into the deliveries that plain stubs read.

use std::collections::VecDeque;

use prost::Message;
use spanmq_api::{
    Error, Reason, Token,
    limits::DEFAULT_RESPONSE_BYTES,
    message_id, packed, timestamp,
    v1::{ConsumeResponse, Delivery, DeliveryBatch, Subscribe},
};

/// An allowance for a delivery's fields, bar its destination, properties and body.
const DELIVERY_OVERHEAD_BYTES: usize = 128;
/// Unpacking makes small messages much larger, so one response may become several of this size.
const UNPACKED_BYTES: usize = 256 << 10;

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

/// Holds what is left of a response that has become several.
#[derive(Default)]
pub struct Unpacker(VecDeque<DeliveryBatch>);

impl Unpacker {
    /// Until it is, `shape` must be given empty responses.
    pub fn is_idle(&self) -> bool {
        self.0.is_empty()
    }

    pub fn shape(
        &mut self,
        mut response: ConsumeResponse,
        format: Format,
    ) -> Result<ConsumeResponse, Error> {
        if !format.packed {
            self.0.extend(response.batches.drain(..));
            response.deliveries = unpack(&mut self.0, UNPACKED_BYTES);
        }
        let bytes = response.encoded_len();
        if bytes > format.max_response_bytes {
            let message = format!(
                "a delivery has {bytes} bytes and this consumer reads {}; raise max_response_bytes",
                format.max_response_bytes
            );
            return Err(Error::new(Reason::ResponseTooLarge, message));
        }
        Ok(response)
    }
}

/// Takes deliveries off the batches: at least one, and else no more than `most_bytes` of them.
pub fn unpack(batches: &mut VecDeque<DeliveryBatch>, most_bytes: usize) -> Vec<Delivery> {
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
        });
        batch.first_sequence = batch.first_sequence.wrapping_add(1);
    }
    deliveries
}
