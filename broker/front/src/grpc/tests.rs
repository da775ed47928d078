//! The scan, and inflating.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use prost::Message as _;
use spanmq_api::{
    Error, Reason,
    v1::{CommitRequest, ConsumeRequest, HeaderValue, Message, Settle, TokenRange},
};

use super::{
    gzip::Inflating,
    scan::count_entries,
    schema::{Method, SHORTEST_LIST},
};

fn method(name: &str) -> &'static Method {
    Method::at(&format!("/spanmq.v1.Broker/{name}"))
}

fn scan(name: &str, request: &[u8]) -> Result<usize, Reason> {
    count_entries(method(name), request).map_err(|error| error.reason())
}

#[test]
fn a_list_is_counted_exactly() {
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
        ("Commit", commit(10_000).encode_to_vec(), Ok(20_000)),
        ("Commit", commit(10_001).encode_to_vec(), Err(Reason::TransactionTooLarge)),
        ("Consume", settle(131_072).encode_to_vec(), Ok(131_072)),
        ("Consume", settle(131_073).encode_to_vec(), Err(Reason::LimitReached)),
    ] {
        assert_eq!(scan(name, &request), outcome, "{name}");
    }
}

#[test]
fn what_the_decoder_might_read_otherwise_is_refused() {
    let overlong = [&[0x08][..], &[0xff; 11]].concat();
    // A group, a field longer than its request, and one longer than its message.
    for request in [&b"\x0b\x0c"[..], b"\x12\x05a", b"\x12\x02\x12\x02ab", &overlong] {
        assert_eq!(scan("Produce", request), Err(Reason::InvalidRequest), "{request:?}");
    }
}

#[test]
fn no_list_can_pass_its_limit_in_a_request_that_is_not_scanned() {
    for name in ["Produce", "Consume", "Publish", "Ack", "Nack", "Commit"] {
        let lists = &method(name).lists;
        assert!(!lists.is_empty() && lists.iter().all(|it| it.limit >= SHORTEST_LIST), "{name}");
    }
}

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

fn inflate(member: &[u8]) -> Result<Vec<u8>, Error> {
    let mut inflating = Inflating::begin(member.to_vec().into())?;
    let mut plain = inflating.piece()?;
    while inflating.bytes_left > 0 {
        plain.extend(inflating.piece()?);
    }
    Ok(plain)
}

#[test]
fn a_compressed_request_comes_out_as_it_went_in() {
    for plain in [vec![], vec![7], b"large".repeat(40_000)] {
        assert!(inflate(&gzip(&plain)).unwrap() == plain);
    }
}

#[test]
fn a_damaged_compressed_request_is_never_whole() {
    let sound = gzip(b"request");
    let (mut bad_checksum, mut understated) = (sound.clone(), gzip(&vec![0; 9 << 20]));
    bad_checksum[sound.len() - 5] ^= 1;
    *understated.last_chunk_mut().unwrap() = 100_u32.to_le_bytes();
    assert!(inflate(&understated).unwrap_err().message().contains("longer than its gzip trailer"));
    for member in [&bad_checksum[..], &sound.repeat(2), b"x", &sound[..sound.len() - 1]] {
        assert_eq!(inflate(member).unwrap_err().reason(), Reason::InvalidRequest);
    }
}
