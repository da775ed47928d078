//! What a JMS consumer asks for, as subscriptions here.

use spanmq_api::{
    Error, Kind, Reason, Selector,
    checks::{check_label, parse_selector},
    packed::bare_id,
    v1::{Start, Subscribe, start::Point},
};

use super::{destination::JmsDestination, lacks::lacks, names};

const ADVISORY_TOPICS: &str = "topic:ActiveMQ.Advisory.";

pub struct Wanted<'a> {
    pub destination: &'a JmsDestination,
    pub selector: &'a str,
    /// From [`durable_name`].
    pub durable: Option<&'a str>,
    /// Unique in the network.
    pub consumer_id: String,
    /// For `noLocal`: how the IDs of this connection's messages begin, up to a colon.
    pub without_sender: Option<&'a str>,
    pub is_browser: bool,
    pub is_exclusive: bool,
    pub is_retroactive: bool,
    pub priority: i8,
}

pub struct Subscriptions {
    pub legs: Vec<Subscribe>,
    /// For the queue of a virtual topic.
    pub shown_as: Option<JmsDestination>,
}

pub fn durable_name(client_id: &str, subscription: &str) -> Result<String, Error> {
    let name = format!("{client_id}:{subscription}");
    check_label("client ID with the subscription's name", &name).map(|()| name)
}

/// A selector that also leaves out what this connection has sent, as `noLocal` does on a queue.
fn without_local(connection: &str, selector: &str) -> String {
    let own = if selector.trim().is_empty() { "TRUE" } else { selector };
    let escapes = [("!", "!!"), ("%", "!%"), ("_", "!_"), ("'", "''")];
    let sender =
        escapes.iter().fold(bare_id(connection).to_owned(), |it, (from, to)| it.replace(from, to));
    format!("JMSMessageID NOT LIKE 'ID:{sender}:%' ESCAPE '!' AND ({own})")
}

pub fn subscriptions(info: &Wanted) -> Result<Subscriptions, Error> {
    parse_selector(info.selector)?;
    let (mut legs, mut shown_as) = (Vec::new(), None);
    for pattern in names::patterns(info.destination)? {
        let mut leg = Subscribe {
            destination: pattern.to_string(),
            selector: info.selector.into(),
            sticky_keys: pattern.kind() == Kind::Queue,
            consumer_id: info.consumer_id.clone(),
            settles_together: true,
            ..Subscribe::default()
        };
        if leg.destination.starts_with(ADVISORY_TOPICS) {
            return Err(lacks("advisory topics"));
        }
        if let Some(sender) = info.without_sender.filter(|_| pattern.kind() == Kind::Queue) {
            if names::virtual_topic(&pattern).is_some() {
                return Err(lacks("noLocal on the queue of a virtual topic"));
            }
            leg.selector = without_local(sender, info.selector);
        }
        if let Some((consumer, topics)) = names::virtual_topic(&pattern) {
            (leg.destination, leg.durable) = (topics.to_string(), consumer.into());
            shown_as = Some(info.destination.clone());
        } else if pattern.kind() == Kind::Queue
            && pattern.literal().is_none()
            && info.durable.is_none()
        {
            if info.is_browser {
                return Err(lacks("wildcards in the name of a queue that is browsed"));
            }
            // Two wildcards may match one queue, where legs of one ID would supersede each other.
            leg.consumer_id = format!("{}:{}", leg.consumer_id, legs.len());
        } else if let Some(name) = info.durable {
            if pattern.is_temporary() || pattern.kind() == Kind::Queue {
                return Err(Error::new(
                    Reason::InvalidName,
                    format!("{pattern} has no durable subscriptions"),
                ));
            }
            // A durable subscription keeps only persistent messages. An attached one gets the others too.
            let own = if info.selector.trim().is_empty() { "TRUE" } else { info.selector };
            legs.push(Subscribe {
                selector: format!("{} ({own})", Selector::TRANSIENT_AND),
                ..leg.clone()
            });
            leg.durable = name.into();
        }
        if pattern.kind() == Kind::Queue || !leg.durable.is_empty() {
            (leg.exclusive, leg.priority) = (info.is_exclusive, info.priority.into());
        }
        if info.is_retroactive && pattern.kind() == Kind::Topic {
            // As in ActiveMQ, it is an ordinary consumer where nothing is retained.
            leg.start = Some(Start { or_live: true, ..Point::Beginning(true).into() });
        }
        legs.push(leg);
    }
    Ok(Subscriptions { legs, shown_as })
}
