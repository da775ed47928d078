//! A broker's latest steps, for `spanmq trace`. A batch of messages costs one entry, and one more
//! for each that has its sender's own ID.

use std::collections::{BTreeMap, VecDeque};

use spanmq_api::{
    Destination, Error,
    checks::invalid,
    internal::v1::{Ids, Traced},
    limits::MAX_HEADER_BYTES,
    message_id,
    packed::{self, bare_id},
    parse_message_id, timestamp,
    v1::{Client, Hop, TraceRequest},
};
use spanmq_home::{clock_step::ClockStep, trace_step::TraceStep};
use xxhash_rust::xxh3::xxh3_64;

use crate::{io::ClientId, plan::BrokerId, recent::Recent};

/// How many entries a broker keeps, unless it is told otherwise. They take 12 MiB.
pub const DEFAULT_TRACE_STEPS: usize = 1 << 18;
/// How far back a new step looks for an entry that it can extend.
const JOINED_WITHIN: usize = 6;
const NAMED_DESTINATIONS: usize = 4_096;
const NAMED_CLIENTS: usize = 2_048;
/// The most messages that are named for one sender's ID.
pub(crate) const MAX_IDS: usize = 16;
/// The most hops that one broker gives for a message.
const MAX_HOPS: usize = 1_000;
const STEPS: usize = TraceStep::Dropped as usize + 1;

pub fn check(request: &TraceRequest) -> Result<(), Error> {
    match request.sender_id.len() {
        0 => parse_message_id(&request.id).map(drop),
        _ if !request.id.is_empty() => Err(invalid("a trace takes an id or a sender_id, not both")),
        1..=MAX_HEADER_BYTES => Ok(()),
        _ => Err(invalid(format!("a sender_id has at most {MAX_HEADER_BYTES} bytes"))),
    }
}

struct Entry {
    time_ms: u64,
    ids: Ids,
    subject: u64,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Its subject is a broker, a client or the hash of a destination, as the step has it.
    Step(TraceStep),
    /// Its subject is the hash of the ID that one message's sender gave it.
    SenderId,
    /// Its subject is the producer of the messages' next step, which publishes them.
    Producer,
    /// Its subject is a subscriber behind a sidecar that is yet to be handed the messages.
    Member,
}

