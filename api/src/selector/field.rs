//! The JMS header fields, and the message that they are read from.

use super::{dialect::Dialect, value::Value};
use crate::{
    internal::v1::Publication,
    limits::DEFAULT_PRIORITY,
    message_id, unix_ms,
    v1::{Properties, header_value},
};

/// All that a selector can see of a message.
#[derive(Clone, Copy, Debug)]
pub struct Candidate<'a> {
    pub properties: &'a Properties,
    pub destination: &'a [u8],
    pub series: u64,
    pub sequence: u64,
    pub published_at_ms: u64,
    pub transient: bool,
    pub redelivered: bool,
    /// How many of its deliveries have failed.
    pub failures: u32,
}

impl<'a> Candidate<'a> {
    /// The message at `index` of a publication, which has these properties.
    pub fn of(publication: &'a Publication, index: usize, properties: &'a Properties) -> Self {
        Self {
            destination: &publication.destination,
            series: publication.series,
            sequence: publication.first_sequence.saturating_add(index as u64),
            published_at_ms: publication.published_at_ms,
            transient: publication.transient,
            ..properties.into()
        }
    }
}

impl Properties {
    /// What a selector reads as `JMSCorrelationID`, if that is text. A header outranks the option.
    pub fn selected_correlation_id(&self) -> Option<&str> {
        let Some(header) = self.headers.get(Field::CorrelationId.name()) else {
            return Some(&*self.options.as_ref()?.correlation_id).filter(|id| !id.is_empty());
        };
        match header.value.as_ref()? {
            header_value::Value::Text(text) => Some(text),
            _ => None,
        }
    }
}

/// A message of which only the headers and options are known.
impl<'a> From<&'a Properties> for Candidate<'a> {
    fn from(properties: &'a Properties) -> Self {
        Self {
            properties,
            destination: &[],
            series: 0,
            sequence: 0,
            published_at_ms: 0,
            transient: false,
            redelivered: false,
            failures: 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Field {
    CorrelationId,
    DeliveryCount,
    DeliveryMode,
    DeliveryTime,
    Destination,
    Expiration,
    GroupId,
    GroupSeq,
    MessageId,
    Priority,
    Redelivered,
    ReplyTo,
    Timestamp,
    Type,
}

pub(super) const DELIVERY_MODES: [&str; 2] = ["PERSISTENT", "NON_PERSISTENT"];

impl Field {
    pub fn all(dialect: Dialect) -> &'static [Self] {
        match dialect {
            Dialect::Original => &[Self::CorrelationId, Self::GroupId, Self::Priority],
            Dialect::Jms => &[
                Self::CorrelationId,
                Self::DeliveryCount,
                Self::DeliveryMode,
                Self::DeliveryTime,
                Self::Destination,
                Self::Expiration,
                Self::GroupId,
                Self::GroupSeq,
                Self::MessageId,
                Self::Priority,
                Self::Redelivered,
                Self::ReplyTo,
                Self::Timestamp,
                Self::Type,
            ],
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::CorrelationId => "JMSCorrelationID",
            Self::DeliveryCount => "JMSXDeliveryCount",
            Self::DeliveryMode => "JMSDeliveryMode",
            Self::DeliveryTime => "JMSDeliveryTime",
            Self::Destination => "JMSDestination",
            Self::Expiration => "JMSExpiration",
            Self::GroupId => "JMSXGroupID",
            Self::GroupSeq => "JMSXGroupSeq",
            Self::MessageId => "JMSMessageID",
            Self::Priority => "JMSPriority",
            Self::Redelivered => "JMSRedelivered",
            Self::ReplyTo => "JMSReplyTo",
            Self::Timestamp => "JMSTimestamp",
            Self::Type => "JMSType",
        }
    }

    /// The value for a message that has no header of the field's name.
    pub fn read<'a>(self, message: &Candidate<'a>) -> Option<Value<'a>> {
        let options = message.properties.options.as_ref();
        let metadata = options.and_then(|it| it.metadata.as_deref());
        let text = |text: &'a str| (!text.is_empty()).then_some(Value::Text(text));
        let time = |after_ms: u64| {
            let ms = message.published_at_ms.saturating_add(after_ms);
            Value::Integer(ms.try_into().unwrap_or(i64::MAX))
        };
        match self {
            Self::CorrelationId => text(&options?.correlation_id),
            Self::DeliveryCount => Some(Value::Integer(i64::from(message.failures) + 1)),
            Self::DeliveryMode => text(DELIVERY_MODES[usize::from(message.transient)]),
            Self::DeliveryTime => Some(time(milliseconds(options.and_then(|it| it.delay)))),
            Self::Destination => destination(str::from_utf8(message.destination).ok()?),
            Self::Expiration => match milliseconds(options.and_then(|it| it.ttl)) {
                0 => Some(Value::Integer(0)),
                ttl_ms => Some(time(ttl_ms)),
            },
            Self::GroupId => text(&options?.key),
            Self::MessageId => {
                let id = message_id(message.series, message.sequence);
                let own = metadata.map(|it| it.id.as_str()).filter(|own| !own.is_empty());
                let own = own.unwrap_or(&id);
                Some(Value::Name(
                    [format!("ID:{}", own.strip_prefix("ID:").unwrap_or(own)), id].into(),
                ))
            }
            Self::Priority => {
                let priority = options.and_then(|options| options.priority);
                Some(Value::Integer(priority.unwrap_or(DEFAULT_PRIORITY).into()))
            }
            Self::Redelivered => Some(Value::Flag(message.redelivered)),
            Self::ReplyTo => destination(&options?.reply_to),
            Self::Timestamp => Some(
                metadata
                    .and_then(|it| it.sent_at)
                    .map_or(time(0), |at| Value::Integer(unix_ms(at))),
            ),
            Self::Type => text(&metadata?.r#type),
            // A producer sets it as a header.
            Self::GroupSeq => None,
        }
    }
}

/// Rounded up, as a home does.
fn milliseconds(duration: Option<prost_types::Duration>) -> u64 {
    duration.map_or(0, crate::packed::milliseconds)
}

fn destination<'a>(text: &str) -> Option<Value<'a>> {
    let (kind, name) = text.split_once(':')?;
    let name = name.strip_prefix("//").unwrap_or(name);
    Some(Value::Name([format!("{kind}:{name}"), format!("{kind}://{name}")].into()))
}
