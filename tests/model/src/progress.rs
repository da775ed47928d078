//! P6, and whether a run did enough for its silence to mean anything.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fmt,
};

use crate::{
    history::{Event, Outcome, Phase, Record, Settling},
    verdict::{Kind, Verdict, time},
};

/// Confirms for each producer, and deliveries for each consumer.
pub const ENOUGH_EACH: usize = 10;

/// Producers and consumers. One that does both is listed as each.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Client {
    Producer(String),
    Consumer(String),
}

impl Client {
    /// Exclusive consumers called `solo/1` and `solo/2` count as one, since either may stand by.
    pub fn consumer(name: &str) -> Self {
        Self::Consumer(name.split_once('/').map_or(name, |(team, _)| team).into())
    }
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Producer(name) => write!(f, "confirms for {name}"),
            Self::Consumer(name) => write!(f, "deliveries to {name}"),
        }
    }
}

pub fn clients(records: &[Record]) -> BTreeSet<Client> {
    let (mut producers, mut consumers) = (BTreeSet::new(), BTreeSet::new());
    for record in records {
        match &record.event {
            Event::Sent { id, .. } => producers.insert(&id.0),
            Event::Subscribed { consumer, .. } => consumers.insert(consumer),
            _ => false,
        };
    }
    let producers = producers.into_iter().cloned().map(Client::Producer);
    producers.chain(consumers.into_iter().map(|name| Client::consumer(name))).collect()
}

/// The client that an event is a confirm or a delivery for.
pub fn served(event: &Event) -> Option<Client> {
    match event {
        Event::Published { id, outcome: Outcome::Confirmed } => {
            Some(Client::Producer(id.0.clone()))
        }
        Event::Received { consumer, .. } => Some(Client::consumer(consumer)),
        _ => None,
    }
}

/// The clients that have had fewer than `enough` confirms or deliveries of messages that were sent
/// within `records`. Older ones prove nothing: they may have been on their way already.
pub fn lagging(clients: &BTreeSet<Client>, records: &[Record], enough: usize) -> Vec<Client> {
    let (mut fresh, mut counts) = (HashSet::new(), BTreeMap::new());
    for Record { event, .. } in records {
        match event {
            Event::Sent { id, .. } => _ = fresh.insert(id),
            Event::Published { id, .. } | Event::Received { id, .. } if fresh.contains(id) => {
                served(event).into_iter().for_each(|it| *counts.entry(it).or_insert(0) += 1);
            }
            _ => {}
        }
    }
    clients
        .iter()
        .filter(|it| counts.get(it).is_none_or(|count| *count < enough))
        .cloned()
        .collect()
}

pub(super) fn check(records: &[Record], verdict: &mut Verdict) {
    let clients = clients(records);
    let is_turn =
        |record: &Record| matches!(record.event, Event::Fault { .. } | Event::Phase { .. });
    for (index, record) in records.iter().enumerate() {
        let at = || time(record.at_us);
        match &record.event {
            Event::Phase { phase: Phase::Healed } => {
                let calm = records[index + 1..].split(is_turn).next().unwrap_or_default();
                for client in lagging(&clients, calm, 1) {
                    verdict.add(Kind::Stalled, format!("no {client} after {}", at()));
                }
            }
            Event::Unsettled { why } => verdict.add(Kind::Stalled, format!("at {}, {why}", at())),
            Event::Overdue { client, call } => {
                verdict.add(Kind::Overdue, format!("{call} of {client}, at {}", at()));
            }
            Event::Failed { who, why } => {
                verdict.add(Kind::Failure, format!("{who}, at {}: {why}", at()))
            }
            _ => {}
        }
    }

    let has = |phase| {
        records.iter().any(|it| matches!(it.event, Event::Phase { phase: it } if it == phase))
    };
    if Tally::of(records).faults == 0
        || clients.is_empty()
        || !has(Phase::Healed)
        || !has(Phase::Ended)
    {
        verdict.add(Kind::TooLittle, "a run needs clients, a fault, a healing and an end".into());
    }
    for client in lagging(&clients, records, ENOUGH_EACH) {
        verdict.add(Kind::TooLittle, format!("fewer than {ENOUGH_EACH} {client}"));
    }
}

/// How much happened.
#[derive(Default)]
pub struct Tally {
    faults: u64,
    confirmed: u64,
    unknown: u64,
    deliveries: u64,
    marked: u64,
    committed: u64,
    gaps: u64,
    crashes: u64,
    redriven: u64,
    dead: u64,
}

impl Tally {
    pub fn of(records: &[Record]) -> Self {
        let mut tally = Self::default();
        tally.add(records);
        tally
    }

    pub fn add(&mut self, records: &[Record]) {
        for record in records {
            match record.event {
                Event::Fault { .. } => self.faults += 1,
                Event::Published { outcome: Outcome::Confirmed, .. } => self.confirmed += 1,
                Event::Published { outcome: Outcome::Unknown, .. } => self.unknown += 1,
                Event::Received { redelivered, .. } => {
                    self.deliveries += 1;
                    self.marked += u64::from(redelivered);
                }
                Event::Settled { how: Settling::Commit, outcome: Outcome::Confirmed, .. } => {
                    self.committed += 1;
                }
                Event::Gap { .. } => self.gaps += 1,
                Event::Crashed { .. } => self.crashes += 1,
                Event::Redriven { count } => self.redriven += count,
                Event::Dead { .. } => self.dead += 1,
                _ => {}
            }
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { faults, confirmed, unknown, deliveries, marked, committed, gaps, .. } = self;
        let Self { crashes, redriven, dead, .. } = self;
        write!(
            f,
            "{faults} faults, {confirmed} messages confirmed and {unknown} unknown, {deliveries} \
             deliveries ({marked} marked, {committed} committed), {gaps} gaps, {crashes} \
             crashed workers, {redriven} dead letters redriven and {dead} kept"
        )
    }
}
