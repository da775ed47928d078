//! What a SUBSCRIBE frame asks for, as subscriptions here.

use spanmq_api::{
    Error, Selector,
    checks::{invalid, parse_selector},
    limits::MAX_PREFETCH,
    v1::Subscribe,
};
use spanmq_front::jms::{
    lacks,
    subscribing::{Subscriptions, Wanted, durable_name, subscriptions},
};

use super::{
    codec::{Frame, Version},
    names::Names,
};

/// As in ActiveMQ.
const DEFAULT_PREFETCH: u32 = 1_000;
/// The second is ActiveMQ's older spelling, and the third is Artemis's.
const DURABLE_HEADERS: [&str; 3] =
    ["activemq.subscriptionName", "activemq.subcriptionName", "durable-subscription-name"];

#[derive(Clone, Copy, PartialEq)]
pub enum AckMode {
    Auto,
    /// An ACK or a NACK is also for the subscription's earlier messages.
    Client,
    ClientIndividual,
}

/// What a subscription keeps of its SUBSCRIBE.
pub struct Terms {
    /// STOMP 1.0 needs none.
    pub id: Option<String>,
    /// As the client has written it.
    pub destination: String,
    pub durable: Option<String>,
    pub mode: AckMode,
    pub prefetch: u32,
    pub is_browser: bool,
    pub is_no_local: bool,
    /// It has a priority, so others are to get nothing while it has room.
    pub is_preferred: bool,
    /// Its messages seem to be addressed to it, and not to their topic.
    pub is_virtual: bool,
}

impl Terms {
    /// What an UNSUBSCRIBE names it by.
    pub fn key(&self) -> &str {
        self.id.as_ref().unwrap_or(&self.destination)
    }

    /// A home sends the others as much as their prefetch by itself. These ask for it, so that what
    /// a transaction has acknowledged makes room for more before it is settled.
    pub fn pulls(&self) -> bool {
        self.mode != AckMode::Auto || self.is_browser
    }
}

/// The durable subscription that a SUBSCRIBE or an UNSUBSCRIBE names.
pub fn durable_of(frame: &Frame, client_id: &str) -> Result<Option<String>, Error> {
    match DURABLE_HEADERS.iter().find_map(|name| frame.text(name)) {
        Some(_) if client_id.is_empty() => {
            Err(invalid("a durable subscription needs the header client-id in CONNECT"))
        }
        name => name.map(|name| durable_name(client_id, name)).transpose(),
    }
}

/// `consumer_id` is unique in the network.
pub fn read(
    frame: &Frame,
    (names, version): (&Names, Version),
    (client_id, consumer_id): (&str, String),
) -> Result<(Terms, Vec<Subscribe>), Error> {
    let (id, destination) = (frame.label("id")?, frame.require("destination")?);
    if id.is_none() && version > Version::V10 {
        return Err(frame.lacks("id"));
    }
    if frame.number::<i64>("activemq.maximumPendingMessageLimit")?.is_some_and(|it| it > 0) {
        return Err(lacks("maximumPendingMessageLimit; see slowAfter in the manifest"));
    }
    let mode = frame.parse("ack", "auto, client or client-individual", |mode| match mode {
        "auto" => Some(AckMode::Auto),
        "client" => Some(AckMode::Client),
        "client-individual" => Some(AckMode::ClientIndividual),
        _ => None,
    })?;
    // RabbitMQ's users write the second, where zero is no limit.
    let other = frame.number("prefetch-count")?.filter(|it| *it > 0);
    let prefetch = frame.number("activemq.prefetchSize")?.or(other).unwrap_or(DEFAULT_PREFETCH);
    // It is checked as the client has written it, so that an error has the right position.
    let selector = frame.get("selector").unwrap_or_default();
    let selector = match parse_selector(selector)? {
        Some(_) if !selector.trim_start().starts_with(Selector::CONVERTING) => {
            format!("{}{selector}", Selector::CONVERTING)
        }
        _ => selector.into(),
    };
    let (durable, is_set) =
        (durable_of(frame, client_id)?, |name| frame.flag(name).map(Option::unwrap_or_default));
    let wanted = Wanted {
        destination: &names.read(destination)?,
        selector: &selector,
        durable: durable.as_deref(),
        consumer_id,
        without_sender: None,
        is_browser: is_set("browser")?,
        is_exclusive: is_set("activemq.exclusive")?,
        is_retroactive: is_set("activemq.retroactive")?,
        priority: frame.number("activemq.priority")?.unwrap_or(0),
    };
    let Subscriptions { mut legs, shown_as } = subscriptions(&wanted)?;
    let terms = Terms {
        id: id.map(Into::into),
        destination: destination.into(),
        mode: mode.unwrap_or(AckMode::Auto),
        prefetch: prefetch.clamp(1, MAX_PREFETCH),
        is_browser: wanted.is_browser,
        is_no_local: is_set("activemq.noLocal")?,
        is_preferred: wanted.priority > 0 && !wanted.is_browser,
        is_virtual: shown_as.is_some() && !destination.contains(','),
        durable,
    };
    let has_queue =
        shown_as.is_some() || legs.iter().any(|it| it.destination.starts_with("queue:"));
    if terms.is_no_local && has_queue {
        return Err(lacks("activemq.noLocal on a queue"));
    }
    legs.iter_mut().for_each(|leg| leg.prefetch = (!terms.pulls()).then_some(terms.prefetch));
    Ok((terms, legs))
}
