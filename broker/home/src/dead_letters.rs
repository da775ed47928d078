//! What a dead letter looks like: how a message is made into one, and how that is undone.

use std::time::Duration;

use bytes::BytesMut;
use spanmq_api::{
    Destination,
    internal::v1::Messages,
    limits::RESERVED_PREFIX,
    packed,
    v1::{HeaderValue, Properties, header_value::Value},
};
use spanmq_store::Room;

use crate::{
    batch::{DEAD_REASON, EXPIRED, EXPIRED_KEPT, IndexedBatch, text_header},
    context::Context,
    offsets::Span,
    outbox,
    planted::Planted,
};

const DESTINATION: &str = "spanmq-dead-destination";
const DURABLE: &str = "spanmq-dead-durable";
const SUBSCRIPTION: &str = "spanmq-dead-subscription";
const DELIVERIES: &str = "spanmq-dead-deliveries";

/// These two reasons are for a message from an outbox that its home had no place for.
pub const TOO_LARGE: &str = "too-large";
pub const NO_SUBSCRIPTION: &str = "no-subscription";
/// For one from the outbox of a leaf that may not publish it.
pub const NOT_GRANTED: &str = "not-granted";

/// Where a dead letter came from.
#[derive(Clone, PartialEq)]
pub struct Origin {
    pub destination: Destination,
    /// These two name the durable subscription, if it was one. A stored letter may lack the pattern.
    pub durable: String,
    pub pattern: String,
}

pub fn origin(properties: &Properties) -> Option<Origin> {
    let owned = |name| text_header(properties, name).unwrap_or_default().to_owned();
    let destination = text_header(properties, DESTINATION)?.parse().ok()?;
    Some(Origin { destination, durable: owned(DURABLE), pattern: owned(SUBSCRIPTION) })
}

/// The same messages, with their IDs, for another destination and with other properties.
fn rewritten(part: Messages, to: Origin, edit: impl Fn(&mut Properties)) -> Option<IndexedBatch> {
    let mut packed = BytesMut::new();
    packed::items(&part.packed).for_each(|item| packed::push_changed(&mut packed, &item, &edit));
    let (destination, packed) = (to.destination.as_bytes().clone(), packed.freeze());
    let (only_for, only_pattern) = (to.durable, to.pattern);
    let messages = Messages { destination, packed, only_for, only_pattern, ..part };
    IndexedBatch::new(messages, Some(&to.destination))
}

/// Dead letters as the messages that they were, addressed to their origin.
pub fn revived(batch: &IndexedBatch, span: &Span, origin: &Origin) -> Option<IndexedBatch> {
    rewritten(batch.part(span), origin.clone(), |properties| {
        properties.headers.retain(|name, _| !name.starts_with(RESERVED_PREFIX));
        properties.options.iter_mut().for_each(|options| options.ttl = None);
    })
}

/// The same messages, for another queue. That would drop one whose idempotency key it has seen, so
/// they lose those.
pub fn readdressed(batch: &IndexedBatch, span: &Span, to: &Destination) -> Option<IndexedBatch> {
    let to = Origin { destination: to.clone(), durable: String::new(), pattern: String::new() };
    rewritten(batch.part(span), to, |properties| {
        properties.options.iter_mut().for_each(|options| options.idempotency_key.clear());
    })
}

/// Puts dead letters for some messages in the outbox, unless the disk has no room for them. `queue`
/// is the one that they leave, or `None` if they have come from an outbox and have no place here.
pub fn send(
    cx: &mut Context,
    queue: Option<u32>,
    messages: (&IndexedBatch, &Span),
    deliveries: u32,
    reason: &str,
) -> Option<()> {
    let to = cx.policy.dead_letter(&messages.0.destination)?;
    send_to(cx, to, queue, messages, deliveries, reason)
}

/// The same, to another place than the rules give.
pub fn send_to(
    cx: &mut Context,
    to: Destination,
    queue: Option<u32>,
    (batch, span): (&IndexedBatch, &Span),
    deliveries: u32,
    reason: &str,
) -> Option<()> {
    let destination = Some(to).filter(|_| cx.log.room(batch.bytes(span)) != Room::Full)?;
    let (durable, pattern) = match queue.map(|id| &cx.state.queues[&id].created) {
        Some(created) => (&created.durable, &created.pattern),
        None => (&batch.record.only_for, &batch.record.only_pattern),
    };
    let mut headers = vec![
        (DEAD_REASON, Value::Text(reason.into())),
        (DESTINATION, Value::Text(batch.destination.as_whole().into())),
        (DELIVERIES, Value::Integer(deliveries.into())),
    ];
    if !durable.is_empty() {
        headers.push((DURABLE, Value::Text(durable.into())));
        headers.push((SUBSCRIPTION, Value::Text(pattern.into())));
    }
    let age = Duration::from_millis(cx.wall_ms().saturating_sub(batch.record.published_at_ms));
    let ttl = (age + EXPIRED_KEPT).try_into().ok().filter(|_| reason == EXPIRED);
    let to = Origin { destination, durable: String::new(), pattern: String::new() };
    let letters = rewritten(batch.part(span), to, |properties| {
        for (name, value) in headers.iter().cloned() {
            properties.headers.insert(name.into(), HeaderValue::from(value));
        }
        if let Some(options) = &mut properties.options {
            (options.ttl, options.delay) = (ttl, None);
            options.idempotency_key.clear();
        }
    })?;
    if !(Planted::LostDeadLetter.is_on() && queue.is_some() && reason != EXPIRED) {
        outbox::enqueue(cx, &letters);
    }
    Some(())
}
