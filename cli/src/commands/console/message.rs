//! A message as the page shows it.
//!
//! The values of its headers go as text, since JavaScript would round 64-bit integers.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use spanmq_api::{
    limits::DEFAULT_PRIORITY,
    v1::{Delivery, HeaderValue, MessageHolder, MessageState, header_value},
};

use crate::commands::trace::time::rfc_3339;

const MAX_BODY_BYTES: usize = 2_048;

/// A retained message has no state.
pub fn json(message: &Delivery, state: Option<&MessageState>) -> Value {
    let bytes = &message.body;
    let text = str::from_utf8(bytes).ok();
    let body = match text {
        Some(text) => text[..text.floor_char_boundary(MAX_BODY_BYTES)].to_owned(),
        None => BASE64_STANDARD.encode(&bytes[..bytes.len().min(MAX_BODY_BYTES)]),
    };
    let mut headers =
        Vec::from_iter(message.headers.iter().map(|(name, value)| (name, header_text(value))));
    headers.sort();
    json!({
        "id": message.id,
        "properties": properties(message, state),
        "headers": headers,
        "body": body,
        "isBase64": text.is_none(),
        "isCut": bytes.len() > MAX_BODY_BYTES,
        "bodyBytes": bytes.len(),
        "isHeld": state.is_some_and(|it| it.holder.is_some()),
    })
}

/// All but the ID, the headers and the body, by name. What is not set is left out.
fn properties(message: &Delivery, state: Option<&MessageState>) -> Vec<(&'static str, String)> {
    let options = message.options.clone().unwrap_or_default();
    let metadata = options.metadata.unwrap_or_default();
    let time = |time: Option<_>| time.map(rfc_3339).unwrap_or_default();
    let mut all = vec![
        ("destination", message.destination.clone()),
        ("published", time(message.published_at)),
        ("key", options.key),
        ("last of its key", if options.last_of_key { "yes" } else { "" }.into()),
        ("priority", options.priority.unwrap_or(DEFAULT_PRIORITY).to_string()),
        ("correlation ID", options.correlation_id),
        ("reply to", options.reply_to),
        ("content type", metadata.content_type),
        ("type", metadata.r#type),
        ("sender's ID", metadata.id),
    ];
    if let Some(state) = state {
        let holder = state.holder.as_ref().map(holder_text);
        let holder = if state.prepared { Some("a commit".into()) } else { holder };
        all.extend([
            ("failed deliveries", message.delivery_count.to_string()),
            ("due", time(state.due_at)),
            ("expires", time(state.expires_at)),
            ("held by", holder.unwrap_or_default()),
        ]);
    }
    all.retain(|(_, value)| !value.is_empty());
    all
}

/// As in the list of clients.
fn holder_text(MessageHolder { id, broker, name, pod, client_id, .. }: &MessageHolder) -> String {
    let labels = [id, client_id, name, pod].map(String::as_str);
    match Vec::from_iter(labels.into_iter().filter(|it| !it.is_empty())).join(", ") {
        labels if !labels.is_empty() => labels,
        _ if broker.is_empty() => "a consumer".into(),
        _ => format!("a Receive at {broker}"),
    }
}

/// A selector tells a text from a number, so a text has quotes.
fn header_text(header: &HeaderValue) -> String {
    use header_value::Value::{Binary, Flag, Integer, Number, Text};
    match &header.value {
        Some(Text(text)) => json!(text).to_string(),
        Some(Integer(integer)) => integer.to_string(),
        Some(Number(number)) => format!("{number:?}"),
        Some(Flag(flag)) => flag.to_string(),
        Some(Binary(bytes)) => format!("base64 {}", BASE64_STANDARD.encode(bytes)),
        None => "null".into(),
    }
}
