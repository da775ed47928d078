//! Finds the ID that a message's sender gave it.

use prost::Message;

use super::format::Item;
use crate::v1;

/// These three are the way to [`v1::Metadata::id`], without the cost of decoding the rest.
#[derive(Message)]
struct Properties {
    #[prost(message, optional, tag = "2")]
    options: Option<Options>,
}

#[derive(Message)]
struct Options {
    #[prost(message, optional, tag = "8")]
    metadata: Option<Metadata>,
}

#[derive(Message)]
struct Metadata {
    #[prost(string, tag = "3")]
    id: String,
}

pub fn sender_id(item: Item) -> Option<String> {
    Some(Properties::decode(item.properties).ok()?.options?.metadata?.id)
        .filter(|it| !it.is_empty())
}

pub fn has_sender_id(properties: &v1::Properties) -> bool {
    let metadata = properties.options.as_ref().and_then(|it| it.metadata.as_ref());
    metadata.is_some_and(|it| !it.id.is_empty())
}

/// An ID without the `ID:` that JMS shows before every one.
pub fn bare_id(id: &str) -> &str {
    id.strip_prefix("ID:").unwrap_or(id)
}
