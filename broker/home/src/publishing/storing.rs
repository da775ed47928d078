//! Puts messages into the queues that take them, within those queues' limits.

use std::collections::BTreeSet;

use spanmq_api::{
    Destination, Error, Kind, Pattern, Reason,
    internal::v1::{Messages, QueueRole, WhenFull, record::Change},
};
use spanmq_store::StoreError;

use crate::{
    Counted, Home,
    effects::{Effect, Turn},
    offsets::{Span, length},
    parcel::{Parcel, runs_by},
    policy::Settings,
    state::remembered,
    trace_step::TraceStep,
};

/// Timers for delayed messages in one queue. Neighbours that are due together share one.
const MAX_RESTS: usize = 1_000_000;
/// Sets the keys that an outbox has taken apart from those that a home has stored. Otherwise a home
/// that knew of both would take a message from an outbox for a repeat of itself.
const OUTBOX_SALT: u128 = u128::from_le_bytes(*b"spanmq outbox 01");

/// Where a parcel goes.
pub struct Target {
    pub queues: Vec<u32>,
    pub is_outbox: bool,
    pub max_bytes: u64,
    pub when_full: WhenFull,
    /// For an outbox, the settings of the queue that it leads to. Of a topic it cannot tell whether
    /// any subscription will take a message.
    pub onward: Option<Settings>,
    dedup_window_ms: u64,
}

impl Target {
    fn name(&self, destination: &Destination) -> String {
        match destination.kind() {
            _ if self.is_outbox => format!("the outbox for {destination}"),
            Kind::Topic => format!("a durable subscription to {destination}"),
            Kind::Queue => destination.to_string(),
        }
    }

    pub fn full(&self, destination: &Destination) -> Error {
        let name = self.name(destination);
        let message = format!("{name} has no room: maxBytes is {}", self.max_bytes);
        Error::new(Reason::DestinationFull, message)
    }

    /// For something of this size that would not fit if all else were gone.
    pub fn too_small(&self, destination: &Destination, what: &str, bytes: u64) -> Error {
        let (name, max_bytes) = match self.onward.filter(|queue| queue.max_bytes < bytes) {
            Some(queue) => (destination.to_string(), queue.max_bytes),
            None => (self.name(destination), self.max_bytes),
        };
        let message =
            format!("{what} of {bytes} bytes can never fit in {name}: maxBytes is {max_bytes}");
        Error::new(Reason::DestinationFull, message)
    }
}

impl Home {
    pub(crate) fn disk_full(&self) -> Error {
        let message = format!("the disk of broker {} is nearly full", self.name());
        Error::new(Reason::DiskFull, message)
    }

    /// The outbox, or else the queue or the durable subscriptions.
    pub(crate) fn target(&mut self, parcel: &Parcel, is_outbox: bool) -> Result<Target, Error> {
        let destination = &parcel.destination;
        let (pattern, settings) =
            (Pattern::from(destination.clone()), self.policy.settings(destination));
        let mut target = Target {
            queues: Vec::new(),
            is_outbox,
            max_bytes: settings.max_bytes,
            when_full: settings.when_full,
            onward: Some(settings).filter(|_| is_outbox && destination.kind() == Kind::Queue),
            dedup_window_ms: settings.dedup_window_ms,
        };
        if target.is_outbox {
            target.max_bytes = self.policy.outbox_bytes.unwrap_or(u64::MAX);
            if target.when_full == WhenFull::DropOldest {
                target.when_full = WhenFull::Block;
            }
        }
        if target.is_outbox || destination.kind() == Kind::Queue {
            let role = if target.is_outbox { QueueRole::Outbox } else { QueueRole::Queue };
            target.queues.push(self.find_or_create(role, &pattern)?);
        } else {
            target.queues = self.state.subscriptions(destination);
            let Messages { only_for, only_pattern, .. } = &parcel.record;
            if !only_for.is_empty() {
                target.queues.retain(|id| self.state.queues[id].is_called(only_for, only_pattern));
            }
        }
        if !target.is_outbox {
            self.check_options(&mut target, parcel, &pattern)?;
        }
        Ok(target)
    }

