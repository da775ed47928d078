//! Puts messages into the queues that take them, within those queues' limits.

use std::collections::BTreeSet;

use spanmq_api::{
    Error, Kind, Pattern, Reason, byte_size,
    internal::v1::{Messages, QueueRole, WhenFull, record::Change},
};
use spanmq_store::StoreResult;

use crate::{
    archiving::recall::OUTBOX_SALT,
    batch::IndexedBatch,
    context::Context,
    delivery::Delivery,
    disk_share,
    effects::Counted,
    fan_out, messages,
    offsets::{Offsets, Span, length, runs_by},
    outbox,
    policy::Settings,
    queues::find_or_create,
    retained,
    state::remembered,
    trace_step::TraceStep,
};

/// Timers for delayed messages in one queue. Neighbours that are due together share one.
const MAX_DELAYS: usize = 1_000_000;
/// While memory is short, a queue with a backlog this long takes no more. Those that flow go on.
const LONG_BACKLOG: u64 = 1_024;

/// A batch with the queues that are to take it: its queue, its durable subscriptions, or an outbox.
pub struct Target<'a> {
    pub batch: &'a IndexedBatch,
    pub queues: Vec<u32>,
    /// The store that retains the batch. The limits of `queues` do not apply to it.
    store: Option<u32>,
    pub is_outbox: bool,
    pub max_bytes: u64,
    pub when_full: WhenFull,
    /// For an outbox, the settings of the queue that it leads to. For a topic an outbox cannot
    /// tell whether any subscription will take a message.
    pub onward: Option<Settings>,
    dedup_window_ms: u64,
}

impl<'a> Target<'a> {
    /// Finds or makes the queues for a batch.
    pub fn new(cx: &mut Context, batch: &'a IndexedBatch, is_outbox: bool) -> Result<Self, Error> {
        let to = &batch.destination;
        let (name, settings) = (Pattern::from(to.clone()), cx.policy.settings(to));
        let Settings { mut max_bytes, mut when_full, dedup_window_ms, .. } = settings;
        let mut queues = match to.kind() {
            _ if is_outbox => vec![find_or_create(cx, QueueRole::Outbox, &name)?],
            Kind::Queue => vec![find_or_create(cx, QueueRole::Queue, &name)?],
            // It comes to a home only to be retained.
            Kind::Topic if !batch.is_for_durables() => Vec::new(),
            Kind::Topic => cx.state.subscriptions(to),
        };
        if is_outbox {
            max_bytes = cx.policy.outbox_bytes.unwrap_or(u64::MAX);
            if when_full == WhenFull::DropOldest {
                when_full = WhenFull::Block;
            }
        } else {
            let Messages { only_for, only_pattern, .. } = &batch.record;
            if to.kind() == Kind::Topic && !only_for.is_empty() {
                queues.retain(|id| cx.state.queues[id].is_called(only_for, only_pattern));
            }
            let infos = || batch.span().map(|offset| batch.info(offset));
            let delayed = infos().any(|info| info.due_ms > 0);
            if delayed && to.kind() == Kind::Topic {
                queues.push(find_or_create(cx, QueueRole::Schedule, &name)?);
            }
            let is_full = |id| cx.state.queues[id].backlog.delay_count() >= MAX_DELAYS;
            if delayed && queues.iter().any(is_full) {
                return Err(cx.limit_reached("holds as many delayed messages as it can"));
            }
        }
        let onward = Some(settings).filter(|_| is_outbox && to.kind() == Kind::Queue);
        let is_retained = !is_outbox && batch.record.only_for.is_empty();
        let mut store = is_retained.then(|| retained::store_for(cx, to)).flatten();
        if is_retained
            && store.is_none()
            && batch.span().any(|it| batch.info(it).asks_to_be_retained)
        {
            store = retained::store_on_request(cx, to);
        }
        if let Some(store) = store {
            if disk_share::is_exceeded_by(cx, &cx.state.queues[&store]) {
                let what = format!("what is retained of {}", cx.state.queues[&store].pattern);
                return Err(disk_share::refusal(cx, &what));
            }
            if cx.state.queues[&store].backlog.live.len() >= LONG_BACKLOG {
                retained::check_memory(cx, store, to)?;
            }
        }
        let target =
            Self { batch, queues, store, is_outbox, max_bytes, when_full, onward, dedup_window_ms };
        if target.queues.iter().any(|id| disk_share::is_exceeded_by(cx, &cx.state.queues[id])) {
            return Err(disk_share::refusal(cx, &target.name()));
        }
        let is_long = |id| cx.state.queues[id].backlog.live.len() >= LONG_BACKLOG;
        if !cx.memory.has_room_for_queues && target.queues.iter().any(is_long) {
            return Err(cx.out_of_memory(&format!("a longer backlog in {}", target.name())));
        }
        Ok(target)
    }

