//! One message with its prefix, as pieces.

use std::mem::take;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use prost::{
    Message,
    encoding::{WireType, encode_key, encode_varint, encoded_len_varint, key_len},
};

use super::pieces::{PREFIX_BYTES, Pieces};
use crate::v1::{ConsumeResponse, ProduceRequest};

/// A body this large is shared. A smaller one is copied.
const SHARED_BYTES: usize = 4 << 10;

/// A message with its prefix.
pub struct Framed {
    pub pieces: Pieces,
    /// How many of its bytes are new, and not shared with the message.
    pub copied_bytes: usize,
    pub(super) unfinished: BytesMut,
}

impl Framed {
    pub fn new(message: &impl Message) -> Self {
        let mut framed = Self::begin(message.encoded_len(), 0);
        message.encode_raw(&mut framed.unfinished);
        framed.finish()
    }

    /// As [`Self::new`], and shares the large bodies.
    pub fn of_deliveries(mut response: ConsumeResponse) -> Self {
        let merged = response.merged.iter().filter_map(|it| it.batch.as_ref());
        let batches = response.batches.iter().chain(merged).map(|it| &it.packed);
        let shared = shared_bytes(batches.chain(response.deliveries.iter().map(|it| &it.body)));
        let mut framed = Self::begin(response.encoded_len(), shared);
        for delivery in take(&mut response.deliveries) {
            framed.put(2, delivery, 3, |it| &mut it.body);
        }
        for batch in take(&mut response.batches) {
            framed.put(3, batch, 5, |it| &mut it.packed);
        }
        for mut merged in take(&mut response.merged) {
            framed.begin_field(8, merged.encoded_len());
            merged
                .batch
                .take()
                .into_iter()
                .for_each(|it| framed.put(1, it, 5, |it| &mut it.packed));
            merged.encode_raw(&mut framed.unfinished);
        }
        response.encode_raw(&mut framed.unfinished);
        framed.finish()
    }

    /// As [`Self::new`], and shares the large batches.
    pub fn of_batches(mut request: ProduceRequest) -> Self {
        let shared = shared_bytes(request.batches.iter().map(|it| &it.packed));
        let mut framed = Self::begin(request.encoded_len(), shared);
        for batch in take(&mut request.batches) {
            framed.put(3, batch, 5, |it| &mut it.packed);
        }
        request.encode_raw(&mut framed.unfinished);
        framed.finish()
    }

    /// For a message that is encoded already.
    pub fn of_pieces(pieces: Pieces) -> Self {
        Self { copied_bytes: pieces.remaining(), pieces, unfinished: BytesMut::new() }
    }

    pub(super) fn begin(length: usize, shared_bytes: usize) -> Self {
        let copied_bytes = PREFIX_BYTES + length - shared_bytes;
        let mut unfinished = BytesMut::with_capacity(copied_bytes);
        unfinished.put_u8(0);
        unfinished.put_u32(length as u32);
        Self { pieces: Pieces::default(), copied_bytes, unfinished }
    }

    pub(super) fn begin_field(&mut self, tag: u32, length: usize) {
        encode_key(tag, WireType::LengthDelimited, &mut self.unfinished);
        encode_varint(length as u64, &mut self.unfinished);
    }

    /// Adds a field that is a message. Its body goes last, since fields may come in any order.
    fn put<M: Message>(&mut self, tag: u32, it: M, body_tag: u32, of: fn(&mut M) -> &mut Bytes) {
        self.put_over(SHARED_BYTES, tag, it, body_tag, of);
    }

    /// The same, and shares a body only from this size on.
    pub(super) fn put_over<M: Message>(
        &mut self,
        least: usize,
        tag: u32,
        mut it: M,
        body_tag: u32,
        of: fn(&mut M) -> &mut Bytes,
    ) {
        if of(&mut it).len() < least {
            return prost::encoding::message::encode(tag, &it, &mut self.unfinished);
        }
        let body = take(of(&mut it));
        let body_field = key_len(body_tag) + encoded_len_varint(body.len() as u64) + body.len();
        self.begin_field(tag, it.encoded_len() + body_field);
        it.encode_raw(&mut self.unfinished);
        self.begin_field(body_tag, body.len());
        self.pieces.push(self.unfinished.split().freeze());
        self.pieces.push(body);
    }

    pub(super) fn finish(mut self) -> Self {
        self.pieces.push(take(&mut self.unfinished).freeze());
        self
    }
}

fn shared_bytes<'a>(bodies: impl Iterator<Item = &'a Bytes>) -> usize {
    bodies.map(Bytes::len).filter(|bytes| *bytes >= SHARED_BYTES).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::{Batch, Delivery, DeliveryBatch, MergedBatch, Quit};

    /// The message that a decoder gets, and how many bytes were copied for it.
    fn read<M: Message + Default>(Framed { mut pieces, copied_bytes, .. }: Framed) -> (M, usize) {
        assert_eq!(pieces.take_prefix(), Some((false, pieces.remaining())));
        (M::decode(pieces).unwrap(), copied_bytes)
    }

    #[test]
    fn large_bodies_are_shared_and_the_message_is_the_same() {
        let bodies = [0, 10, SHARED_BYTES, 1 << 20].map(|bytes| Bytes::from(vec![7; bytes]));
        let batch = |packed| DeliveryBatch { packed, delivery_count: 2, ..Default::default() };
        let merged = |it| MergedBatch { batch: Some(batch(it)), count: 3, ..Default::default() };
        let delivery = |body| Delivery { body, token: "t".into(), ..Default::default() };
        let response = ConsumeResponse {
            deliveries: bodies.clone().map(delivery).into(),
            batches: bodies.clone().map(batch).into(),
            merged: bodies.clone().map(merged).into(),
            quit: Some(Quit::default()),
            ..Default::default()
        };
        let (same, copied_bytes) = read(Framed::of_deliveries(response.clone()));
        assert!(response == same && copied_bytes < 200, "{copied_bytes}");

        let batches = bodies.map(|packed| Batch { packed, floor: 4, ..Default::default() }).into();
        let request = ProduceRequest { batches, quit: response.quit, ..Default::default() };
        let (same, copied_bytes) = read(Framed::of_batches(request.clone()));
        assert!(request == same && copied_bytes < 100, "{copied_bytes}");
    }
}
