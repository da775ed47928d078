//! A header for a protocol whose headers are all text.

use std::borrow::Cow;

use base64::{Engine, engine::general_purpose::STANDARD};
use spanmq_api::v1::{HeaderValue, Width, header_value::Value};

/// `None` for a null.
pub fn header_text(header: &HeaderValue) -> Option<Cow<'_, str>> {
    Some(match header.value.as_ref()? {
        Value::Text(text) => text.into(),
        Value::Integer(integer) => integer.to_string().into(),
        Value::Number(number) if header.width() == Width::Width32 => {
            format!("{:?}", *number as f32).into()
        }
        Value::Number(number) => format!("{number:?}").into(),
        Value::Flag(flag) => flag.to_string().into(),
        Value::Binary(bytes) => STANDARD.encode(bytes).into(),
    })
}
