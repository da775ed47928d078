//! MQTT's messages as the network's, and back.

use std::{collections::BTreeMap, time::Duration};

use bytes::{BufMut, Bytes};
use prost::Message as _;
use spanmq_api::{
    Destination, Error, Kind,
    packed::{self, check_properties},
    unix_ms,
    v1::{self, Delivery, HeaderValue, Message, Metadata, Options, header_value::Value},
};
use spanmq_front::{
    header_text,
    jms::ids::{BINARY_ID, id_of_bytes},
};

use crate::{
    codec::{Properties, Publish, properties::*},
    names,
};

/// `Metadata.mqtt`. It is stored with messages, so fields may only be added.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Own {
    /// Unset means 0 for a transient message, and 2 for a persistent one.
    #[prost(uint32, optional, tag = "1")]
    qos: Option<u32>,
    /// The session of its sender, if that has a subscription with No Local.
    #[prost(fixed64, tag = "2")]
    pub sender: u64,
    /// As they came, where the common fields would not give the same bytes.
    #[prost(bytes = "bytes", optional, tag = "3")]
    properties: Option<Bytes>,
}

impl Own {
    pub fn of(delivery: &Delivery) -> Self {
        let metadata = delivery.options.as_ref().and_then(|it| it.metadata.as_ref());
        metadata.and_then(|it| Self::decode(it.mqtt.clone()).ok()).unwrap_or_default()
    }

    /// The QoS that it was published at.
    pub fn published_qos(&self, is_transient: bool) -> u8 {
        if is_transient { 0 } else { self.qos.map_or(2, |qos| qos.min(2) as u8) }
    }
}

fn binary_id(id: &str) -> Option<Vec<u8>> {
    let byte = |pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
    id.strip_prefix(BINARY_ID)?.as_bytes().chunks(2).map(byte).collect()
}

/// Writes the properties that the common fields stand for.
fn put_common(
    to: &mut Vec<u8>,
    headers: &BTreeMap<String, HeaderValue>,
    options: Option<&Options>,
) {
    if let Some(Options { metadata, reply_to, correlation_id, .. }) = options {
        if metadata.as_ref().is_some_and(|it| it.is_text) {
            to.extend([PAYLOAD_FORMAT, 1]);
        }
        if let Some(metadata) = metadata.as_ref().filter(|it| !it.content_type.is_empty()) {
            to.push(CONTENT_TYPE);
            put_text(to, &metadata.content_type);
        }
        if !reply_to.is_empty() {
            to.push(RESPONSE_TOPIC);
            put_text(to, &names::response_topic(reply_to));
        }
        if !correlation_id.is_empty() {
            to.push(CORRELATION);
            put_binary(
                to,
                binary_id(correlation_id).as_deref().unwrap_or(correlation_id.as_bytes()),
            );
        }
    }
    for (name, header) in headers {
        let Some(text) = header_text(header) else { continue };
        to.push(USER);
        put_text(to, name);
        put_text(to, &text);
    }
}

/// The common fields for a message's properties, and what they leave out.
fn common(given: Properties, payload: &[u8], own: &mut Own) -> Result<v1::Properties, Error> {
    let reply_to = given.response_topic.as_deref().map(names::destination).transpose()?;
    let is_text = given.is_text && str::from_utf8(payload).is_ok();
    let metadata = Metadata { is_text, content_type: given.content_type, ..Metadata::default() };
    // A time to live of zero would mean none.
    let ttl = given.message_expiry.map(|it| Duration::from_millis((u64::from(it) * 1000).max(1)));
    let options = Options {
        ttl: ttl.and_then(|it| it.try_into().ok()),
        reply_to: reply_to.iter().map(Destination::as_str).collect(),
        correlation_id: str::from_utf8(&given.correlation)
            .map_or_else(|_| id_of_bytes(&given.correlation), str::to_owned),
        metadata: Some(metadata.into()),
        ..Options::default()
    };
    let headers = given.user.into_iter().map(|(name, it)| (name, Value::Text(it).into())).collect();
    let mut again = Vec::new();
    put_common(&mut again, &headers, Some(&options));
    // A broker may change a reply address, and the responder must get that one.
    if again != given.forwarded && reply_to.is_none_or(|it| it.reply_address().is_none()) {
        own.properties = Some(given.forwarded.into());
    }
    Ok(v1::Properties { headers, options: Some(options) })
}

/// What a client has published, for `to`. It is transient if its QoS and `may_be_transient` allow that.
pub fn message(
    publish: Publish,
    to: &Destination,
    sender: u64,
    may_be_transient: bool,
) -> Result<Message, Error> {
    let Publish { qos, retain, properties, payload, .. } = publish;
    let retain = retain && to.kind() == Kind::Topic;
    let transient = qos == 0 && !retain && may_be_transient;
    let qos = (!transient && qos < 2).then_some(qos.into());
    let mut own = Own { qos, sender, properties: None };
    let mut all =
        properties.map(|it| common(*it, &payload, &mut own)).transpose()?.unwrap_or_default();
    if retain {
        all.options.get_or_insert_default().retain = true;
    }
    if own != Own::default() {
        let metadata = all.options.get_or_insert_default().metadata.get_or_insert_default();
        metadata.mqtt = own.encode_to_vec().into();
    }
    if all.options.is_some() {
        check_properties(&all)?;
    }
    let v1::Properties { headers, options } = all;
    Ok(Message { destination: to.as_str().into(), body: payload, headers, transient, options })
}

/// How long a delivery has yet to live, if it has a time to live.
pub fn left_ms(delivery: &Delivery, now_ms: u64) -> Option<u64> {
    let ttl_ms = delivery.options.as_ref()?.ttl.map(packed::milliseconds).filter(|ms| *ms > 0)?;
    let published_ms = delivery.published_at.map_or(now_ms, |at| unix_ms(at).max(0) as u64);
    Some(ttl_ms.saturating_sub(now_ms.saturating_sub(published_ms)))
}

/// The properties of a delivery's PUBLISH.
pub fn properties(delivery: &Delivery, own: &Own, subscription_id: u32, now_ms: u64) -> Vec<u8> {
    let mut all = Vec::new();
    // Any producer can set this, so it is read as a client's would be.
    match own.properties.as_ref().filter(|it| Properties::are_forwardable(it)) {
        Some(given) => all.extend(given),
        None => put_common(&mut all, &delivery.headers, delivery.options.as_ref()),
    }
    if let Some(ms) = left_ms(delivery, now_ms) {
        all.push(MESSAGE_EXPIRY);
        all.put_u32(ms.div_ceil(1000).try_into().unwrap_or(u32::MAX));
    }
    if subscription_id != 0 {
        all.push(SUBSCRIPTION_ID);
        put_varint(&mut all, subscription_id as usize);
    }
    all
}
