//! Dead letters: how a message becomes one, and how it is sent back.

use std::time::Duration;

use bytes::BytesMut;
use spanmq_api::{
    Destination,
    internal::v1::Messages,
    limits::RESERVED_PREFIX,
    packed,
    v1::{HeaderValue, Options, Properties, header_value::Value},
};
use spanmq_store::{Room, StoreError};

use crate::{
    Home,
    offsets::Span,
    parcel::{Parcel, runs_by},
    planted::Planted,
    trace_step::TraceStep,
};

const REASON: &str = "spanmq-dead-reason";
const DESTINATION: &str = "spanmq-dead-destination";
const DURABLE: &str = "spanmq-dead-durable";
const SUBSCRIPTION: &str = "spanmq-dead-subscription";
const DELIVERIES: &str = "spanmq-dead-deliveries";

pub const EXPIRED: &str = "expired";
/// These two are for a message that came from an outbox, and that its home had no place for.
pub const TOO_LARGE: &str = "too-large";
pub const NO_SUBSCRIPTION: &str = "no-subscription";
/// How long the dead letter of an expired message is kept. It is the letter's own time to live.
const EXPIRED_KEPT: Duration = Duration::from_hours(7 * 24);

/// Where a dead letter came from.
#[derive(Clone, PartialEq)]
pub struct Origin {
    pub destination: Destination,
    /// These two name the durable subscription, if it was one. A stored letter may lack the pattern.
    pub durable: String,
    pub pattern: String,
}

fn text<'a>(properties: &'a Properties, name: &str) -> Option<&'a str> {
    match properties.headers.get(name)?.value.as_ref()? {
        Value::Text(text) => Some(text),
        _ => None,
    }
}

pub fn origin(properties: &Properties) -> Option<Origin> {
    let owned = |name| text(properties, name).unwrap_or_default().to_owned();
    let destination = text(properties, DESTINATION)?.parse().ok()?;
    Some(Origin { destination, durable: owned(DURABLE), pattern: owned(SUBSCRIPTION) })
}

/// Spares reading the headers of nearly every message.
pub fn may_be_of_expired(options: &Options) -> bool {
    options.ttl.is_some_and(|ttl| ttl.seconds >= EXPIRED_KEPT.as_secs() as i64)
}

pub fn is_of_expired(properties: &Properties) -> bool {
    text(properties, REASON) == Some(EXPIRED)
}

/// The same messages, with their IDs, for another destination and with other properties.
fn rewritten(
    parcel: &Parcel,
    span: &Span,
    to: &Origin,
    change: impl Fn(&mut Properties),
) -> Option<Parcel> {
    let mut packed = BytesMut::new();
    for item in packed::items(&parcel.packed(span)) {
        packed::push_changed(&mut packed, &item, &change);
    }
    let messages = Messages {
        destination: to.destination.as_bytes().clone(),
        packed: packed.freeze(),
        only_for: to.durable.clone(),
        only_pattern: to.pattern.clone(),
        ..parcel.part(span)
    };
    Parcel::new(messages, Some(&to.destination))
}

pub fn revived(parcel: &Parcel, span: &Span, origin: &Origin) -> Option<Parcel> {
    rewritten(parcel, span, origin, |properties| {
        properties.headers.retain(|name, _| !name.starts_with(RESERVED_PREFIX));
        properties.options.iter_mut().for_each(|options| options.ttl = None);
    })
}

impl Home {
    /// Moves messages to their dead-letter destination. Returns those that stay: dead letters
    /// never dead-letter, and a full disk puts it off until the next failure.
    pub(crate) fn dead_letter(
        &mut self,
        queue: u32,
        mut span: Span,
        deliveries: u32,
        reason: &str,
    ) -> Result<Vec<Span>, StoreError> {
        let mut staying = Vec::new();
        while !span.is_empty() {
            let (parcel, part) = self.read(queue, span.clone())?;
            span.start = part.end;
            for (run, dead) in runs_by(part, |at| is_letter(&parcel, at)) {
                match self.letters(queue, &parcel, &run, deliveries, reason).filter(|_| !dead) {
                    Some(letters) => {
                        self.effects.trace(
                            &parcel.destination,
                            TraceStep::DeadLettered,
                            parcel.ids(&run),
                        );
                        if !Planted::LostDeadLetter.is_on() {
                            self.post(&letters);
                        }
                        self.remove(queue, &run, parcel.bytes(&run));
                    }
                    None => staying.push(run),
                }
            }
        }
        Ok(staying)
    }

    /// The dead letters for these messages, if the disk has room for them.
    pub(super) fn letters(
        &self,
        queue: u32,
        parcel: &Parcel,
        span: &Span,
        deliveries: u32,
        reason: &str,
    ) -> Option<Parcel> {
        let created = &self.state.queues[&queue].created;
        self.letters_from((&created.durable, &created.pattern), parcel, span, deliveries, reason)
    }

    /// The name is empty unless they were meant for one durable subscription.
    pub(crate) fn letters_from(
        &self,
        (durable, pattern): (&str, &str),
        parcel: &Parcel,
        span: &Span,
        deliveries: u32,
        reason: &str,
    ) -> Option<Parcel> {
        let to = self.policy.dead_letter(&parcel.destination);
        let destination = to.filter(|_| self.log.room(parcel.bytes(span)) != Room::Full)?;
        let mut headers = vec![
            (REASON, Value::Text(reason.into())),
            (DESTINATION, Value::Text(parcel.destination.to_string())),
            (DELIVERIES, Value::Integer(deliveries.into())),
        ];
        if !durable.is_empty() {
            headers.push((DURABLE, Value::Text(durable.into())));
            headers.push((SUBSCRIPTION, Value::Text(pattern.into())));
        }
        let age =
            Duration::from_millis(self.wall_ms().saturating_sub(parcel.record.published_at_ms));
        let ttl = (age + EXPIRED_KEPT).try_into().ok().filter(|_| reason == EXPIRED);
        let to = Origin { destination, durable: String::new(), pattern: String::new() };
        rewritten(parcel, span, &to, |properties| {
            for (name, value) in headers.iter().cloned() {
                properties.headers.insert(name.into(), HeaderValue { value: Some(value) });
            }
            if let Some(options) = &mut properties.options {
                (options.ttl, options.delay) = (ttl, None);
                options.idempotency_key.clear();
            }
        })
    }
}

pub fn is_letter(parcel: &Parcel, offset: u64) -> bool {
    parcel.open(offset).0.headers.contains_key(REASON)
}
