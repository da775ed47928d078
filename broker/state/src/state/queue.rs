//! A queue, a durable subscription, an outbox, a topic's schedule or a store of retained messages:
//! one reader of a stream.

use std::{
    collections::BTreeMap,
    ops::{Deref, DerefMut},
    sync::LazyLock,
};

use spanmq_api::{
    Pattern, Selector,
    checks::stored_selector,
    internal::v1::{Cursor, Custody, QueueCreated, QueueRole, SavedOffsets, SavedQueue},
};

use super::{
    backlog::{Backlog, EXPIRY_BLOCK},
    retention::Retention,
    roster::Roster,
};
use crate::{
    batch::{IndexedBatch, MessageInfo},
    offsets::{Offsets, Span, length, runs_by},
};

pub struct Queue {
    pub created: QueueCreated,
    pub pattern: Pattern,
    /// What a durable subscription keeps.
    pub selector: Option<Selector>,
    pub backlog: LazyBacklog,
    /// Offsets below this may have been delivered.
    pub marked_below: u64,
    /// The ID of the active exclusive consumer, or empty.
    pub exclusive: String,
    /// The pulls that wait, by consumer ID.
    pub waits: BTreeMap<String, Wait>,
    pub roster: Option<Box<Roster>>,
    /// Set for a store.
    pub retention: Option<Box<Retention>>,
    /// Set while a durable subscription is being given retained messages: from where.
    pub rewinding: Option<Box<Cursor>>,

    // The rest is not logged, and starts afresh at each boot.
    /// The mark, as far as it has committed.
    pub safe_below: u64,
    /// Whether a mark has been logged since the queue began to be served here.
    pub has_marked: bool,
    pub used_at_ms: u64,
    /// What its session and its keepers take.
    pub session_bytes: usize,
    /// When upkeep first saw that a keeper has no consumer.
    pub keepers_away_since_ms: BTreeMap<u64, u64>,
    /// When upkeep first saw it with no consumer, unless one has come since.
    pub unused_since_ms: Option<u64>,
    /// Whether a durable subscription's selector has kept anything, once it has had a choice.
    pub has_selected: Option<bool>,
    /// The broker that is to have the queue, if that is another.
    pub bound_for: Option<u32>,
    /// Set while this home may not serve the queue: its consumers and what they held when it
    /// stopped, here or at its source.
    pub stopped: Option<Box<Custody>>,
}

pub struct Wait {
    pub until_ms: u64,
    /// Not logged: when upkeep first saw that its consumer is away.
    pub away_since_ms: Option<u64>,
}

/// Takes no memory while it is empty and nothing changes it, as with most of many queues.
#[derive(Default)]
pub struct LazyBacklog(Option<Box<Backlog>>);

impl LazyBacklog {
    /// For a queue with no consumers.
    pub fn rest(&mut self) {
        self.0.take_if(|backlog| backlog.live.is_empty());
    }
}

impl From<Backlog> for LazyBacklog {
    fn from(backlog: Backlog) -> Self {
        Self(Some(backlog.into()))
    }
}

impl Deref for LazyBacklog {
    type Target = Backlog;

    fn deref(&self) -> &Backlog {
        static EMPTY: LazyLock<Backlog> = LazyLock::new(Backlog::default);
        self.0.as_deref().unwrap_or_else(|| &EMPTY)
    }
}

impl DerefMut for LazyBacklog {
    fn deref_mut(&mut self) -> &mut Backlog {
        self.0.get_or_insert_default()
    }
}

impl Queue {
    pub fn new(created: QueueCreated) -> Result<Self, spanmq_api::Error> {
        Ok(Self {
            pattern: created.pattern.parse()?,
            selector: stored_selector(&created)?,
            retention: (created.role() == QueueRole::Retained).then(Box::default),
            rewinding: None,
            created,
            backlog: LazyBacklog::default(),
            marked_below: 0,
            exclusive: String::new(),
            waits: BTreeMap::new(),
            roster: None,
            safe_below: 0,
            has_marked: false,
            used_at_ms: 0,
            session_bytes: 0,
            keepers_away_since_ms: BTreeMap::new(),
            unused_since_ms: None,
            has_selected: None,
            bound_for: None,
            stopped: None,
        })
    }

    /// Ends a replay. Whatever is below the mark may have been delivered.
    pub fn start(&mut self, now_ms: u64, wall_ms: u64) {
        self.backlog.forget_earlier_delays();
        while self.backlog.wake_one(wall_ms) {}
        self.used_at_ms = now_ms;
        if self.is_consumable() {
            let Backlog { live, seen, .. } = &mut *self.backlog;
            live.runs(0..self.marked_below).for_each(|run| seen.insert(run));
        }
    }

