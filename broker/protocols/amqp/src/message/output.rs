//! Writes a delivery as an AMQP message.

use prost::Message as _;
use spanmq_api::{
    limits::{MAX_PRIORITY, RESERVED_PREFIX},
    packed::milliseconds,
    unix_ms,
    v1::{Delivery, Metadata, Options},
};
use spanmq_front::jms::{JmsKind, ReadCollection, publishing::number};

use super::{
    collection::write_collection,
    headers::GROUP_SEQUENCE,
    ids::Id,
    opaque::{ENCODED_BODY, Opaque, fingerprint},
    sections::{Header, KIND_OF_DESTINATION, KIND_OF_REPLY_TO, Section, Sections},
};
use crate::{
    addresses::{address_of, annotation_of},
    codec::{
        Binary, Described, Encode, List, Symbol, Timestamp, Value,
        descriptors::{APPLICATION_PROPERTIES, DATA, MESSAGE_ANNOTATIONS, PROPERTIES, VALUE},
        extend_map,
    },
};

const DEAD_REASON: &str = "spanmq-dead-reason";
/// The place of the absolute expiry time among the properties.
const EXPIRY: usize = 8;

/// A delivery, taken apart for writing.
pub struct Outbound {
    delivery: Delivery,
    options: Options,
    metadata: Metadata,
    opaque: Opaque,
    published_ms: i64,
    pub expires_ms: Option<i64>,
}

fn unless_empty(text: &str) -> Option<&str> {
    Some(text).filter(|it| !it.is_empty())
}

fn address(name: &str) -> Option<(String, JmsKind)> {
    unless_empty(name)?.parse().ok().map(|it| address_of(&it))
}

/// Adds the annotations by which a JMS client tells the kind of an address.
fn write_kinds(own: Section, kinds: &[(&str, Option<JmsKind>)], to: &mut Vec<u8>) {
    let missing = kinds.iter().filter(|(key, _)| own.value.get(key).is_none());
    let added = missing.filter_map(|(key, kind)| Some((Symbol(key), annotation_of((*kind)?))));
    match added.clone().next() {
        None => to.extend_from_slice(own.raw),
        Some(_) => {
            extend_map(MESSAGE_ANNOTATIONS, own.value.entries().into_iter().flatten(), added, to);
        }
    }
}

impl Outbound {
    pub fn new(mut delivery: Delivery) -> Self {
        let mut options = delivery.options.take().unwrap_or_default();
        let mut metadata = *options.metadata.take().unwrap_or_default();
        let opaque = Opaque::decode(std::mem::take(&mut metadata.amqp)).unwrap_or_default();
        let published_ms = delivery.published_at.map_or(0, unix_ms);
        // A dead letter's time to live is not its message's.
        let ttl_ms = options.ttl.map(milliseconds);
        let ttl_ms = ttl_ms.filter(|ms| *ms > 0 && !delivery.headers.contains_key(DEAD_REASON));
        let expires_ms = ttl_ms.map(|ms| published_ms.saturating_add_unsigned(ms));
        Self { delivery, options, metadata, opaque, published_ms, expires_ms }
    }

    /// Stands for the AMQP connection that sent it, if one did.
    pub fn sender(&self) -> u64 {
        self.opaque.sender
    }

    /// It always begins with a header.
    pub fn write(&self, is_for_jms: bool, read: ReadCollection, to: &mut Vec<u8>) {
        let Self { delivery, options, metadata, opaque, .. } = self;
        let start = to.len();
        if opaque.fingerprint != 0
            && opaque.fingerprint
                == fingerprint(&delivery.headers, (options, metadata), &delivery.body)
            // A gRPC client may have put anything into the opaque part.
            && self.write_native(is_for_jms, to).is_some()
            && Sections::read(&to[start..]).is_ok()
        {
            return;
        }
        to.truncate(start);
        self.write_converted(is_for_jms, read, to);
    }

    fn failures(&self) -> u32 {
        self.delivery.delivery_count.saturating_sub(1).max(self.delivery.redelivered.into())
    }

