//! Writes, reads and checks a packed buffer.

use bytes::{BufMut, Bytes, BytesMut};
use prost::{
    Message,
    encoding::{decode_varint, encode_varint, encoded_len_varint},
};

use crate::{
    Destination, Error, Reason,
    limits::{MAX_HEADER_BYTES, MAX_PRIORITY, RESERVED_PREFIX},
    v1::Properties,
};

/// Appends one message to a packed buffer.
pub fn push(packed: &mut BytesMut, properties: &Properties, body: &[u8]) {
    let length = properties.encoded_len();
    let lengths = encoded_len_varint(length as u64) + encoded_len_varint(body.len() as u64);
    packed.reserve(lengths + length + body.len());
    encode_varint(length as u64, packed);
    if length > 0 {
        properties.encode_raw(packed);
    }
    encode_varint(body.len() as u64, packed);
    packed.put_slice(body);
}

/// One message, borrowed from a packed buffer.
#[derive(Clone, Copy, Debug)]
pub struct Item<'a> {
    /// Encoded [`Properties`]; empty when there are none.
    pub properties: &'a [u8],
    pub body: &'a [u8],
    /// The size of the whole message in the buffer.
    pub packed_len: usize,
}

impl Item<'_> {
    pub fn decode_properties(&self) -> Result<Properties, Error> {
        Properties::decode(self.properties)
            .map_err(|cause| malformed(format!("a message's properties are malformed: {cause}")))
    }
}

/// The messages of a buffer, up to the first that is malformed.
pub fn items(packed: &[u8]) -> Items<'_> {
    Items(packed)
}

/// See [`items`].
#[derive(Clone, Debug)]
pub struct Items<'a>(&'a [u8]);

impl<'a> Iterator for Items<'a> {
    type Item = Item<'a>;

    #[inline]
    fn next(&mut self) -> Option<Item<'a>> {
        let (properties, rest) = field(self.0)?;
        let (body, rest) = field(rest)?;
        let packed_len = self.0.len() - rest.len();
        self.0 = rest;
        Some(Item { properties, body, packed_len })
    }
}

/// Each hop walks every batch, so lengths below 16 KiB are read without a call.
#[inline]
fn field(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    match bytes {
        [low @ ..0x80, rest @ ..] => rest.split_at_checked(usize::from(*low)),
        [low, high @ ..0x80, rest @ ..] => {
            rest.split_at_checked(usize::from(low & 0x7f) | usize::from(*high) << 7)
        }
        _ => long_field(bytes),
    }
}

#[cold]
fn long_field(mut bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    if bytes.is_empty() {
        return None;
    }
    let length = decode_varint(&mut bytes).ok()?;
    bytes.split_at_checked(usize::try_from(length).ok()?)
}

/// Takes the first `count` messages off a buffer, without copying.
pub fn split_to(packed: &mut Bytes, count: usize) -> Bytes {
    packed.split_to(items(packed).take(count).map(|item| item.packed_len).sum())
}

/// Checks a buffer from a producer, and counts its messages.
pub fn check(packed: &[u8], max_body_bytes: usize) -> Result<u32, Error> {
    check_and_inspect(packed, max_body_bytes, |_| {})
}

/// The same, and shows `inspect` the properties of each message that has any.
pub fn check_and_inspect(
    packed: &[u8],
    max_body_bytes: usize,
    mut inspect: impl FnMut(&Properties),
) -> Result<u32, Error> {
    let mut items = items(packed);
    let mut count = 0;
    for item in &mut items {
        check_body(item.body.len(), max_body_bytes)?;
        if !item.properties.is_empty() {
            check_header_bytes(item.properties.len())?;
            check_properties(&item.decode_properties().inspect(&mut inspect)?)?;
        }
        count += 1;
    }
    if !items.0.is_empty() || count == 0 {
        return Err(malformed(format!("a packed batch is cut short after {count} messages")));
    }
    Ok(count)
}

/// Checks the size of a body against the network's limit.
pub fn check_body(bytes: usize, max_body_bytes: usize) -> Result<(), Error> {
    if bytes <= max_body_bytes {
        return Ok(());
    }
    let message = format!("the body has {bytes} bytes and limits.maxBodyBytes is {max_body_bytes}");
    Err(Error::new(Reason::BodyTooLarge, message))
}

fn check_header_bytes(bytes: usize) -> Result<(), Error> {
    if bytes <= MAX_HEADER_BYTES {
        return Ok(());
    }
    let message = format!("the headers have {bytes} bytes and the limit is {MAX_HEADER_BYTES}");
    Err(Error::new(Reason::HeadersTooLarge, message))
}

