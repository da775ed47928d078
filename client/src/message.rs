//! What a producer publishes.

use std::fmt;

use spanmq_api::v1::{self, Properties, header_value::Value};

/// A message to publish. It borrows its destination and body, which are copied once, straight
/// into a batch.
#[derive(Clone, Debug)]
#[must_use]
pub struct Message<'a> {
    pub(crate) destination: &'a str,
    pub(crate) body: &'a [u8],
    pub(crate) transient: bool,
    /// Boxed, so that a message without any is small.
    pub(crate) properties: Option<Box<Properties>>,
}

impl<'a> Message<'a> {
    /// A persistent message for a destination such as `"topic:prices.gold"`.
    #[inline]
    pub fn new(destination: &'a str, body: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { destination, body: body.as_ref(), transient: false, properties: None }
    }

    /// A transient message goes straight to live subscribers, and is sent at most once.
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
}

impl HeaderValue {
    fn into_wire(self) -> v1::HeaderValue {
        let value = match self {
            Self::Text(text) => Value::Text(text),
            Self::Integer(integer) => Value::Integer(integer),
            Self::Number(number) => Value::Number(number),
            Self::Flag(flag) => Value::Flag(flag),
        };
        v1::HeaderValue { value: Some(value) }
    }

    /// `None` for a header with no value, or one of a kind that this build does not know.
    pub(crate) fn from_wire(wire: v1::HeaderValue) -> Option<Self> {
        Some(match wire.value? {
            Value::Text(text) => Self::Text(text),
            Value::Integer(integer) => Self::Integer(integer),
            Value::Number(number) => Self::Number(number),
            Value::Flag(flag) => Self::Flag(flag),
        })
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
    String => Text, &str => Text, i64 => Integer, i32 => Integer, f64 => Number, bool => Flag
);

/// Names a message throughout the network. Its text is the ID that the gRPC API uses.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MessageId {
    pub(crate) series: u64,
    pub(crate) sequence: u64,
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
