//! AMQP addresses as JMS destinations, and back.

use spanmq_api::{Destination, Error, Reason};
use spanmq_front::jms::{JmsDestination, JmsKind, names};

use crate::codec::Value;

/// Of an address in an error.
const SHOWN_CHARS: usize = 64;
/// In the order of their numbers in JMS annotations, each with its prefix and its capability.
const KINDS: [(JmsKind, &str, &str); 4] = [
    (JmsKind::Queue, "queue://", "queue"),
    (JmsKind::Topic, "topic://", "topic"),
    (JmsKind::TempQueue, "temp-queue://", "temporary-queue"),
    (JmsKind::TempTopic, "temp-topic://", "temporary-topic"),
];

pub fn kind_by_capability(capabilities: Value) -> Option<JmsKind> {
    KINDS.iter().rfind(|it| capabilities.has_symbol(it.2)).map(|it| it.0)
}

pub fn kind_by_annotation(annotation: Option<Value>) -> Option<JmsKind> {
    KINDS.get(annotation?.integer::<usize>().ok()??).map(|it| it.0)
}

fn kind_by_prefix(address: &str) -> Option<JmsKind> {
    KINDS.iter().find(|it| address.starts_with(it.1)).map(|it| it.0)
}

pub fn annotation_of(kind: JmsKind) -> i8 {
    KINDS.iter().position(|it| it.0 == kind).unwrap_or_default() as i8
}

/// A prefix outranks the kind that the client has given apart. With neither it is a queue.
pub fn destination(address: &str, kind: Option<JmsKind>) -> JmsDestination {
    let kind = kind_by_prefix(address).or(kind).unwrap_or_default();
    JmsDestination { kind, name: address.into() }
}

/// The same, unless it is spelt for another protocol or broker, and would name a queue by mistake.
pub fn checked(address: &str, kind: Option<JmsKind>) -> Result<JmsDestination, Error> {
    let is_foreign = ["/", "queue:", "topic:"].iter().any(|it| address.starts_with(it));
    if is_foreign && kind_by_prefix(address).or(kind).is_none() {
        let shown = String::from_iter(address.chars().take(SHOWN_CHARS));
        let message = format!("bad address {shown:?}: write NAME for a queue, or topic://NAME");
        return Err(Error::new(Reason::InvalidName, message));
    }
    Ok(destination(address, kind))
}

/// With its prefix, so that a client can send to it as it is.
pub fn address_of(destination: &Destination) -> (String, JmsKind) {
    let JmsDestination { kind, mut name } = names::to_jms(destination);
    if kind_by_prefix(&name).is_none() {
        name.insert_str(0, KINDS[annotation_of(kind) as usize].1);
    }
    (name, kind)
}

/// The address of a new temporary queue or topic.
pub fn dynamic(capabilities: Value) -> String {
    let kind = match kind_by_capability(capabilities) {
        Some(JmsKind::Topic | JmsKind::TempTopic) => JmsKind::TempTopic,
        _ => JmsKind::TempQueue,
    };
    format!("{}{:032x}", KINDS[annotation_of(kind) as usize].1, fastrand::u128(..))
}
