//! What a JMS producer sends, as messages here.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use spanmq_api::{
    Destination, Error, Kind,
    checks::{check_transient, invalid},
    limits::RESERVED_PREFIX,
    packed::check_properties,
    v1::{HeaderValue, Message, Properties, header_value::Value},
};

use super::{destination::JmsDestination, lacks::lacks, names};

pub const DELAY: &str = "AMQ_SCHEDULED_DELAY";
pub const REPEATS: [&str; 3] =
    ["AMQ_SCHEDULED_CRON", "AMQ_SCHEDULED_PERIOD", "AMQ_SCHEDULED_REPEAT"];
const SCHEDULER_ACTION: &str = "AMQ_SCHEDULER_ACTION";

/// A property that ActiveMQ reads as a number, whether it is one or a text.
pub fn number(header: &HeaderValue) -> Option<i64> {
    match header.value.as_ref()? {
        Value::Integer(integer) => Some(*integer),
        Value::Text(text) => text.parse().ok(),
        _ => None,
    }
}

/// Takes out the header that delays a message.
pub fn delay_of(headers: &mut BTreeMap<String, HeaderValue>) -> Result<Option<Duration>, Error> {
    let is_set = |it: &HeaderValue| it.value.is_some() && number(it) != Some(0);
    if let Some(name) = REPEATS.iter().find(|name| headers.get(**name).is_some_and(is_set)) {
        return Err(lacks(&format!("repeating schedules, which {name} asks for")));
    }
    if headers.contains_key(SCHEDULER_ACTION) {
        return Err(lacks(&format!("browsing or removal of schedules by {SCHEDULER_ACTION}")));
    }
    let Some(delay) = headers.remove(DELAY).filter(is_set) else { return Ok(None) };
    let ms = number(&delay).and_then(|ms| ms.try_into().ok());
    Ok(Some(Duration::from_millis(
        ms.ok_or_else(|| invalid(format!("{DELAY} is no number of milliseconds")))?,
    )))
}

/// A checked message for each destination that `to` names.
pub fn addressed(
    to: &JmsDestination,
    is_persistent: bool,
    mut properties: Properties,
    body: Bytes,
) -> Result<Vec<Message>, Error> {
    // A dead letter that a program sends on is an ordinary message again.
    properties.headers.retain(|name, _| {
        !name.strip_prefix(RESERVED_PREFIX).is_some_and(|it| it.starts_with("dead-"))
    });
    check_properties(&properties)?;
    let destinations = names::destinations(to)?;
    let copies = std::iter::repeat_n((properties, body), destinations.len());
    destinations.iter().zip(copies).map(|(to, copy)| one(to, is_persistent, copy)).collect()
}

fn one(
    to: &Destination,
    is_persistent: bool,
    (mut properties, body): (Properties, Bytes),
) -> Result<Message, Error> {
    if names::virtual_topic(&to.clone().into()).is_some() {
        return Err(lacks("sending straight to the queue of a virtual topic"));
    }
    let (is_topic, options) =
        (to.kind() == Kind::Topic, properties.options.get_or_insert_default());
    // These two need a home, even if they are not persistent.
    let is_stored =
        is_topic && (options.delay.is_some() || to.name().starts_with(names::VIRTUAL_TOPICS));
    let transient = !is_persistent && !is_stored;
    if transient && is_topic {
        options.idempotency_key.clear();
        check_transient(to, &properties)?;
    }
    let Properties { headers, options } = properties;
    Ok(Message { destination: to.to_string(), body, headers, transient, options })
}
