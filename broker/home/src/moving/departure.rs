//! A source's side of one handover.
//!
//! It copies in passes over the streams, each from where the last one ended, and keeps nothing of
//! its own on disk: a new session asks the target how far it has got.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use prost::Message;
use spanmq_api::{
    Destination, Kind,
    internal::v1::{
        Alias, Custody, Departing, Handover, Messages, QueueCreated, QueueRole, QueueState,
        Release, Transfer, Transferred, envelope::Body, record::Change,
    },
};
use spanmq_store::StoreError;

use super::records::Unsent;
use crate::{
    Home, Output, Timer, delivery::messages::TRACED_BYTES, effects::Effect, parcel::Parcel,
    trace_step::TraceStep,
};

/// Half of a lane's credit, so that deliveries pass the copy.
const WINDOW_BYTES: usize = 1 << 20;
const TRANSFER_BYTES: usize = 256 << 10;
/// The most that is read for one transfer, of a stream that also has what stays.
const SCAN_BYTES: usize = 4 << 20;
/// A pass that copies no more than this leaves little for the pause.
const CAUGHT_UP_BYTES: usize = 16 << 20;
/// A queue's state travels in one piece. This is half of what a channel takes, so that it may grow.
const MAX_STATE_BYTES: usize = 32 << 20;
const RETRY_MS: u64 = 200;
/// A target that is silent for this long holds back no producer.
const STALLED_MS: u64 = 1_000;
/// How often the target is told what it can drop, while the move waits for other handovers.
const RESTATE_MS: u64 = 5_000;

pub struct Departure {
    /// Zero if only the records go.
    generation: u64,
    session: Option<Session>,
    obstacle: String,
    resume_ms: u64,
    /// The target has all the records of a departure that has nothing else.
    pub is_done: bool,
}

struct Session {
    id: u64,
    /// The size of each transfer that has no answer yet.
    unanswered: VecDeque<usize>,
    answered_ms: u64,
    /// Where each stream goes on. Unknown until the first answer.
    copied: Option<BTreeMap<u32, u64>>,
    introduced: BTreeSet<u32>,
    /// Queues that have been sent messages since their state was.
    changed: BTreeSet<u32>,
    records: Unsent,
    pass: Option<Pass>,
    next_pass_ms: u64,
    next_restate_ms: u64,
    was_short: bool,
    /// What producers may still store before they wait for the copy.
    allowance: i64,
    has_released: bool,
}

struct Pass {
    streams: Vec<u32>,
    /// The source had stopped serving when it began.
    is_last: bool,
    restates: bool,
    /// Queues whose stream has been copied to its end in this pass.
    to_restate: Vec<u32>,
    origins: BTreeMap<u32, Vec<Alias>>,
    bytes: usize,
    bytes_left: u64,
}

impl Departure {
    pub fn new(generation: u64) -> Self {
        Self { generation, session: None, obstacle: String::new(), resume_ms: 0, is_done: false }
    }

    pub fn break_off(&mut self, obstacle: String, resume_ms: u64) {
        (self.session, self.obstacle, self.resume_ms) = (None, obstacle, resume_ms);
    }

    pub fn note(&mut self, change: &Change) {
        self.session.iter_mut().for_each(|session| session.records.note(change));
    }

    pub fn stored(&mut self, bytes: usize) {
        self.session.iter_mut().for_each(|session| session.allowance -= bytes as i64);
    }
}

impl Session {
    fn new(id: u64, now_ms: u64) -> Self {
        Self {
            id,
            unanswered: VecDeque::new(),
            answered_ms: now_ms,
            copied: None,
            introduced: BTreeSet::new(),
            changed: BTreeSet::new(),
            records: Unsent::all(),
            pass: None,
            next_pass_ms: 0,
            next_restate_ms: now_ms + RESTATE_MS,
            was_short: false,
            allowance: CAUGHT_UP_BYTES as i64,
            has_released: false,
        }
    }

    fn is_caught_up(&self) -> bool {
        self.was_short && self.pass.as_ref().is_none_or(|pass| pass.bytes <= CAUGHT_UP_BYTES)
    }

    fn next_offset(&self, stream: u32) -> u64 {
        self.copied.as_ref().and_then(|copied| copied.get(&stream)).copied().unwrap_or(0)
    }
}

