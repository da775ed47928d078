//! JMS messages in the network's model, and back.

use std::{borrow::Cow, io::Read, time::Duration};

use bytes::{BufMut, Bytes};
use flate2::bufread::ZlibDecoder;
use prost::Message as _;
use spanmq_api::{
    Error,
    checks::invalid,
    limits::{DEFAULT_PRIORITY, MAX_PRIORITY},
    packed::{check_body, milliseconds},
    parse_message_id, timestamp, unix_ms,
    v1::{
        Delivery, HeaderValue, Message, Metadata, Options, Properties, Width, header_value::Value,
    },
};
use spanmq_front::jms::{
    Collection, ReadCollection, lacks, names,
    publishing::{addressed, delay_of, number},
};

use super::{
    codec::{
        Headers, JmsMessage, Malformed, MessageId, ProducerId, Structure, read_headers, read_map,
        read_stream, text_from_java, text_to_java, write_headers, write_stream,
    },
    exception::Exception,
};

const GROUP_SEQUENCE: &str = "JMSXGroupSeq";
const DEAD_REASON: &str = "spanmq-dead-reason";
const DEAD_DESTINATION: &str = "spanmq-dead-destination";
/// These are content types.
const MAP: &str = "application/x-openwire-map";
const STREAM: &str = "application/x-openwire-stream";
const OBJECT: &str = "application/x-java-serialized-object";

/// What [`Metadata::openwire`] holds. It is stored, so its fields keep their numbers and meanings.
#[derive(prost::Message)]
struct Opaque {
    #[prost(uint32, tag = "1")]
    structure: u32,
    #[prost(bool, tag = "2")]
    has_content: bool,
    /// It may be stored all the same, as when it is delayed.
    #[prost(bool, tag = "3")]
    is_non_persistent: bool,
    #[prost(int64, tag = "4")]
    expiration_ms: i64,
    #[prost(string, tag = "5")]
    user_id: String,
    #[prost(bytes = "bytes", repeated, tag = "6")]
    untyped_headers: Vec<Bytes>,
    /// As a name here.
    #[prost(string, tag = "7")]
    original_destination: String,
}

/// Takes off a message's compression. It reads no more than shows that the content is over `most_bytes`.
pub fn inflate(message: &mut JmsMessage, most_bytes: usize) -> Result<(), Malformed> {
    let Some(content) = message.content.as_mut().filter(|_| message.is_compressed) else {
        return Ok(());
    };
    // A bytes message begins with its length. The client compresses its whole buffer, which is longer.
    let (length, deflated) = match content.split_first_chunk() {
        Some((length, rest)) if message.structure == Structure::Bytes => {
            (u32::from_be_bytes(*length).into(), rest)
        }
        _ => (u64::MAX, &content[..]),
    };
    let (mut inflated, decoder) = (Vec::new(), ZlibDecoder::new(deflated));
    match decoder.take(length.min(most_bytes as u64 + 1)).read_to_end(&mut inflated) {
        Ok(bytes) if bytes <= most_bytes => *content = inflated.into(),
        Ok(_) => return Err(Malformed(format!("a body inflates past {most_bytes} bytes").into())),
        Err(cause) => {
            return Err(Malformed(format!("a compressed body is damaged: {cause}").into()));
        }
    }
    message.is_compressed = false;
    Ok(())
}

/// A text is its length and its modified UTF-8. One that is no Unicode stays as it came.
fn body_of(structure: Structure, content: Bytes) -> (Bytes, Metadata) {
    let text = content.get(4..).filter(|_| structure == Structure::Text).and_then(text_from_java);
    let content_type = match (structure, &text) {
        (Structure::Map, _) => MAP,
        (Structure::Stream, _) => STREAM,
        (Structure::Object, _) => OBJECT,
        (Structure::Text, None) if !content.is_empty() => "application/x-openwire-text",
        _ => "",
    };
    let metadata = Metadata {
        is_text: text.is_some(),
        content_type: content_type.into(),
        ..Metadata::default()
    };
    match text {
        Some(Cow::Borrowed(_)) => (content.slice(4..), metadata),
        Some(Cow::Owned(text)) => (text.into(), metadata),
        None => (content, metadata),
    }
}