    fn name(&self) -> String {
        let destination = &self.batch.destination;
        match destination.kind() {
            _ if self.is_outbox => format!("the outbox for {}", destination.title()),
            Kind::Topic => format!("a durable subscription to {destination}"),
            Kind::Queue => destination.title(),
        }
    }

    /// How a sentence names a queue's limit.
    fn limit(&self, is_outbox: bool) -> &'static str {
        let is_share = !is_outbox && self.batch.destination.partition().is_some();
        if is_share { "its share of maxBytes" } else { "maxBytes" }
    }

    pub fn full(&self) -> Error {
        let message = format!(
            "{} has no room: {} is {}",
            self.name(),
            self.limit(self.is_outbox),
            self.max_bytes
        );
        Error::new(Reason::DestinationFull, message)
    }

    /// The error for something of this size that would not fit if all else were gone.
    pub fn too_small(&self, what: &str, bytes: u64) -> Error {
        let (name, limit, max) = match self.onward.filter(|queue| queue.max_bytes < bytes) {
            Some(queue) => (self.batch.destination.title(), self.limit(false), queue.max_bytes),
            None => (self.name(), self.limit(self.is_outbox), self.max_bytes),
        };
        let message = format!("{what} of {bytes} bytes can never fit in {name}: {limit} is {max}");
        Error::new(Reason::DestinationFull, message)
    }

    /// What counts toward the limit of one of the queues. All outboxes count together.
    pub fn held_bytes(&self, cx: &Context, id: u32) -> u64 {
        if self.is_outbox { outbox::total_bytes(cx) } else { cx.state.queues[&id].backlog.bytes }
    }

    /// How many bytes storing a message would add to one of the queues.
    pub fn added_bytes(&self, cx: &Context, id: u32, offset: u64) -> u64 {
        let is_added = cx.state.queues[&id].wants(self.batch, offset)
            && !self.batch.idempotency_key(offset).is_some_and(|key| self.is_taken(cx, key));
        if is_added { self.batch.info(offset).bytes.into() } else { 0 }
    }

    fn is_taken(&self, cx: &Context, key: u128) -> bool {
        let is_known = |key| cx.state.idempotency_keys.get(key, cx.state.uptime_ms).is_some();
        is_known(key) || self.is_outbox && is_known(key ^ OUTBOX_SALT)
    }

    /// The first of `span` that would not fit if all else were gone.
    pub fn first_too_large(&self, cx: &Context, mut span: Span) -> Option<u64> {
        let largest = self.onward.map_or(u64::MAX, |queue| queue.max_bytes).min(self.max_bytes);
        if self.batch.bytes(&span) <= largest {
            return None;
        }
        span.find(|at| {
            u64::from(self.batch.info(*at).bytes) > largest
                && self.queues.iter().any(|id| self.added_bytes(cx, *id, *at) > 0)
        })
    }

    /// The first of `span` that does not fit beside what the queues hold.
    pub fn first_without_room(&self, cx: &Context, span: Span) -> Option<u64> {
        if self.max_bytes == u64::MAX || self.when_full == WhenFull::DropOldest {
            return None;
        }
        let first_in = |id: &u32| {
            let mut bytes = self.held_bytes(cx, *id);
            if bytes + self.batch.bytes(&span) <= self.max_bytes {
                return None;
            }
            span.clone().find(|offset| {
                let added = self.added_bytes(cx, *id, *offset);
                bytes += added;
                added > 0 && bytes > self.max_bytes
            })
        };
        self.queues.iter().filter_map(first_in).min()
    }

    /// The first of `span` that its account's quota has no room for, and the error. `before` is what
    /// the account is adding elsewhere, and has this added to it.
    pub fn first_over_quota(
        &self,
        cx: &Context,
        mut span: Span,
        before: &mut u64,
    ) -> Option<(u64, Error)> {
        let account = &self.batch.record.account;
        let limit = cx.policy.access.as_ref()?.stored_bytes_limit(account)?;
        let stored = cx.state.streams.owners().bytes_of(account);
        let first = span.find(|at| {
            let takers = self.queues.iter().chain(&self.store);
            let added = takers.map(|id| self.added_bytes(cx, *id, *at)).max().unwrap_or(0);
            *before += added;
            added > 0 && stored + *before > limit
        })?;
        let why = format!(
            "stores {} that {account} has published, and in spec.access its limits.storedBytes is {}",
            byte_size(stored),
            byte_size(limit)
        );
        Some((first, cx.limit_reached(&why)))
    }

    /// Logs messages, but for those whose idempotency key is taken. Returns those.
    pub fn store(
        &self,
        cx: &mut Context,
        delivery: &mut Delivery,
        span: Span,
    ) -> StoreResult<Vec<Span>> {
        let (batch, mut keys, mut duplicates) = (self.batch, BTreeSet::new(), Vec::new());
        // An outbox that can remember no more leaves the keys to the home, and refuses nothing.
        let has_keys = !self.is_outbox || cx.memory.has_room_for_repeats;
        let is_new = |offset| {
            let key = batch.idempotency_key(offset).filter(|_| has_keys);
            key.is_none_or(|key| !self.is_taken(cx, key) && keys.insert(key))
        };
        for (run, is_new) in runs_by(span, is_new).collect::<Vec<_>>() {
            if is_new {
                self.store_new(cx, run);
            } else {
                note_duplicates(cx, batch, &run);
                duplicates.push(run);
            }
        }
        if !keys.is_empty() {
            let until_ms = cx.state.uptime_ms.saturating_add(self.dedup_window_ms);
            let salt = if self.is_outbox { OUTBOX_SALT } else { 0 };
            let keys = keys.into_iter().map(|key| key ^ salt);
            cx.record(Change::IdempotencyKeys(remembered(keys, until_ms)));
        }
        for id in self.queues.iter().filter(|_| self.when_full == WhenFull::DropOldest) {
            delivery.queue(cx, *id).drop_oldest(self.max_bytes)?;
        }
        Ok(duplicates)
    }

    fn store_new(&self, cx: &mut Context, run: Span) {
        let Self { batch, is_outbox, .. } = *self;
        cx.effects.count(&batch.destination, Counted::Stored, length(&run));
        // A delayed message is retained once it is due.
        let takes_all = self.store.is_some_and(|it| !cx.queue(it).created.is_on_request);
        let store = |offset| {
            let info = batch.info(offset);
            self.store.filter(|_| info.due_ms == 0 && (takes_all || info.asks_to_be_retained))
        };
        match self.store {
            None => messages::append(cx, &self.queues, batch.part(&run)),
            Some(_) => runs_by(run.clone(), store).for_each(|(run, store)| match store {
                Some(store) => retained::append(cx, store, &self.queues, batch.part(&run)),
                None => messages::append(cx, &self.queues, batch.part(&run)),
            }),
        }
        let step = match &self.queues[..] {
            _ if is_outbox => TraceStep::Posted,
            [] if self.store.is_none() => TraceStep::Numbered,
            _ => TraceStep::Stored,
        };
        messages::trace_after_commit(cx, batch, &run, step);
        let is_topic = batch.destination.kind() == Kind::Topic;
        if is_topic && !is_outbox && batch.record.only_for.is_empty() {
            let kept = self.kept(cx, &run);
            fan_out::send(cx, batch, run, false, &kept);
        }
    }

    /// Which of the messages that have just been appended are retained, or have been selected.
    fn kept(&self, cx: &Context, run: &Span) -> Offsets {
        let mut kept = Offsets::from_iter(self.store.map(|_| run.clone()));
        let mut queues = self.queues.iter().map(|id| &cx.state.queues[id]);
        while kept.len() < length(run)
            && let Some(queue) = queues.next()
        {
            let start = cx.state.streams.end(queue.stream()) - length(run);
            for taken in queue.backlog.live.runs(start..u64::MAX) {
                kept.insert(run.start + (taken.start - start)..run.start + (taken.end - start));
            }
        }
        kept
    }
}

/// Counts and traces messages that are dropped as repeats.
pub fn note_duplicates(cx: &mut Context, batch: &IndexedBatch, span: &Span) {
    cx.effects.count(&batch.destination, Counted::Duplicate, length(span));
    batch
        .all_ids(span)
        .for_each(|ids| cx.effects.trace(&batch.destination, TraceStep::Duplicate, ids));
}
