//! A packed batch, as a producer sends it.

use bytes::{Bytes, BytesMut};
use prost::Message;
use spanmq_api::packed;

const MAX_BODY_BYTES: usize = 200;

pub fn check(input: &[u8]) {
    let items: Vec<_> = packed::items(input).collect();
    let whole_bytes: usize = items.iter().map(|item| item.packed_len).sum();

    let mut back = Bytes::copy_from_slice(input);
    let front = packed::split_to(&mut back, items.len() / 2);
    let halves = packed::items(&front).chain(packed::items(&back));
    assert!(halves.map(|item| item.body).eq(items.iter().map(|item| item.body)));
    assert_eq!([front, back].concat(), input);

    let Ok(count) = packed::check(input, MAX_BODY_BYTES) else {
        let has_fault = |item: &packed::Item| {
            let properties = item.decode_properties();
            item.body.len() > MAX_BODY_BYTES
                || properties.and_then(|it| packed::check_properties(&it)).is_err()
        };
        assert!(items.is_empty() || whole_bytes < input.len() || items.iter().any(has_fault));
        return;
    };
    assert_eq!((count as usize, whole_bytes), (items.len(), input.len()));

    let mut again = BytesMut::new();
    for item in &items {
        assert!(item.body.len() <= MAX_BODY_BYTES);
        packed::push(&mut again, &item.decode_properties().unwrap(), item.body);
    }
    assert_eq!(packed::check(&again, MAX_BODY_BYTES), Ok(count));
    // Compared as bytes, since a header may be NaN.
    let parts = |item: packed::Item| {
        (item.decode_properties().unwrap().encode_to_vec(), item.body.to_vec())
    };
    assert!(packed::items(&again).map(parts).eq(items.into_iter().map(parts)));
}
