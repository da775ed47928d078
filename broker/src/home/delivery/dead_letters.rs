//! Dead letters: how a message becomes one, and how it is sent back.

use bytes::BytesMut;
use spanmq_api::{
    Destination,
    internal::v1::Messages,
    limits::RESERVED_PREFIX,
    packed,
    v1::{HeaderValue, Properties, header_value::Value},
};

use super::settle::Cause;
use crate::{
    home::{
        Home,
        offsets::Span,
        parcel::{Parcel, runs_by},
    },
    store::{Log, Room, StoreError},
    trace::Step,
};

const REASON: &str = "spanmq-dead-reason";
const DESTINATION: &str = "spanmq-dead-destination";
const DURABLE: &str = "spanmq-dead-durable";
const DELIVERIES: &str = "spanmq-dead-deliveries";

fn text<'a>(properties: &'a Properties, name: &str) -> Option<&'a str> {
    match properties.headers.get(name)?.value.as_ref()? {
        Value::Text(text) => Some(text),
        _ => None,
    }
}

/// Where a dead letter came from: the destination, and the durable name if there was one.
pub fn origin(properties: &Properties) -> Option<(Destination, String)> {
    let destination = text(properties, DESTINATION)?.parse().ok()?;
    Some((destination, text(properties, DURABLE).unwrap_or_default().to_owned()))
}

/// The same messages, with their IDs, for another destination and with other properties.
fn rewritten(
    parcel: &Parcel,
    span: &Span,
    (to, only_for): (&Destination, String),
    change: impl Fn(&mut Properties),
) -> Option<Parcel> {
    let mut packed = BytesMut::new();
    for offset in span.clone() {
        let (mut properties, body) = parcel.open(offset);
        change(&mut properties);
        packed::push(&mut packed, &properties, body);
    }
    let (destination, packed) = (to.as_bytes().clone(), packed.freeze());
    Parcel::new(Messages { destination, packed, only_for, ..parcel.part(span) }, Some(to))
}

pub fn revived(
    parcel: &Parcel,
    span: &Span,
    (to, durable): (Destination, String),
) -> Option<Parcel> {
    rewritten(parcel, span, (&to, durable), |properties| {
        properties.headers.retain(|name, _| !name.starts_with(RESERVED_PREFIX));
    })
}

impl<L: Log> Home<L> {
    /// Moves messages of one record to their dead-letter destination. Returns those that stay:
    /// dead letters never dead-letter, and a full disk puts it off until the next failure.
    pub(in crate::home) fn dead_letter(
        &mut self,
        queue: u32,
        mut span: Span,
        deliveries: u32,
        cause: Cause,
    ) -> Result<Vec<Span>, StoreError> {
        let reason = match cause {
            Cause::Nacked => "nacked",
            Cause::TimedOut => "ack-timeout",
            Cause::Vanished => "consumer-lost",
        };
        let durable = self.queue(queue).created.durable.clone();
        let mut staying = Vec::new();
        while !span.is_empty() {
            let (parcel, part) = self.read(queue, span.clone())?;
            span.start = part.end;
            let mark = |properties: &mut Properties| {
                let headers = [
                    (REASON, Value::Text(reason.into())),
                    (DESTINATION, Value::Text(parcel.destination.to_string())),
                    (DELIVERIES, Value::Integer(deliveries.into())),
                    (DURABLE, Value::Text(durable.clone())),
                ];
                for (name, value) in
                    headers.into_iter().take(if durable.is_empty() { 3 } else { 4 })
                {
                    properties.headers.insert(name.into(), HeaderValue { value: Some(value) });
                }
                if let Some(options) = &mut properties.options {
                    (options.ttl, options.delay) = (None, None);
                    options.idempotency_key.clear();
                }
            };
            let to = self.policy.dead_letter(&parcel.destination);
            for (run, dead) in runs_by(part, |at| parcel.open(at).0.headers.contains_key(REASON)) {
                let to = to
                    .as_ref()
                    .filter(|_| !dead && self.log.room(parcel.bytes(&run)) != Room::Full);
                match to.and_then(|to| rewritten(&parcel, &run, (to, String::new()), mark)) {
                    Some(letters) => {
                        self.effects.trace(
                            &parcel.destination,
                            Step::DeadLettered,
                            parcel.ids(&run),
                        );
                        self.post(&letters);
                        self.remove(queue, &run, parcel.bytes(&run));
                    }
                    None => staying.push(run),
                }
            }
        }
        Ok(staying)
    }
}
