//! Checks on requests that a broker, a home and a sidecar share.

use std::time::Duration;

use crate::{
    Destination, Error, Kind, Pattern, Reason, Selector,
    internal::v1::{Edit, EditAction, QueueCreated},
    limits::MAX_HEADER_BYTES,
    v1::Properties,
    without_owner,
};
pub use crate::{check_label, check_length};

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(Reason::InvalidRequest, message)
}

/// Checks what a stream says of the client that it speaks for.
pub fn check_client(protocol: &str, client_id: &str) -> Result<(), Error> {
    check_label("protocol", protocol).and_then(|()| check_label("client_id", client_id))
}

/// How a sentence names such a client, if it has a client ID: `OpenWire client "billing"`.
pub fn client_title(protocol: &str, client_id: &str) -> Option<String> {
    (!client_id.is_empty()).then(|| format!("{protocol} client {client_id:?}").trim_start().into())
}

/// Checks the two fields that name a queue or a durable subscription.
pub fn stored_name(destination: &str, durable: &str) -> Result<Pattern, Error> {
    let pattern = consumed_name(destination, durable)?;
    if pattern.kind() == Kind::Queue && pattern.literal().is_none() {
        let message = format!("{pattern}: this takes the name of one queue, with no wildcard");
        return Err(Error::new(Reason::InvalidPattern, message));
    }
    Ok(pattern)
}

/// The same for a consumer, which may name several queues by a wildcard.
pub fn consumed_name(destination: &str, durable: &str) -> Result<Pattern, Error> {
    let pattern: Pattern = destination.parse()?;
    let (reason, why) = match pattern.kind() {
        Kind::Queue if pattern.is_temporary() && pattern.literal().is_none() => {
            (Reason::InvalidPattern, "a temporary queue is read by its name, with no wildcard")
        }
        Kind::Queue if !durable.is_empty() => {
            (Reason::InvalidRequest, "a durable name is only for topics")
        }
        Kind::Topic if durable.is_empty() => {
            (Reason::InvalidRequest, "a topic keeps messages only for a durable name")
        }
        _ => return check_label("durable name", without_owner(durable)).map(|()| pattern),
    };
    Err(Error::new(reason, format!("{pattern}: {why}")))
}

/// The time that a caller asks to hold deliveries for, if it names one.
pub fn hold_ms(hold: Option<prost_types::Duration>) -> Result<Option<u64>, Error> {
    let allowed = Duration::from_millis(1)..=Duration::from_hours(7 * 24);
    let check = |hold| match Duration::try_from(hold) {
        Ok(hold) if allowed.contains(&hold) => Ok(hold.as_millis() as u64),
        _ => Err(invalid(format!("hold is {hold}, and must be from 1 ms to 7 days"))),
    };
    hold.map(check).transpose()
}

/// `None` for the text that selects everything.
pub fn parse_selector(text: &str) -> Result<Option<Selector>, Error> {
    // White space is kept with the consumer like any other text, so it has the same limit.
    let selector = (!text.is_empty()).then(|| text.parse()).transpose()?;
    Ok(selector.filter(|_| !text.trim().is_empty()))
}

/// Checks a request to remove, move or release messages. Returns the queue that a move is to.
pub fn check_edit(edit: &Edit) -> Result<Option<Destination>, Error> {
    let from = stored_name(&edit.destination, &edit.durable)?;
    match (edit.id.len(), parse_selector(&edit.selector)?) {
        (0, None) if edit.action() != EditAction::Release => {
            return Err(invalid("choose messages by an ID or a selector; TRUE chooses all"));
        }
        (1.., Some(_)) => return Err(invalid("choose messages by an ID or a selector, not both")),
        (0..=MAX_HEADER_BYTES, _) => {}
        _ => return Err(invalid(format!("an ID has at most {MAX_HEADER_BYTES} bytes"))),
    }
    if edit.action() != EditAction::Move {
        return Ok(None);
    }
    let to: Destination = edit.to.parse()?;
    let name = Pattern::from(to.clone());
    name.check_new()?;
    match to.kind() {
        Kind::Topic => Err(invalid(format!("{to}: messages can be moved only to a queue"))),
        Kind::Queue if name == from.whole() => {
            Err(invalid(format!("the messages are in {to} already")))
        }
        Kind::Queue => Ok(Some(to)),
    }
}

/// What a stored durable subscription keeps. `None` for everything.
pub fn stored_selector(created: &QueueCreated) -> Result<Option<Selector>, Error> {
    let selector = Selector::stored(&created.selector, created.selector_version)?;
    Ok(Some(selector).filter(|it| !it.as_str().trim().is_empty()))
}

/// Only a home can hold a message back or know it again, and these never reach one.
pub fn check_transient(destination: &Destination, properties: &Properties) -> Result<(), Error> {
    let options = properties.options.as_ref().filter(|_| destination.kind() == Kind::Topic);
    if options.is_some_and(|options| options.delay.is_some() || !options.idempotency_key.is_empty())
    {
        let message =
            format!("a delay or an idempotency key on {destination} needs a persistent message");
        return Err(invalid(message));
    }
    if options.is_some_and(|options| options.retain) {
        return Err(invalid(format!("retain on {destination} needs a persistent message")));
    }
    Ok(())
}

/// How the names begin that a broker makes up for consumers that give none. No client can give one.
pub fn made_up_by(broker: u32) -> String {
    format!("\0{broker}-")
}
