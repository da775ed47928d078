//! How commands print a message.

use std::io;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Map, Value, json};
use spanmq_api::limits::DEFAULT_PRIORITY;
use spanmq_client::{Delivery, HeaderValue};

use super::{Format, Stdout};

pub fn print(stdout: &mut Stdout, format: Format, delivery: &Delivery) -> io::Result<()> {
    match format {
        Format::Text => stdout.line(delivery.body()),
        Format::Json => stdout.json(&delivery_json(delivery))?,
    }
    Ok(())
}

pub fn delivery_json(delivery: &Delivery) -> Value {
    let (body_key, body) = match str::from_utf8(delivery.body()) {
        Ok(text) => ("body", text.to_owned()),
        Err(_) => ("bodyBase64", BASE64_STANDARD.encode(delivery.body())),
    };
    let headers: Map<_, _> =
        delivery.headers().into_iter().map(|(name, value)| (name, header_json(value))).collect();
    let mut json = json!({
        "id": delivery.id().to_string(),
        "destination": delivery.destination(),
        body_key: body,
        "headers": headers,
        "redelivered": delivery.is_redelivered(),
        "deliveryCount": delivery.delivery_count(),
    });
    let priority = Some(delivery.priority()).filter(|it| u32::from(*it) != DEFAULT_PRIORITY);
    for (key, value) in [
        ("key", json!(delivery.key())),
        ("firstOfKey", json!(delivery.is_first_of_key().then_some(true))),
        ("lastOfKey", json!(delivery.is_last_of_key().then_some(true))),
        ("priority", json!(priority)),
        ("replyTo", json!(delivery.reply_to())),
        ("correlationId", json!(delivery.correlation_id())),
        ("contentType", json!(delivery.content_type())),
        ("type", json!(delivery.message_type())),
        ("senderId", json!(delivery.sender_id())),
    ] {
        if !value.is_null() {
            json[key] = value;
        }
    }
    json
}

fn header_json(value: HeaderValue) -> Value {
    match value {
        HeaderValue::Text(text) => text.into(),
        HeaderValue::Integer(integer) => integer.into(),
        HeaderValue::Number(number) => number.into(),
        HeaderValue::Flag(flag) => flag.into(),
        HeaderValue::Binary(bytes) => json!({"base64": BASE64_STANDARD.encode(bytes)}),
        _ => Value::Null,
    }
}
