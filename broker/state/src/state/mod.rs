//! What a home's log amounts to. Records change it in one way, live and in a replay.

mod backlog;
mod blocks;
mod cache;
mod checkpoint;
mod chunk;
mod dedup;
mod draft;
mod id_map;
mod in_doubt;
mod last_values;
mod owners;
mod queue;
mod resends;
mod retention;
mod roster;
mod sessions;
mod stores;
mod streams;

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use spanmq_api::{
    Destination, Lease, Pattern,
    internal::v1::{
        Alias, ArchiveRun, Arrived, Ownership, QueueCreated, QueueRole, Record, SavedQueue,
        SavedRun, record::Change,
    },
};
use spanmq_store::{Place, Replayed};

pub use self::{
    backlog::{Backlog, EXPIRY_BLOCK, FilterId, MAX_RUN},
    blocks::BLOCK_BYTES,
    chunk::ChunkId,
    dedup::{CommitOutcome, DedupTable, only, remembered, remembered_commit, ungrouped},
    draft::PAGE_ENTRIES,
    in_doubt::prepared_span,
    queue::Queue,
    resends::{RESEND_MS, ResendRecord, ResendRecords},
    retention::Retention,
    sessions::entry_bytes,
    streams::TOPICS,
};
use self::{
    draft::Draft, id_map::IdMap, in_doubt::InDoubt, roster::Roster, stores::Stores,
    streams::Streams,
};
use crate::{
    batch::IndexedBatch,
    offsets::{EVERYTHING, Span, check_number, length, span_from},
};

/// What a queue with messages takes, beside their index.
const QUEUE_BYTES: usize = 1_280;
const MAX_CACHED_TOPICS: usize = 16_384;

/// Whether a change is to what a home remembers in order to know a repeat.
pub fn is_for_dedup(change: &Change) -> bool {
    matches!(
        change,
        Change::ArchivePage(_)
            | Change::ArchiveRun(_)
            | Change::Series(_)
            | Change::IdempotencyKeys(_)
            | Change::Commits(_)
    )
}

/// What a log amounts to so far. A follower keeps one current, so that it can take over at once.
#[derive(Default)]
pub struct Replay(pub State);

impl Replay {
    pub fn apply(&mut self, replayed: Replayed) -> Result<(), String> {
        match replayed {
            Replayed::Checkpoint(saved) => {
                // The old state goes first, or memory would hold two.
                self.0 = State::default();
                self.0 = State::restore(saved)?;
                Ok(())
            }
            Replayed::Record(place, record) => {
                let record = Record::decode(record).map_err(|why| why.to_string())?;
                self.0.apply(record.change.ok_or("the record is of an unknown kind")?, place)
            }
        }
    }
}

#[derive(Default)]
pub struct State {
    pub boot: u64,
    /// Summed over all runs. Records expire by this, so that an outage does not use up their time.
    pub uptime_ms: u64,
    pub streams: Streams,
    pub queues: IdMap<Box<Queue>>,
    pub series: ResendRecords,
    pub idempotency_keys: DedupTable,
    pub commits: DedupTable,
    /// What those three no longer keep in memory, by the numbers of its runs.
    pub archive: BTreeMap<u64, SavedRun>,
    pub in_doubt: InDoubt,
    pub stores: Stores,
    pub ownership: Ownership,
    /// The brokers that know every topic that this one fans out to, in order.
    pub informed: Vec<u32>,
    /// The queues that settle the tokens of earlier homes, by those tokens' origins.
    pub aliases: BTreeMap<u64, Alias>,
    /// The queues that are being copied here, by their source and their number there.
    pub arriving: BTreeMap<(u32, u32), u32>,
    /// Each stream with each queue that reads it.
    readers: BTreeSet<(u32, u32)>,
    /// A new stream starts here, so that old tokens and old numbers mean nothing in it.
    next_offset: u64,
    last_queue: u32,
    /// Over all queues.
    session_bytes: usize,
    names: BTreeMap<(QueueRole, Pattern, String), u32>,
    subscriptions: BTreeMap<Destination, Vec<u32>>,
    last_destination: Option<Destination>,
    /// The queues of a checkpoint that has begun.
    draft: Option<Draft<u32>>,
}

