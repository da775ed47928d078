//! A history by message and by consumer.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::history::{Colour, Event, Id, Options, Outcome, Phase, Record, Source};

pub struct Message<'a> {
    pub sent_us: u64,
    pub destination: &'a str,
    pub transient: bool,
    pub has_one_path: bool,
    pub options: Options,
    pub outcome: Outcome,
}

/// One subscription of one consumer, through all its reconnects.
pub struct Session<'a> {
    pub consumer: &'a str,
    pub source: &'a Source,
    pub asked_us: u64,
    pub subscribed_us: u64,
    selects: &'a [Colour],
    pub exclusive: bool,
    pub began_apart: bool,
    pub records: Vec<&'a Record>,
    pub has_left_early: bool,
}

#[derive(Default)]
pub struct Index<'a> {
    pub messages: BTreeMap<&'a Id, Message<'a>>,
    pub destinations: BTreeSet<&'a str>,
    pub sessions: Vec<Session<'a>>,
}

impl<'a> Index<'a> {
    pub fn new(records: &'a [Record]) -> Self {
        let (mut index, mut current, mut is_drained) = (Self::default(), HashMap::new(), false);
        for record in records {
            match &record.event {
                Event::Sent { id, destination, transient, has_one_path, options } => {
                    index.destinations.insert(destination);
                    let message = Message {
                        sent_us: record.at_us,
                        destination,
                        transient: *transient,
                        has_one_path: *has_one_path,
                        options: *options,
                        outcome: Outcome::Unknown,
                    };
                    index.messages.insert(id, message);
                }
                Event::Published { id, outcome } => {
                    index.messages.entry(id).and_modify(|message| message.outcome = *outcome);
                }
                Event::Subscribed {
                    consumer,
                    source,
                    asked_us,
                    selects,
                    exclusive,
                    began_apart,
                } => {
                    current.insert(consumer, index.sessions.len());
                    index.sessions.push(Session {
                        consumer,
                        source,
                        asked_us: *asked_us,
                        subscribed_us: record.at_us,
                        selects,
                        began_apart: *began_apart,
                        exclusive: *exclusive,
                        records: Vec::new(),
                        has_left_early: false,
                    });
                }
                Event::Received { consumer, .. }
                | Event::Worked { consumer, .. }
                | Event::Gap { consumer, .. }
                | Event::HearsNoGaps { consumer }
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

    /// The confirmed messages for a source that were sent after a time, by producer and number.
    pub fn confirmed(
        &self,
        source: &Source,
        after_us: u64,
    ) -> impl Iterator<Item = (&'a Id, &Message<'a>)> + use<'a, '_> {
        let covered = self.covered_by(source);
        self.messages.iter().map(|(id, message)| (*id, message)).filter(move |(_, it)| {
            it.outcome == Outcome::Confirmed
                && it.sent_us >= after_us
                && covered.contains(&it.destination)
        })
    }

    pub fn covered_by(&self, source: &Source) -> Vec<&'a str> {
        self.destinations.iter().copied().filter(|it| source.covers(it)).collect()
    }
}

impl<'a> Session<'a> {
    pub fn selects(&self, message: &Message) -> bool {
        self.selects.is_empty()
            || message.options.colour.is_some_and(|it| self.selects.contains(&it))
    }

    /// Each with its record, and whether it was marked.
    pub fn deliveries(&self) -> impl Iterator<Item = (&'a Record, &'a Id, bool)> {
        self.records.iter().filter_map(|record| match &record.event {
            Event::Received { id, redelivered, .. } => Some((*record, id, *redelivered)),
            _ => None,
        })
    }
}

/// Follows the numbers of each producer, which uses one delivery mode.
#[derive(Default)]
pub struct Order<'a>(HashMap<&'a str, u64>);

impl<'a> Order<'a> {
    /// The number of a later message, if one has come before this.
    pub fn overtaken_by(&mut self, Id(producer, number): &'a Id) -> Option<u64> {
        let highest = self.0.entry(producer).or_default();
        *highest = (*highest).max(*number);
        Some(*highest).filter(|highest| highest > number)
    }
}
