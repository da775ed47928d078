//! Listing, browsing, purging and deleting queues.

use spanmq_api::{
    Error, Pattern, Reason,
    checks::{parse_selector, stored_name},
    internal::v1::{Browsed, Purged, QueueRole, record::Change, to_relay::Answer},
    v1::{
        BrowseQueueRequest, DeleteQueueRequest, DeliveryBatch, ListQueuesRequest,
        ListQueuesResponse, PurgeQueueRequest,
    },
};

use crate::{
    Fault, Home, WORK_PER_FLUSH,
    delivery::{messages::TRACED_BYTES, settle::Fate},
    offsets::EVERYTHING,
    parcel::overhead_bytes,
    state::{MAX_RUN, saved_span},
    trace_step::TraceStep,
};

pub const MAX_ANSWER_BYTES: u64 = 1 << 20;
const DEFAULT_BROWSED: u32 = 100;

impl Home {
    pub(super) fn existing(&self, destination: &str, durable: &str) -> Result<u32, Fault> {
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

    pub(crate) fn list(&self, request: &ListQueuesRequest) -> Result<Answer, Error> {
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

    pub(crate) fn browse(&mut self, request: &BrowseQueueRequest) -> Result<Answer, Fault> {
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
                if self.wall_ms() < facts.expires_ms
                    && parcel.selected_in(&self.queue(id).backlog, offset, selector.as_ref())
                {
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

    pub(crate) fn purge(&mut self, request: &PurgeQueueRequest) -> Result<Answer, Fault> {
        let id = self.existing(&request.destination, &request.durable)?;
        self.trace_unheld(id, TraceStep::Purged, &mut { TRACED_BYTES });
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

    pub(crate) fn delete(&mut self, request: &DeleteQueueRequest) -> Result<Answer, Fault> {
        let id = self.existing(&request.destination, &request.durable)?;
        if let consumers @ 1.. = self.queue(id).desk.attached {
            let message = format!("{} still has consumers ({consumers})", self.queue(id).pattern);
            return Err(Error::new(Reason::QueueInUse, message).into());
        }
        let holds = self.unhold(id, EVERYTHING, |_| true, None);
        self.conclude_all(id, holds, Fate::Returned { seen: true })?;
        self.trace_unheld(id, TraceStep::Deleted, &mut { TRACED_BYTES });
        let purged = self.queue(id).backlog.live.len();
        self.record(Change::Deleted(id));
        Ok(Answer::Affected(purged))
    }
}
