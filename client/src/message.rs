//! What a producer publishes.

use std::{
    borrow::Cow,
    fmt,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use spanmq_api::v1::{self, Properties, header_value::Value};

/// Stands for any longer time to live or delay, which the API may not be able to express.
const LONGEST: Duration = Duration::from_hours(100 * 365 * 24);

/// A message to publish. It borrows its destination and body, which are copied once, straight
/// into a batch.
#[derive(Clone, Debug)]
#[must_use]
pub struct Message<'a> {
    pub(crate) destination: Cow<'a, str>,
    pub(crate) body: &'a [u8],
    pub(crate) transient: bool,
    /// Boxed, so that a message without any is small.
    pub(crate) properties: Option<Box<Properties>>,
}

impl<'a> Message<'a> {
    /// A persistent message for a destination such as `"topic:prices.gold"`.
    #[inline]
    pub fn new(destination: &'a str, body: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        let destination = destination.into();
        Self { destination, body: body.as_ref(), transient: false, properties: None }
    }

    /// The same with a text, which a JMS client gets as a `TextMessage`.
    pub fn text(destination: &'a str, text: &'a str) -> Self {
        let mut message = Self::new(destination, text);
        message.metadata().is_text = true;
        message
    }

    /// A transient message goes straight to live subscribers, and is sent at most once. A queue
    /// stores it like any other.
    #[inline]
    pub fn transient(mut self, transient: bool) -> Self {
        self.transient = transient;
        self
    }

    /// Sets a header. Names that start with `spanmq-` are reserved.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<HeaderValue>) -> Self {
        let headers = &mut self.properties.get_or_insert_default().headers;
        headers.insert(name.into(), value.into().into_wire());
        self
    }

    /// Messages with one key go to one consumer of a queue at a time, in order.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.options().key = key.into();
        self
    }

    /// After this message its key no longer [sticks](crate::Subscription::sticky_keys) to its consumer.
    pub fn last_of_key(mut self, is_last: bool) -> Self {
        self.options().last_of_key = is_last;
        self
    }

    /// From 0 to 9; higher goes first. The default is 4.
    pub fn priority(mut self, priority: u8) -> Self {
        self.options().priority = Some(priority.into());
        self
    }

    /// Drops the message if it has not been delivered this long after it was published. Zero
    /// means never.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.options().ttl = ttl.min(LONGEST).try_into().ok();
        self
    }

    /// Stores the message at once, and delivers it no sooner than this.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.options().delay = delay.min(LONGEST).try_into().ok();
        self
    }

    /// A second message with this key, within the destination's `dedupWindow`, is confirmed and
    /// not stored. It makes an application's own retry safe.
    pub fn idempotency_key(mut self, key: impl Into<String>) -> Self {
        self.options().idempotency_key = key.into();
        self
    }

    /// Names the destination that an answer should go to.
    pub fn reply_to(mut self, destination: impl Into<String>) -> Self {
        self.options().reply_to = destination.into();
        self
    }

    /// Ties an answer to its request.
    pub fn correlation_id(mut self, id: impl Into<String>) -> Self {
        self.options().correlation_id = id.into();
        self
    }

    /// Says what the body is, such as `application/json`.
    pub fn content_type(mut self, content_type: impl Into<String>) -> Self {
        self.metadata().content_type = content_type.into();
        self
    }

    /// The sender's own type for the message, which is `JMSType`.
    pub fn message_type(mut self, message_type: impl Into<String>) -> Self {
        self.metadata().r#type = message_type.into();
        self
    }

    /// The sender's own ID for the message, which is `JMSMessageID`.
    pub fn sender_id(mut self, id: impl Into<String>) -> Self {
        self.metadata().id = id.into();
        self
    }

    /// The sender's own time, which is `JMSTimestamp`.
    pub fn sent_at(mut self, time: SystemTime) -> Self {
        self.metadata().sent_at = Some(time.into());
        self
    }

    fn metadata(&mut self) -> &mut v1::Metadata {
        self.options().metadata.get_or_insert_default()
    }

    fn options(&mut self) -> &mut v1::Options {
        self.properties.get_or_insert_default().options.get_or_insert_default()
    }
}

/// The value of a header.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum HeaderValue {
    /// A string.
    Text(String),
    /// A whole number.
    Integer(i64),
    /// A floating-point number.
    Number(f64),
    /// True or false.
    Flag(bool),
    /// Bytes.
    Binary(Bytes),
    /// No value, or one of a kind that this build does not know.
    Null,
}

impl HeaderValue {
    fn into_wire(self) -> v1::HeaderValue {
        v1::HeaderValue::from(match self {
            Self::Text(text) => Value::Text(text),
            Self::Integer(integer) => Value::Integer(integer),
            Self::Number(number) => Value::Number(number),
            Self::Flag(flag) => Value::Flag(flag),
            Self::Binary(bytes) => Value::Binary(bytes),
            Self::Null => return v1::HeaderValue::default(),
        })
    }

    pub(crate) fn from_wire(wire: v1::HeaderValue) -> Self {
        match wire.value {
            Some(Value::Text(text)) => Self::Text(text),
            Some(Value::Integer(integer)) => Self::Integer(integer),
            Some(Value::Number(number)) => Self::Number(number),
            Some(Value::Flag(flag)) => Self::Flag(flag),
            Some(Value::Binary(bytes)) => Self::Binary(bytes),
            None => Self::Null,
        }
    }
}

macro_rules! header_value_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for HeaderValue {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

header_value_from!(
    String => Text, &str => Text, i64 => Integer, i32 => Integer, f64 => Number, bool => Flag,
    Bytes => Binary
);

/// Names a message throughout the network. Its text is the ID that the gRPC API uses.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MessageId {
    pub(crate) series: u64,
    pub(crate) sequence: u64,
}

impl MessageId {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (series, sequence) = spanmq_api::parse_message_id(text).ok()?;
        Some(Self { series, sequence })
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&spanmq_api::message_id(self.series, self.sequence))
    }
}

impl fmt::Debug for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
