//! A broker's latest steps, for `spanmq trace`. A batch of messages costs one entry.

use std::collections::{BTreeMap, VecDeque};

use spanmq_api::{
    Destination,
    internal::v1::{Ids, Traced},
    timestamp,
    v1::Hop,
};
use spanmq_home::{clock_step::ClockStep, trace_step::TraceStep};
use xxhash_rust::xxh3::xxh3_64;

use crate::{io::ClientId, plan::BrokerId, recent::Recent};

/// How many entries a broker keeps, unless it is told otherwise. They take 12 MiB.
pub const DEFAULT_TRACE_STEPS: usize = 1 << 18;
/// How far back a new step looks for an entry that it can extend.
const JOINED_WITHIN: usize = 6;
const NAMED_DESTINATIONS: usize = 4_096;
/// The most hops that one broker gives for a message.
const MAX_HOPS: usize = 1_000;
const STEPS: usize = TraceStep::Dropped as usize + 1;

struct Entry {
    time_ms: u64,
    ids: Ids,
    /// A broker, a client or the hash of a destination, as the step has it.
    subject: u64,
    step: TraceStep,
}

#[derive(Default)]
pub struct TraceLog {
    /// The monotonic time that new steps get.
    pub now: u64,
    entries: VecDeque<Entry>,
    /// In entries. Set it before the first step.
    pub capacity: usize,
    remembered_since: u64,
    destinations: Recent<u64, Option<Destination>, NAMED_DESTINATIONS>,
    /// How many messages have taken each step.
    totals: [Option<(TraceStep, u64)>; STEPS],
}

impl TraceLog {
    pub fn new(now: u64) -> Self {
        Self { now, capacity: DEFAULT_TRACE_STEPS, remembered_since: now, ..Self::default() }
    }

    pub fn record_crossing(&mut self, step: TraceStep, ids: &[Ids], bridge: BrokerId) {
        ids.iter().for_each(|ids| self.push(step, *ids, bridge.into()));
    }

    /// For a step that is neither the crossing of a bridge nor a delivery.
    pub fn record(&mut self, step: TraceStep, ids: Ids, destination: &Destination) {
        let hash = xxh3_64(destination.as_bytes());
        self.destinations.touch(&hash).get_or_insert_with(|| destination.clone());
        self.push(step, ids, hash);
    }

    /// Records a step with its subject, which for a delivery is the consumer.
    pub fn push(&mut self, step: TraceStep, ids: Ids, subject: u64) {
        self.totals[step as usize].get_or_insert((step, 0)).1 += u64::from(ids.count);
        let time_ms = self.now;
        for earlier in self.entries.iter_mut().rev().take(JOINED_WITHIN) {
            // Joining one before an earlier step of these messages would turn the two round.
            if earlier.time_ms != time_ms || overlap(&earlier.ids, &ids) {
                break;
            }
            if (earlier.step, earlier.subject, earlier.ids.series) == (step, subject, ids.series)
                && earlier.ids.first.wrapping_add(earlier.ids.count.into()) == ids.first
                && let Some(count) = earlier.ids.count.checked_add(ids.count)
            {
                earlier.ids.count = count;
                return;
            }
        }
        if self.entries.len() >= self.capacity {
            let forgotten = self.entries.pop_front();
            self.remembered_since = forgotten.map_or(time_ms, |entry| entry.time_ms) + 1;
        }
        if self.capacity > 0 {
            self.entries.push_back(Entry { time_ms, ids, subject, step });
        }
    }

    /// What this broker did with one message, timed by the wall clock as it is set at present.
    /// The hops do not name the broker.
    pub fn find(
        &self,
        (series, sequence): (u64, u64),
        clock_step: ClockStep,
        name_of: impl Fn(BrokerId) -> String,
        id_of: impl Fn(ClientId) -> String,
    ) -> Traced {
        let timestamp = |time_ms| timestamp(clock_step.wall_ms(time_ms));
        let hop = |&Entry { time_ms, subject, step, .. }: &Entry| {
            let (event, detail) = step.words();
            let (event, detail, time) = (event.into(), detail.into(), Some(timestamp(time_ms)));
            let mut hop = Hop { event, detail, time, ..Hop::default() };
            match step {
                TraceStep::Forwarded | TraceStep::Received => {
                    hop.peer = name_of(subject as BrokerId)
                }
                TraceStep::Delivered => hop.consumer = id_of(subject),
                TraceStep::HandedToSidecar => {}
                _ => {
                    let destination = self.destinations.get(&subject).and_then(Option::as_ref);
                    hop.destination = destination.map(ToString::to_string).unwrap_or_default();
                }
            }
            hop
        };
        let mut found = self.entries.iter().filter(|entry| entry.ids.contains(series, sequence));
        Traced {
            hops: found.by_ref().take(MAX_HOPS).map(hop).collect(),
            omitted: found.count() as u64,
            remembered_since: Some(timestamp(self.remembered_since)),
        }
    }

    /// How many messages each event has happened to. One that has not happened counts 0, if an
    /// alert would want to see its first.
    pub fn totals(&self) -> BTreeMap<&'static str, u64> {
        let watched = [
            TraceStep::Published,
            TraceStep::Refused,
            TraceStep::DeadLettered,
            TraceStep::Expired,
            TraceStep::Dropped,
            TraceStep::Purged,
        ];
        let mut totals = BTreeMap::from(watched.map(|step| (step.words().0, 0)));
        for (step, messages) in self.totals.iter().flatten() {
            *totals.entry(step.words().0).or_default() += messages;
        }
        totals
    }
}

fn overlap(a: &Ids, b: &Ids) -> bool {
    a.contains(b.series, b.first) || b.contains(a.series, a.first)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one(first: u64) -> [Ids; 1] {
        [Ids { series: 7, first, count: 1 }]
    }

    fn steps(log: &TraceLog, sequence: u64) -> Vec<String> {
        let hops = log
            .find((7, sequence), ClockStep::default(), |id| id.to_string(), |id| id.to_string())
            .hops;
        hops.iter().map(|hop| format!("{} {}", hop.event, hop.peer)).collect()
    }

    #[test]
    fn neighbours_share_entries_and_each_keeps_its_own_order() {
        let mut log = TraceLog::new(0);
        for first in 1..=100 {
            log.record_crossing(TraceStep::Received, &one(first), 1);
            log.record_crossing(TraceStep::Forwarded, &one(first), 2);
        }
        assert_eq!(log.entries.len(), 2);
        log.record_crossing(TraceStep::Received, &one(101), 3);
        log.record_crossing(TraceStep::Forwarded, &one(101), 2);
        assert_eq!(steps(&log, 100), ["received 1", "forwarded 2"]);
        assert_eq!(steps(&log, 101), ["received 3", "forwarded 2"]);
        assert_eq!(steps(&log, 102), [""; 0]);
    }

    #[test]
    fn the_oldest_are_forgotten_and_the_log_says_until_when() {
        let mut log = TraceLog::new(0);
        log.capacity = 3;
        for first in 1..=5 {
            log.now = first * 10;
            log.record_crossing(TraceStep::Received, &one(first), 1);
        }
        assert_eq!([2, 3].map(|sequence| steps(&log, sequence).len()), [0, 1]);
        assert_eq!((log.remembered_since, log.totals()["received"]), (21, 5));
        assert_eq!(size_of::<Entry>() * DEFAULT_TRACE_STEPS, 12 << 20);
    }
}
