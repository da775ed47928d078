//! Stored messages as the page shows them, a page at a time.
//!
//! Cursors and the values of headers go as text, since JavaScript would round 64-bit integers.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use spanmq_api::{
    limits::DEFAULT_PRIORITY,
    v1::{BrowseQueueRequest, Delivery, HeaderValue, header_value},
};
use spanmq_client::{Client, Error, internal::ask};
use tokio::time::Instant;
use tonic::Request;

use crate::commands::trace::time::rfc_3339;

const PAGE_MESSAGES: usize = 50;
const MAX_BODY_BYTES: usize = 2_048;
/// After this a page ends, however few messages its selector has matched.
const SEARCH_FOR: Duration = Duration::from_secs(3);
/// Less than the client waits, so that the broker can say which home is away.
const BROKER_TIMEOUT: Duration = Duration::from_secs(5);

/// The messages from the request's cursor on, and the next page's cursor if there is one.
pub async fn page(client: &Client, mut request: BrowseQueueRequest) -> Result<Value, Error> {
    let (mut messages, until) = (Vec::new(), Instant::now() + SEARCH_FOR);
    loop {
        request.max_messages = (PAGE_MESSAGES - messages.len()) as u32;
        let found = ask(client, async |mut admin| {
            let mut request = Request::new(request.clone());
            request.set_timeout(BROKER_TIMEOUT);
            admin.browse_queue(request).await
        });
        let found = found.await?;
        messages.extend(found.messages.iter().map(message_json));
        request.cursor = found.cursor;
        if found.cursor == 0 || messages.len() >= PAGE_MESSAGES || Instant::now() >= until {
            let next = (found.cursor != 0).then(|| found.cursor.to_string());
            return Ok(json!({"messages": messages, "next": next}));
        }
    }
}

fn message_json(message: &Delivery) -> Value {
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
        "properties": properties(message),
        "headers": headers,
        "body": body,
        "isBase64": text.is_none(),
        "isCut": bytes.len() > MAX_BODY_BYTES,
        "bodyBytes": bytes.len(),
    })
}

/// All but the ID, the headers and the body, by name. What is not set is left out.
fn properties(message: &Delivery) -> Vec<(&'static str, String)> {
    let options = message.options.clone().unwrap_or_default();
    let metadata = options.metadata.unwrap_or_default();
    let mut all = vec![
        ("destination", message.destination.clone()),
        ("published", message.published_at.map(rfc_3339).unwrap_or_default()),
        ("key", options.key),
        ("last of its key", if options.last_of_key { "yes" } else { "" }.into()),
        ("priority", options.priority.unwrap_or(DEFAULT_PRIORITY).to_string()),
        ("correlation ID", options.correlation_id),
        ("reply to", options.reply_to),
        ("failed deliveries", message.delivery_count.to_string()),
        ("content type", metadata.content_type),
        ("type", metadata.r#type),
        ("sender's ID", metadata.id),
    ];
    all.retain(|(_, value)| !value.is_empty());
    all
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
