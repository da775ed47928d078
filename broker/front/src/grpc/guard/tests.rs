//! The scan, and the bounds that would take a process test too long to reach.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io::Write,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use http_body::{Body as _, Frame};
use prost::Message as _;
use spanmq_api::{
    limits::DEFAULT_MAX_BODY_BYTES,
    v1::{CommitRequest, ConsumeRequest, HeaderValue, Message, Settle, TokenRange},
};

use super::{limits::MAX_BROKER_STREAMS, scan::Scan, schema::SHORTEST_LIST, *};

fn method(name: &str) -> &'static Method {
    Method::at(&format!("/spanmq.v1.Broker/{name}"))
}

fn scan(name: &str, request: &[u8], piece_bytes: usize) -> Result<(), Reason> {
    let mut scan = Scan::new(method(name), request.len());
    request.chunks(piece_bytes).try_for_each(|it| scan.feed(it)).map_err(|error| error.reason())
}

#[test]
fn a_list_is_counted_exactly_however_its_bytes_are_cut() {
    let message = Message {
        // These bytes would count, if they were taken for fields.
        body: b"\x1a\x00".repeat(70).into(),
        headers: [("h".into(), HeaderValue::default())].into(),
        transient: true,
        ..Message::default()
    };
    let commit = |count| CommitRequest { messages: vec![message.clone(); count], ..<_>::default() };
    let settle = |count| {
        let ranges = vec![TokenRange { lease: 1, first_offset: u64::MAX, count: 1 }; count];
        ConsumeRequest { settle: Some(Settle { ranges, ..<_>::default() }), ..<_>::default() }
    };
    for (name, request, outcome) in [
        ("Commit", commit(10_000).encode_to_vec(), Ok(())),
        ("Commit", commit(10_001).encode_to_vec(), Err(Reason::TransactionTooLarge)),
        ("Consume", settle(131_072).encode_to_vec(), Ok(())),
        ("Consume", settle(131_073).encode_to_vec(), Err(Reason::LimitReached)),
    ] {
        for piece_bytes in [1, 7, usize::MAX] {
            assert_eq!(scan(name, &request, piece_bytes), outcome, "{name} by {piece_bytes}");
        }
    }
}

#[test]
fn what_the_decoder_might_read_otherwise_is_refused() {
    let overlong = [&[0x08][..], &[0xff; 11]].concat();
    // A group, a field longer than its request, and one longer than its message.
    for request in [&b"\x0b\x0c"[..], b"\x12\x05a", b"\x12\x02\x12\x02ab", &overlong] {
        assert_eq!(scan("Produce", request, 1), Err(Reason::InvalidRequest), "{request:?}");
    }
}

#[test]
fn no_list_can_pass_its_limit_in_a_request_that_is_not_scanned() {
    for name in ["Produce", "Consume", "Publish", "Ack", "Nack", "Commit"] {
        let lists = &method(name).lists;
        assert!(!lists.is_empty() && lists.iter().all(|it| it.limit >= SHORTEST_LIST), "{name}");
    }
}

#[test]
fn a_broker_has_a_limit_of_streams_over_all_connections() {
    let port = PortLimits::new(|| DEFAULT_MAX_BODY_BYTES);
    let permit = || port.permit(&ConnectionInfo::default(), method("Consume"));
    let mut permits: Vec<_> = (0..MAX_BROKER_STREAMS).map(|_| permit().unwrap()).collect();
    assert!(permit().is_err_and(|error| error.message().contains("250000 streams")));
    permits.pop();
    assert!(permit().is_ok());
}

struct Pieces(VecDeque<Bytes>);

impl http_body::Body for Pieces {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        Poll::Ready(self.0.pop_front().map(|piece| Ok(Frame::data(piece))))
    }
}