impl State {
    pub fn find(&self, role: QueueRole, pattern: &Pattern, durable: &str) -> Option<u32> {
        self.names.get(&(role, pattern.clone(), durable.to_owned())).copied()
    }

    /// The named queues of one role, in the order of their names.
    pub fn with_role(&self, role: QueueRole) -> impl Iterator<Item = &Queue> {
        let least = "queue:!".parse().map(|least| (role, least, String::new()));
        let named = least.into_iter().flat_map(|least| self.names.range(least..));
        named.take_while(move |(name, _)| name.0 == role).map(|(_, id)| &*self.queues[id])
    }

    /// The queues and durable subscriptions.
    pub fn consumable(&self) -> impl Iterator<Item = &Queue> {
        self.with_role(QueueRole::Queue).chain(self.with_role(QueueRole::Durable))
    }

    pub fn all_queues(&self) -> impl Iterator<Item = &Queue> {
        self.queues.values().map(|queue| &**queue)
    }

    /// The stores of retained messages, but for those that are arriving.
    pub fn stores(&self) -> impl Iterator<Item = &Queue> {
        self.stores.ids.iter().map(|id| &*self.queues[id]).filter(|store| store.is_named())
    }

    /// What a store has beside its backlog.
    pub fn retention(&self, id: u32) -> &Retention {
        self.queues[&id].retention.as_deref().expect("only a store is asked")
    }

    /// About what its queues and their index take.
    pub fn queue_bytes(&self) -> usize {
        self.queues.len() * QUEUE_BYTES
            + self.session_bytes
            + self.streams.memory_bytes()
            + self.stores.memory_bytes(&self.queues)
    }

    /// An estimate of the bytes that are still needed in each segment that holds any.
    pub fn live_bytes(&self) -> BTreeMap<u64, u64> {
        let mut live = self.streams.live_bytes();
        for run in self.archive.values() {
            let bytes = live.entry(run.segment).or_default();
            *bytes = bytes.saturating_add(run.bytes).saturating_add(run.pages_bytes);
        }
        live
    }

    pub fn ids_where(&self, chosen: impl Fn(&Queue) -> bool) -> Vec<u32> {
        self.all_queues().filter(|queue| chosen(queue)).map(Queue::id).collect()
    }

    pub fn is_served(&self, id: u32) -> bool {
        self.queues.get(&id).is_some_and(|queue| queue.is_served())
    }

    pub fn unused_queue_number(&self) -> u32 {
        let mut numbers = (self.last_queue + 1..=Lease::MAX_QUEUE).chain(1..);
        let is_free = |id: &u32| !self.queues.contains_key(id) && self.readers(*id).count() == 0;
        numbers.find(is_free).unwrap_or_default()
    }

    pub fn readers(&self, stream: u32) -> impl Iterator<Item = u32> {
        self.readers.range((stream, 0)..=(stream, u32::MAX)).map(|(_, queue)| *queue)
    }

    /// The durable subscriptions whose patterns match a topic.
    pub fn subscriptions(&mut self, topic: &Destination) -> Vec<u32> {
        if topic.is_private() {
            return Vec::new();
        }
        if let Some(found) = self.subscriptions.get(topic) {
            return found.clone();
        }
        let matching = self.with_role(QueueRole::Durable).filter(|it| it.pattern.matches(topic));
        let found: Vec<_> = matching.map(Queue::id).collect();
        if self.subscriptions.len() == MAX_CACHED_TOPICS {
            self.subscriptions.clear();
        }
        self.subscriptions.insert(topic.clone(), found.clone());
        found
    }

    /// Must come with each change that a record makes to a queue.
    fn touch(&mut self, id: u32) {
        self.draft.iter_mut().for_each(|draft| draft.touch(id..=id));
    }

    fn queue(&mut self, id: u32) -> Result<&mut Queue, String> {
        self.touch(id);
        Ok(self.queues.get_mut(&id).ok_or_else(|| format!("there is no queue {id}"))?)
    }

