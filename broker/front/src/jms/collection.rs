//! The body of a `MapMessage` or a `StreamMessage`, on its way from one protocol to another.
//!
//! It is stored as its sender's protocol encodes it, and converted only for a consumer of another.

use std::collections::BTreeMap;

use bytes::Bytes;
use spanmq_api::v1::HeaderValue;

#[derive(Debug, PartialEq)]
pub enum Collection {
    Map(BTreeMap<String, HeaderValue>),
    List(Vec<HeaderValue>),
}

/// Another protocol's reader of a body with a content type. `None` unless it is that protocol's
/// collection, of values that JMS has, and of at most [`Collection::MAX_ITEMS`].
pub type ReadCollection = fn(&str, &Bytes) -> Option<Collection>;

impl Collection {
    /// An item of one byte takes many more here.
    pub const MAX_ITEMS: usize = 65_536;
}