/// A [`ReadCollection`], for other protocols.
pub fn read_collection(content_type: &str, body: &Bytes) -> Option<Collection> {
    match content_type {
        MAP => read_map(body.clone()),
        STREAM => read_stream(body.clone()),
        _ => None,
    }
}

/// A body from another protocol that is no text.
fn foreign_content(
    content_type: &str,
    body: Bytes,
    read: ReadCollection,
) -> (Structure, Option<Bytes>) {
    match read(content_type, &body) {
        // A longer name would be cut.
        Some(Collection::Map(typed)) if typed.keys().all(|it| it.len() <= i16::MAX as usize) => {
            let content = write_headers(&Headers { typed, untyped: Vec::new() });
            (Structure::Map, Some(content).filter(|it| !it.is_empty()))
        }
        Some(Collection::List(items)) => (Structure::Stream, Some(write_stream(&items))),
        _ if content_type == OBJECT => (Structure::Object, Some(body)),
        _ => (Structure::Bytes, Some(body)),
    }
}

/// How a connection's messages are taken.
pub struct Intake {
    pub now_ms: i64,
    pub max_body_bytes: usize,
    /// The client may send a message again, which is then to be stored once.
    pub may_resend: bool,
}

impl Intake {
    /// A checked message for each destination that an inflated one names.
    pub fn messages(&self, jms: JmsMessage) -> Result<Vec<Message>, Exception> {
        if jms.structure == Structure::Blob {
            return Err(lacks("blob messages").into());
        }
        let malformed =
            |Malformed(why)| invalid(format!("a message's properties are malformed: {why}"));
        let mut headers = read_headers(jms.properties).map_err(malformed)?;
        let delay = delay_of(&mut headers.typed)?;
        if jms.group_sequence != 0 {
            let value = Some(Value::Integer(jms.group_sequence.into()));
            headers
                .typed
                .insert(GROUP_SEQUENCE.into(), HeaderValue { value, width: Width::Width32.into() });
        }
        let reply_to = match jms.reply_to.as_ref().map(names::destinations).transpose()?.as_deref()
        {
            None => String::new(),
            Some([one]) => one.to_string(),
            Some(_) => return Err(lacks("composite destinations in JMSReplyTo").into()),
        };
        // A composite is the original destination of each of its parts, and is not kept.
        let original = jms.original_destination.and_then(|it| names::destinations(&it).ok());
        let opaque = Opaque {
            original_destination: match original.as_deref() {
                Some([one]) => one.to_string(),
                _ => String::new(),
            },
            structure: jms.structure as u32,
            has_content: jms.content.is_some(),
            is_non_persistent: !jms.is_persistent,
            expiration_ms: jms.expiration_ms,
            user_id: jms.user_id,
            untyped_headers: headers.untyped,
        };
        let (body, metadata) = body_of(jms.structure, jms.content.unwrap_or_default());
        check_body(body.len(), self.max_body_bytes)?;
        let metadata = Metadata {
            id: jms.id.to_string(),
            sent_at: Some(timestamp(jms.timestamp_ms.max(0) as u64)),
            r#type: jms.jms_type,
            openwire: opaque.encode_to_vec().into(),
            ..metadata
        };
        let ttl = (jms.expiration_ms > 0).then(|| {
            Duration::from_millis(jms.expiration_ms.saturating_sub(self.now_ms).max(1) as u64)
        });
        let options = Options {
            last_of_key: jms.group_sequence < 0 && !jms.group.is_empty(),
            key: jms.group,
            priority: Some((jms.priority.max(0) as u32).min(MAX_PRIORITY)),
            ttl: ttl.and_then(|it| it.try_into().ok()),
            delay: delay.and_then(|it| it.try_into().ok()),
            idempotency_key: if self.may_resend && jms.transaction.is_none() {
                metadata.id.clone()
            } else {
                String::new()
            },
            reply_to,
            correlation_id: jms.correlation_id,
            metadata: Some(metadata.into()),
            retain: false,
        };
        let properties = Properties { headers: headers.typed, options: Some(options) };
        Ok(addressed(&jms.destination, jms.is_persistent, properties, body)?)
    }
}

