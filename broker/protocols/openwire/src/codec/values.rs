//! Maps of typed values: a message's properties, and the options of a greeting.

use std::{borrow::Cow, collections::BTreeMap};

use bytes::{Buf, BufMut, Bytes};
use spanmq_api::v1::{HeaderValue, Width, header_value::Value};
use spanmq_front::jms::Collection;

use super::primitives::{Read, Result, Write, text_from_java, text_to_java};

const NULL: u8 = 0;
const BOOLEAN: u8 = 1;
const BYTE: u8 = 2;
const CHAR: u8 = 3;
const SHORT: u8 = 4;
const INTEGER: u8 = 5;
const LONG: u8 = 6;
const DOUBLE: u8 = 7;
const FLOAT: u8 = 8;
const STRING: u8 = 9;
const BYTE_ARRAY: u8 = 10;
const MAP: u8 = 11;
const LIST: u8 = 12;
const BIG_STRING: u8 = 13;
const MAX_DEPTH: usize = 32;

#[derive(Debug, Default, PartialEq)]
pub struct Headers {
    pub typed: BTreeMap<String, HeaderValue>,
    /// Each as it came, with its name: maps, lists, and strings that are not Unicode.
    pub untyped: Vec<Bytes>,
}

pub fn read_headers(mut from: Bytes) -> Result<Headers> {
    let mut headers = Headers::default();
    let count = if from.is_empty() { 0 } else { from.try_get_i32()? };
    for _ in 0..count {
        let entry = from.clone();
        let name = from.short_bytes()?;
        match text_from_java(&name).zip(read_value(&mut from, MAX_DEPTH)?) {
            Some((name, value)) => _ = headers.typed.insert(name.into_owned(), value),
            None => headers.untyped.push(entry.slice(..entry.len() - from.len())),
        }
    }
    Ok(headers)
}

/// `None` for one that the message model has no type for.
fn read_value(from: &mut Bytes, depth: usize) -> Result<Option<HeaderValue>> {
    let text = |bytes: Bytes| text_from_java(&bytes).map(|it| Value::Text(it.into_owned()));
    let (value, width) = match from.try_get_u8()? {
        NULL => return Ok(Some(HeaderValue::default())),
        BOOLEAN => (Some(Value::Flag(from.flag()?)), Width::Unspecified),
        BYTE => (Some(Value::Integer(from.try_get_i8()?.into())), Width::Width8),
        SHORT => (Some(Value::Integer(from.try_get_i16()?.into())), Width::Width16),
        INTEGER => (Some(Value::Integer(from.try_get_i32()?.into())), Width::Width32),
        LONG => (Some(Value::Integer(from.try_get_i64()?)), Width::Unspecified),
        FLOAT => (Some(Value::Number(from.try_get_f32()?.into())), Width::Width32),
        DOUBLE => (Some(Value::Number(from.try_get_f64()?)), Width::Unspecified),
        CHAR => (
            char::from_u32(from.try_get_u16()?.into()).map(|it| Value::Text(it.into())),
            Width::Width16,
        ),
        STRING => (text(from.short_bytes()?), Width::Unspecified),
        BIG_STRING => (text(from.long_bytes()?), Width::Unspecified),
        BYTE_ARRAY => (Some(Value::Binary(from.long_bytes()?)), Width::Unspecified),
        kind @ (MAP | LIST) => {
            let depth = depth.checked_sub(1).ok_or("a property nests too deep")?;
            for _ in 0..from.try_get_i32()? {
                if kind == MAP {
                    from.short_bytes()?;
                }
                read_value(from, depth)?;
            }
            (None, Width::Unspecified)
        }
        _ => return Err("a property is of an unknown type".into()),
    };
    Ok(value.map(|value| HeaderValue { value: Some(value), width: width.into() }))
}

/// The content of a map message.
pub fn read_map(from: Bytes) -> Option<Collection> {
    let count = from.clone().try_get_u32().unwrap_or_default() as usize;
    let Headers { typed, untyped } =
        (count <= Collection::MAX_ITEMS).then(|| read_headers(from))?.ok()?;
    untyped.is_empty().then_some(Collection::Map(typed))
}

/// The content of a stream message.
pub fn read_stream(mut from: Bytes) -> Option<Collection> {
    let mut items = Vec::new();
    while !from.is_empty() && items.len() < Collection::MAX_ITEMS {
        items.push(read_value(&mut from, MAX_DEPTH).ok()??);
    }
    from.is_empty().then_some(Collection::List(items))
}

pub fn write_stream(items: &[HeaderValue]) -> Bytes {
    let mut to = Vec::new();
    items.iter().for_each(|item| write_value(item, text_to_java, &mut to));
    to.into()
}

/// Empty if there are none.
pub fn write_headers(Headers { typed, untyped }: &Headers) -> Bytes {
    let mut to = Vec::new();
    if typed.len() + untyped.len() > 0 {
        to.put_u32((typed.len() + untyped.len()) as u32);
    }
    for (name, value) in typed {
        to.short_text(name);
        // The client writes these texts in modified UTF-8, but reads them as plain.
        write_value(value, |text| text.as_bytes().into(), &mut to);
    }
    untyped.iter().for_each(|entry| to.put_slice(entry));
    to.into()
}

fn write_value(header: &HeaderValue, encode: fn(&str) -> Cow<[u8]>, to: &mut Vec<u8>) {
    let mut put = |kind: u8, bytes: &[u8]| to.extend([kind].iter().chain(bytes));
    match (&header.value, header.width()) {
        (None, _) => put(NULL, &[]),
        (Some(Value::Flag(flag)), _) => put(BOOLEAN, &[(*flag).into()]),
        (Some(Value::Integer(integer)), width) => {
            let (kind, bytes) = match width {
                Width::Width8 if i8::try_from(*integer).is_ok() => (BYTE, 1),
                Width::Width16 if i16::try_from(*integer).is_ok() => (SHORT, 2),
                Width::Width32 if i32::try_from(*integer).is_ok() => (INTEGER, 4),
                _ => (LONG, 8),
            };
            put(kind, &integer.to_be_bytes()[8 - bytes..]);
        }
        (Some(Value::Number(number)), Width::Width32)
            if f64::from(*number as f32) == *number || number.is_nan() =>
        {
            put(FLOAT, &(*number as f32).to_be_bytes());
        }
        (Some(Value::Number(number)), _) => put(DOUBLE, &number.to_be_bytes()),
        (Some(Value::Text(text)), Width::Width16) if text.encode_utf16().count() == 1 => {
            text.encode_utf16().for_each(|unit| put(CHAR, &unit.to_be_bytes()));
        }
        (Some(Value::Text(text)), _) => {
            let text = encode(text);
            match u16::try_from(text.len()) {
                Ok(length) => put(STRING, &length.to_be_bytes()),
                Err(_) => put(BIG_STRING, &(text.len() as u32).to_be_bytes()),
            }
            to.put_slice(&text);
        }
        (Some(Value::Binary(bytes)), _) => {
            put(BYTE_ARRAY, &(bytes.len() as u32).to_be_bytes());
            to.put_slice(bytes);
        }
    }
}