impl Home {
    /// Keeps a departure for each target that this home has, and no other.
    pub(super) fn plan_departures(&mut self) {
        let (me, pending) = (self.policy.me, &self.state.ownership.pending);
        let (generation, handovers) = match &self.policy.next {
            Some(next) => (next.said.generation, &next.said.handovers),
            None => (self.policy.generation(), pending),
        };
        let targets = handovers.iter().filter(|it| it.source == me).map(|it| it.target);
        let (targets, generation) = match (BTreeSet::from_iter(targets), self.heirs()) {
            (targets, Some(heirs)) if targets.is_empty() => (heirs, 0),
            (targets, _) => (targets, generation),
        };
        let departures = &mut self.moves.departures;
        departures.retain(|target, it| targets.contains(target) && it.generation == generation);
        for target in targets {
            departures.entry(target).or_insert_with(|| Departure::new(generation));
        }
    }

    /// Whether producers must wait, since the copy would otherwise never catch up with them.
    pub(crate) fn outruns_copy(&self, destination: &Destination) -> bool {
        let Some(next) = &self.policy.next else { return false };
        let departure = self.moves.departures.get(&next.to.home_of(destination));
        departure.and_then(|it| it.session.as_ref()).is_some_and(|session| {
            session.allowance < 0 && self.now_ms < session.answered_ms + STALLED_MS
        })
    }

    fn bound_for(&self, target: u32) -> Vec<u32> {
        let bound = self.state.queues.iter().filter(|(_, it)| it.desk.bound_for == Some(target));
        bound.map(|(id, _)| *id).collect()
    }

    fn streams_of(&self, queues: &[u32]) -> BTreeSet<u32> {
        queues.iter().map(|id| self.state.queues[id].stream()).collect()
    }

    /// What the queues hold, and about how much of that has not been sent.
    fn bytes_left(&self, queues: &[u32], session: Option<&Session>) -> (u64, u64) {
        let bytes = queues.iter().map(|id| self.state.queues[id].backlog.bytes).sum();
        let left = |stream| {
            self.state.streams.bytes_from(stream, session.map_or(0, |it| it.next_offset(stream)))
        };
        (bytes, self.streams_of(queues).into_iter().map(left).sum::<u64>().min(bytes))
    }

    pub(super) fn departing(&self) -> Vec<Departing> {
        let describe = |(&target, departure): (&u32, &Departure)| {
            let session = departure.session.as_ref();
            let queues = self.bound_for(target);
            let (bytes, bytes_left) = self.bytes_left(&queues, session);
            let mut queues = queues.iter().map(|id| &self.state.queues[id]);
            let too_long = queues.find(|queue| queue.backlog.state_bytes() > MAX_STATE_BYTES);
            let is_caught_up = departure.is_done || session.is_some_and(Session::is_caught_up);
            Departing {
                generation: departure.generation,
                target,
                caught_up: is_caught_up && too_long.is_none(),
                obstacle: too_long.map_or(departure.obstacle.clone(), |queue| {
                    format!("{} has too many messages to hand over; drain some", queue.pattern)
                }),
                bytes,
                bytes_left,
            }
        };
        self.moves.departures.iter().map(describe).collect()
    }

    pub(super) fn go_on_departing(
        &mut self,
        target: u32,
        out: &mut dyn Output,
    ) -> Result<(), StoreError> {
        let Some(departure) = self.moves.departures.get_mut(&target) else { return Ok(()) };
        if departure.is_done
            || self.now_ms < departure.resume_ms
            || !self.open_peers.contains(&target)
        {
            return Ok(());
        }
        let generation = departure.generation;
        let mut session = departure.session.take().unwrap_or_else(|| {
            self.moves.last_session += 1;
            Session::new(self.moves.last_session, self.now_ms)
        });
        while out.has_room(target) && session.unanswered.iter().sum::<usize>() < WINDOW_BYTES {
            let mut transfer = Transfer { generation, session: session.id, ..Transfer::default() };
            let goes_on = match session.copied {
                None if session.unanswered.is_empty() => {
                    transfer.begins = true;
                    false
                }
                Some(_) if !session.has_released => {
                    self.fill(target, &mut session, &mut transfer)?
                }
                _ => break,
            };
            let is_empty = transfer.messages.is_empty() && transfer.states.is_empty();
            if !is_empty || transfer.begins || transfer.records.is_some() || session.has_released {
                session.unanswered.push_back(transfer.encoded_len());
                // So the target never has what a crash could still undo here.
                self.after_commit(Effect::Send(target, Body::Transfer(transfer.into())));
            }
            if is_empty || !goes_on {
                if goes_on {
                    self.timers.advance(Timer::Moving, self.now_ms);
                }
                break;
            }
        }
        self.moves.departures.entry(target).and_modify(|it| it.session = Some(session));
        Ok(())
    }