    /// Changes a queue's session or its keepers.
    fn change_sessions(&mut self, id: u32, change: impl FnOnce(&mut Queue)) -> Result<(), String> {
        let queue = self.queue(id)?;
        let before = queue.session_bytes;
        change(queue);
        let after = queue.session_bytes;
        self.session_bytes = self.session_bytes + after - before;
        Ok(())
    }

    pub fn apply(&mut self, change: Change, place: Place) -> Result<(), String> {
        match change {
            Change::Started(started) => {
                self.boot = check_number(started.boot)?;
                self.next_offset = self.next_offset.max(check_number(started.first_offset)?);
            }
            Change::SkippedTo(offset) => {
                self.next_offset = self.next_offset.max(check_number(offset)?);
                let arriving = self.arriving.values().map(|id| self.queues[id].stream());
                self.streams.skip_to(offset, &arriving.collect());
            }
            Change::Created(created) => {
                self.last_queue = created.queue;
                self.insert(Queue::new(created).map_err(|error| error.to_string())?)?;
            }
            Change::Messages(record) => {
                let batch = IndexedBatch::new(record, self.last_destination.as_ref());
                self.add(batch.ok_or("its messages are malformed")?, place)?;
            }
            Change::Series(taken) => {
                self.uptime_ms = self.uptime_ms.max(check_number(taken.uptime_ms)?);
                self.series.insert(taken);
            }
            Change::Marked(mut marked) => {
                let queue = self.queue(marked.queue)?;
                queue.marked_below = marked.below;
                Roster::change(&mut queue.roster, &mut marked);
                queue.change_waits(marked.waits);
                queue.created.is_tentative =
                    marked.is_tentative.unwrap_or(queue.created.is_tentative);
                queue.created.is_paused = marked.is_paused.unwrap_or(queue.created.is_paused);
                if let Some(exclusive) = marked.exclusive {
                    queue.exclusive = exclusive;
                }
            }
            Change::Removed(removed) => {
                let span = span_from(removed.span);
                let queue = self.queue(removed.queue)?;
                if queue.backlog.remove(span.clone(), Some(removed.bytes)) != length(&span) {
                    return Err("it removes messages that are not there".into());
                }
                queue.retention.iter_mut().for_each(|it| it.removed(span.clone(), removed.bytes));
                let stream = queue.stream();
                self.streams.confirm(stream, span);
            }
            Change::Failed(failed) => {
                let backlog = &mut self.queue(failed.queue)?.backlog;
                for span in backlog.live_runs(span_from(failed.span)) {
                    backlog.set_failures(span.clone(), failed.failures);
                    backlog.seen.insert(span.clone());
                    if failed.suspect {
                        backlog.suspect(span.clone());
                    }
                    match failed.due_ms {
                        0 => backlog.end_delay(span),
                        due_ms => backlog.delay(span, due_ms),
                    }
                }
            }
            Change::Purged(purged) => {
                let mut from = 0;
                for kept in purged.kept.into_iter().map(|kept| span_from(Some(kept))) {
                    self.drop_all(purged.queue, from..kept.start)?;
                    from = kept.end;
                }
                self.drop_all(purged.queue, from..u64::MAX)?;
                self.queue(purged.queue)?.backlog.bytes = purged.kept_bytes;
            }
            Change::Deleted(id) => self.delete(id)?,
            Change::Ownership(ownership) => self.ownership = *ownership,
            Change::Informed(informed) => self.informed = informed.brokers,
            Change::Restated(saved) => self.restate(*saved)?,
            Change::Arrived(arrived) => self.arrive(arrived)?,
            Change::Alias(alias) => _ = self.aliases.insert(alias.origin, alias),
            Change::IdempotencyKeys(keys) => self.idempotency_keys.insert(keys),
            Change::Commits(commits) => self.commits.insert(commits),
            Change::ArchivePage(page) => {
                page.series.iter().for_each(|taken| self.series.archive(taken));
                self.idempotency_keys.archive(&page.idempotency_keys);
                self.commits.archive(&page.commits);
            }
            Change::ArchiveRun(run) => {
                let (&ArchiveRun { number, kind, until_ms, .. }, Place { segment, offset, bytes }) =
                    (&*run, place);
                let pages_bytes = run.page_bytes.iter().copied().map(u64::from).sum();
                let saved =
                    SavedRun { number, kind, until_ms, segment, offset, bytes, pages_bytes };
                self.archive.insert(check_number(number)?, saved);
            }
            Change::Prepared(prepared) => self.in_doubt.prepare(prepared)?,
            Change::Resolved(attempt) => self.in_doubt.resolve(attempt),
            Change::Decision(decision) => self.in_doubt.decide(decision),
            Change::Trimmed(trimmed) => {
                self.touch(trimmed.queue);
                self.stores.trim(&mut self.queues, trimmed)?;
            }
            Change::Cleared(it) => {
                self.touch(it.queue);
                self.stores.set_last(&mut self.queues, it.queue, &it.topic, None)?;
            }
            Change::Rewinding(it) => self.queue(it.queue)?.rewinding = it.from.map(Box::new),
            Change::Regained(regained) => {
                self.touch(regained.queue);
                self.stores.regain(&mut self.queues, &mut self.streams, regained)?;
            }
            Change::Session(it) => {
                let change = it.session.unwrap_or_default();
                self.change_sessions(it.queue, |queue| queue.change_session(change))?;
            }
            Change::Keeper(it) => {
                self.change_sessions(it.queue, |queue| queue.change_keeper(it))?
            }
            Change::Copied(_) => {}
        }
        Ok(())
    }