/// Checks the headers and options that a producer set.
pub fn check_properties(properties: &Properties) -> Result<(), Error> {
    check_header_bytes(properties.encoded_len())?;
    if let Some(name) = properties.headers.keys().find(|name| name.starts_with(RESERVED_PREFIX)) {
        let name = &name[..name.floor_char_boundary(80)];
        let message = format!("header {name:?} is refused: {RESERVED_PREFIX:?} is reserved");
        return Err(Error::new(Reason::ReservedHeader, message));
    }
    let Some(options) = &properties.options else { return Ok(()) };
    if let Some(priority) = options.priority.filter(|priority| *priority > MAX_PRIORITY) {
        return Err(malformed(format!("priority {priority} is over {MAX_PRIORITY}")));
    }
    for (name, duration) in [("ttl", options.ttl), ("delay", options.delay)] {
        if duration.is_some_and(|duration| duration.seconds < 0 || duration.nanos < 0) {
            return Err(malformed(format!("{name} is negative")));
        }
    }
    let [ttl_ms, delay_ms] = [options.ttl, options.delay].map(|it| it.map_or(0, milliseconds));
    if (1..=delay_ms).contains(&ttl_ms) {
        return Err(malformed(format!(
            "the message would expire before it is due: ttl is {ttl_ms} ms and delay is \
             {delay_ms} ms, and both count from its publication"
        )));
    }
    if options.last_of_key && options.key.is_empty() {
        return Err(malformed("last_of_key needs a key".into()));
    }
    if options.retain && delay_ms > 0 {
        return Err(malformed("a message with a delay cannot ask to be retained".into()));
    }
    if !options.reply_to.is_empty() {
        Destination::for_publishing(&options.reply_to)?;
    }
    Ok(())
}

/// A time to live or a delay, rounded up.
pub fn milliseconds(duration: prost_types::Duration) -> u64 {
    let (seconds, nanos) = (duration.seconds.max(0) as u64, duration.nanos.max(0) as u64);
    seconds.saturating_mul(1000).saturating_add(nanos.div_ceil(1_000_000))
}

fn malformed(message: String) -> Error {
    Error::new(Reason::InvalidRequest, message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::HeaderValue;

    #[test]
    fn a_length_reads_the_same_on_both_sides_of_each_varint_size() {
        for length in [0, 1, 127, 128, 129, 255, 256, 16_383, 16_384, 1 << 21] {
            let mut packed = BytesMut::new();
            push(&mut packed, &Properties::default(), &vec![7; length]);
            let lengths = |bytes| items(bytes).map(|item| item.body.len()).collect::<Vec<_>>();
            assert_eq!(lengths(&packed), [length]);
            assert!(lengths(&packed[..packed.len() - 1]).is_empty());
        }
    }

    fn with_header(name: &str) -> Properties {
        Properties { headers: [(name.to_owned(), HeaderValue::default())].into(), options: None }
    }

    #[test]
    fn the_format_is_fixed() {
        let mut packed = BytesMut::new();
        push(&mut packed, &Properties::default(), b"hi");
        push(&mut packed, &with_header("k"), b"");
        assert_eq!(&packed[..], b"\x00\x02hi\x05\x0a\x03\x0a\x01k\x00");
        assert_eq!(check(&packed, 2), Ok(2));

        let mut rest = packed.freeze();
        assert_eq!(&split_to(&mut rest, 1)[..], b"\x00\x02hi");
        assert_eq!(items(&rest).next().unwrap().decode_properties(), Ok(with_header("k")));
    }

    #[test]
    fn a_bad_batch_is_refused_with_its_reason() {
        let reason = |properties: &Properties, body: &[u8], cut: usize| {
            let mut packed = BytesMut::new();
            push(&mut packed, properties, body);
            check(&packed[..packed.len() - cut], 4).unwrap_err().reason()
        };
        let none = Properties::default();
        assert_eq!(reason(&none, b"12345", 0), Reason::BodyTooLarge);
        assert_eq!(reason(&none, b"1234", 1), Reason::InvalidRequest);
        assert_eq!(reason(&with_header("spanmq-x"), b"", 0), Reason::ReservedHeader);
        assert_eq!(reason(&with_header(&"x".repeat(1 << 16)), b"", 0), Reason::HeadersTooLarge);
        assert!(check(&[0xff; 11], 4).is_err());
    }
}