    /// Puts what is next into a transfer. False if nothing more is due for now.
    fn fill(
        &mut self,
        target: u32,
        session: &mut Session,
        transfer: &mut Transfer,
    ) -> Result<bool, StoreError> {
        let has_stopped = transfer.generation == 0 || self.is_pending(self.policy.me, target);
        let is_merging = || self.state.queues.values().any(|queue| queue.created.displaced);
        let is_due = match &session.pass {
            Some(pass) => has_stopped && !pass.is_last,
            None => has_stopped || self.now_ms >= session.next_pass_ms,
        };
        if is_due && !is_merging() {
            let queues = if transfer.generation == 0 { Vec::new() } else { self.bound_for(target) };
            self.begin_pass(session, &queues, has_stopped);
        } else if is_due {
            return Ok(false);
        }
        let Some(mut pass) = session.pass.take() else { return Ok(false) };
        transfer.bytes_left = pass.bytes_left.saturating_sub(pass.bytes as u64);
        if self.copy(target, session, &mut pass, transfer)? {
            session.pass = Some(pass);
            return Ok(true);
        }
        // A last message that is still to fan out here must not be passed by the target's first.
        let is_fanning_out = self
            .effects
            .busy_topics()
            .any(|topic| !self.serves(topic) && self.policy.home_of(topic) == target);
        if pass.is_last && is_fanning_out {
            session.pass = Some(pass);
            return Ok(false);
        }
        let records = session.records.take(&self.state);
        let count = records.series.len() + records.idempotency_keys.len() + records.commits.len();
        transfer.records = (count > 0).then_some(records);
        if !session.records.is_caught_up() {
            session.pass = Some(pass);
            return Ok(true);
        }
        session.was_short = pass.bytes <= CAUGHT_UP_BYTES;
        session.next_pass_ms =
            self.now_ms + if session.was_short { self.scan_pause_ms() } else { 0 };
        session.has_released = pass.is_last;
        transfer.release = pass.is_last.then(|| Release { behind: self.destinations_behind() });
        Ok(false)
    }

    fn begin_pass(&self, session: &mut Session, queues: &[u32], is_last: bool) {
        let restates = is_last || self.now_ms >= session.next_restate_ms;
        if restates {
            session.next_restate_ms = self.now_ms + RESTATE_MS;
        }
        if session.was_short {
            session.allowance = CAUGHT_UP_BYTES as i64;
        }
        session.pass = Some(Pass {
            streams: self.streams_of(queues).into_iter().collect(),
            is_last,
            restates,
            to_restate: Vec::new(),
            origins: if is_last { self.origins(queues) } else { BTreeMap::new() },
            bytes: 0,
            bytes_left: self.bytes_left(queues, Some(session)).1,
        });
    }

    /// Adds messages and states. False once the pass has none left.
    fn copy(
        &mut self,
        target: u32,
        session: &mut Session,
        pass: &mut Pass,
        transfer: &mut Transfer,
    ) -> Result<bool, StoreError> {
        let (mut bytes, mut scanned) = (0, 0);
        while bytes < TRANSFER_BYTES && scanned < SCAN_BYTES {
            if let Some(id) = pass.to_restate.pop() {
                if let Some(state) = self.state_of(id, session, pass) {
                    self.introduce(id, session, transfer);
                    bytes += state.encoded_len();
                    transfer.states.push(state);
                }
                continue;
            }
            // A target takes a transfer's messages before its states.
            let Some(&stream) = pass.streams.last() else { return Ok(false) };
            let from = session.next_offset(stream);
            let Some(parcel) = self.state.streams.next_parcel(&self.log, stream, from)? else {
                pass.streams.pop();
                let is_bound = |id: &u32| self.state.queues[id].desk.bound_for == Some(target);
                if pass.restates {
                    pass.to_restate.extend(self.state.readers(stream).filter(is_bound));
                }
                continue;
            };
            scanned += parcel.weight();
            session.copied.get_or_insert_default().insert(stream, parcel.span().end);
            if let Some(messages) = self.part_for(target, stream, &parcel, from) {
                for id in &messages.queues {
                    self.introduce(*id, session, transfer);
                    session.changed.insert(*id);
                }
                bytes += messages.encoded_len();
                pass.bytes += messages.packed.len();
                transfer.messages.push(messages);
            }
        }
        Ok(true)
    }

