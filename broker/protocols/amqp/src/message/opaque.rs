//! What only AMQP understands of a message.

use std::collections::BTreeMap;

use bytes::Bytes;
use spanmq_api::{
    limits::RESERVED_PREFIX,
    v1::{HeaderValue, Metadata, Options, header_value::Value},
};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The content type of a body that is neither text nor bytes, and stays as its AMQP sections.
pub const ENCODED_BODY: &str = "application/x-amqp-sections";

/// What `Metadata::amqp` holds. It is stored, so its fields keep their numbers and meanings.
#[derive(prost::Message)]
pub struct Opaque {
    /// The [`fingerprint`] of the message that it was made for.
    #[prost(fixed64, tag = "1")]
    pub fingerprint: u64,
    /// Stands for the connection that sent it, for `no-local`.
    #[prost(fixed64, tag = "2")]
    pub sender: u64,
    #[prost(bytes = "bytes", tag = "3")]
    pub header: Bytes,
    #[prost(bytes = "bytes", tag = "4")]
    pub annotations: Bytes,
    #[prost(bytes = "bytes", tag = "5")]
    pub properties: Bytes,
    #[prost(bytes = "bytes", tag = "6")]
    pub application: Bytes,
    #[prost(message, repeated, tag = "7")]
    pub pieces: Vec<Piece>,
    #[prost(bytes = "bytes", tag = "8")]
    pub footer: Bytes,
    /// The absolute expiry time in `properties`.
    #[prost(int64, tag = "9")]
    pub expires_ms: i64,
}

/// So many bytes of the body, and what stood before them.
#[derive(prost::Message)]
pub struct Piece {
    #[prost(bytes = "bytes", tag = "1")]
    pub prefix: Bytes,
    #[prost(uint32, tag = "2")]
    pub bytes: u32,
}

/// Of all that the model repeats from the sections. A gRPC client may pass a message on with other
/// headers and the same opaque part, which then no longer counts. The result must never change.
pub fn fingerprint(
    headers: &BTreeMap<String, HeaderValue>,
    (options, metadata): (&Options, &Metadata),
    body: &[u8],
) -> u64 {
    let mut hash = (body.len() as u64) << 1 | u64::from(metadata.is_text);
    let mut add = |bytes: &[u8]| hash = xxh3_64_with_seed(bytes, hash);
    let (Options { key, reply_to, correlation_id, .. }, Metadata { id, content_type, .. }) =
        (options, metadata);
    for text in [key, reply_to, correlation_id, id, content_type, &metadata.r#type] {
        add(text.as_bytes());
    }
    for (name, header) in headers.iter().filter(|it| !it.0.starts_with(RESERVED_PREFIX)) {
        add(name.as_bytes());
        match &header.value {
            None => {}
            Some(Value::Text(text)) => add(text.as_bytes()),
            Some(Value::Binary(bytes)) => add(bytes),
            Some(Value::Integer(number)) => add(&number.to_le_bytes()),
            Some(Value::Number(number)) => add(&number.to_le_bytes()),
            Some(Value::Flag(flag)) => add(&[(*flag).into()]),
        }
    }
    hash
}
