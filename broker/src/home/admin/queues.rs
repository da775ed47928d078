//! Listing, browsing, purging, redriving and deleting queues.

use spanmq_api::{
    Error, Pattern, Reason, Selector,
    internal::v1::{Browsed, Purged, QueueRole, record::Change, to_relay::Answer},
    v1::{
        BrowseQueueRequest, DeleteQueueRequest, DeliveryBatch, ListQueuesRequest,
        ListQueuesResponse, PurgeQueueRequest, RedriveQueueRequest,
    },
};

use crate::{
    access::Account,
    checks::{parse_selector, stored_name},
    home::{
        Fault, Home, Route, WORK_PER_FLUSH,
        delivery::{
            dead_letters::{origin, revived},
            settle::Fate,
        },
        offsets::{EVERYTHING, Span, length},
        parcel::{overhead_bytes, runs_by},
        state::{MAX_RUN, saved_span},
    },
    store::{Log, Room, StoreError},
    trace::Step,
};

pub const MAX_ANSWER_BYTES: u64 = 1 << 20;
const DEFAULT_BROWSED: u32 = 100;
const MAX_REDRIVES: usize = 64;

/// Goes on a little at each flush.
pub struct Redrive {
    queue: u32,
    /// What was there at the start, so that a message that dies again does not go round.
    rest: Span,
    selector: Option<Selector>,
    /// A letter stays if this account may not publish to where it came from.
    caller: Option<Account>,
    limit: u64,
    done: u64,
}

impl<L: Log> Home<L> {
    fn existing(&self, destination: &str, durable: &str) -> Result<u32, Fault> {
        let pattern = stored_name(destination, durable)?;
        self.check_serves(&pattern)?;
        self.find_stored(&pattern, durable).ok_or_else(|| {
            let message = match durable {
                "" => format!("there is no {pattern}"),
                _ => format!("there is no durable subscription {durable:?} to {pattern}"),
            };
            Error::new(Reason::NotFound, message).into()
        })
    }

    pub(in crate::home) fn list(&self, request: &ListQueuesRequest) -> Result<Answer, Error> {
        let filter = Some(&request.destination).filter(|text| !text.is_empty());
        let filter = filter.map(|text| text.parse::<Pattern>()).transpose()?;
        let (mut listed, mut bytes) = (ListQueuesResponse::default(), 0);
        for role in [QueueRole::Outbox, QueueRole::Queue, QueueRole::Durable] {
            for (_, queue) in self.state.with_role(role) {
                let list = match role {
                    _ if filter.as_ref().is_some_and(|it| !it.overlaps(&queue.pattern)) => continue,
                    QueueRole::Outbox if queue.backlog.live.is_empty() => continue,
                    QueueRole::Outbox => &mut listed.outboxes,
                    _ => &mut listed.queues,
                };
                bytes += prost::Message::encoded_len(&queue.created) as u64 + 32;
                if bytes > MAX_ANSWER_BYTES {
                    listed.omitted += 1;
                    continue;
                }
                list.push(self.describe(queue));
            }
        }
        Ok(Answer::Listed(listed))
    }

    pub(in crate::home) fn browse(
        &mut self,
        request: &BrowseQueueRequest,
    ) -> Result<Answer, Fault> {
        let id = self.existing(&request.destination, &request.durable)?;
        let selector = parse_selector(&request.selector)?;
        let mut left =
            if request.max_messages == 0 { DEFAULT_BROWSED } else { request.max_messages };
        let (mut batches, mut cursor, mut bytes, mut work) = (Vec::new(), request.cursor, 0, 0);
        while let Some(run) = self.queue(id).backlog.live.first_run(cursor..u64::MAX, MAX_RUN) {
            let (parcel, run) = self.read(id, run)?;
            for offset in run {
                let facts = parcel.facts(offset);
                let cost = u64::from(facts.bytes) + overhead_bytes(parcel.destination.as_str());
                if left == 0
                    || work == WORK_PER_FLUSH
                    || bytes > 0 && bytes + cost > MAX_ANSWER_BYTES
                {
                    return Ok(Answer::Browsed(Browsed { batches, cursor: offset }));
                }
                (cursor, work) = (offset + 1, work + 1);
                if self.now_ms < facts.expires_ms && parcel.selected(offset, selector.as_ref()) {
                    let backlog = &self.queue(id).backlog;
                    batches.push(DeliveryBatch {
                        redelivered: backlog.seen.contains(offset),
                        delivery_count: backlog.failures(offset),
                        ..parcel.batch(&(offset..cursor))
                    });
                    (left, bytes) = (left - 1, bytes + cost);
                }
            }
        }
        Ok(Answer::Browsed(Browsed { batches, cursor: 0 }))
    }

