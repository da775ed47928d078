//! What bridges carry, encoded so that a large body is shared and not copied.

use std::mem::take;

use bytes::{Buf, Bytes};
use prost::Message;

use super::{
    framed::Framed,
    pieces::{PREFIX_BYTES, Pieces},
};
use crate::internal::v1::{Envelope, Frame, ToRelay, envelope::Body, to_relay::Answer};

/// Each shared body takes a fragment and a write of its own, which a smaller one is not worth.
const SHARED_BYTES: usize = 32 << 10;

fn shared_bytes<'a>(bodies: impl IntoIterator<Item = &'a Bytes>) -> usize {
    bodies.into_iter().map(Bytes::len).filter(|bytes| *bytes >= SHARED_BYTES).sum()
}

impl Framed {
    /// As [`Self::new`], and shares the large payloads.
    pub fn of_packets(mut frame: Frame) -> Self {
        let shared = shared_bytes(frame.packets.iter().map(|it| &it.payload));
        let mut framed = Self::begin(frame.encoded_len(), shared);
        let packets = take(&mut frame.packets);
        frame.encode_raw(&mut framed.unfinished);
        for packet in packets {
            framed.put_over(SHARED_BYTES, 2, packet, 6, |it| &mut it.payload);
        }
        framed.finish()
    }
}

/// An envelope with no prefix. Each large batch of messages in it is a piece of its own.
pub fn envelope_pieces(mut envelope: Envelope) -> Pieces {
    let shared = match &envelope.body {
        Some(Body::Publication(it)) => shared_bytes([&it.packed]),
        Some(Body::Append(it)) => shared_bytes(it.publication.iter().map(|it| &it.packed)),
        Some(Body::ToRelay(ToRelay { answer: Some(Answer::Deliver(it)), .. })) => {
            shared_bytes(it.batches.iter().map(|it| &it.packed))
        }
        _ => 0,
    };
    let mut framed = Framed::begin(envelope.encoded_len(), shared);
    let large = envelope.body.take_if(|_| shared > 0);
    envelope.encode_raw(&mut framed.unfinished);
    match large {
        Some(Body::Publication(it)) => framed.put_over(SHARED_BYTES, 1, it, 7, |it| &mut it.packed),
        Some(Body::Append(mut append)) => {
            framed.begin_field(7, append.encoded_len());
            let publication = append.publication.take().unwrap_or_default();
            append.encode_raw(&mut framed.unfinished);
            framed.put_over(SHARED_BYTES, 1, publication, 7, |it| &mut it.packed);
        }
        Some(Body::ToRelay(mut to_relay)) => {
            framed.begin_field(17, to_relay.encoded_len());
            let answer = to_relay.answer.take();
            to_relay.encode_raw(&mut framed.unfinished);
            if let Some(Answer::Deliver(mut deliver)) = answer {
                framed.begin_field(4, deliver.encoded_len());
                let batches = take(&mut deliver.batches);
                deliver.encode_raw(&mut framed.unfinished);
                for batch in batches {
                    framed.put_over(SHARED_BYTES, 1, batch, 5, |it| &mut it.packed);
                }
            }
        }
        _ => {}
    }
    let mut pieces = framed.finish().pieces;
    pieces.advance(PREFIX_BYTES);
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        internal::v1::{Append, Deliver, Packet, Publication},
        v1::DeliveryBatch,
    };

    fn bodies() -> [Bytes; 2] {
        [vec![1; SHARED_BYTES].into(), vec![2; 10].into()]
    }

    #[test]
    fn a_large_batch_is_the_same_memory_before_and_after_an_envelope() {
        let [large, small] = bodies();
        let publication = Publication { count: 3, packed: large.clone(), ..Default::default() };
        let append =
            Append { publication: Some(publication.clone()), floor: 9, ..Default::default() };
        let batch = |packed| DeliveryBatch { packed, series: 4, ..Default::default() };
        let batches = vec![batch(small.clone()), batch(large.clone()), batch(small)];
        let answer =
            Some(Answer::Deliver(Deliver { batches, is_suspect: true, positions: vec![0] }));
        for body in [
            Body::Publication(publication),
            Body::Append(append),
            Body::ToRelay(ToRelay { handle: 5, answer }),
        ] {
            let envelope = Envelope { body: Some(body), epoch: 2 };
            let mut pieces = envelope_pieces(envelope.clone());
            let decoded: Envelope = pieces.decode(pieces.remaining()).unwrap();
            assert_eq!(decoded, envelope);
            assert!(envelope_pieces(decoded).iter().any(|it| it.as_ptr() == large.as_ptr()));
        }
    }

    #[test]
    fn a_frame_shares_its_large_payloads_and_reads_the_same_however_it_is_cut() {
        let packets = bodies().map(|payload| Packet { payload, source: 1, ..Default::default() });
        let frame = Frame { packets: packets.into(), stamp_us: 7, ..Default::default() };
        let whole = Framed::of_packets(frame.clone()).pieces;
        assert!(whole.iter().any(|it| it.as_ptr() == frame.packets[0].payload.as_ptr()));
        for most in [1, 7, 40_000] {
            let (mut rest, mut cut) = (Framed::of_packets(frame.clone()).pieces, Pieces::default());
            std::iter::from_fn(|| rest.pop_up_to(most)).for_each(|piece| cut.push(piece));
            let (_, length) = cut.take_prefix().unwrap();
            assert_eq!((cut.decode(length), cut.remaining()), (Ok(frame.clone()), 0));
        }
    }
}