    /// As much of a record, from this offset on, as the queues that go to `target` still have.
    fn part_for(
        &mut self,
        target: u32,
        stream: u32,
        parcel: &Parcel,
        from: u64,
    ) -> Option<Messages> {
        let to = &parcel.destination;
        let mut queues = match to.kind() {
            Kind::Queue => vec![stream],
            Kind::Topic => self.state.subscriptions(to),
        };
        queues.extend(self.state.find(QueueRole::Schedule, &to.clone().into(), ""));
        let (span, mut start) = (from.max(parcel.span().start)..parcel.span().end, u64::MAX);
        queues.retain(|id| {
            let queue = self.state.queues.get(id);
            let queue =
                queue.filter(|it| it.stream() == stream && it.desk.bound_for == Some(target));
            let first = queue.and_then(|queue| queue.backlog.live.first(span.clone()));
            start = start.min(first.unwrap_or(u64::MAX));
            first.is_some()
        });
        (!queues.is_empty()).then(|| Messages { stream, queues, ..parcel.part(&(start..span.end)) })
    }

    fn introduce(&self, id: u32, session: &mut Session, transfer: &mut Transfer) {
        if session.introduced.insert(id) {
            let queue = &self.state.queues[&id];
            transfer.created.push(QueueCreated { stream: queue.stream(), ..queue.created.clone() });
        }
    }

    fn state_of(&self, id: u32, session: &mut Session, pass: &mut Pass) -> Option<QueueState> {
        let queue = self.state.queues.get(&id)?;
        // It may have been given more since its stream was copied, if it is still served.
        let is_copied = queue.backlog.live.end() <= session.next_offset(queue.stream());
        let fits = queue.backlog.state_bytes() <= MAX_STATE_BYTES;
        let is_due = pass.is_last || is_copied && fits && session.changed.remove(&id);
        if !is_due {
            return None;
        }
        let custody = pass.is_last.then(|| Custody {
            aliases: pass.origins.remove(&id).unwrap_or_default(),
            next_offset: self.state.streams.end(queue.stream()),
            ..queue.desk.custody.as_deref().cloned().unwrap_or_default()
        });
        Some(QueueState { saved: Some(queue.save()), custody })
    }

    pub(crate) fn transferred(&mut self, target: u32, answer: Transferred) {
        let Some(departure) = self.moves.departures.get_mut(&target) else { return };
        let Some(session) = departure.session.as_mut().filter(|it| it.id == answer.session) else {
            return;
        };
        if let Some(obstacle) = answer.obstacle {
            return departure.break_off(obstacle, self.now_ms + RETRY_MS);
        }
        // Producers get half of the copy's pace, so that it gains on them.
        session.allowance += session.unanswered.pop_front().unwrap_or(0) as i64 / 2;
        session.answered_ms = self.now_ms;
        if session.copied.is_some() {
            departure.obstacle.clear();
        }
        session.copied.get_or_insert(answer.copied);
        if answer.taken && departure.generation == 0 {
            (departure.session, departure.is_done) = (None, true);
        } else if answer.taken && self.is_pending(self.policy.me, target) {
            self.let_go(target);
        }
    }

    fn let_go(&mut self, target: u32) {
        let mut budget = TRACED_BYTES;
        for (id, origins) in self.origins(&self.bound_for(target)) {
            self.trace_unheld(id, TraceStep::Moved, &mut budget);
            self.log_aliases(&origins, 0);
            self.record(Change::Deleted(id));
        }
        let handover = Handover { source: self.policy.me, target };
        self.own(|ownership| ownership.pending.retain(|it| *it != handover));
        self.plan_departures();
    }
}