/// Clients tell messages apart by their producer and sequence, so these are a series and its number.
fn foreign_id(id: &str, own: String) -> Result<MessageId, Error> {
    let (series, sequence) = parse_message_id(id)?;
    let producer = ProducerId { connection: format!("ID:{series:016x}"), ..ProducerId::default() };
    let text = if own.is_empty() { id.into() } else { own };
    Ok(MessageId { text, producer, sequence: sequence as i64, dispatch: 0 })
}

pub fn to_jms(delivery: Delivery, read: ReadCollection) -> Result<JmsMessage, Error> {
    let (options, published_at) =
        (delivery.options.unwrap_or_default(), delivery.published_at.unwrap_or_default());
    let metadata = *options.metadata.unwrap_or_default();
    let opaque = Opaque::decode(metadata.openwire).unwrap_or_default();
    let native = Structure::of(opaque.structure).filter(|it| *it != Structure::Blob);
    let id = native.and_then(|_| MessageId::parse(&metadata.id));
    let (structure, content) = match metadata.is_text.then(|| str::from_utf8(&delivery.body)) {
        Some(Ok(text)) => {
            let (text, mut content) = (text_to_java(text), Vec::new());
            content.put_u32(text.len() as u32);
            content.put_slice(&text);
            (Structure::Text, Some(content.into()))
        }
        _ if let Some(native) = native => (native, opaque.has_content.then_some(delivery.body)),
        _ => foreign_content(&metadata.content_type, delivery.body, read),
    };
    let mut headers = Headers { typed: delivery.headers, untyped: opaque.untyped_headers };
    let group_sequence =
        headers.typed.get(GROUP_SEQUENCE).and_then(number).and_then(|it| it.try_into().ok());
    if group_sequence.is_some() {
        headers.typed.remove(GROUP_SEQUENCE);
    }
    // A dead letter's time to live is not its message's.
    let expiration_ms = match options.ttl.map_or(0, milliseconds) {
        _ if headers.typed.contains_key(DEAD_REASON) => 0,
        0 => 0,
        _ if native.is_some() => opaque.expiration_ms,
        ttl_ms => unix_ms(published_at).saturating_add_unsigned(ttl_ms),
    };
    let original = match headers.typed.get(DEAD_DESTINATION).and_then(|it| it.value.as_ref()) {
        Some(Value::Text(name)) => name,
        _ => &opaque.original_destination,
    };
    let original = Some(original).filter(|it| !it.is_empty()).and_then(|it| it.parse().ok());
    Ok(JmsMessage {
        original_destination: original.map(|it| names::to_jms(&it)),
        received_ms: unix_ms(published_at),
        dispatched_ms: 0,
        is_first_of_group: delivery.first_of_key,
        structure,
        destination: names::to_jms(&delivery.destination.parse()?),
        transaction: None,
        id: id.map_or_else(|| foreign_id(&delivery.id, metadata.id), Ok)?,
        group: options.key,
        group_sequence: group_sequence.unwrap_or(-i32::from(options.last_of_key)),
        correlation_id: options.correlation_id,
        is_persistent: !delivery.transient && !opaque.is_non_persistent,
        expiration_ms,
        priority: options.priority.unwrap_or(DEFAULT_PRIORITY) as i8,
        reply_to: options.reply_to.parse().ok().map(|it| names::to_jms(&it)),
        timestamp_ms: unix_ms(metadata.sent_at.unwrap_or(published_at)),
        jms_type: metadata.r#type,
        content,
        properties: write_headers(&headers),
        is_compressed: false,
        redeliveries: delivery
            .delivery_count
            .saturating_sub(1)
            .max(delivery.redelivered.into())
            .try_into()
            .unwrap_or(i32::MAX),
        user_id: opaque.user_id,
    })
}