    fn arriving_queue(&self, id: u32) -> Result<&Queue, String> {
        let queue = self.queues.get(&id).filter(|queue| queue.is_arriving());
        Ok(queue.ok_or_else(|| format!("queue {id} is not arriving"))?)
    }

    /// The backlog that `saved` stands for, if its queue is arriving and has all the messages.
    pub fn check_restated(&self, saved: &SavedQueue) -> Result<(u32, Backlog), String> {
        let id = saved.created.as_ref().map_or(0, |created| created.queue);
        let copied = &self.arriving_queue(id)?.backlog.live;
        let backlog = Backlog::restore(saved.clone())?;
        let is_here = |run: Span| copied.first_run(run.clone(), length(&run)) == Some(run);
        if !backlog.live.runs(EVERYTHING).all(is_here) {
            return Err(format!("queue {id} lacks messages that its source has"));
        }
        Retention::restore(saved.retention.clone().unwrap_or_default(), &backlog.live)?;
        Ok((id, backlog))
    }

    fn restate(&mut self, saved: SavedQueue) -> Result<(), String> {
        let (id, backlog) = self.check_restated(&saved)?;
        backlog.live.gaps(EVERYTHING).try_for_each(|gone| self.drop_all(id, gone))?;
        let mut created = saved.created.unwrap_or_default();
        self.change_sessions(id, |queue| queue.take_sessions(&mut created))?;
        let queue = self.queue(id)?;
        (queue.backlog, queue.marked_below) = (backlog.into(), saved.marked_below);
        queue.exclusive = saved.exclusive;
        queue.created.is_paused = created.is_paused;
        if let Some(own) = &mut queue.retention {
            let theirs =
                Retention::restore(saved.retention.unwrap_or_default(), &queue.backlog.live)?;
            (own.trimmed, own.lasts) = (theirs.trimmed, theirs.lasts);
            own.blocks.drop_below(own.trimmed.floor);
        }
        queue.waits.clear();
        queue.change_waits(saved.waits);
        Ok(())
    }

    fn arrive(&mut self, arrived: Arrived) -> Result<(), String> {
        let Arrived { queue: id, next_offset, displaced } = arrived;
        let stream = self.arriving_queue(id)?.stream();
        self.next_offset = self.next_offset.max(check_number(next_offset)?);
        self.streams.skip(stream, self.next_offset);
        let created = &mut self.queue(id)?.created;
        let from = created.provenance.take().unwrap_or_default();
        created.displaced = displaced;
        self.arriving.remove(&(from.broker, from.queue));
        if !displaced {
            self.give_name(id);
        }
        Ok(())
    }

