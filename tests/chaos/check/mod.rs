//! Judges a history by the promises. It knows nothing else about the run.

pub mod live;
pub mod progress;
mod routing;
mod stored;
#[cfg(test)]
mod tests;
mod worker;

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
};

use crate::history::{Colour, Event, Id, Options, Outcome, Phase, Record, Source};

/// Of each kind, in a report.
const EXAMPLES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Failure,
    Misrouted,
    DuplicatesCounted,
    DoubleCopy,
    Lost,
    StoredTwice,
    Phantom,
    Reordered,
    Unmarked,
    Resurrected,
    CommittedTwice,
    SilentLoss,
    Stalled,
    Stuck,
    Overdue,
    KeyPassed,
    Overcharged,
    Vanished,
    WronglyDead,
    Early,
    Unselected,
    TwoActive,
    TooLittle,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Failure => "a process or a client failed",
            Self::Misrouted => "P1, not one crossing of each bridge on the way",
            Self::DuplicatesCounted => "P1, duplicates with no fault",
            Self::DoubleCopy => "P1, a second copy for a live subscriber",
            Self::Lost => "P2, confirmed and lost",
            Self::StoredTwice => "P2, stored twice",
            Self::Phantom => "P2, delivered though not published there",
            Self::Reordered => "P3, out of order",
            Self::Unmarked => "P4, delivered again with no mark",
            Self::Resurrected => "P4, delivered after a confirmed acknowledgement",
            Self::CommittedTwice => "P4, acknowledged by two commits",
            Self::SilentLoss => "P5, missed with no gap",
            Self::Stalled => "P6, no progress after healing",
            Self::Stuck => "P6, never drained",
            Self::Overdue => "P6, a call outlived its deadline",
            Self::KeyPassed => "P8, passed by a later message of its key",
            Self::Overcharged => "P8, charged for a crash with several messages",
            Self::Vanished => "P9, neither acknowledged nor a dead letter",
            Self::WronglyDead => "P9, a dead letter for a reason that it was not given",
            Self::Early => "delivered before its delay was over",
            Self::Unselected => "delivered against a selector",
            Self::TwoActive => "two exclusive consumers were active at once",
            Self::TooLittle => "too little happened to judge by",
        })
    }
}

/// The violations, by kind.
#[derive(Debug, Default)]
pub struct Verdict(BTreeMap<Kind, Vec<String>>);

impl Verdict {
    fn add(&mut self, kind: Kind, detail: String) {
        self.0.entry(kind).or_default().push(detail);
    }

    pub fn is_clean(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, kind: Kind) -> bool {
        self.0.contains_key(&kind)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (kind, details) in &self.0 {
            writeln!(f, "  {kind}: {}", details.len())?;
            details.iter().take(EXAMPLES).try_for_each(|detail| writeln!(f, "    {detail}"))?;
        }
        Ok(())
    }
}

pub fn check(records: &[Record]) -> Verdict {
    let (index, mut verdict) = (Index::new(records), Verdict::default());
    routing::check(records, &mut verdict);
    check_origins(records, &index, &mut verdict);
    stored::check(records, &index, &mut verdict);
    live::check(&index, &mut verdict);
    worker::check(records, &index, &mut verdict);
    progress::check(records, &mut verdict);
    verdict
}

struct Message<'a> {
    sent_us: u64,
    destination: &'a str,
    transient: bool,
    options: Options,
    outcome: Outcome,
}

/// One subscription of one consumer, through all its reconnects.
struct Session<'a> {
    consumer: &'a str,
    source: &'a Source,
    asked_us: u64,
    subscribed_us: u64,
    selects: Option<Colour>,
    exclusive: bool,
    records: Vec<&'a Record>,
    has_left_early: bool,
}

#[derive(Default)]
struct Index<'a> {
    messages: BTreeMap<&'a Id, Message<'a>>,
    sessions: Vec<Session<'a>>,
}

impl<'a> Index<'a> {
    fn new(records: &'a [Record]) -> Self {
        let (mut index, mut current, mut is_drained) = (Self::default(), HashMap::new(), false);
        for record in records {
            match &record.event {
                Event::Sent { id, destination, transient, options } => {
                    let message = Message {
                        sent_us: record.at_us,
                        destination,
                        transient: *transient,
                        options: *options,
                        outcome: Outcome::Unknown,
                    };
                    index.messages.insert(id, message);
                }
                Event::Published { id, outcome } => {
                    index.messages.entry(id).and_modify(|message| message.outcome = *outcome);
                }
                Event::Subscribed { consumer, source, asked_us, selects, exclusive } => {
                    current.insert(consumer, index.sessions.len());
                    index.sessions.push(Session {
                        consumer,
                        source,
                        asked_us: *asked_us,
                        subscribed_us: record.at_us,
                        selects: *selects,
                        exclusive: *exclusive,
                        records: Vec::new(),
                        has_left_early: false,
                    });
                }
                Event::Received { consumer, .. }
                | Event::Gap { consumer, .. }
                | Event::Settled { consumer, .. }
                | Event::Closed { consumer } => {
                    let Some(session) = current.get(consumer) else { continue };
                    let session = &mut index.sessions[*session];
                    session.has_left_early =
                        matches!(record.event, Event::Closed { .. }) && !is_drained;
                    session.records.push(record);
                }
                Event::Phase { phase: Phase::Drained } => is_drained = true,
                _ => {}
            }
        }
        index
    }

    /// The confirmed messages for a destination that were sent after a time, by producer and number.
    fn confirmed(
        &self,
        destination: &str,
        after_us: u64,
    ) -> impl Iterator<Item = (&'a Id, &Message<'a>)> {
        self.messages.iter().map(|(id, message)| (*id, message)).filter(move |(_, it)| {
            it.outcome == Outcome::Confirmed
                && it.destination == destination
                && it.sent_us >= after_us
        })
    }
}

impl<'a> Session<'a> {
    /// Each with its record, and whether it was marked.
    fn deliveries(&self) -> impl Iterator<Item = (&'a Record, &'a Id, bool)> {
        self.records.iter().filter_map(|record| match &record.event {
            Event::Received { id, redelivered, .. } => Some((*record, id, *redelivered)),
            _ => None,
        })
    }
}

/// Follows the numbers of each producer, which uses one delivery mode.
#[derive(Default)]
struct Order<'a>(HashMap<&'a str, u64>);

impl<'a> Order<'a> {
    /// The number of a later message, if one has come before this.
    fn overtaken_by(&mut self, Id(producer, number): &'a Id) -> Option<u64> {
        let highest = self.0.entry(producer).or_default();
        *highest = (*highest).max(*number);
        Some(*highest).filter(|highest| highest > number)
    }
}

fn check_origins(records: &[Record], index: &Index, verdict: &mut Verdict) {
    let delivered = index.sessions.iter().flat_map(|session| {
        session.deliveries().map(|(_, id, _)| (session.source.destination.as_str(), id))
    });
    let found = records.iter().filter_map(|record| match &record.event {
        Event::Found { destination, id } | Event::Dead { destination, id, .. } => {
            Some((destination.as_str(), id))
        }
        _ => None,
    });
    for (destination, id) in delivered.chain(found) {
        let why = match index.messages.get(id) {
            None => "was never sent",
            Some(message) if message.destination != destination => "was sent elsewhere",
            Some(message) if message.outcome == Outcome::Refused => "was refused",
            Some(_) => continue,
        };
        verdict.add(Kind::Phantom, format!("{id} came out of {destination}, and {why}"));
    }
}

/// A time in the history, for people.
fn time(at_us: u64) -> String {
    format!("{:.3} s", at_us as f64 / 1e6)
}
