//! A SEND frame as messages in the network's model.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use prost::Message as _;
use spanmq_api::{
    Error,
    limits::MAX_PRIORITY,
    packed::check_body,
    timestamp,
    v1::{HeaderValue, Message, Metadata, Options, Properties, Width, header_value::Value},
};
use spanmq_front::jms::{
    lacks, names,
    publishing::{addressed, delay_of},
};

use super::{codec::Frame, names::Names};

pub const GROUP: &str = "JMSXGroupID";
pub const GROUP_SEQUENCE: &str = "JMSXGroupSeq";
pub const FIRST_OF_GROUP: &str = "JMSXGroupFirstForConsumer";
pub const BODY_KIND: &str = "amq-msg-type";

/// What [`Metadata::stomp`] holds. It is stored, so its fields keep their numbers and meanings.
#[derive(prost::Message)]
pub struct Opaque {
    #[prost(uint64, tag = "1")]
    pub expires_ms: u64,
    /// It may be stored all the same, as when it is delayed.
    #[prost(bool, tag = "2")]
    pub is_non_persistent: bool,
}

/// Whether a header of this name is always STOMP's own, and never the application's.
pub fn is_protocol_header(name: &str) -> bool {
    matches!(
        name,
        "destination"
            | "content-length"
            | "receipt"
            | "transaction"
            | "persistent"
            | "expires"
            | "priority"
            | "reply-to"
            | "message-id"
            | "subscription"
            | "ack"
            | "redelivered"
            | "browser"
            | "original-destination"
            | BODY_KIND
            | FIRST_OF_GROUP
    )
}

pub struct Intake<'a> {
    pub names: &'a Names,
    pub now_ms: u64,
    pub max_body_bytes: usize,
    /// Empty unless the connection must know its own messages again.
    pub id: String,
}

impl Intake<'_> {
    /// A checked message for each destination that the frame names.
    pub fn messages(self, frame: &Frame, body: Bytes) -> Result<Vec<Message>, Error> {
        let to = self.names.read(frame.require("destination")?)?;
        check_body(body.len(), self.max_body_bytes)?;
        let is_meant_as_text = match frame.get(BODY_KIND) {
            Some(kind) => kind.eq_ignore_ascii_case("text"),
            None => frame.get("content-length").is_none(),
        };
        let opaque = Opaque {
            expires_ms: frame.number("expires")?.unwrap_or(0),
            is_non_persistent: frame.flag("persistent")? == Some(false),
        };

        // Where one of these has no value that a field can hold, it stays a header.
        let text = |name| frame.get(name).unwrap_or_default().to_owned();
        let (key, correlation_id) = (text(GROUP), text("correlation-id"));
        let sent_ms = frame.get("timestamp").and_then(|it| it.parse::<i64>().ok());
        let metadata = Metadata {
            is_text: is_meant_as_text && str::from_utf8(&body).is_ok(),
            content_type: text("content-type"),
            r#type: text("type"),
            sent_at: sent_ms.and_then(|it| it.try_into().ok()).map(timestamp),
            stomp: opaque.encode_to_vec().into(),
            id: self.id,
            ..Metadata::default()
        };
        let mut headers = BTreeMap::new();
        for (name, value) in &frame.headers {
            let is_taken = match &**name {
                GROUP => !key.is_empty(),
                "correlation-id" => !correlation_id.is_empty(),
                "content-type" => !metadata.content_type.is_empty(),
                "type" => !metadata.r#type.is_empty(),
                "timestamp" => metadata.sent_at.is_some(),
                name => is_protocol_header(name),
            };
            if !is_taken {
                let value = || HeaderValue::from(Value::Text(value.to_string()));
                headers.entry(name.to_string()).or_insert_with(value);
            }
        }
        let sequence = frame.number::<i32>(GROUP_SEQUENCE)?;
        if let Some(sequence) = sequence {
            let value = Some(Value::Integer(sequence.into()));
            let header = HeaderValue { value, width: Width::Width32.into() };
            headers.insert(GROUP_SEQUENCE.into(), header);
        }

        let ttl = (opaque.expires_ms > 0)
            .then(|| Duration::from_millis(opaque.expires_ms.saturating_sub(self.now_ms).max(1)));
        let priority = frame.number::<i64>("priority")?;
        let options = Options {
            last_of_key: sequence.is_some_and(|it| it < 0) && !key.is_empty(),
            key,
            priority: priority.map(|it| it.clamp(0, MAX_PRIORITY.into()) as u32),
            ttl: ttl.and_then(|it| it.try_into().ok()),
            delay: delay_of(&mut headers)?.and_then(|it| it.try_into().ok()),
            reply_to: reply_to(self.names, frame)?,
            correlation_id,
            metadata: (metadata != Metadata::default()).then(|| metadata.into()),
            ..Options::default()
        };
        let properties = Properties { headers, options: Some(options) };
        addressed(&to, !opaque.is_non_persistent, properties, body)
    }
}

fn reply_to(own: &Names, frame: &Frame) -> Result<String, Error> {
    let Some(text) = frame.text("reply-to") else { return Ok(String::new()) };
    match &names::destinations(&own.read(text)?)?[..] {
        [one] => Ok(one.to_string()),
        _ => Err(lacks("composite destinations in reply-to")),
    }
}