    pub fn id(&self) -> u32 {
        self.created.queue
    }

    pub fn role(&self) -> QueueRole {
        self.created.role()
    }

    pub fn is_consumable(&self) -> bool {
        matches!(self.role(), QueueRole::Queue | QueueRole::Durable)
    }

    /// Whether losing it would lose anything: a message, a durable subscription, a pause or a session.
    pub fn has_content(&self) -> bool {
        self.role() == QueueRole::Durable
            || !self.backlog.live.is_empty()
            || self.created.is_paused
            || self.created.session.is_some()
    }

    pub fn stream(&self) -> u32 {
        match self.role() {
            QueueRole::Queue | QueueRole::Outbox => self.created.queue,
            QueueRole::Durable | QueueRole::Schedule | QueueRole::Retained => self.created.stream,
        }
    }

    pub fn is_arriving(&self) -> bool {
        self.created.provenance.is_some()
    }

    /// Whether a look-up of its name finds this queue.
    pub fn is_named(&self) -> bool {
        !self.is_arriving() && !self.created.displaced
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.is_some()
    }

    pub fn is_served(&self) -> bool {
        self.is_named() && !self.is_stopped()
    }

    pub fn name(&self) -> (QueueRole, Pattern, String) {
        (self.role(), self.pattern.clone(), self.created.durable.clone())
    }

    /// Whether this is the durable subscription of a name. An empty `pattern` stands for any.
    pub fn is_called(&self, durable: &str, pattern: &str) -> bool {
        self.created.durable == durable && (pattern.is_empty() || self.created.pattern == pattern)
    }

    pub fn save(&self, save: fn(&Offsets) -> SavedOffsets) -> SavedQueue {
        let (created, exclusive) = (Some(self.created.clone()), self.exclusive.clone());
        SavedQueue {
            created,
            marked_below: self.marked_below,
            exclusive,
            waits: self.waits.iter().map(|(name, wait)| (name.clone(), wait.until_ms)).collect(),
            retention: self.retention.as_ref().map(|it| it.save(save)),
            roster: self.roster.as_deref().map(Roster::save),
            rewinding: self.rewinding.as_deref().cloned(),
            ..self.backlog.save(save)
        }
    }

    /// Takes the `waits` of a record.
    pub fn change_waits(&mut self, waits: BTreeMap<String, u64>) {
        for (name, until_ms) in waits {
            match until_ms {
                0 => self.waits.remove(&name),
                _ => self.waits.insert(name, Wait { until_ms, away_since_ms: None }),
            };
        }
    }

    pub fn wants(&self, batch: &IndexedBatch, offset: u64) -> bool {
        (self.role() != QueueRole::Schedule || batch.info(offset).due_ms > 0)
            && self.selector.as_ref().is_none_or(|it| batch.matches(offset, it, false, 0))
    }

    /// Adds the messages that it wants, and counts them.
    pub fn add(&mut self, batch: &IndexedBatch) -> u64 {
        if self.role() == QueueRole::Outbox {
            // Options take effect at the home that the messages are going to.
            self.backlog.add(batch.span(), &MessageInfo::PLAIN, batch.size());
            self.note_expired_letters(batch, batch.span());
            return length(&batch.span());
        }
        let alike = |offset| {
            let info = batch.info(offset);
            let order = if self.retention.is_some() { &MessageInfo::PLAIN } else { info };
            self.wants(batch, offset).then_some((order.priority, order.due_ms))
        };
        let wanted = runs_by(batch.span(), alike).filter_map(|(run, alike)| alike.map(|_| run));
        let mut count = 0;
        for run in wanted.collect::<Vec<_>>() {
            for offset in run.clone() {
                let expires_ms = batch.info(offset).expires_ms;
                if expires_ms < u64::MAX {
                    self.backlog.expiries.advance(offset / EXPIRY_BLOCK, expires_ms);
                }
            }
            count += length(&run);
            if self.retention.is_some() {
                // A store is read in the order of the log, and has a delayed message once it is due.
                self.backlog.add(run.clone(), &MessageInfo::PLAIN, batch.bytes(&run));
                continue;
            }
            self.note_expired_letters(batch, run.clone());
            self.backlog.add(run.clone(), batch.info(run.start), batch.bytes(&run));
        }
        *self.has_selected.get_or_insert(false) |= count > 0;
        count
    }

    /// Counts the dead letters of expired messages. A batch has only such letters, or none.
    fn note_expired_letters(&mut self, batch: &IndexedBatch, span: Span) {
        if batch.info(span.start).is_expired_letter {
            self.backlog.expired_letter_bytes += batch.bytes(&span);
            self.backlog.expired_letters.insert(span);
        }
    }
}
