//! What a JMS consumer asks for, as subscriptions here.

use spanmq_api::{
    Error, Kind, Reason, Selector,
    checks::{check_label, invalid, parse_selector},
    packed::bare_id,
    v1::{Start, Subscribe, start::Point},
};

use super::{
    client::Client,
    codec::{ConsumerInfo, JmsDestination},
    exception::Exception,
    names,
};

const ADVISORY_TOPICS: &str = "topic:ActiveMQ.Advisory.";

pub struct Subscriptions {
    pub legs: Vec<Subscribe>,
    /// Set for a durable subscriber. Others of this name are to be replaced.
    pub durable: Option<String>,
    /// For the queue of a virtual topic.
    pub shown_as: Option<JmsDestination>,
}

/// Each connection makes one by itself, in a session that is not the application's.
pub fn is_for_temporary_advisories(info: &ConsumerInfo) -> bool {
    info.key.session == -1 && info.destination.name.contains("ActiveMQ.Advisory.TempQueue")
}

pub fn durable_name(client: &Client, subscription: &str) -> Result<String, Error> {
    let name = format!("{}:{subscription}", client.id);
    check_label("client ID with the subscription's name", &name).map(|()| name)
}

/// A selector that also leaves out what this connection has sent, as `noLocal` does on a queue.
fn without_local(client: &Client, selector: &str) -> String {
    let own = if selector.trim().is_empty() { "TRUE" } else { selector };
    let escapes = [("!", "!!"), ("%", "!%"), ("_", "!_"), ("'", "''")];
    let sender = escapes
        .iter()
        .fold(bare_id(&client.connection).to_owned(), |it, (from, to)| it.replace(from, to));
    format!("JMSMessageID NOT LIKE 'ID:{sender}:%' ESCAPE '!' AND ({own})")
}

pub fn subscriptions(client: &Client, info: &ConsumerInfo) -> Result<Subscriptions, Exception> {
    if info.max_pending > 0 {
        return Err(Exception::lacks("maximumPendingMessageLimit; see slowAfter in the manifest"));
    }
    if info.prefetch < 0 {
        return Err(
            invalid(format!("the prefetch is {}, and cannot be negative", info.prefetch)).into()
        );
    }
    parse_selector(&info.selector)?;
    let durable = (!info.subscription.is_empty())
        .then(|| durable_name(client, &info.subscription))
        .transpose()?;
    let (mut legs, mut shown_as) = (Vec::new(), None);
    for pattern in names::patterns(&info.destination)? {
        let (session, number) = (info.key.session, info.key.number);
        let mut leg = Subscribe {
            destination: pattern.to_string(),
            selector: info.selector.clone(),
            sticky_keys: pattern.kind() == Kind::Queue,
            consumer_id: format!("{}:{session}:{number}", client.connection),
            ..client.subscription()
        };
        if leg.destination.starts_with(ADVISORY_TOPICS) {
            return Err(Exception::lacks("advisory topics"));
        }
        if info.is_no_local && pattern.kind() == Kind::Queue {
            if names::virtual_topic(&pattern).is_some() {
                return Err(Exception::lacks("noLocal on the queue of a virtual topic"));
            }
            leg.selector = without_local(client, &info.selector);
        }
        if let Some((consumer, topics)) = names::virtual_topic(&pattern) {
            (leg.destination, leg.durable) = (topics.to_string(), consumer.into());
            shown_as = Some(info.destination.clone());
        } else if pattern.kind() == Kind::Queue && pattern.literal().is_none() && durable.is_none()
        {
            if info.is_browser {
                return Err(Exception::lacks("wildcards in the name of a queue that is browsed"));
            }
            // Two wildcards may match one queue, where legs of one ID would supersede each other.
            leg.consumer_id = format!("{}:{}", leg.consumer_id, legs.len());
        } else if let Some(name) = &durable {
            if pattern.is_temporary() || pattern.kind() == Kind::Queue {
                return Err(Error::new(
                    Reason::InvalidName,
                    format!("{pattern} has no durable subscriptions"),
                )
                .into());
            }
            // A durable subscription keeps only persistent messages. An attached one gets the others too.
            let own = if info.selector.trim().is_empty() { "TRUE" } else { &info.selector };
            legs.push(Subscribe {
                selector: format!("{} ({own})", Selector::TRANSIENT_AND),
                ..leg.clone()
            });
            leg.durable.clone_from(name);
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
    Ok(Subscriptions { legs, durable, shown_as })
}