    pub(in crate::home) fn purge(&mut self, request: &PurgeQueueRequest) -> Result<Answer, Fault> {
        let id = self.existing(&request.destination, &request.durable)?;
        let queue = self.queue(id);
        let holds = &queue.desk.holds;
        let purged = queue.backlog.live.len() - holds.offsets().len();
        let kept = holds.offsets().runs(EVERYTHING).filter_map(|run| saved_span(&run)).collect();
        let kept_bytes = holds.overlapping(EVERYTHING).map(|hold| hold.bytes(&EVERYTHING)).sum();
        queue.desk.keys.forget_all();
        queue.desk.unclaimed.remove(EVERYTHING);
        self.record(Change::Purged(Purged { queue: id, kept, kept_bytes }));
        self.stirred.insert(id);
        Ok(Answer::Affected(purged))
    }

    pub(in crate::home) fn delete(
        &mut self,
        request: &DeleteQueueRequest,
    ) -> Result<Answer, Fault> {
        let id = self.existing(&request.destination, &request.durable)?;
        if let consumers @ 1.. = self.queue(id).desk.attached {
            let message = format!("{} still has consumers ({consumers})", self.queue(id).pattern);
            return Err(Error::new(Reason::QueueInUse, message).into());
        }
        for hold in self.unhold(id, EVERYTHING, |_| true, None) {
            self.conclude(id, hold, Fate::Returned { seen: true })?;
        }
        let purged = self.queue(id).backlog.live.len();
        self.record(Change::Deleted(id));
        Ok(Answer::Affected(purged))
    }

    pub(in crate::home) fn begin_redrive(
        &mut self,
        route: Route,
        request: &RedriveQueueRequest,
        account: &str,
    ) -> Result<(), Fault> {
        let queue = self.existing(&request.destination, &request.durable)?;
        if self.redrives.len() >= MAX_REDRIVES {
            return Err(self.unavailable("is busy with other redrives").into());
        }
        let redrive = Redrive {
            queue,
            rest: 0..self.queue(queue).backlog.live.end(),
            selector: parse_selector(&request.selector)?,
            caller: self.grants_of(account)?.map(|grants| grants.account),
            limit: if request.max_messages == 0 { u64::MAX } else { request.max_messages },
            done: 0,
        };
        self.redrives.insert(route, redrive);
        Ok(())
    }

    pub(in crate::home) fn can_redrive(&self) -> bool {
        !self.redrives.is_empty() && self.log.room(0) != Room::Busy
    }

    pub(in crate::home) fn go_on_redriving(&mut self) -> Result<(), StoreError> {
        for (route, mut redrive) in std::mem::take(&mut self.redrives) {
            if self.log.room(0) == Room::Full {
                let message = format!("{}; {} were redriven", self.disk_full(), redrive.done);
                self.refuse(route, Error::new(Reason::DiskFull, message));
            } else if self
                .state
                .queues
                .get(&redrive.queue)
                .is_some_and(|it| it.desk.custody.is_some())
            {
                let message = format!("the queue has moved; {} were redriven", redrive.done);
                self.refuse(route, Error::new(Reason::OutcomeUnknown, message));
            } else if !self.state.queues.contains_key(&redrive.queue)
                || self.redrive_some(&mut redrive)?
            {
                self.answer(route, Answer::Affected(redrive.done));
            } else {
                self.redrives.insert(route, redrive);
            }
        }
        Ok(())
    }

    /// True when it is done.
    fn redrive_some(&mut self, redrive: &mut Redrive) -> Result<bool, StoreError> {
        let caller = self.policy.access.as_ref().zip(redrive.caller.clone());
        let grants = caller.map(|(access, account)| access.grants_of(account));
        let may_publish = |to: &_| grants.as_ref().is_none_or(|it| it.check_publish(to).is_ok());
        let mut work = 0;
        while work < WORK_PER_FLUSH && self.log.room(0) == Room::Enough {
            let left = redrive.limit - redrive.done;
            let next = self.read_unheld(redrive.queue, redrive.rest.clone())?;
            let Some((parcel, run)) = next.filter(|_| left > 0) else { return Ok(true) };
            let run = run.start..run.end.min(run.start.saturating_add(left));
            (redrive.rest.start, work) = (run.end, work + length(&run));
            let chosen = |offset| {
                origin(&parcel.open(offset).0)
                    .filter(|(to, _)| may_publish(to))
                    .filter(|_| parcel.selected(offset, redrive.selector.as_ref()))
            };
            for (run, origin) in runs_by(run, chosen) {
                if let Some(messages) = origin.and_then(|origin| revived(&parcel, &run, origin)) {
                    self.post(&messages);
                    redrive.done += length(&run);
                    self.discard(redrive.queue, &parcel, run, Some(Step::Redriven));
                }
            }
        }
        Ok(false)
    }
}
