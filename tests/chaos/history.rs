//! What the clients saw and what was done to the network, in order and on one clock.

use std::{
    fmt,
    fs::File,
    io::{BufRead, BufReader, BufWriter, Write},
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// Names a message. It is in the body, so it owes nothing to the brokers' own IDs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Id(pub String, pub u64);

/// A queue, a durable subscription, or a topic that is subscribed to live.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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
        selects: Option<Colour>,
        exclusive: bool,
    },
    Received {
        consumer: String,
        id: Id,
        redelivered: bool,
        /// How many the message has been charged.
        failures: u32,
    },
    Gap {
        consumer: String,
        reason: String,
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

/// Clones share one history.
#[derive(Clone)]
pub struct History {
    started: Instant,
    records: Arc<Mutex<Vec<Record>>>,
}

impl History {
    pub fn new() -> Self {
        Self { started: Instant::now(), records: Arc::default() }
    }

    pub fn now_us(&self) -> u64 {
        self.started.elapsed().as_micros() as u64
    }

    pub fn record(&self, event: Event) {
        self.records().push(Record { at_us: self.now_us(), event });
    }

    /// Returns where the phase begins among the records.
    pub fn enter(&self, phase: Phase) -> usize {
        let index = self.records().len();
        self.record(Event::Phase { phase });
        index
    }

    pub fn fail(&self, who: impl fmt::Display, why: impl fmt::Display) {
        self.record(Event::Failed { who: who.to_string(), why: format!("{why:#}") });
    }

    pub fn records(&self) -> MutexGuard<'_, Vec<Record>> {
        self.records.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// One JSON object a line.
    pub fn save(&self, path: &Path) -> Result<()> {
        let mut file = BufWriter::new(File::create(path)?);
        for record in self.records().iter() {
            serde_json::to_writer(&mut file, record)?;
            file.write_all(b"\n")?;
        }
        Ok(file.flush()?)
    }
}

pub fn load(path: &Path) -> Result<Vec<Record>> {
    let place = path.display();
    let file = File::open(path).with_context(|| format!("cannot open {place}"))?;
    (BufReader::new(file).lines().zip(1..))
        .map(|(line, number)| {
            serde_json::from_str(&line?).with_context(|| format!("{place}, line {number}"))
        })
        .collect()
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
