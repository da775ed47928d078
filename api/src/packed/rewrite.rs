//! Changes a packed message's properties, and keeps what a later release has put in them.
//!
//! Decoding drops the fields that this build does not know, so those are copied as they stand.

use bytes::BytesMut;
use prost::{
    Message,
    encoding::{DecodeContext, decode_key, skip_field},
};

use super::format::{Item, push};
use crate::v1::{Options, Properties};

/// [`Properties`] with its options left encoded.
#[derive(Message)]
struct EncodedOptions {
    #[prost(bytes = "vec", repeated, tag = "2")]
    options: Vec<Vec<u8>>,
}

/// Appends a message with changed properties. Properties that do not decode count as none.
pub fn push_changed(packed: &mut BytesMut, item: &Item, change: impl FnOnce(&mut Properties)) {
    let decoded = item.decode_properties();
    let has_unknown = decoded.as_ref().is_ok_and(|it| it.encoded_len() != item.properties.len());
    let mut properties = decoded.unwrap_or_default();
    let before = has_unknown.then(|| properties.clone());
    change(&mut properties);
    let Some(before) = before else { return push(packed, &properties, item.body) };

    // A header that is unchanged keeps its encoding, since its value may be of an unknown type.
    let is_unchanged = |name: &String| {
        let [old, new] = [&before, &properties].map(|it| it.headers.get(name));
        old.map(Message::encode_to_vec) == new.map(Message::encode_to_vec)
    };
    let (mut encoded, mut options) = (Vec::new(), Vec::new());
    for field in fields(item.properties) {
        let known = Properties::decode(field).unwrap_or_default();
        if known.options.is_some() {
            let all = EncodedOptions::decode(field).unwrap_or_default().options.concat();
            let is_unknown =
                |it: &&[u8]| Options::decode(*it).is_ok_and(|it| it.encoded_len() == 0);
            options.extend(fields(&all).filter(is_unknown).flatten());
        } else if known.headers.keys().all(is_unchanged) {
            encoded.extend(field);
        }
    }
    let changed = properties.headers.iter().filter(|(name, _)| !is_unchanged(name));
    let headers = changed.map(|(name, value)| (name.clone(), value.clone())).collect();
    Properties { headers, options: None }.encode_raw(&mut encoded);
    if let Some(known) = &properties.options {
        // The known ones go last, so that they override an empty copy that passed for unknown.
        known.encode_raw(&mut options);
        EncodedOptions { options: vec![options] }.encode_raw(&mut encoded);
    }
    for part in [&encoded[..], item.body] {
        prost::encoding::encode_varint(part.len() as u64, packed);
        packed.extend_from_slice(part);
    }
}

/// The fields of an encoded message, each with its key.
fn fields(mut encoded: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let whole = encoded;
        let (tag, wire_type) = (!whole.is_empty()).then(|| decode_key(&mut encoded).ok())??;
        skip_field(wire_type, tag, &mut encoded, DecodeContext::default()).ok()?;
        Some(&whole[..whole.len() - encoded.len()])
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        packed::items,
        v1::{HeaderValue, header_value::Value},
    };

    /// Field 99, with one byte.
    fn unknown(byte: u8) -> Vec<u8> {
        vec![0x9a, 0x06, 1, byte]
    }

    fn nested(key: u8, parts: &[&[u8]]) -> Vec<u8> {
        [&[key, parts.concat().len() as u8][..], &parts.concat()].concat()
    }

    #[test]
    fn unknown_options_headers_and_properties_outlast_a_change() {
        let header = |name: &[u8], value: &[u8]| {
            nested(0x0a, &[&nested(0x0a, &[name]), &nested(0x12, &[value])])
        };
        let empty_reply_to = nested(0x32, &[]);
        let key = Options { idempotency_key: "i".into(), ..Options::default() }.encode_to_vec();
        let properties = [
            header(b"kept", &unknown(b'H')),
            header(b"removed", &unknown(b'R')),
            nested(0x12, &[&key, &unknown(b'O'), &empty_reply_to]),
            unknown(b'P'),
        ]
        .concat();
        let item = Item { properties: &properties, body: b"body", packed_len: 0 };
        let change = |it: &mut Properties| {
            it.headers.remove("removed");
            it.headers.insert("added".into(), HeaderValue::from(Value::Flag(true)));
            it.options = Some(Options { reply_to: "topic:r".into(), ..Options::default() });
        };
        let (mut packed, mut expected) = (BytesMut::new(), item.decode_properties().unwrap());
        push_changed(&mut packed, &item, change);
        change(&mut expected);

        let changed = items(&packed).next().unwrap();
        assert_eq!((changed.decode_properties(), changed.body), (Ok(expected), item.body));
        let has = |byte| changed.properties.windows(4).any(|it| it == unknown(byte));
        assert_eq!(b"HOPR".map(has), [true, true, true, false]);
    }
}