    fn write_native(&self, is_for_jms: bool, to: &mut Vec<u8>) -> Option<()> {
        let Self { delivery, options, opaque, .. } = self;
        let mut header = Header::read(Section::of(&opaque.header).value).ok()?;
        if header.priority.map(|it| u32::from(it).min(MAX_PRIORITY)) != options.priority {
            header.priority = options.priority.map(|it| it as u8);
        }
        let ttl_ms = self.expires_ms.and(header.ttl_ms);
        Header { ttl_ms, failures: self.failures(), ..header }.encode(to);

        let reply_kind = is_for_jms.then(|| address(&options.reply_to)).flatten().map(|it| it.1);
        write_kinds(Section::of(&opaque.annotations), &[(KIND_OF_REPLY_TO, reply_kind)], to);

        // A client would throw away a dead letter, or a redriven one, whose time is past.
        let has_outlived = self.expires_ms.is_none() || opaque.expires_ms < self.published_ms;
        if opaque.expires_ms > 0 && has_outlived {
            let fields: [Value; 13] = Section::of(&opaque.properties).value.fields().ok()?;
            let expiry = self.expires_ms.map(Timestamp);
            let mut fields = fields.each_ref().map(|it| it as &dyn Encode);
            fields[EXPIRY] = &expiry;
            Described(PROPERTIES, List(&fields)).encode(to);
        } else {
            to.extend_from_slice(&opaque.properties);
        }

        let added = delivery.headers.iter().filter(|it| it.0.starts_with(RESERVED_PREFIX));
        if added.clone().next().is_some() {
            let own = Section::of(&opaque.application).value.entries().ok()?;
            extend_map(APPLICATION_PROPERTIES, own, added.map(|it| (it.0.as_str(), it.1)), to);
        } else {
            to.extend_from_slice(&opaque.application);
        }

        let mut body = &delivery.body[..];
        for piece in &opaque.pieces {
            to.extend_from_slice(&piece.prefix);
            to.extend_from_slice(body.split_off(..piece.bytes as usize)?);
        }
        to.extend_from_slice(&opaque.footer);
        body.is_empty().then_some(())
    }

    fn write_converted(&self, is_for_jms: bool, read: ReadCollection, to: &mut Vec<u8>) {
        let Self { delivery, options, metadata, .. } = self;
        let header = Header {
            is_durable: !delivery.transient,
            priority: options.priority.map(|it| it as u8),
            ttl_ms: self.expires_ms.and_then(|at| (at - self.published_ms).try_into().ok()),
            failures: self.failures(),
        };
        header.encode(to);

        let (destination, kind) = address(&delivery.destination).unzip();
        let (reply_to, reply_kind) = address(&options.reply_to).unzip();
        if is_for_jms {
            let kinds = [(KIND_OF_DESTINATION, kind), (KIND_OF_REPLY_TO, reply_kind)];
            write_kinds(Section::default(), &kinds, to);
        }

        let is_encoded = metadata.content_type == ENCODED_BODY
            && Sections::read(&delivery.body).is_ok_and(|it| it.body.len() == delivery.body.len());
        let collection = read(&metadata.content_type, &delivery.body);
        let content_type = unless_empty(&metadata.content_type).filter(|_| collection.is_none());
        let sequence = delivery.headers.get(GROUP_SEQUENCE).and_then(number);
        let sequence = sequence.and_then(|it| i32::try_from(it).ok());
        let made_up = metadata.id.is_empty().then(|| format!("ID:{}", delivery.id));
        let properties: [&dyn Encode; _] = [
            &Id(made_up.as_ref().unwrap_or(&metadata.id)),
            &(),
            &destination.as_deref(),
            &unless_empty(&metadata.r#type),
            &reply_to.as_deref(),
            &Id(&options.correlation_id),
            &content_type.filter(|it| it.is_ascii() && !is_encoded).map(Symbol),
            &(),
            &self.expires_ms.map(Timestamp),
            &Timestamp(metadata.sent_at.map_or(self.published_ms, unix_ms)),
            &unless_empty(&options.key),
            &sequence.or(options.last_of_key.then_some(-1)).map(|it| it as u32),
        ];
        Described(PROPERTIES, List(&properties)).encode(to);

        let headers = delivery.headers.iter().map(|(name, value)| (name.as_str(), value));
        let headers = headers.filter(|(name, _)| sequence.is_none() || *name != GROUP_SEQUENCE);
        if headers.clone().next().is_some() {
            extend_map(APPLICATION_PROPERTIES, std::iter::empty(), headers, to);
        }

        match metadata.is_text.then(|| str::from_utf8(&delivery.body)) {
            _ if is_encoded => to.extend_from_slice(&delivery.body),
            _ if let Some(collection) = &collection => write_collection(collection, to),
            Some(Ok(text)) => Described(VALUE, text).encode(to),
            _ => Described(DATA, Binary(&delivery.body)).encode(to),
        }
    }
}

/// Writes a message that [`Outbound::write`] has written before, with more failed deliveries.
pub fn write_again(message: &[u8], more_failures: u32, to: &mut Vec<u8>) {
    let first = Value::all(message).next().unwrap_or_default().raw;
    let header = Header::read(Section::of(first).value).unwrap_or_default();
    Header { failures: header.failures.saturating_add(more_failures), ..header }.encode(to);
    to.extend_from_slice(message.get(first.len()..).unwrap_or_default());
}