    fn insert(&mut self, mut queue: Queue) -> Result<(), String> {
        let id = queue.created.queue;
        if !(1..=Lease::MAX_QUEUE).contains(&id) || self.queues.contains_key(&id) {
            return Err(format!("a new queue cannot have the number {id}"));
        }
        if let Some(from) = queue.created.provenance
            && self.arriving.insert((from.broker, from.queue), id).is_some()
        {
            return Err(format!("queue {} of broker {} arrives twice", from.queue, from.broker));
        }
        // A queue that arrives keeps its offsets.
        let first_offset = if queue.is_arriving() { 1 } else { self.next_offset.max(1) };
        self.streams.create(queue.stream(), first_offset);
        self.readers.insert((queue.stream(), id));
        let is_named = queue.is_named();
        self.stores.ids.extend(queue.retention.is_some().then_some(id));
        let (keepers, session) =
            (std::mem::take(&mut queue.created.keepers), queue.created.session.take());
        queue.take_sessions(&mut QueueCreated { keepers, session, ..QueueCreated::default() });
        self.session_bytes += queue.session_bytes;
        self.queues.insert(id, queue.into());
        self.touch(id);
        if is_named {
            self.give_name(id);
        }
        Ok(())
    }

    fn give_name(&mut self, id: u32) {
        let queue = &self.queues[&id];
        if queue.role() == QueueRole::Durable {
            self.subscriptions.clear();
        }
        if queue.retention.is_some() {
            self.stores.revise();
        }
        let before = self.names.insert(queue.name(), id);
        if let Some(displaced) = before.and_then(|before| self.queue(before).ok()) {
            displaced.created.displaced = true;
        }
    }

    fn delete(&mut self, id: u32) -> Result<(), String> {
        self.drop_all(id, EVERYTHING)?;
        let Some(queue) = self.queues.remove(&id) else { return Ok(()) };
        if self.stores.ids.remove(&id) {
            self.stores.last_values.delete(id);
            self.stores.revise();
        }
        if queue.is_named() {
            self.names.remove(&queue.name());
        }
        if queue.role() == QueueRole::Durable {
            self.subscriptions.clear();
        }
        self.session_bytes -= queue.session_bytes;
        if let Some(from) = queue.created.provenance {
            self.arriving.remove(&(from.broker, from.queue));
        }
        let stream = queue.stream();
        self.readers.remove(&(stream, id));
        if stream != TOPICS && self.readers(stream).next().is_none() {
            self.streams.delete(stream);
        }
        Ok(())
    }

    fn add(&mut self, batch: IndexedBatch, place: Place) -> Result<(), String> {
        let (stream, span) = (batch.record.stream, batch.span());
        let queues = match &batch.record.queues[..] {
            [] if stream != TOPICS => std::slice::from_ref(&stream),
            queues => queues,
        };
        // An arriving queue has holes where its source had already removed messages.
        let may_skip =
            || queues.first().and_then(|id| self.queues.get(id)).is_some_and(|it| it.is_arriving());
        let end = self.streams.end(stream);
        if span.start < end || span.start > end && !may_skip() {
            return Err(format!("offset {} is out of order in stream {stream}", span.start));
        }
        check_number(span.end)?;
        let (mut unconfirmed, mut is_next) = (0, false);
        for id in queues {
            let queue = self.queue(*id)?;
            if queue.stream() != stream {
                return Err(format!("queue {id} does not read stream {stream}"));
            }
            is_next |= queue.backlog.ready() == 0;
            unconfirmed += queue.add(&batch);
            if queue.retention.is_some() {
                self.stores.index(&mut self.queues, *id, &batch)?;
            }
        }
        self.next_offset = self.next_offset.max(span.end);
        self.last_destination = Some(batch.destination.clone());
        self.streams.push(batch, place, unconfirmed, is_next);
        Ok(())
    }

    fn drop_all(&mut self, id: u32, span: Span) -> Result<(), String> {
        self.touch(id);
        let queue = self.queues.get_mut(&id).ok_or_else(|| format!("there is no queue {id}"))?;
        for run in queue.backlog.live.runs(span.clone()) {
            self.streams.confirm(queue.stream(), run);
        }
        queue.backlog.remove(span, None);
        Ok(())
    }
}
