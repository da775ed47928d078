//! A delivery, whatever protocol it came from, as the rest of a MESSAGE frame.

use prost::Message as _;
use spanmq_api::{
    limits::DEFAULT_PRIORITY,
    packed::milliseconds,
    unix_ms,
    v1::{Delivery, Metadata, Options},
};
use spanmq_front::header_text;

use super::{
    codec::Writer,
    intake::{BODY_KIND, FIRST_OF_GROUP, GROUP, GROUP_SEQUENCE, Opaque, is_protocol_header},
    names::Names,
};

const DEAD_DESTINATION: &str = "spanmq-dead-destination";

/// Whether a client could take an application's header for one of STOMP's. Some trim a name, or
/// ignore its case.
fn could_mislead(name: &str) -> bool {
    let trimmed =
        name.trim_matches(|it: char| it.is_whitespace() || it.is_control() || it == '\u{feff}');
    trimmed.is_empty()
        || is_protocol_header(trimmed)
        || trimmed.eq_ignore_ascii_case("content-length")
}

/// Writes all but `destination`, `message-id`, `subscription` and `ack`, and ends the frame.
pub fn write(frame: &mut Writer, delivery: &Delivery, names: &Names) {
    let (no_options, no_metadata) = (Options::default(), Metadata::default());
    let options = delivery.options.as_ref().unwrap_or(&no_options);
    let metadata = options.metadata.as_deref().unwrap_or(&no_metadata);
    let opaque = Opaque::decode(&metadata.stomp[..]).unwrap_or_default();
    let (Delivery { headers, body, .. }, published_at) =
        (delivery, delivery.published_at.unwrap_or_default());

    let original = headers.get(DEAD_DESTINATION).and_then(header_text);
    let expires_ms = match options.ttl.map_or(0, milliseconds) {
        // A dead letter's time to live is not its message's.
        ttl_ms if ttl_ms == 0 || original.is_some() => 0,
        _ if opaque.expires_ms > 0 => opaque.expires_ms,
        ttl_ms => ttl_ms.saturating_add_signed(unix_ms(published_at)),
    };
    frame
        .plain("expires", expires_ms)
        .plain("priority", options.priority.unwrap_or(DEFAULT_PRIORITY))
        .plain("persistent", !delivery.transient && !opaque.is_non_persistent)
        .optional("redelivered", delivery.redelivered.then_some("true"))
        .optional(FIRST_OF_GROUP, delivery.first_of_key.then_some("true"))
        .optional("reply-to", names.show(&options.reply_to).as_deref())
        .optional("original-destination", original.and_then(|it| names.show(&it)).as_deref());
    if options.last_of_key && !headers.contains_key(GROUP_SEQUENCE) {
        frame.plain(GROUP_SEQUENCE, -1);
    }
    let has_time = metadata.sent_at.is_some() || !headers.contains_key("timestamp");
    if has_time {
        frame.plain("timestamp", unix_ms(metadata.sent_at.unwrap_or(published_at)));
    }

    let fields = [
        (GROUP, &options.key),
        ("correlation-id", &options.correlation_id),
        ("content-type", &metadata.content_type),
        ("type", &metadata.r#type),
    ];
    let fields = fields.iter().filter(|it| !it.1.is_empty());
    for (name, value) in fields.clone() {
        frame.header(name, value);
    }
    for (name, header) in headers {
        let is_written = has_time && name == "timestamp" || fields.clone().any(|it| it.0 == name);
        if !is_written && !could_mislead(name) {
            frame.optional(name, header_text(header).as_deref());
        }
    }

    let is_text = metadata.is_text && str::from_utf8(body).is_ok();
    if !is_text || memchr::memchr(0, body).is_some() {
        frame.optional(BODY_KIND, is_text.then_some("text")).plain("content-length", body.len());
    }
    frame.end(body);
}