/// What is kept of a client that has a client ID, also after it has gone.
struct KnownClient {
    protocol: String,
    client_id: String,
    /// Its own, or else its sidecar's.
    stream: ClientId,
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
    clients: Recent<ClientId, Option<KnownClient>, NAMED_CLIENTS>,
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
        let hash = xxh3_64(destination.as_whole().as_bytes());
        if self.destinations.fresh(&hash).is_none() {
            self.destinations.touch(&hash).get_or_insert_with(|| destination.whole());
        }
        self.push(step, ids, hash);
    }

    /// Records a step with its subject, which for a delivery is the consumer.
    pub fn push(&mut self, step: TraceStep, ids: Ids, subject: u64) {
        self.totals[step as usize].get_or_insert((step, 0)).1 += u64::from(ids.count);
        self.add(Kind::Step(step), ids, subject);
    }

    /// Notes the IDs that their sender gave to these packed messages.
    pub fn note_sender_ids(&mut self, ids: Ids, packed: &[u8]) {
        for (item, number) in packed::items(packed).zip(0..ids.count) {
            if let Some(id) = packed::sender_id(item) {
                let one = Ids { first: ids.first.wrapping_add(number.into()), count: 1, ..ids };
                self.add(Kind::SenderId, one, xxh3_64(bare_id(&id).as_bytes()));
            }
        }
    }

    /// Keeps a client's protocol and client ID for its hops. False if it has no client ID.
    pub fn note_client(&mut self, (stream, client): (ClientId, ClientId), info: &Client) -> bool {
        let Client { protocol, client_id, .. } = info;
        if !client_id.is_empty() {
            let known =
                || KnownClient { protocol: protocol.clone(), client_id: client_id.clone(), stream };
            self.clients.touch(&client).get_or_insert_with(known);
        }
        !client_id.is_empty()
    }

    /// Notes who is about to publish these messages.
    pub fn note_producer(&mut self, ids: Ids, client: ClientId, info: &Client) {
        if self.note_client((client, client), info) {
            self.add(Kind::Producer, ids, client);
        }
    }

    /// Notes for which member of a merged stream these messages are.
    pub fn note_member(&mut self, ids: Ids, (stream, member): (ClientId, ClientId), info: &Client) {
        if self.note_client((stream, member), info) {
            self.add(Kind::Member, ids, member);
        }
    }

    fn add(&mut self, kind: Kind, ids: Ids, subject: u64) {
        let time_ms = self.now;
        for earlier in self.entries.iter_mut().rev().take(JOINED_WITHIN) {
            // Joining one before an earlier step of these messages would turn the two round.
            if earlier.time_ms != time_ms || overlap(&earlier.ids, &ids) {
                break;
            }
            if (earlier.kind, earlier.subject, earlier.ids.series) == (kind, subject, ids.series)
                && earlier.ids.members | ids.members == 0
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
            self.entries.push_back(Entry { time_ms, ids, subject, kind });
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
        let known = |client| self.clients.get(&client).and_then(Option::as_ref);
        let of = |client, hop| match known(client) {
            Some(KnownClient { protocol, client_id, .. }) => {
                Hop { protocol: protocol.clone(), client_id: client_id.clone(), ..hop }
            }
            None => hop,
        };
        let to = |client, hop| of(client, Hop { consumer: id_of(client), ..hop });
        let (mut hops, mut producer, mut members) = (Vec::new(), None, Vec::new());
        let mut found = self.entries.iter().filter(|entry| entry.ids.contains(series, sequence));
        while hops.len() < MAX_HOPS
            && let Some(&Entry { time_ms, subject, kind, .. }) = found.next()
        {
            let Kind::Step(step) = kind else {
                producer = producer.or((kind == Kind::Producer).then_some(subject));
                members.extend(
                    known(subject).filter(|_| kind == Kind::Member).map(|it| (it.stream, subject)),
                );
                continue;
            };
            let (event, detail) = step.words();
            let (event, detail, time) = (event.into(), detail.into(), Some(timestamp(time_ms)));
            let hop = Hop { event, detail, time, ..Hop::default() };
            match step {
                TraceStep::Forwarded | TraceStep::Received => {
                    hops.push(Hop { peer: name_of(subject as BrokerId), ..hop });
                }
                TraceStep::Delivered => hops.push(to(subject, hop)),
                TraceStep::HandedToSidecar => {
                    let before = hops.len();
                    let own = members.extract_if(.., |(stream, _)| *stream == subject);
                    hops.extend(own.map(|(_, member)| to(member, hop.clone())));
                    hops.extend((hops.len() == before).then_some(hop));
                }
                _ => {
                    let destination = self.destinations.get(&subject).and_then(Option::as_ref);
                    let destination = destination.map(ToString::to_string).unwrap_or_default();
                    let hop = Hop { destination, ..hop };
                    hops.push(match producer.take() {
                        Some(producer) => of(producer, hop),
                        None => hop,
                    });
                }
            }
        }
        let omitted = hops.drain(hops.len().min(MAX_HOPS)..).count()
            + found.filter(|entry| matches!(entry.kind, Kind::Step(_))).count();
        let remembered_since = Some(timestamp(self.remembered_since));
        Traced { hops, omitted: omitted as u64, remembered_since, ids: Vec::new() }
    }

    /// The latest messages that were published here with this ID of their sender's.
    pub fn look_up(&self, sender_id: &str, clock_step: ClockStep) -> Traced {
        let wanted = (Kind::SenderId, xxh3_64(bare_id(sender_id).as_bytes()));
        let entries = self.entries.iter().rev().filter(|it| (it.kind, it.subject) == wanted);
        let mut found = entries.flat_map(|&Entry { ids, .. }| {
            (0..ids.count).rev().map(move |it| (ids.series, ids.first.wrapping_add(it.into())))
        });
        Traced {
            ids: found.by_ref().take(MAX_IDS).map(|(series, it)| message_id(series, it)).collect(),
            omitted: found.count() as u64,
            remembered_since: Some(timestamp(clock_step.wall_ms(self.remembered_since))),
            hops: Vec::new(),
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
            TraceStep::Removed,
        ];
        let mut totals = BTreeMap::from(watched.map(|step| (step.words().0, 0)));
        for (step, messages) in self.totals.iter().flatten() {
            *totals.entry(step.words().0).or_default() += messages;
        }
        totals
    }
}

fn overlap(a: &Ids, b: &Ids) -> bool {
    let reaches = |a: &Ids, b: &Ids| b.first.wrapping_sub(a.first) < a.reach().into();
    a.series == b.series && (reaches(a, b) || reaches(b, a))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one(first: u64) -> [Ids; 1] {
        [Ids::consecutive(7, first, 1)]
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