#[tokio::test]
async fn requests_that_are_still_arriving_have_a_limit_on_a_connection_and_on_a_broker() {
    const MIB: usize = 1 << 20;
    let port = PortLimits::new(|| DEFAULT_MAX_BODY_BYTES);
    let piece = Bytes::from(vec![0; MIB]);
    // The first 4 MiB of a request of 8.
    let begin = async |connection: &Arc<ConnectionInfo>| {
        let prefix = [&[0][..], &(8 * MIB as u32).to_be_bytes()].concat();
        let pieces = [prefix.into()].into_iter().chain(vec![piece.clone(); 4]);
        let body = Body::new(Pieces(pieces.collect()));
        let mut call = Requests::new(body, method("Receive"), connection.clone(), port.clone());
        while let Some(frame) = poll_fn(|cx| Pin::new(&mut call).poll_frame(cx)).await {
            frame?;
        }
        Ok::<_, Status>(call)
    };
    let mut calls = Vec::new();
    for connection in [Arc::default(), Arc::default()] {
        for _ in 0..64 {
            calls.push(begin(&connection).await.unwrap());
        }
        assert!(begin(&connection).await.is_err_and(|it| it.message().contains("256 MiB")));
    }
    assert!(begin(&Arc::default()).await.is_err_and(|it| it.message().contains("512 MiB")));
    calls.pop();
    assert!(begin(&Arc::default()).await.is_ok());
}

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

fn framed(flag: u8, request: &[u8]) -> Vec<u8> {
    [&[flag][..], &(request.len() as u32).to_be_bytes(), request].concat()
}

/// What the decoder gets of a call that uses gzip, and the error that ends it.
async fn inflate(name: &str, wire: &[u8], piece_bytes: usize) -> (Vec<u8>, Option<Error>) {
    let port = PortLimits::new(|| DEFAULT_MAX_BODY_BYTES);
    let body = Body::new(Pieces(wire.chunks(piece_bytes).map(Bytes::copy_from_slice).collect()));
    let mut call = Requests::new(body, method(name), Arc::default(), port).inflated();
    let mut plain = Vec::new();
    while let Some(frame) = poll_fn(|cx| Pin::new(&mut call).poll_frame(cx)).await {
        match frame {
            Ok(frame) => plain.extend(frame.into_data().unwrap()),
            Err(status) => return (plain, Some(status.into())),
        }
    }
    (plain, None)
}

#[tokio::test]
async fn compressed_and_plain_requests_of_one_call_come_out_plain() {
    let large = ConsumeRequest { access_token: "x".repeat(200_000), ..<_>::default() };
    let requests = [(1, large.encode_to_vec()), (0, b"plain".into()), (1, vec![]), (1, vec![7])];
    let (mut wire, mut plain) = (Vec::new(), Vec::new());
    for (flag, request) in &requests {
        wire.extend(framed(*flag, &if *flag == 1 { gzip(request) } else { request.clone() }));
        plain.extend(framed(0, request));
    }
    for piece_bytes in [1, 7, usize::MAX] {
        assert!(inflate("Consume", &wire, piece_bytes).await == (plain.clone(), None));
    }
}

#[tokio::test]
async fn the_limits_apply_to_the_inflated_request() {
    let mut bomb = gzip(&vec![0; 9 << 20]);
    let (plain, error) = inflate("Publish", &framed(1, &bomb), usize::MAX).await;
    assert_eq!((plain.len(), error.unwrap().reason()), (0, Reason::BodyTooLarge));

    // One that understates its size is not inflated beyond that, and is never whole.
    *bomb.last_chunk_mut().unwrap() = 100_u32.to_le_bytes();
    let (plain, error) = inflate("Publish", &framed(1, &bomb), usize::MAX).await;
    assert_eq!(plain.len(), 5);
    assert!(error.unwrap().message().contains("longer than its gzip trailer says"));

    let many = CommitRequest { messages: vec![Message::default(); 10_001], ..<_>::default() };
    let (_, error) = inflate("Commit", &framed(1, &gzip(&many.encode_to_vec())), 100).await;
    assert_eq!(error.unwrap().reason(), Reason::TransactionTooLarge);
}

#[tokio::test]
async fn a_damaged_compressed_request_is_never_whole() {
    let sound = gzip(b"request");
    let mut bad_checksum = sound.clone();
    bad_checksum[sound.len() - 5] ^= 1;
    let cut = framed(1, &sound)[..sound.len()].to_vec();
    for wire in [framed(1, &bad_checksum), framed(1, &sound.repeat(2)), framed(1, b"x"), cut] {
        let (plain, error) = inflate("Publish", &wire, usize::MAX).await;
        assert!(plain.len() <= 5);
        assert_eq!(error.unwrap().reason(), Reason::InvalidRequest);
    }
}