    pub(crate) fn find_or_create(&mut self, role: QueueRole, name: &Pattern) -> Result<u32, Error> {
        match self.state.find(role, name, "") {
            Some(queue) => Ok(queue),
            None => self.check_queue_limit().map(|()| self.create(role, name, "", ("", 0))),
        }
    }

    fn check_options(
        &mut self,
        target: &mut Target,
        parcel: &Parcel,
        name: &Pattern,
    ) -> Result<(), Error> {
        let facts = || parcel.span().map(|offset| parcel.facts(offset));
        let delayed = facts().any(|facts| facts.due_ms > 0);
        if delayed && parcel.destination.kind() == Kind::Topic {
            target.queues.push(self.find_or_create(QueueRole::Schedule, name)?);
        }
        let what = if delayed
            && target.queues.iter().any(|id| self.state.queues[id].backlog.rests() >= MAX_RESTS)
        {
            "delayed messages"
        } else if !self.has_room_for_keys() && facts().any(|facts| facts.idempotent) {
            "idempotency keys"
        } else {
            return Ok(());
        };
        let message = format!("broker {} holds as many {what} as it can", self.name());
        Err(Error::new(Reason::LimitReached, message))
    }

    fn has_room_for_keys(&self) -> bool {
        !self.state.idempotency_keys.is_full() && self.state.series.has_room_for_duplicates()
    }

    /// What counts toward the limit: the fullest of the queues, or all outboxes together.
    pub(crate) fn held_bytes(&self, target: &Target) -> u64 {
        if target.is_outbox {
            return self.outbox_bytes();
        }
        target.queues.iter().map(|id| self.state.queues[id].backlog.bytes).max().unwrap_or(0)
    }

    /// The first of `span` that would not fit if all else were gone, or its end.
    pub(crate) fn first_too_large(&self, target: &Target, parcel: &Parcel, span: Span) -> u64 {
        let largest = target.onward.map_or(u64::MAX, |queue| queue.max_bytes).min(target.max_bytes);
        if parcel.bytes(&span) <= largest {
            return span.end;
        }
        let is_too_large = |offset: &u64| {
            u64::from(parcel.facts(*offset).bytes) > largest
                && target.queues.iter().any(|id| self.would_add(*id, target, parcel, *offset))
        };
        span.clone().find(is_too_large).unwrap_or(span.end)
    }

    /// The first of `span` that does not fit, or its end.
    pub(crate) fn fitting(&self, target: &Target, parcel: &Parcel, span: Span) -> u64 {
        if target.max_bytes == u64::MAX || span.is_empty() {
            return span.end;
        }
        let ends = target.queues.iter().map(|id| {
            let queue = &self.state.queues[id];
            let mut bytes =
                if target.is_outbox { self.held_bytes(target) } else { queue.backlog.bytes };
            if bytes + parcel.bytes(&span) <= target.max_bytes {
                return span.end;
            }
            let new = |offset: &u64| self.would_add(*id, target, parcel, *offset);
            let overflowing = span.clone().filter(new).find(|offset| {
                bytes += u64::from(parcel.facts(*offset).bytes);
                bytes > target.max_bytes
            });
            overflowing.unwrap_or(span.end)
        });
        ends.min().unwrap_or(span.end)
    }

    /// Whether storing this message would make one of the target's queues grow.
    pub(crate) fn would_add(
        &self,
        queue: u32,
        target: &Target,
        parcel: &Parcel,
        offset: u64,
    ) -> bool {
        self.state.queues[&queue].wants(parcel, offset)
            && !parcel.idempotency_key(offset).is_some_and(|key| self.is_taken(target, key))
    }

    fn is_taken(&self, target: &Target, key: u128) -> bool {
        let is_known = |key| self.state.idempotency_keys.get(key, self.state.uptime_ms).is_some();
        is_known(key) || target.is_outbox && is_known(key ^ OUTBOX_SALT)
    }

