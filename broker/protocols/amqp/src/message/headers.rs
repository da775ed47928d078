//! Application properties as headers, and back.

use bytes::Bytes;
use spanmq_api::v1::{HeaderValue, Width, header_value::Value};
use spanmq_front::jms::ids::uuid_text;

use crate::codec::{Binary, Encode, Scalar};

pub const GROUP_SEQUENCE: &str = "JMSXGroupSeq";

/// An unsigned number becomes the next wider signed one.
pub fn header_of(property: Scalar) -> HeaderValue {
    let (value, bytes) = match property {
        Scalar::Null => return HeaderValue::default(),
        Scalar::Flag(flag) => (Value::Flag(flag), 0),
        Scalar::Signed(number, bytes) => (Value::Integer(number), bytes),
        Scalar::Unsigned(number, bytes) => match number.try_into() {
            Ok(number) => (Value::Integer(number), 2 * bytes),
            Err(_) => (Value::Text(number.to_string()), 0),
        },
        Scalar::Timestamp(ms) => (Value::Integer(ms), 0),
        Scalar::Float(number) => (Value::Number(number.into()), 4),
        Scalar::Double(number) => (Value::Number(number), 0),
        Scalar::Char(letter) => (Value::Text(letter.into()), 2),
        Scalar::Uuid(uuid) => (Value::Text(uuid_text(uuid)), 0),
        Scalar::Binary(bytes) => (Value::Binary(Bytes::copy_from_slice(bytes)), 0),
        Scalar::Text(text) | Scalar::Symbol(text) => (Value::Text(text.into()), 0),
    };
    let width = match bytes {
        1 => Width::Width8,
        2 => Width::Width16,
        4 => Width::Width32,
        _ => Width::Unspecified,
    };
    HeaderValue { value: Some(value), width: width.into() }
}

impl Encode for &HeaderValue {
    fn encode(&self, to: &mut Vec<u8>) {
        match (&self.value, self.width()) {
            (None, _) => ().encode(to),
            (Some(Value::Flag(flag)), _) => flag.encode(to),
            (&Some(Value::Integer(number)), width) => match width {
                Width::Width8 if let Ok(number) = i8::try_from(number) => number.encode(to),
                Width::Width16 if let Ok(number) = i16::try_from(number) => number.encode(to),
                Width::Width32 if let Ok(number) = i32::try_from(number) => number.encode(to),
                _ => number.encode(to),
            },
            (&Some(Value::Number(number)), Width::Width32)
                if f64::from(number as f32) == number =>
            {
                (number as f32).encode(to);
            }
            (Some(Value::Number(number)), _) => number.encode(to),
            (Some(Value::Text(text)), Width::Width16) if let Ok(letter) = text.parse::<char>() => {
                letter.encode(to);
            }
            (Some(Value::Text(text)), _) => text.as_str().encode(to),
            (Some(Value::Binary(bytes)), _) => Binary(bytes).encode(to),
        }
    }
}
