//! Turns packed batches into the deliveries that plain stubs read.

use std::collections::VecDeque;

use spanmq_api::{
    Token, message_id, packed,
    v1::{Delivery, DeliveryBatch},
};

use crate::core::timestamp;

/// An allowance for a delivery's fields, bar its destination, properties and body.
const DELIVERY_OVERHEAD_BYTES: usize = 128;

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