    /// Logs messages, but for those whose idempotency key is taken. Returns those.
    pub(crate) fn store(
        &mut self,
        target: &Target,
        parcel: &Parcel,
        span: Span,
    ) -> Result<Vec<Span>, StoreError> {
        let (mut keys, mut duplicates) = (BTreeSet::new(), Vec::new());
        // An outbox that can remember no more leaves the keys to the home, and refuses nothing.
        let has_keys = !target.is_outbox || self.has_room_for_keys();
        let is_new = |offset| {
            let key = parcel.idempotency_key(offset).filter(|_| has_keys);
            key.is_none_or(|key| !self.is_taken(target, key) && keys.insert(key))
        };
        for (run, is_new) in runs_by(span, is_new).collect::<Vec<_>>() {
            let what = if is_new { Counted::Stored } else { Counted::Duplicate };
            self.effects.count(&parcel.destination, what, length(&run));
            if is_new {
                self.log_messages(&target.queues, parcel.part(&run));
                let step = match &target.queues[..] {
                    _ if target.is_outbox => TraceStep::Posted,
                    [] => TraceStep::Numbered,
                    _ => TraceStep::Stored,
                };
                self.after_commit(Effect::Traced(
                    parcel.destination.clone(),
                    step,
                    parcel.ids(&run),
                ));
                let is_topic = parcel.destination.kind() == Kind::Topic && !target.is_outbox;
                if is_topic && parcel.record.only_for.is_empty() {
                    self.fan_out(parcel, run, |due_ms| due_ms == 0);
                }
            } else {
                self.effects.trace(&parcel.destination, TraceStep::Duplicate, parcel.ids(&run));
                duplicates.push(run);
            }
        }
        if !keys.is_empty() {
            let until_ms = self.state.uptime_ms.saturating_add(target.dedup_window_ms);
            let salt = if target.is_outbox { OUTBOX_SALT } else { 0 };
            let keys = keys.into_iter().map(|key| key ^ salt);
            self.record(Change::IdempotencyKeys(remembered(keys, until_ms)));
        }
        if target.when_full == WhenFull::DropOldest {
            for queue in &target.queues {
                self.drop_oldest(*queue, target.max_bytes)?;
            }
        }
        Ok(duplicates)
    }

    /// Logs them once for each stream that these queues read. So the body of a topic message that
    /// no queue takes, and that could never be read back, is not logged.
    pub(crate) fn log_messages(&mut self, queues: &[u32], messages: Messages) {
        let mut readers: Vec<_> = queues.iter().map(|id| (self.queue(*id).stream(), *id)).collect();
        readers.sort_unstable();
        for readers in readers.chunk_by(|a, b| a.0 == b.0) {
            let (stream, first) = readers[0];
            let listed = readers.iter().filter(|_| readers.len() > 1 || first != stream);
            self.record(Change::Messages(Messages {
                stream,
                first_offset: self.state.streams.end(stream),
                queues: listed.map(|(_, id)| *id).collect(),
                ..messages.clone()
            }));
            if let Some(target) = self.queue(first).desk.bound_for {
                self.moves.stored_for(target, messages.packed.len());
            }
        }
        for queue in queues {
            self.queue(*queue).desk.used_at_ms = self.now_ms;
            self.stirred.insert(*queue);
        }
    }

    /// To the live subscribers, once the log has committed.
    pub(crate) fn fan_out(&mut self, parcel: &Parcel, span: Span, is_due: impl Fn(u64) -> bool) {
        let wall_ms = self.wall_ms();
        let goes = |offset| {
            let facts = parcel.facts(offset);
            is_due(facts.due_ms) && wall_ms < facts.expires_ms
        };
        for (run, _) in runs_by(span, goes).filter(|(_, goes)| *goes) {
            let turn = Turn::FanOut(parcel.publication(&run));
            self.after_commit(Effect::InTurn(parcel.destination.clone(), turn));
        }
    }
}
