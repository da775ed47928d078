//! Where to start among the messages that topics retain, and what they retain.

use std::time::{Duration, SystemTime};

use spanmq_api::v1::{self, start::Point};

/// A point among the messages that topics retain, by `retain` or `keepLast` in the manifest.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// The oldest that is retained.
    Beginning,
    /// The last message of each topic.
    Last,
    /// The message that follows the one with this ID.
    After(String),
    /// The messages that were published at this time or later.
    At(SystemTime),
}

impl From<Start> for v1::Start {
    fn from(start: Start) -> Self {
        Self::from(match start {
            Start::Beginning => Point::Beginning(true),
            Start::Last => Point::Last(true),
            Start::After(id) => Point::AfterId(id),
            Start::At(time) => Point::Time(time.into()),
        })
    }
}

/// What [`Queue::rewind`](crate::Queue::rewind) did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rewind {
    /// How many messages the subscription has gained.
    pub rewound: u64,
    /// The start lies before what is retained, so some messages may be missing.
    pub is_partial: bool,
}

/// What one home retains of the topics that a rule matches.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RetainedInfo {
    /// The rule's pattern.
    pub name: String,
    /// The broker that stores them.
    pub home: String,
    /// How many messages there are.
    pub messages: u64,
    /// Their size.
    pub bytes: u64,
    /// How many topics have a last value.
    pub last_values: u64,
    /// Attached readers.
    pub readers: u64,
    /// When the oldest was published. Last values that have outlived `retain` do not count.
    pub oldest: Option<SystemTime>,
    /// The rule's `retain.maxBytes`.
    pub max_bytes: Option<u64>,
    /// The rule's `retain.maxAge`.
    pub max_age: Option<Duration>,
    /// Whether any of its topics has `keepLast`.
    pub keep_last: bool,
}

impl RetainedInfo {
    pub(crate) fn from_wire(it: v1::Retained) -> Self {
        let v1::Retained {
            name,
            home,
            messages,
            bytes,
            last_values,
            readers,
            max_bytes,
            keep_last,
            ..
        } = it;
        let oldest = it.oldest.and_then(|time| time.try_into().ok());
        let max_age = it.max_age.and_then(|age| age.try_into().ok());
        Self {
            name,
            home,
            messages,
            bytes,
            last_values,
            readers,
            oldest,
            max_bytes,
            max_age,
            keep_last,
        }
    }
}
