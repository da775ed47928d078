//! What the clients saw and what was done to the network, in order and on one clock.

use std::fmt;

use serde::{Deserialize, Serialize};
use spanmq_api::Pattern;

/// Names a message. It is in the body, so it owes nothing to the brokers' own IDs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Id(pub String, pub u64);

/// A queue, a durable subscription, or a topic that is subscribed to live.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Source {
    pub destination: String,
    pub durable: Option<String>,
}

/// The value of the header that selectors choose by.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Colour {
    Red,
    Blue,
    /// No consumer selects it.
    Grey,
}

/// What a message is sent with. A time of zero means none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Options {
    pub key: Option<u8>,
    pub colour: Option<Colour>,
    pub delay_ms: u64,
    pub ttl_ms: u64,
}

/// Where a delivery says that its message is stored, and under which lease it is held.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stamp {
    pub message_id: String,
    pub offset: u64,
    pub lease: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Confirmed,
    /// It may or may not have happened.
    Unknown,
    /// It did not happen.
    Refused,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Settling {
    Ack,
    Nack,
    Reject,
    Commit,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Work {
    Succeeded,
    /// The worker nacks or rejects it.
    Failed,
    /// It kills every worker that runs it, so it may become a dead letter and be redriven.
    Crashed,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    /// No fault is left. Every client must get on before the next fault, or the drain.
    Healed,
    /// The producers stop.
    Draining,
    /// The consumers stop, with all that they are going to get.
    Drained,
    /// What the queues still hold has been recorded.
    Ended,
}

/// Some publications on an idle network, and how many messages crossed each bridge meanwhile.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Probe {
    pub publisher: String,
    /// Transient messages have none.
    pub home: Option<String>,
    /// The brokers that had subscribers.
    pub subscribers: Vec<String>,
    pub publications: u64,
    /// From, to and the count: both ways of each bridge that is up.
    pub crossings: Vec<(String, String, u64)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event")]
pub enum Event {
    Sent {
        id: Id,
        destination: String,
        transient: bool,
        /// One broker fans out all of its producer's messages, so a gap must stand in its place.
        has_one_path: bool,
        #[serde(default, skip_serializing_if = "Options::is_plain")]
        options: Options,
    },
    Published {
        id: Id,
        outcome: Outcome,
    },
    /// Begins a session: what this consumer does next belongs to it.
    Subscribed {
        consumer: String,
        source: Source,
        asked_us: u64,
        /// None means all.
        selects: Vec<Colour>,
        exclusive: bool,
        /// A broker was out of reach, and may send older messages before its gap.
        began_apart: bool,
    },
    Received {
        consumer: String,
        id: Id,
        redelivered: bool,
        /// How many the message has been charged.
        failures: u32,
        /// Only the simulator records it.
        stamp: Option<Stamp>,
    },
    /// A worker took a message from its buffer and ran it. Only the simulator records this.
    Worked {
        consumer: String,
        id: Id,
        result: Work,
    },
    Gap {
        consumer: String,
        reason: String,
    },
    /// This session's protocol cannot tell it of a gap, so it may miss live messages in silence.
    HearsNoGaps {
        consumer: String,
    },
    /// Recorded after every delivery that reached the client before the answer did.
    Settled {
        consumer: String,
        id: Id,
        how: Settling,
        outcome: Outcome,
    },
    Closed {
        consumer: String,
    },
    /// It vanished with these, which it had got for the first time.
    Crashed {
        consumer: String,
        held: Vec<Id>,
    },
    /// Dead letters went back to their queue.
    Redriven {
        count: u64,
    },
    /// A call had not returned well after its deadline.
    Overdue {
        client: String,
        call: String,
    },
    /// What no fault excuses: a panic, an exit, a garbled body, an error that ends a client.
    Failed {
        who: String,
        why: String,
    },
    Fault {
        what: String,
    },
    Phase {
        phase: Phase,
    },
    Probed {
        probe: Box<Probe>,
    },
    /// By how much a broker's counter rose while there was traffic and no fault.
    Duplicates {
        broker: String,
        count: u64,
    },
    /// The network had not come together again when the time for that was up.
    Unsettled {
        why: String,
    },
    /// At the end, in a queue that never had a consumer, in the queue's order.
    Found {
        destination: String,
        id: Id,
    },
    /// All that a home has on its disk for a queue or a durable subscription, in order.
    Inspected {
        source: Source,
        ids: Vec<Id>,
    },
    /// At the end, a dead letter, with the destination and the reason that its headers give.
    Dead {
        destination: String,
        id: Id,
        reason: String,
    },
    /// At the end, in an outbox or a queue that has consumers.
    Left {
        source: Source,
        is_outbox: bool,
        messages: u64,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub at_us: u64,
    #[serde(flatten)]
    pub event: Event,
}

impl Options {
    fn is_plain(&self) -> bool {
        *self == Self::default()
    }
}

impl Source {
    pub fn new(destination: &str, durable: Option<&str>) -> Self {
        Self { destination: destination.into(), durable: durable.map(Into::into) }
    }

    /// Whether what is published to a destination comes here.
    pub fn covers(&self, destination: &str) -> bool {
        self.destination == destination
            || (self.destination.parse::<Pattern>().ok().zip(destination.parse().ok()))
                .is_some_and(|(pattern, destination)| pattern.matches(&destination))
    }

    pub fn is_live(&self) -> bool {
        self.destination.starts_with("topic:") && self.durable.is_none()
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.destination)?;
        self.durable.iter().try_for_each(|name| write!(f, " (durable {name})"))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "message {} of {}", self.1, self.0)
    }
}
