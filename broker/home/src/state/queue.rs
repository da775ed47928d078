//! A queue, a durable subscription, an outbox or the schedule: one way through a stream.

use spanmq_api::{
    Pattern, Selector,
    checks::stored_selector,
    internal::v1::{QueueCreated, QueueRole, SavedQueue},
};

use super::{Backlog, EXPIRY_BLOCK};
use crate::{
    GRACE_MS,
    delivery::desk::Desk,
    offsets::{EVERYTHING, Span, length},
    parcel::{Facts, Parcel, runs_by},
};

pub struct Queue {
    pub created: QueueCreated,
    pub pattern: Pattern,
    /// What a durable subscription keeps.
    pub selector: Option<Selector>,
    pub backlog: Backlog,
    /// Offsets below this may have been delivered.
    pub marked_below: u64,
    /// The ID of the active exclusive consumer, or empty.
    pub exclusive: String,
    /// Not logged: it starts empty at each boot.
    pub desk: Desk,
}

impl Queue {
    pub fn new(created: QueueCreated) -> Result<Self, spanmq_api::Error> {
        Ok(Self {
            pattern: created.pattern.parse()?,
            selector: stored_selector(&created)?,
            created,
            backlog: Backlog::default(),
            marked_below: 0,
            exclusive: String::new(),
            desk: Desk::default(),
        })
    }

    /// After a replay: whatever is below the mark may be with a consumer.
    pub fn start(&mut self, now_ms: u64, wall_ms: u64) {
        self.backlog.forget_earlier_rests();
        while self.backlog.wake_one(wall_ms) {}
        self.desk.used_at_ms = now_ms;
        self.desk.paused_until_ms = now_ms + GRACE_MS;
        if matches!(self.role(), QueueRole::Queue | QueueRole::Durable) {
            for run in self.backlog.live.runs(0..self.marked_below) {
                self.backlog.seen.insert(run.clone());
                self.desk.unclaimed.insert(run);
            }
            self.desk.unlined = self.backlog.troubled();
            // What still rests had come back before the restart, or had never gone out.
            for run in self.backlog.resting().runs(EVERYTHING) {
                self.desk.unclaimed.remove(run);
            }
        }
    }

    pub fn role(&self) -> QueueRole {
        self.created.role()
    }

    pub fn inflight(&self) -> u64 {
        self.desk.holds.offsets().len()
    }

    /// The messages that wait.
    pub fn depth(&self) -> u64 {
        self.backlog.live.len() - self.inflight()
    }

    pub fn stream(&self) -> u32 {
        match self.role() {
            QueueRole::Queue | QueueRole::Outbox => self.created.queue,
            QueueRole::Durable | QueueRole::Schedule => self.created.stream,
        }
    }

    pub fn is_arriving(&self) -> bool {
        self.created.provenance.is_some()
    }

    /// Whether its name leads to it.
    pub fn is_named(&self) -> bool {
        !self.is_arriving() && !self.created.displaced
    }

    pub fn name(&self) -> (QueueRole, Pattern, String) {
        (self.role(), self.pattern.clone(), self.created.durable.clone())
    }

    /// For a durable subscription. An empty `pattern` stands for any.
    pub fn is_called(&self, durable: &str, pattern: &str) -> bool {
        self.created.durable == durable && (pattern.is_empty() || self.created.pattern == pattern)
    }

    pub fn save(&self) -> SavedQueue {
        let (created, marked_below) = (Some(self.created.clone()), self.marked_below);
        SavedQueue {
            created,
            marked_below,
            exclusive: self.exclusive.clone(),
            ..self.backlog.save()
        }
    }

    pub fn wants(&self, parcel: &Parcel, offset: u64) -> bool {
        (self.role() != QueueRole::Schedule || parcel.facts(offset).due_ms > 0)
            && parcel.selected(offset, self.selector.as_ref())
    }

    /// Adds the messages that it wants, and counts them.
    pub fn add(&mut self, parcel: &Parcel) -> u64 {
        if self.role() == QueueRole::Outbox {
            // Options take effect at the home that the messages are going to.
            self.backlog.add(parcel.span(), &Facts::PLAIN, parcel.bytes(&parcel.span()));
            self.note_expired_letters(parcel, parcel.span());
            return length(&parcel.span());
        }
        let alike = |offset| {
            let facts = parcel.facts(offset);
            self.wants(parcel, offset).then_some((facts.priority, facts.due_ms))
        };
        let wanted = runs_by(parcel.span(), alike).filter_map(|(run, alike)| alike.map(|_| run));
        let mut count = 0;
        for run in wanted.collect::<Vec<_>>() {
            for offset in run.clone() {
                let expires_ms = parcel.facts(offset).expires_ms;
                if expires_ms < u64::MAX {
                    self.backlog.expiries.advance(offset / EXPIRY_BLOCK, expires_ms);
                }
            }
            count += length(&run);
            self.note_expired_letters(parcel, run.clone());
            self.backlog.add(run.clone(), parcel.facts(run.start), parcel.bytes(&run));
        }
        *self.desk.has_selected.get_or_insert(false) |= count > 0;
        count
    }

    /// A record has only such letters, or none.
    fn note_expired_letters(&mut self, parcel: &Parcel, span: Span) {
        if parcel.facts(span.start).is_expired_letter {
            self.backlog.expired_letter_bytes += parcel.bytes(&span);
            self.backlog.expired_letters.insert(span);
        }
    }
}
